// What depends on the kind of accelerator. The implementation is chosen by which file is linked.
#pragma once

#include <c10/core/Device.h>

namespace spillway::libtorch {

// LibTorch's name for what the engine's device is.
c10::DeviceType accelerator_type();

// Has LibTorch's allocator call `make_way` whenever it is about to take more of a card.
// It is called once.
void watch_allocator(void (*make_way)(c10::DeviceIndex));

}  // namespace spillway::libtorch
