#include "optim/adam.h"

#include <cmath>
#include <limits>
#include <type_traits>

#include "optim/split_master.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/adam.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

template <class D>
HWY_INLINE hn::Vec<D> canonical(D d, hn::Vec<D> value) {
  return hn::IfThenElse(hn::IsNaN(value), hn::Set(d, std::numeric_limits<float>::quiet_NaN()),
                        value);
}

// Each of these reads and writes the fp32 master of one dtype of weight.

struct Fp32Master {
  float* weight;

  explicit Fp32Master(const AdamArrays& a) : weight(static_cast<float*>(a.weight)) {}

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
  uint16_t* weight;
  int16_t* remainder;

  explicit Bf16Master(const AdamArrays& a)
      : weight(static_cast<uint16_t*>(a.weight)), remainder(static_cast<int16_t*>(a.master)) {}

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
  template <class D>
  static HWY_INLINE hn::Vec<D> saturate(D d, hn::Vec<D> value) {
    const auto largest = hn::Set(d, kLargestSplitMaster);
    const auto beyond = hn::And(hn::IsFinite(value), hn::Gt(hn::Abs(value), largest));
    return hn::IfThenElse(beyond, hn::CopySignToAbs(largest, value), value);
  }
};

struct Fp16Master {
  uint16_t* weight;
  float* master;

  explicit Fp16Master(const AdamArrays& a)
      : weight(static_cast<uint16_t*>(a.weight)), master(static_cast<float*>(a.master)) {}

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

// The operations of optim/adam_reference.h, in its order. MulAdd would round differently on CPUs
// that fuse it. The options are branches and not template parameters: they always go the same way,
// so they cost less than compiling eight times the code.
template <class Master, class Gradient>
struct Update {
  AdamCoefficients c;
  AdamArrays a;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    const Master master(a);
    auto w = master.load(d, i);
    auto g = Gradient::load(d, static_cast<const typename Gradient::Stored*>(a.gradient) + i);
    if (c.gradient_scale != 1) g = Gradient::round(d, times(d, c.gradient_scale, g));
    if (c.gradient_decay != 0) g = hn::Add(g, times(d, c.gradient_decay, w));

    const auto m =
        hn::Add(times(d, c.beta1, hn::LoadU(d, a.m + i)), times(d, c.one_minus_beta1, g));
    auto v = hn::Add(times(d, c.beta2, hn::LoadU(d, a.v + i)),
                     hn::Mul(times(d, c.one_minus_beta2, g), g));
    hn::StoreU(m, d, a.m + i);
    hn::StoreU(v, d, a.v + i);
    if (a.v_max != nullptr) {
      const auto v_max = hn::LoadU(d, a.v_max + i);
      v = hn::IfThenElse(hn::Gt(v_max, v), v_max, v);  // Max treats NaN differently on each CPU
      hn::StoreU(v, d, a.v_max + i);
    }

    const auto denominator = hn::Add(times(d, c.root_correction, hn::Sqrt(v)), hn::Set(d, c.eps));
    w = hn::Sub(times(d, c.weight_factor, w), hn::Div(times(d, c.step_size, m), denominator));

    // A NaN in any moment reaches the weight, so this one test finds all the rare cases.
    if (HWY_UNLIKELY(!hn::AllTrue(d, hn::Le(hn::Abs(w), hn::Set(d, kLargestSplitMaster))))) {
      for (float* moment : {a.m, a.v, a.v_max}) {
        if (moment != nullptr) hn::StoreU(canonical(d, hn::LoadU(d, moment + i)), d, moment + i);
      }
      w = canonical(d, w);
      if constexpr (std::is_same_v<Master, Bf16Master>) w = Master::saturate(d, w);
    }
    master.store(d, w, i);
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> times(D d, float factor, hn::Vec<D> value) {
    return hn::Mul(hn::Set(d, factor), value);
  }
};

// False if the dtypes are not this kernel's.
template <class Master, class Weight, class Gradient>
HWY_NOINLINE bool try_update(const AdamCoefficients& coefficients, const AdamArrays& arrays) {
  if (arrays.weight_dtype != Weight::kDType || arrays.gradient_dtype != Gradient::kDType)
    return false;
  for_each_vector<float>(arrays.elements, Update<Master, Gradient>{coefficients, arrays});
  return true;
}

bool update_kernel(const AdamCoefficients& c, const AdamArrays& a) {
  return try_update<Bf16Master, Bf16, Bf16>(c, a) || try_update<Bf16Master, Bf16, Fp32>(c, a) ||
         try_update<Fp16Master, Fp16, Fp16>(c, a) || try_update<Fp16Master, Fp16, Fp32>(c, a) ||
         try_update<Fp32Master, Fp32, Fp32>(c, a);
}

struct Forget {
  const uint16_t* before;
  const uint16_t* weight;
  uint16_t* master;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    const auto same = hn::Eq(hn::LoadU(d, before + i), hn::LoadU(d, weight + i));
    hn::StoreU(hn::IfThenElseZero(same, hn::LoadU(d, master + i)), d, master + i);
  }
};

void forget_kernel(const uint16_t* before, const uint16_t* weight, uint16_t* master,
                   size_t elements) {
  for_each_vector<uint16_t>(elements, Forget{before, weight, master});
}

int64_t compiled_target() { return HWY_TARGET; }

}  // namespace
}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spillway::optim {

HWY_EXPORT(update_kernel);
HWY_EXPORT(forget_kernel);
HWY_EXPORT(compiled_target);

AdamCoefficients AdamCoefficients::make(const AdamOptions& options, uint64_t step,
                                        float gradient_scale) {
  const double correction1 = 1 - std::pow(options.beta1, static_cast<double>(step));
  const double correction2 = 1 - std::pow(options.beta2, static_cast<double>(step));
  const bool decoupled = options.decoupled_weight_decay;
  return {
      .gradient_scale = gradient_scale,
      .gradient_decay = decoupled ? 0 : static_cast<float>(options.weight_decay),
      .weight_factor = decoupled ? static_cast<float>(1 - options.lr * options.weight_decay) : 1,
      .beta1 = static_cast<float>(options.beta1),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .step_size = static_cast<float>(options.lr / correction1),
      .root_correction = static_cast<float>(1 / std::sqrt(correction2)),
      .eps = static_cast<float>(options.eps),
  };
}

void adam_update(const AdamCoefficients& coefficients, const AdamArrays& arrays) {
  if (HWY_DYNAMIC_DISPATCH(update_kernel)(coefficients, arrays)) return;
  HWY_ABORT("Adam cannot update %s weights from %s gradients",
            to_string(arrays.weight_dtype).c_str(), to_string(arrays.gradient_dtype).c_str());
}

void forget_changed(const uint16_t* before, const uint16_t* weight, uint16_t* master,
                    size_t elements) {
  HWY_DYNAMIC_DISPATCH(forget_kernel)(before, weight, master, elements);
}

std::string simd_target() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(compiled_target)()); }

}  // namespace spillway::optim
#endif
