#include "optim/gradient.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/sizes.h"
#include "optim/element.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/gradient.cc"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "optim/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

// Element i of a block goes to partial sum i % kPartialSums, whatever the width of a vector.
constexpr size_t kPartialSums = 32;

template <class Format, class D>
HWY_INLINE hn::Vec<D> add_square(D d, hn::Vec<D> sum, const typename Format::Stored* from) {
  const auto value = Format::load(d, from);
  return hn::Add(sum, hn::Mul(value, value));
}

template <class Format>
float squares_in_float(const typename Format::Stored* block) {
  // Four vectors at a time hide the latency of the additions.
  const hn::CappedTag<float, kPartialSums / 4> d;
  const size_t lanes = hn::Lanes(d);
  std::array<float, kPartialSums> sums;
  for (size_t first = 0; first < kPartialSums; first += 4 * lanes) {
    auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    for (size_t i = first; i < kSumBlockElements; i += kPartialSums) {
      sum0 = add_square<Format>(d, sum0, block + i);
      sum1 = add_square<Format>(d, sum1, block + i + lanes);
      sum2 = add_square<Format>(d, sum2, block + i + 2 * lanes);
      sum3 = add_square<Format>(d, sum3, block + i + 3 * lanes);
    }
    hn::StoreU(sum0, d, &sums[first]);
    hn::StoreU(sum1, d, &sums[first + lanes]);
    hn::StoreU(sum2, d, &sums[first + 2 * lanes]);
    hn::StoreU(sum3, d, &sums[first + 3 * lanes]);
  }
  for (size_t half = kPartialSums / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

template <class Format>
double squares_of_block(const typename Format::Stored* block) {
  const float quick = squares_in_float<Format>(block);
  if (HWY_LIKELY(!std::isinf(quick))) return quick;
  // The values may all be finite, and then their squares fit a double.
  double sum = 0;
  for (size_t i = 0; i < kSumBlockElements; ++i) {
    const double value = load_element(Format::kDType, block, i);
    sum += value * value;
  }
  return sum;
}

// An ordinary store would first read each line of the target from memory.
void stream_block(void* to, const void* from, size_t bytes) {
  const hn::CappedTag<uint32_t, 16> d;
  auto* const target = static_cast<uint32_t*>(to);
  const auto* const source = static_cast<const uint32_t*>(from);
  for (size_t i = 0; i < bytes / sizeof(uint32_t); i += hn::Lanes(d)) {
    hn::Stream(hn::LoadU(d, source + i), d, target + i);
  }
}

// Each try_ function returns false if the dtypes are not its own.

// `copy` is null, or starts a cache line.
template <class Format>
bool try_square_blocks(double* sums, void* copy, ConstValues values, size_t elements) {
  if (values.dtype != Format::kDType) return false;
  using Stored = typename Format::Stored;
  const auto* const source = static_cast<const Stored*>(values.data);
  auto* const target = static_cast<Stored*>(copy);
  size_t at = 0;
  for (; at + kSumBlockElements <= elements; at += kSumBlockElements) {
    if (target != nullptr)
      stream_block(target + at, source + at, kSumBlockElements * sizeof(Stored));
    *sums++ = squares_of_block<Format>(source + at);
  }
  if (at < elements) {
    std::array<Stored, kSumBlockElements> padded{};
    std::copy_n(source + at, elements - at, padded.begin());
    if (target != nullptr) std::copy_n(padded.begin(), elements - at, target + at);
    *sums = squares_of_block<Format>(padded.data());
  }
  if (target != nullptr) hwy::FlushStream();
  return true;
}

template <class Target, class Source>
struct Convert {
  typename Target::Stored* target;
  const typename Source::Stored* source;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    Target::store(d, Source::load(d, source + i), target + i);
  }
};

template <class Target, class Source>
struct Accumulate {
  typename Target::Stored* target;
  const typename Source::Stored* source;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    Target::store(d, hn::Add(Target::load(d, target + i), Source::load(d, source + i)), target + i);
  }
};

template <template <class, class> class Kernel, class Target, class Source>
bool try_pair(Values target, ConstValues source, size_t elements) {
  if (target.dtype != Target::kDType || source.dtype != Source::kDType) return false;
  const Kernel<Target, Source> kernel{static_cast<typename Target::Stored*>(target.data),
                                      static_cast<const typename Source::Stored*>(source.data)};
  for_each_vector<float>(elements, kernel);
  return true;
}

template <class Format>
struct Scale {
  typename Format::Stored* values;
  float factor;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    Format::store(d, hn::Mul(Format::load(d, values + i), hn::Set(d, factor)), values + i);
  }
};

template <class Format>
bool try_scale(Values values, float factor, size_t elements) {
  if (values.dtype != Format::kDType) return false;
  for_each_vector<float>(elements,
                         Scale<Format>{static_cast<typename Format::Stored*>(values.data), factor});
  return true;
}

bool square_blocks_kernel(double* sums, void* copy, ConstValues values, size_t n) {
  return try_square_blocks<Fp32>(sums, copy, values, n) ||
         try_square_blocks<Bf16>(sums, copy, values, n) ||
         try_square_blocks<Fp16>(sums, copy, values, n);
}

bool convert_kernel(Values target, ConstValues source, size_t n) {
  return try_pair<Convert, Fp32, Bf16>(target, source, n) ||
         try_pair<Convert, Fp32, Fp16>(target, source, n) ||
         try_pair<Convert, Bf16, Fp32>(target, source, n) ||
         try_pair<Convert, Fp16, Fp32>(target, source, n);
}

bool accumulate_kernel(Values target, ConstValues source, size_t n) {
  return try_pair<Accumulate, Fp32, Fp32>(target, source, n) ||
         try_pair<Accumulate, Fp32, Bf16>(target, source, n) ||
         try_pair<Accumulate, Fp32, Fp16>(target, source, n) ||
         try_pair<Accumulate, Bf16, Bf16>(target, source, n) ||
         try_pair<Accumulate, Fp16, Fp16>(target, source, n);
}

bool scale_kernel(Values values, float factor, size_t n) {
  return try_scale<Fp32>(values, factor, n) || try_scale<Bf16>(values, factor, n) ||
         try_scale<Fp16>(values, factor, n);
}

}  // namespace
}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spillway::optim {

HWY_EXPORT(square_blocks_kernel);
HWY_EXPORT(convert_kernel);
HWY_EXPORT(accumulate_kernel);
HWY_EXPORT(scale_kernel);

double add_squares(double sum, ConstValues values, size_t elements) {
  std::array<double, 32> sums{};
  const auto* const bytes = static_cast<const std::byte*>(values.data);
  for (size_t at = 0; at < elements; at += sums.size() * kSumBlockElements) {
    const size_t count = std::min(elements - at, sums.size() * kSumBlockElements);
    square_blocks(sums.data(), {values.dtype, bytes + at * size_of(values.dtype)}, count);
    sum = std::accumulate(sums.begin(), sums.begin() + divide_up(count, kSumBlockElements), sum);
  }
  return sum;
}

void square_blocks(double* sums, ConstValues values, size_t elements, void* copy) {
  constexpr size_t kLineBytes = 64;
  if (reinterpret_cast<uintptr_t>(copy) % kLineBytes != 0) {
    convert({values.dtype, std::exchange(copy, nullptr)}, values, elements);
  }
  if (HWY_DYNAMIC_DISPATCH(square_blocks_kernel)(sums, copy, values, elements)) return;
  HWY_ABORT("cannot square %s values", to_string(values.dtype).c_str());
}

void convert(Values target, ConstValues source, size_t elements) {
  if (target.dtype == source.dtype) {
    if (elements > 0) std::memmove(target.data, source.data, elements * size_of(source.dtype));
    return;
  }
  if (HWY_DYNAMIC_DISPATCH(convert_kernel)(target, source, elements)) return;
  HWY_ABORT("cannot convert %s values to %s", to_string(source.dtype).c_str(),
            to_string(target.dtype).c_str());
}

void accumulate(Values target, ConstValues source, size_t elements) {
  if (HWY_DYNAMIC_DISPATCH(accumulate_kernel)(target, source, elements)) return;
  HWY_ABORT("cannot add %s values to %s ones", to_string(source.dtype).c_str(),
            to_string(target.dtype).c_str());
}

void scale(Values values, float factor, size_t elements) {
  if (HWY_DYNAMIC_DISPATCH(scale_kernel)(values, factor, elements)) return;
  HWY_ABORT("cannot scale %s values", to_string(values.dtype).c_str());
}

}  // namespace spillway::optim
#endif
