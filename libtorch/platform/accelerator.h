// What needs LibTorch's CUDA libraries. The implementation is chosen by which file is linked.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace spillway::libtorch {

inline constexpr uint64_t kBeyondAnyCard = uint64_t{1} << 44;

// What shares the cards with LibTorch's allocator.
struct Neighbour {
  // Frees memory if the card is short of that much. Returns how many bytes it freed.
  uint64_t (*make_way)(c10::DeviceIndex, uint64_t coming_bytes);
  // What to add to the error of an allocation that fails all the same.
  std::string (*explain)(c10::DeviceIndex);
};

// From now on LibTorch's allocator asks the neighbour before it takes more of a card, and again
// before it fails. It is called once.
void watch_allocator(Neighbour neighbour);

// Whether the calling thread's current stream is capturing a graph.
bool is_capturing();

}  // namespace spillway::libtorch
