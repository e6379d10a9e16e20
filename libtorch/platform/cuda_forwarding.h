// An allocator that passes every call on to another.
//
// CUDAAllocator has some fifty virtual functions, and each release of LibTorch changes a few. So
// the build lists their names from LibTorch's own headers, and their signatures are deduced here.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "cuda_allocator_functions.h"

namespace spillway::libtorch::forwarding {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

// It has the one function whose name is overloaded.
class Base : public CUDAAllocator {
 public:
  explicit Base(CUDAAllocator& allocator) : inner(allocator) {}

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    inner.recordStream(data, stream);
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    inner.recordStream(data, stream);
  }

 protected:
  CUDAAllocator& inner;
};

// NOLINTBEGIN: the arguments are names and qualifiers, and the names are LibTorch's.
#define SPILLWAY_OVERRIDE(name, qualifier)                                          \
  template <typename Next, typename Owner, typename Result, typename... Arguments>  \
  struct Overrides_##name<Next, Result (Owner::*)(Arguments...) qualifier> : Next { \
    using Next::Next;                                                               \
    Result name(Arguments... arguments) qualifier override {                        \
      return this->inner.name(std::forward<Arguments>(arguments)...);               \
    }                                                                               \
  };
#define SPILLWAY_LAYER(name)                   \
  template <typename Next, typename Signature> \
  struct Overrides_##name;                     \
  SPILLWAY_OVERRIDE(name, )                    \
  SPILLWAY_OVERRIDE(name, const)               \
  template <typename Next>                     \
  using Forwards_##name = Overrides_##name<Next, decltype(&CUDAAllocator::name)>;
SPILLWAY_ALLOCATOR_FUNCTIONS(SPILLWAY_LAYER)

template <template <typename> typename... Layers>
struct Stacked {
  using Type = Base;
};
template <template <typename> typename First, template <typename> typename... Rest>
struct Stacked<First, Rest...> {
  using Type = First<typename Stacked<Rest...>::Type>;
};

#define SPILLWAY_LIST(name) Forwards_##name,
using Allocator = Stacked<SPILLWAY_ALLOCATOR_FUNCTIONS(SPILLWAY_LIST) std::type_identity_t>::Type;
// NOLINTEND

}  // namespace spillway::libtorch::forwarding
