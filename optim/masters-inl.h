// What the update kernels share: master weights of each dtype as vectors of fp32.
//
// Highway includes this file once for each instruction set, hence the guard that toggles.
#if defined(SPILLWAY_OPTIM_MASTERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SPILLWAY_OPTIM_MASTERS_INL_H_
#undef SPILLWAY_OPTIM_MASTERS_INL_H_
#else
#define SPILLWAY_OPTIM_MASTERS_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <limits>

#include "optim/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {

template <class D>
HWY_INLINE hn::Vec<D> canonical(D d, hn::Vec<D> value) {
  return hn::IfThenElse(hn::IsNaN(value), hn::Set(d, std::numeric_limits<float>::quiet_NaN()),
                        value);
}

// Brings finite values within `limit`.
template <class D>
HWY_INLINE hn::Vec<D> saturate(D d, hn::Vec<D> value, float limit) {
  const auto largest = hn::Set(d, limit);
  const auto beyond = hn::And(hn::IsFinite(value), hn::Gt(hn::Abs(value), largest));
  return hn::IfThenElse(beyond, hn::CopySignToAbs(largest, value), value);
}

template <class D>
HWY_INLINE hn::Vec<D> times(D d, float factor, hn::Vec<D> value) {
  return hn::Mul(hn::Set(d, factor), value);
}

// Each of these reads and writes the fp32 master of one dtype of weight.

struct Fp32Master {
  static constexpr DType kDType = DType::kFloat32;
  float* weight;

  Fp32Master(void* weights, void* /*masters*/) : weight(static_cast<float*>(weights)) {}

  HWY_INLINE void prefetch(size_t i) const { hwy::Prefetch(weight + i); }
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, size_t i) const {
    return hn::LoadU(d, weight + i);
  }
  template <class D>
  HWY_INLINE void store(D d, hn::Vec<D> value, size_t i) const {
    hn::StoreU(value, d, weight + i);
  }
};

// See optim/split_master.h. `store` leaves the guards to its caller.
struct Bf16Master {
  static constexpr DType kDType = DType::kBFloat16;
  uint16_t* weight;
  int16_t* remainder;

  Bf16Master(void* weights, void* masters)
      : weight(static_cast<uint16_t*>(weights)), remainder(static_cast<int16_t*>(masters)) {}

  HWY_INLINE void prefetch(size_t i) const {
    hwy::Prefetch(weight + i);
    hwy::Prefetch(remainder + i);
  }
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, size_t i) const {
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    const auto top = hn::BitCast(du, Bf16::load(d, weight + i));
    const auto bottom = hn::PromoteTo(di, hn::LoadU(hn::Rebind<int16_t, D>(), remainder + i));
    return hn::BitCast(d, hn::Add(top, hn::BitCast(du, bottom)));
  }
  template <class D>
  HWY_INLINE void store(D /*d*/, hn::Vec<D> value, size_t i) const {
    const hn::RebindToUnsigned<D> du;
    const hn::Rebind<uint16_t, D> du16;
    const hn::Rebind<int16_t, D> di16;
    const auto bits = hn::BitCast(du, value);
    const auto top = hn::ShiftRight<16>(hn::Add(bits, hn::Set(du, 0x8000)));
    hn::StoreU(hn::TruncateTo(du16, top), du16, weight + i);
    hn::StoreU(hn::BitCast(di16, hn::TruncateTo(du16, bits)), di16, remainder + i);
  }
};

// A bf16 weight with one more byte, which each rule rounds at random in its own way.
struct ShortMaster {
  static constexpr DType kDType = DType::kBFloat16;
  uint16_t* weight;
  int8_t* remainder;

  ShortMaster(void* weights, void* masters)
      : weight(static_cast<uint16_t*>(weights)), remainder(static_cast<int8_t*>(masters)) {}

  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, size_t i) const {
    const hn::RebindToSigned<D> di;
    const auto top = hn::BitCast(di, Bf16::load(d, weight + i));
    const auto bottom = hn::PromoteTo(di, hn::LoadU(hn::Rebind<int8_t, D>(), remainder + i));
    return hn::BitCast(d, hn::Add(top, hn::ShiftLeft<8>(bottom)));
  }
};

struct Fp16Master {
  static constexpr DType kDType = DType::kFloat16;
  uint16_t* weight;
  float* master;

  Fp16Master(void* weights, void* masters)
      : weight(static_cast<uint16_t*>(weights)), master(static_cast<float*>(masters)) {}

  HWY_INLINE void prefetch(size_t i) const {
    hwy::Prefetch(weight + i);
    hwy::Prefetch(master + i);
  }
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, size_t i) const {
    const hn::RebindToUnsigned<D> du;
    const auto shown = Fp16::load(d, weight + i);
    const auto kept = hn::LoadU(d, master + i);
    const auto agree = hn::Eq(hn::BitCast(du, Fp16::round(d, kept)), hn::BitCast(du, shown));
    return hn::IfThenElse(hn::RebindMask(d, agree), kept, shown);
  }
  template <class D>
  HWY_INLINE void store(D d, hn::Vec<D> value, size_t i) const {
    hn::StoreU(value, d, master + i);
    Fp16::store(d, value, weight + i);
  }
};

}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
