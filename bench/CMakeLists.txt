find_package(benchmark CONFIG REQUIRED)
find_package(CLI11 2 CONFIG REQUIRED)

spillway_program(kernels_bench SOURCES kernels_bench.cc
                 LINK spillway_optim benchmark::benchmark_main)
spillway_program(tiers_bench SOURCES tiers_bench.cc LINK spillway benchmark::benchmark_main)
spillway_program(drive_rate SOURCES drive_probe.cc drive_rate.cc LINK spillway CLI11::CLI11)
spillway_program(modelled_step SOURCES modelled_step.cc LINK spillway_engine CLI11::CLI11)
spillway_objects(link_cases SOURCES link_bench.cc LINK spillway benchmark::benchmark)
spillway_program(link_bench SOURCES link_real.cc LINK link_cases)

# The simulated card is built with the tests.
if(SPILLWAY_TESTS)
  spillway_program(simulated_step SOURCES simulated_step.cc timeline.cc
                   LINK spillway_engine spillway_simulated_device CLI11::CLI11 nlohmann_json::nlohmann_json)
  spillway_program(link_bench_simulated SOURCES link_simulated.cc
                   LINK link_cases spillway_simulated_device)
  add_test(NAME link_bench_runs COMMAND link_bench_simulated --benchmark_min_time=0.01)
endif()

if(TARGET spillway_libtorch)
  spillway_objects(reference_workload SOURCES reference_step.cc
                   LINK spillway_libtorch wide_matmul CLI11::CLI11 nlohmann_json::nlohmann_json)
  spillway_program(reference_step LINK reference_workload)
  # Apart, because loading CUDA's libraries would count in the other's memory.
  if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::cuda)
    spillway_program(reference_step_cuda LINK reference_workload LibTorch::cuda)
  endif()
endif()
