// A group of ranks for C++ trainers, as torch.distributed.init_process_group makes one in Python.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace spillway {

// Joins the processes that `torchrun --no-python` has started, over Gloo. It reads RANK,
// WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and throws c10::Error if one is missing or a rank does
// not come.
c10::intrusive_ptr<c10d::ProcessGroup> init_process_group(
    std::chrono::milliseconds timeout = std::chrono::minutes(30));

}  // namespace spillway
