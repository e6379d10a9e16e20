find_package(benchmark CONFIG REQUIRED)
find_package(CLI11 2 CONFIG REQUIRED)

spillway_program(kernels_bench SOURCES kernels_bench.cc
                 LINK spillway_optim benchmark::benchmark_main)
spillway_program(tiers_bench SOURCES tiers_bench.cc LINK spillway benchmark::benchmark_main)

if(TARGET spillway_libtorch)
  spillway_program(reference_step SOURCES reference_step.cc
                   LINK spillway_libtorch wide_matmul CLI11::CLI11 nlohmann_json::nlohmann_json)
endif()
