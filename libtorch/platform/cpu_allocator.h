// Keeps LibTorch's own host memory near what its tensors need.
//
// glibc cannot use a freed aligned block again for one of the same size once small blocks sit
// beside it. Gradients that pass through on their way to the store cause just that, and the heap
// grows to a multiple of the activations.
#pragma once

#include <c10/core/Allocator.h>

namespace spillway::libtorch {

// From now on LibTorch's large CPU tensors come from a PageHeap. It does nothing if the program has
// set an allocator of its own, and one that is set later replaces it.
void install_cpu_allocator();

// Has that allocator call `make_way` before the process grows, with the bytes that have been handed
// out and are not resident yet. If it throws, the allocation fails.
void watch_cpu_allocator(void (*make_way)(size_t coming_bytes));

// After a step. The next one finds the pages of its activations still there, and is spared their
// faults. A limit lets them stay only in room that nothing else has a claim to.
void expect_another_step();
// Gives those pages back.
void trim_cpu_allocator();

// Frees a block so that its pages leave the process, even if it came from malloc.
void release(at::DataPtr memory, size_t bytes);

// Asks the kernel to take those pages out of the process. No value changes.
void page_out(const void* data, size_t bytes);

}  // namespace spillway::libtorch
