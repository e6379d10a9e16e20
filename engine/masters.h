// The fp32 masters of 16-bit weights, and what becomes of them when a caller writes the weights.
//
// An element keeps its master if it has the same value at the next step, whatever it has held in
// between. An fp16 master is stored whole, so the kernel sees whether it still rounds to its
// weight. A bf16 master is the weight and a remainder, so the weights that a write replaces are
// kept until that step, a block at a time, in `Tensor::replaced`.
#pragma once

#include "engine/core.h"

namespace spillway::engine {

// Before those weights are written. If it fails, they may not be.
absl::Status keep_replaced(Core& core, Tensor& tensor, Segment range)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
// Afterwards. It frees the blocks whose weights are as they were, and settles those for which the
// drive has no room.
void drop_unchanged(Core& core, Tensor& tensor, Segment range)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
// Clears the remainders of the weights that have changed, in all blocks that the range touches.
absl::Status settle_masters(Core& core, Tensor& tensor, Segment range)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// Gives the stored form of those masters, as `settle_masters` would leave it, and changes nothing.
absl::Status stream_masters(Core& core, Tensor& tensor, Segment range,
                            absl::FunctionRef<void(std::span<const std::byte>)> take)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

enum class MastersAsOf { kNow, kLastStep };
absl::Status read_masters(Core& core, Tensor& tensor, Segment range, MastersAsOf moment,
                          float* masters);
absl::Status write_masters(Core& core, Tensor& tensor, Segment range, const float* masters);

}  // namespace spillway::engine
