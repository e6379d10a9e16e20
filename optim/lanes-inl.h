// What the kernels share: the loop over an array, and each dtype as vectors of fp32.
//
// Highway includes this file once for each instruction set, hence the guard that toggles.
#if defined(SPILLWAY_OPTIM_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SPILLWAY_OPTIM_LANES_INL_H_
#undef SPILLWAY_OPTIM_LANES_INL_H_
#else
#define SPILLWAY_OPTIM_LANES_INL_H_
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "spillway/types.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Calls kernel(d, index) on whole vectors, then on vectors of one lane, so that the tail runs the
// same arithmetic as the body. The kernel is a copy so that no store can alias its fields, which
// then stay in registers.
template <typename T, class Kernel>
HWY_INLINE void for_each_vector(size_t elements, const Kernel kernel) {
  const hn::ScalableTag<T> whole;
  const size_t lanes = hn::Lanes(whole);
  size_t i = 0;
  for (; i + lanes <= elements; i += lanes) kernel(whole, i);
  for (; i < elements; ++i) kernel(hn::CappedTag<T, 1>(), i);
}

// In each format below, `d` describes a vector of floats. load and store match load_element and
// store_element of optim/element.h. scale is round_to of a loaded value times a finite factor,
// except that a NaN may come out as another.

struct Fp32 {
  using Stored = float;
  static constexpr DType kDType = DType::kFloat32;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const float* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, float* to) {
    hn::StoreU(value, d, to);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> scale(D d, hn::Vec<D> value, float factor) {
    return hn::Mul(hn::Set(d, factor), value);
  }
};

// Highway's own conversion to bf16 truncates in some versions and rounds in others.
struct Bf16 {
  using Stored = uint16_t;
  static constexpr DType kDType = DType::kBFloat16;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const uint16_t* from) {
    const hn::RebindToUnsigned<D> du;
    const hn::Rebind<uint16_t, D> d16;
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(du, hn::LoadU(d16, from))));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, uint16_t* to) {
    const hn::Rebind<uint16_t, D> d16;
    hn::StoreU(hn::TruncateTo(d16, hn::ShiftRight<16>(round_into_top_half(d, value))), d16, to);
  }
  // A NaN from bf16 has no low bits, so rounding cannot carry out of it.
  template <class D>
  static HWY_INLINE hn::Vec<D> scale(D d, hn::Vec<D> value, float factor) {
    const hn::RebindToUnsigned<D> du;
    const auto rounded = add_half(d, hn::Mul(hn::Set(d, factor), value));
    return hn::BitCast(d, hn::And(rounded, hn::Set(du, 0xffff0000)));
  }

 private:
  template <class D, class DU = hn::RebindToUnsigned<D>>
  static HWY_INLINE hn::Vec<DU> add_half(D /*d*/, hn::Vec<D> value) {
    const DU du;
    const auto bits = hn::BitCast(du, value);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    return hn::Add(hn::Add(bits, hn::Set(du, 0x7fff)), odd);
  }
  template <class D, class DU = hn::RebindToUnsigned<D>>
  static HWY_INLINE hn::Vec<DU> round_into_top_half(D d, hn::Vec<D> value) {
    const DU du;
    return hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), hn::Set(du, 0x7fc00000),
                          add_half(d, value));
  }
};

struct Fp16 {
  using Stored = uint16_t;
  static constexpr DType kDType = DType::kFloat16;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const uint16_t* from) {
    return widen(d, hn::LoadU(hn::Rebind<uint16_t, D>(), from));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, uint16_t* to) {
    hn::StoreU(narrow(d, value), hn::Rebind<uint16_t, D>(), to);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D d, hn::Vec<D> value) {
    return widen(d, narrow(d, value));
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> scale(D d, hn::Vec<D> value, float factor) {
    return round(d, hn::Mul(hn::Set(d, factor), value));
  }

 private:
  // Where the CPU has no conversion, some versions of Highway emulate one that truncates and knows
  // no infinities. There these follow core/float16.h instead. Better targets have lower numbers.
  static constexpr bool kInHardware = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
  static constexpr int32_t kRebias = (127 - 15) << 23;

  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<hn::Rebind<uint16_t, D>> half) {
    if constexpr (kInHardware) {
      return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), half));
    } else {
      const hn::RebindToSigned<D> di;
      const auto bits = hn::PromoteTo(di, half);
      const auto magnitude = hn::And(bits, hn::Set(di, 0x7fff));
      const auto shifted = hn::ShiftLeft<13>(magnitude);
      const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24f));
      auto wide = hn::Add(shifted, hn::Set(di, kRebias));
      wide =
          hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x0400)), hn::BitCast(di, subnormal), wide);
      wide = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7bff)),
                            hn::Or(shifted, hn::Set(di, 0x7f800000)), wide);
      return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
    }
  }

  template <class D, class D16 = hn::Rebind<uint16_t, D>>
  static HWY_INLINE hn::Vec<D16> narrow(D d, hn::Vec<D> value) {
    if constexpr (kInHardware) {
      return hn::BitCast(D16(), hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value));
    } else {
      const hn::RebindToUnsigned<D> du;
      const auto magnitude = hn::Abs(value);
      const auto bits = hn::BitCast(du, magnitude);
      const auto odd = hn::And(hn::ShiftRight<13>(bits), hn::Set(du, 1));
      const auto one_half = hn::Set(d, 0.5f);
      const auto subnormal =
          hn::Sub(hn::BitCast(du, hn::Add(magnitude, one_half)), hn::BitCast(du, one_half));
      const auto is_subnormal = hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14f)));
      const auto overflows = hn::RebindMask(du, hn::Ge(magnitude, hn::Set(d, 0x1p16f)));

      auto half = hn::ShiftRight<13>(hn::Add(hn::Sub(bits, hn::Set(du, kRebias - 0x0fff)), odd));
      half = hn::IfThenElse(is_subnormal, subnormal, half);
      half = hn::IfThenElse(overflows, hn::Set(du, 0x7c00), half);
      half = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), hn::Set(du, 0x7e00), half);
      const auto sign = hn::ShiftRight<16>(hn::Xor(hn::BitCast(du, value), bits));
      return hn::TruncateTo(D16(), hn::Or(half, sign));
    }
  }
};

}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
