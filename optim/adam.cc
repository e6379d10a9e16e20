#include "optim/adam.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "optim/split_master.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/adam.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/masters-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

// The operations of optim/adam_reference.h, in four stages. MulAdd would round differently on CPUs
// that fuse it. The options are branches and not template parameters: they always go the same way,
// and measure no slower.
template <class Master, class Gradient>
class Stages {
 public:
  Stages(const AdamCoefficients& c, const AdamArrays& a)
      : c_(c),
        master_(a.weight, a.master),
        gradient_(static_cast<const typename Gradient::Stored*>(a.gradient)),
        m_(a.m),
        v_(a.v),
        v_max_(a.v_max),
        scaled_(c.scales_gradient()),
        decayed_(c.decays_gradient()) {}

  HWY_INLINE void prefetch(size_t i) const {
    master_.prefetch(i);
    hwy::Prefetch(gradient_ + i);
    hwy::Prefetch(m_ + i);
    hwy::Prefetch(v_ + i);
  }

  template <class D>
  HWY_INLINE void update_moments(D d, size_t i) const {
    auto g = Gradient::load(d, gradient_ + i);
    if (scaled_) g = Gradient::scale(d, g, c_.gradient_scale);
    if (HWY_UNLIKELY(decayed_)) g = hn::Add(g, times(d, c_.gradient_decay, master_.load(d, i)));

    const auto m =
        hn::Add(times(d, c_.beta1, hn::LoadU(d, m_ + i)), times(d, c_.one_minus_beta1, g));
    const auto v = hn::Add(times(d, c_.beta2, hn::LoadU(d, v_ + i)),
                           hn::Mul(times(d, c_.one_minus_beta2, g), g));
    hn::StoreU(m, d, m_ + i);
    hn::StoreU(v, d, v_ + i);
    if (HWY_UNLIKELY(v_max_ != nullptr)) {
      // Not Max, which treats NaN differently on each CPU.
      const auto v_max = hn::LoadU(d, v_max_ + i);
      hn::StoreU(hn::IfThenElse(hn::Gt(v_max, v), v_max, v), d, v_max_ + i);
    }
  }

  template <class D>
  HWY_INLINE hn::Vec<D> denominator(D d, size_t i) const {
    const auto v = hn::LoadU(d, (v_max_ != nullptr ? v_max_ : v_) + i);
    return hn::Add(times(d, c_.root_correction, hn::Sqrt(v)), hn::Set(d, c_.eps));
  }

  template <class D>
  HWY_INLINE hn::Vec<D> step(D d, size_t i, hn::Vec<D> divisor) const {
    return hn::Div(times(d, c_.step_size, hn::LoadU(d, m_ + i)), divisor);
  }

  template <class D>
  HWY_INLINE void update_weight(D d, size_t i, hn::Vec<D> decrease) const {
    auto w = hn::Sub(times(d, c_.weight_factor, master_.load(d, i)), decrease);
    // A NaN in any moment reaches the weight, so this one test finds all the rare cases.
    if (HWY_UNLIKELY(!hn::AllTrue(d, hn::Le(hn::Abs(w), hn::Set(d, kLargestSplitMaster))))) {
      for (float* moment : {m_, v_, v_max_}) {
        if (moment != nullptr) hn::StoreU(canonical(d, hn::LoadU(d, moment + i)), d, moment + i);
      }
      w = canonical(d, w);
      if constexpr (std::is_same_v<Master, Bf16Master>) w = saturate(d, w, kLargestSplitMaster);
    }
    master_.store(d, w, i);
  }

  // The last three stages at once.
  template <class D>
  HWY_INLINE void finish(D d, size_t i) const {
    update_weight(d, i, step(d, i, denominator(d, i)));
  }

 private:
  AdamCoefficients c_;
  Master master_;
  const typename Gradient::Stored* gradient_;
  float* m_;
  float* v_;
  float* v_max_;
  bool scaled_;
  bool decayed_;
};

// One vector's update is a chain of dependent operations too long for a CPU to overlap with the
// next, and run in order it keeps up with only two thirds of what memory delivers. So each turn of
// the main loop runs the four stages on four different vectors. Inlined, g++ would compare floats
// for the options at each turn.
template <class Kernel>
HWY_NOINLINE void run_pipelined(size_t elements, const Kernel stages) {
  constexpr size_t kPrefetchElements = 512;
  const hn::ScalableTag<float> d;
  const size_t lanes = hn::Lanes(d);
  // How far the moments run ahead of the weights.
  const size_t lead = 8 * lanes;

  size_t i = 0;
  if (elements >= lead) {
    for (size_t j = 0; j < lead; j += lanes) stages.update_moments(d, j);
    auto step = stages.step(d, 0, stages.denominator(d, 0));
    auto denominator = stages.denominator(d, lanes);
    for (; i + lead + lanes <= elements; i += lanes) {
      stages.prefetch(std::min(i + kPrefetchElements, elements));
      stages.update_weight(d, i, step);
      step = stages.step(d, i + lanes, denominator);
      denominator = stages.denominator(d, i + 2 * lanes);
      stages.update_moments(d, i + lead);
    }
    for (const size_t end = i + lead; i < end; i += lanes) stages.finish(d, i);
  }
  for (const hn::CappedTag<float, 1> one; i < elements; ++i) {
    stages.update_moments(one, i);
    stages.finish(one, i);
  }
}

// False if the dtypes are not this kernel's.
template <class Master, class Gradient>
bool try_update(const AdamCoefficients& c, const AdamArrays& a) {
  if (a.weight_dtype != Master::kDType || a.gradient_dtype != Gradient::kDType) return false;
  run_pipelined(a.elements, Stages<Master, Gradient>(c, a));
  return true;
}

bool update_kernel(const AdamCoefficients& c, const AdamArrays& a) {
  return try_update<Bf16Master, Bf16>(c, a) || try_update<Bf16Master, Fp32>(c, a) ||
         try_update<Fp16Master, Fp16>(c, a) || try_update<Fp16Master, Fp32>(c, a) ||
         try_update<Fp32Master, Fp32>(c, a);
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
