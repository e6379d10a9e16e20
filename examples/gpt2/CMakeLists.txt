find_package(CLI11 2 CONFIG REQUIRED)

spillway_program(gpt2_finetune SOURCES finetune.cc
                 LINK spillway_libtorch wide_matmul CLI11::CLI11 nlohmann_json::nlohmann_json)
