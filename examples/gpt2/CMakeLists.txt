find_package(CLI11 2 CONFIG REQUIRED)

spillway_objects(gpt2 SOURCES finetune.cc
                 LINK spillway_libtorch wide_matmul CLI11::CLI11 nlohmann_json::nlohmann_json)
spillway_program(gpt2_finetune LINK gpt2)
# Apart, because loading CUDA's libraries would count in the other's memory.
if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::cuda)
  spillway_program(gpt2_finetune_cuda LINK gpt2 LibTorch::cuda)
endif()
