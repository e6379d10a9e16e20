// Usable bf16 training on CPUs without bf16 instructions. This is no part of Spillway.
//
// On such a CPU LibTorch multiplies bf16 matrices ten to a hundred times slower than fp32 ones,
// which would hide everything that an example or a benchmark is meant to show.
#pragma once

namespace wide_matmul {

// From now on, bf16 `mm`, `addmm` and attention on the CPU compute in fp32 and round their results
// once. A product needs 12 MiB of scratch for each calling thread, whatever its size, and attention
// needs an fp32 copy of its arguments. Call it before other threads use LibTorch.
void enable();

// Calls `enable` unless LibTorch has a fast bf16 product for this CPU, and returns whether it did.
// Python reaches it as `torch.ops.wide_matmul.enable_if_faster`, after `torch.ops.load_library`.
bool enable_if_faster();

}  // namespace wide_matmul
