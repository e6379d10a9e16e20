#include "optim/bounds.h"

#include <type_traits>

#include "optim/compact_reference.h"
#include "optim/sgd.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/bounds.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/masters-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

// Each function below takes an interval as its two ends, and leaves those of its result in them.

template <class D, class V>
HWY_INLINE hn::Mask<D> is_negative(D d, V value) {
  return hn::Lt(value, hn::Zero(d));
}

template <class V>
HWY_INLINE void add(V addend, V& low, V& high) {
  low = hn::Add(addend, low);
  high = hn::Add(addend, high);
}

template <class D, class V>
HWY_INLINE void multiply(D d, float factor, V& low, V& high) {
  const V first = times(d, factor, low);
  const V second = times(d, factor, high);
  low = factor < 0 ? second : first;
  high = factor < 0 ? first : second;
}

// By any factor from `least` to `most`. Unless the two ends are equal, those are not negative.
template <class D, class V>
HWY_INLINE void multiply(D d, float least, float most, V& low, V& high) {
  const V small = hn::Set(d, least);
  const V large = hn::Set(d, most);
  low = hn::Mul(hn::IfThenElse(is_negative(d, low), large, small), low);
  high = hn::Mul(hn::IfThenElse(is_negative(d, high), small, large), high);
}

template <class Gradient, class D, class V>
HWY_INLINE void scale_gradient(D d, V gradient, float least, float most, V& low, V& high) {
  const V small = Gradient::scale(d, gradient, least);
  const V large = Gradient::scale(d, gradient, most);
  low = hn::IfThenElse(is_negative(d, gradient), large, small);
  high = hn::IfThenElse(is_negative(d, gradient), small, large);
}

// The operations of optim/adam_reference.h and optim/compact_reference.h.
struct AdamBounds {
  AdamCoefficients least;
  AdamCoefficients most;
  bool compact;
  StatePointers state;

  template <class D, class V>
  static HWY_INLINE V expand(D d, V code) {
    const hn::RebindToUnsigned<D> du;
    const auto doubled = hn::ShiftLeft<1>(hn::BitCast(du, code));
    return hn::Max(code, hn::BitCast(d, hn::Sub(doubled, hn::Set(du, reference::kBitsOfTwo))));
  }

  // The old moments, each times its beta.
  template <class D, class V>
  HWY_INLINE void decay_moments(D d, size_t i, V& m, V& v) const {
    if (!compact) {
      m = times(d, least.beta1, hn::LoadU(d, static_cast<const float*>(state[0]) + i));
      v = times(d, least.beta2, hn::LoadU(d, static_cast<const float*>(state[1]) + i));
      return;
    }
    const hn::RebindToSigned<D> di;
    const auto codes = hn::PromoteTo(
        di, hn::LoadU(hn::Rebind<int16_t, D>(), static_cast<const int16_t*>(state[0]) + i));
    const Scales& scales = static_cast<const Scales*>(state[1])[i / kGroupElements];
    const V code = hn::ConvertTo(d, hn::ShiftRight<8>(codes));
    const V root =
        times(d, scales.root, expand(d, hn::ConvertTo(d, hn::And(codes, hn::Set(di, 0xff)))));
    m = times(d, least.beta1, times(d, scales.m, hn::CopySign(expand(d, hn::Abs(code)), code)));
    v = hn::Mul(times(d, least.beta2, root), root);
  }

  template <class D, class V>
  HWY_INLINE V divisor(D d, size_t i, V decayed_v, V gradient) const {
    V v = hn::Add(decayed_v, hn::Mul(times(d, least.one_minus_beta2, gradient), gradient));
    if (state[2] != nullptr) {
      const V v_max = hn::LoadU(d, static_cast<const float*>(state[2]) + i);
      v = hn::IfThenElse(hn::Gt(v_max, v), v_max, v);
    }
    return hn::Add(times(d, least.root_correction, hn::Sqrt(v)), hn::Set(d, least.eps));
  }

  // Turns the ends of the scaled gradient into those of the new master, and says where they hold.
  template <class D, class V>
  HWY_INLINE hn::Mask<D> operator()(D d, size_t i, V w, V& low, V& high) const {
    if (least.decays_gradient()) add(times(d, least.gradient_decay, w), low, high);
    V m = hn::Zero(d);
    V v = hn::Zero(d);
    decay_moments(d, i, m, v);

    const V nearest = hn::IfThenElse(is_negative(d, high), high, hn::ZeroIfNegative(low));
    const V furthest = hn::IfThenElse(hn::Gt(hn::Abs(low), hn::Abs(high)), low, high);
    const V small = divisor(d, i, v, nearest);
    const V large = divisor(d, i, v, furthest);

    multiply(d, least.one_minus_beta1, low, high);
    add(m, low, high);
    multiply(d, least.step_size, most.step_size, low, high);
    const V least_step = hn::Div(low, hn::IfThenElse(is_negative(d, low), small, large));
    const V most_step = hn::Div(high, hn::IfThenElse(is_negative(d, high), large, small));

    // The greater learning rate decays the weight more.
    low = high = w;
    multiply(d, most.weight_factor, least.weight_factor, low, high);
    low = hn::Sub(low, most_step);
    high = hn::Sub(high, least_step);
    return hn::And(hn::Gt(small, hn::Zero(d)), hn::IsFinite(large));
  }
};

// The operations of optim/sgd_reference.h.
struct SgdBounds {
  SgdCoefficients least;
  SgdCoefficients most;
  const float* momentum;

  template <class D, class V>
  HWY_INLINE hn::Mask<D> operator()(D d, size_t i, V w, V& low, V& high) const {
    if (least.weight_decay != 0) add(times(d, least.weight_decay, w), low, high);
    if (momentum != nullptr) {
      V new_low = low;
      V new_high = high;
      if (!least.starts_momentum) {
        multiply(d, least.one_minus_dampening, new_low, new_high);
        add(times(d, least.momentum, hn::LoadU(d, momentum + i)), new_low, new_high);
      }
      low = least.nesterov ? hn::Add(low, times(d, least.momentum, new_low)) : new_low;
      high = least.nesterov ? hn::Add(high, times(d, least.momentum, new_high)) : new_high;
    }
    multiply(d, least.lr, most.lr, low, high);
    const V least_step = low;
    low = hn::Sub(w, high);
    high = hn::Sub(w, least_step);
    return hn::IsFinite(w);
  }
};

// The weight that shows a master of moderate size. A compact master is first made larger by a
// random number of its last places, which is the most that it can be if `outermost`.
template <class Master, class D, class V>
HWY_INLINE V shown(D d, V master, bool outermost) {
  if constexpr (Master::kDType == DType::kBFloat16) {
    const hn::RebindToUnsigned<D> du;
    const uint32_t noise = std::is_same_v<Master, ShortMaster> && outermost ? 0xff : 0;
    const auto bits = hn::Add(hn::BitCast(du, master), hn::Set(du, 0x8000 + noise));
    return hn::BitCast(d, hn::And(bits, hn::Set(du, 0xffff0000)));
  } else if constexpr (Master::kDType == DType::kFloat16) {
    return Fp16::round(d, master);
  } else {
    return master;
  }
}

template <class Master, class Weight, class Gradient, class Bounds>
struct Judge {
  Bounds bounds;
  Master master;
  const typename Gradient::Stored* gradient;
  uint8_t* verdicts;
  typename Weight::Stored* weights;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    const hn::RebindToUnsigned<D> du;
    const hn::Rebind<uint8_t, D> du8;
    const auto w = master.load(d, i);
    auto low = w;
    auto high = w;
    scale_gradient<Gradient>(d, Gradient::load(d, gradient + i), bounds.least.gradient_scale,
                             bounds.most.gradient_scale, low, high);
    const auto bounded = bounds(d, i, w, low, high);

    const auto negative = is_negative(d, high);
    const auto inner = hn::IfThenElse(negative, high, low);
    const auto outer = hn::IfThenElse(negative, low, high);
    const auto moderate =
        hn::And(hn::Or(negative, hn::Gt(low, hn::Zero(d))),
                hn::Le(hn::Abs(outer), hn::Set(d, reference::kLargestShortMaster)));
    const auto weight = shown<Master>(d, inner, /*outermost=*/false);
    const auto decided = hn::And(hn::And(bounded, moderate),
                                 hn::Eq(weight, shown<Master>(d, outer, /*outermost=*/true)));
    const auto same =
        hn::Eq(hn::BitCast(du, weight), hn::BitCast(du, Weight::load(d, master.weight + i)));
    const auto verdict = hn::IfThenElse(
        hn::RebindMask(du, decided),
        hn::IfThenZeroElse(same, hn::Set(du, static_cast<uint32_t>(Verdict::kChanged))),
        hn::Set(du, static_cast<uint32_t>(Verdict::kUndecided)));
    hn::StoreU(hn::TruncateTo(du8, verdict), du8, verdicts + i);
    Weight::store(d, weight, weights + i);
  }
};

// A vector lies within one group of compact state.
template <class Kernel>
HWY_NOINLINE void run(size_t elements, const Kernel kernel) {
  const hn::CappedTag<float, kGroupElements> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= elements; i += hn::Lanes(d)) kernel(d, i);
  for (; i < elements; ++i) kernel(hn::CappedTag<float, 1>(), i);
}

template <class Master, class Weight, class Bounds>
void judge_as(const Bounds& bounds, const UpdateArrays& a, Verdict* verdicts, void* weights) {
  const auto with_gradient = [&]<class Gradient>(Gradient /*format*/) {
    run(a.elements,
        Judge<Master, Weight, Gradient, Bounds>{
            bounds, Master(a.weight, a.master),
            static_cast<const typename Gradient::Stored*>(a.gradient),
            reinterpret_cast<uint8_t*>(verdicts), static_cast<typename Weight::Stored*>(weights)});
  };
  a.gradient_dtype == Weight::kDType ? with_gradient(Weight()) : with_gradient(Fp32());
}

template <class Bounds>
void judge_with(const Bounds& bounds, bool compact, const UpdateArrays& a, Verdict* verdicts,
                void* weights) {
  if (a.weight_dtype == DType::kFloat32)
    return judge_as<Fp32Master, Fp32>(bounds, a, verdicts, weights);
  if (a.weight_dtype == DType::kFloat16)
    return judge_as<Fp16Master, Fp16>(bounds, a, verdicts, weights);
  compact ? judge_as<ShortMaster, Bf16>(bounds, a, verdicts, weights)
          : judge_as<Bf16Master, Bf16>(bounds, a, verdicts, weights);
}

void judge_kernel(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& a,
                  Verdict* verdicts, void* weights) {
  const bool compact = rule.format == StateFormat::kCompact;
  const auto adam = [](const UpdateInputs& in) {
    return AdamCoefficients::make(std::get<AdamOptions>(in.options), in.step, in.gradient_scale);
  };
  switch (rule.kind) {
    case RuleKind::kAdam:
      return judge_with(AdamBounds{adam(guess.low), adam(guess.high), compact, a.state}, compact, a,
                        verdicts, weights);
    case RuleKind::kSgd:
      return judge_with(
          SgdBounds{SgdCoefficients::make(guess.low), SgdCoefficients::make(guess.high),
                    static_cast<const float*>(a.state[0])},
          compact, a, verdicts, weights);
  }
}

}  // namespace
}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spillway::optim {

HWY_EXPORT(judge_kernel);

double learning_rate_of(const RuleOptions& options) {
  return std::visit([](const auto& own) { return own.lr; }, options);
}

RuleOptions with_learning_rate(RuleOptions options, double lr) {
  std::visit([lr](auto& own) { own.lr = lr; }, options);
  return options;
}

// A coefficient is a monotonic function of the learning rate, so it lies between those of the ends.
bool UpdateGuess::covers(const UpdateInputs& inputs) const {
  const double lr = learning_rate_of(inputs.options);
  return inputs.step == low.step && inputs.seed == low.seed &&
         inputs.has_optional_array == low.has_optional_array &&
         inputs.options == with_learning_rate(low.options, lr) &&
         low.gradient_scale <= inputs.gradient_scale &&
         inputs.gradient_scale <= high.gradient_scale && learning_rate_of(low.options) <= lr &&
         lr <= learning_rate_of(high.options);
}

void judge_update(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& arrays,
                  Verdict* verdicts, void* weights) {
  HWY_DYNAMIC_DISPATCH(judge_kernel)(rule, guess, arrays, verdicts, weights);
}

}  // namespace spillway::optim
#endif
