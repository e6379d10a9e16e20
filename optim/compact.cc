#include "optim/compact.h"

#include <type_traits>

#include "optim/compact_reference.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/compact.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/masters-inl.h"
#include "optim/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR

bool compact_kernel(const AdamCoefficients& c, const CompactArrays& a) {
  reference::compact_update(c, a);
  return true;
}

#else

using reference::kBitsOfTwo;
using reference::kFractionBits;

// The update makes three passes over a block, which stays in the first-level cache. Each is short
// enough for a CPU to overlap one pair of vectors with the next. The block keeps pairs as they were
// dealt.
constexpr size_t kBlockGroups = 16;
constexpr size_t kBlockElements = kBlockGroups * kGroupElements;

struct Block {
  size_t first_group = 0;
  size_t groups = 0;
  HWY_ALIGN_MAX float m[kBlockElements];
  HWY_ALIGN_MAX float v[kBlockElements];
  HWY_ALIGN_MAX float root[kBlockElements];
  // The bits of the largest magnitudes in each lane of each group, among which a NaN ranks above
  // all numbers. `fold` then leaves those of each group at the front.
  HWY_ALIGN_MAX uint32_t largest_m[kBlockGroups * hn::MaxLanes(kD)]{};
  HWY_ALIGN_MAX uint32_t largest_v[kBlockGroups * hn::MaxLanes(kD)]{};
  uint32_t random[kBlockGroups];
};

// It halves all groups at once, which takes a third of the work of reducing each one's vector.
HWY_INLINE void fold(uint32_t* largest) {
  const size_t lanes = hn::Lanes(kBits);
  for (size_t left = kBlockGroups * lanes / 2; left >= kBlockGroups; left /= 2) {
    for (size_t i = 0; i < left; i += lanes) {
      const Bits low = hn::Load(kBits, largest + 2 * i);
      const Bits high = hn::Load(kBits, largest + 2 * i + lanes);
      hn::Store(hn::Max(hn::ConcatEven(kBits, high, low), hn::ConcatOdd(kBits, high, low)), kBits,
                largest + i);
    }
  }
}

// reference::Scaling, for each group of a block.
struct Scalings {
  HWY_INLINE void set(size_t group, Floats largest, float largest_code) {
    const auto matters = hn::Gt(largest, hn::Set(kD, reference::kNegligible));
    const Floats code = hn::Set(kD, largest_code);
    hn::Store(hn::IfThenElseZero(matters, hn::Div(largest, code)), kD, scale + group);
    hn::Store(hn::IfThenElseZero(matters, hn::Div(code, largest)), kD, inverse + group);
  }

  HWY_ALIGN_MAX float scale[kBlockGroups];
  HWY_ALIGN_MAX float inverse[kBlockGroups];
};

// One field of the elements' random bits. Flipping commutes with taking it out, so each vector
// costs one instruction.
template <class Order, int Lowest, int Width>
struct Random {
  static constexpr uint32_t kMask = (1 << Width) - 1;
  static constexpr auto kFlips = [] {
    std::array<uint32_t, kGroupElements> flips{};
    for (size_t i = 0; i < flips.size(); ++i) {
      flips[i] = reference::kFlips[Order::element(i, kGroupElements)] >> Lowest & kMask;
    }
    return flips;
  }();

  static HWY_INLINE Bits of_group(uint32_t bits) {
    return hn::And(hn::ShiftRight<Lowest>(hn::Set(kBits, bits)), hn::Set(kBits, kMask));
  }
  static HWY_INLINE Bits of_elements(Bits of_group, size_t first, size_t half) {
    return hn::Xor(of_group, hn::LoadU(kBits, &kFlips[Order::place(first, half, kGroupElements)]));
  }
};

// These two are the curve from 2 on.
HWY_INLINE Floats expand(Floats code) {
  return float_of(hn::Sub(hn::ShiftLeft<1>(bits_of(code)), hn::Set(kBits, kBitsOfTwo)));
}
HWY_INLINE Floats compress(Floats magnitude) {
  return float_of(hn::Add(hn::ShiftRight<1>(bits_of(magnitude)), hn::Set(kBits, kBitsOfTwo / 2)));
}
// The code is in the eight bits above the fraction.
HWY_INLINE Bits round_code(Floats code, Bits random) {
  return hn::Add(bits_of(hn::Add(code, hn::Set(kD, reference::kFixedPoint))), random);
}

// A ShortMaster, a pair of vectors at a time.
struct PairedShortMaster {
  static constexpr DType kDType = DType::kBFloat16;
  uint16_t* weight;
  uint8_t* remainder;

  PairedShortMaster(void* weights, void* masters)
      : weight(static_cast<uint16_t*>(weights)), remainder(static_cast<uint8_t*>(masters)) {}

  HWY_INLINE void prefetch(size_t i) const {
    hwy::Prefetch(weight + i);
    hwy::Prefetch(remainder + i);
  }
  template <class Order>
  HWY_INLINE Floats load(size_t i, size_t half) const {
    const hn::RebindToSigned<decltype(kWords)> d16;
    const hn::Rebind<int8_t, decltype(kWords)> d8;
    const auto bytes = hn::PromoteTo(d16, hn::LoadU(d8, reinterpret_cast<int8_t*>(remainder + i)));
    const auto bottom = hn::BitCast(kInts, Order::deal(hn::BitCast(kWords, bytes), half));
    return float_of(hn::Add(Order::deal(hn::LoadU(kWords, weight + i), half),
                            hn::BitCast(kBits, hn::ShiftRight<8>(bottom))));
  }
  template <class Order>
  HWY_INLINE void store(Bits first, Bits second, size_t i) const {
    const hn::RebindToSigned<decltype(kWords)> d16;
    const hn::Rebind<uint8_t, decltype(kWords)> d8;
    const Words top = Order::gather(first, second);
    const Words bottom = Order::gather(hn::ShiftLeft<16>(first), hn::ShiftLeft<16>(second));
    hn::StoreU(hn::Add(top, hn::ShiftRight<15>(bottom)), kWords, weight + i);
    hn::StoreU(hn::DemoteTo(d8, hn::BitCast(d16, hn::ShiftRight<8>(bottom))), d8, remainder + i);
  }
};

// These two load a half of the pair that starts at `i`.
template <class Order, class Master>
HWY_INLINE Floats load_master(const Master& master, size_t i, size_t half) {
  if constexpr (std::is_same_v<Master, PairedShortMaster>) {
    return master.template load<Order>(i, half);
  } else {
    return master.load(kD, i + half * hn::Lanes(kD));
  }
}
template <class Order, class Gradient>
HWY_INLINE Floats load_gradient(const typename Gradient::Stored* gradient, size_t i, size_t half) {
  if constexpr (std::is_same_v<Order, EvenAndOdd>) {
    return float_of(Order::deal(hn::LoadU(kWords, gradient + i), half));
  } else {
    return Gradient::load(kD, gradient + i + half * hn::Lanes(kD));
  }
}

template <class Each>
HWY_INLINE void both_halves(Each each) {
  each(0);
  each(1);
}

// It changes only the block. False if a moment is not finite. The flags are arguments because g++
// would otherwise compare the floats again for each vector.
template <class Order, class Master, class Gradient>
HWY_NOINLINE bool update_moments(const AdamCoefficients c, const CompactArrays a, bool scaled,
                                 bool decayed, Block& block) {
  const Master master(a.weight, a.master);
  const auto* const gradient = static_cast<const typename Gradient::Stored*>(a.gradient);
  const size_t first_group = block.first_group;
  const size_t groups = block.groups;
  for (size_t group = 0; group < groups; ++group) {
    const Scales scales = a.scales[first_group + group];
    const size_t first = (first_group + group) * kGroupElements;
    const size_t ahead = std::min(first + kBlockElements, a.elements);
    master.prefetch(ahead);
    hwy::Prefetch(gradient + ahead);
    hwy::Prefetch(a.codes + ahead);

    Bits largest_m = hn::Zero(kBits), largest_v = hn::Zero(kBits);
    for (size_t lane = 0; lane < kGroupElements; lane += hn::Lanes(kWords)) {
      const size_t i = first + lane;
      const Words codes = hn::LoadU(kWords, a.codes + i);
      const Words root_codes = hn::And(codes, hn::Set(kWords, 0xff));
      both_halves([&](size_t half) HWY_ATTR {
        Floats g = load_gradient<Order, Gradient>(gradient, i, half);
        if (scaled) g = Gradient::scale(kD, g, c.gradient_scale);
        if (HWY_UNLIKELY(decayed)) {
          g = hn::Add(g, times(kD, c.gradient_decay, load_master<Order>(master, i, half)));
        }

        const auto m_bits = hn::BitCast(kInts, Order::deal(codes, half));
        const Floats m_code = hn::ConvertTo(kD, hn::ShiftRight<24>(m_bits));
        const Floats magnitude = hn::Max(hn::Abs(m_code), expand(m_code));
        const Floats old_m = times(kD, scales.m, hn::CopySignToAbs(magnitude, m_code));
        const auto root_bits = hn::BitCast(kInts, Order::extend(root_codes, half));
        const Floats root_code = hn::ConvertTo(kD, root_bits);
        const Floats old_root = times(kD, scales.root, hn::Max(root_code, expand(root_code)));

        const Floats m = hn::Add(times(kD, c.beta1, old_m), times(kD, c.one_minus_beta1, g));
        const Floats v = hn::Add(hn::Mul(times(kD, c.beta2, old_root), old_root),
                                 hn::Mul(times(kD, c.one_minus_beta2, g), g));
        const size_t at = group * kGroupElements + lane + half * hn::Lanes(kD);
        hn::Store(m, kD, block.m + at);
        hn::Store(v, kD, block.v + at);
        largest_m = hn::Max(largest_m, bits_of(hn::Abs(m)));
        largest_v = hn::Max(largest_v, bits_of(v));
      });
    }
    hn::Store(largest_m, kBits, block.largest_m + group * hn::Lanes(kD));
    hn::Store(largest_v, kBits, block.largest_v + group * hn::Lanes(kD));
    block.random[group] = reference::random_bits(a.noise, first_group + group);
  }
  fold(block.largest_m);
  fold(block.largest_v);
  uint32_t largest = 0;
  for (size_t group = 0; group < groups; ++group) {
    largest = std::max({largest, block.largest_m[group], block.largest_v[group]});
  }
  return largest < std::bit_cast<uint32_t>(std::numeric_limits<float>::infinity());
}

// It leaves the roots in the block, so that no pass has both a root and a division to wait for.
template <class Order>
HWY_NOINLINE void store_moments(const CompactArrays a, Block& block) {
  using OfM = Random<Order, kFractionBits, kFractionBits>;
  using OfRoot = Random<Order, 0, kFractionBits>;
  const size_t first_group = block.first_group;
  const size_t groups = block.groups;
  Scalings of_m, of_root;
  for (size_t group = 0; group < groups; group += hn::Lanes(kD)) {
    of_m.set(group, float_of(hn::Load(kBits, block.largest_m + group)), reference::kLargestM);
    of_root.set(group, hn::Sqrt(float_of(hn::Load(kBits, block.largest_v + group))),
                reference::kLargestRoot);
  }
  for (size_t group = 0; group < groups; ++group) {
    a.scales[first_group + group] = {of_m.scale[group], of_root.scale[group]};
    const Bits m_random = OfM::of_group(block.random[group]);
    const Bits root_random = OfRoot::of_group(block.random[group]);
    for (size_t lane = 0; lane < kGroupElements; lane += hn::Lanes(kWords)) {
      const auto codes = [&](size_t half) HWY_ATTR {
        const size_t at = group * kGroupElements + lane + half * hn::Lanes(kD);
        const Floats m = hn::Load(kD, block.m + at);
        const Floats magnitude = times(kD, of_m.inverse[group], hn::Abs(m));
        const Floats m_code = hn::CopySignToAbs(hn::Min(magnitude, compress(magnitude)), m);
        const Floats exact_root = hn::Sqrt(hn::Load(kD, block.v + at));
        hn::Store(exact_root, kD, block.root + at);
        const Floats root = times(kD, of_root.inverse[group], exact_root);
        const Floats root_code = compress(hn::Max(root, hn::Set(kD, reference::kSmallestRoot)));

        const Bits high = round_code(m_code, OfM::of_elements(m_random, lane, half));
        const Bits low = round_code(root_code, OfRoot::of_elements(root_random, lane, half));
        const hn::Repartition<uint8_t, D> d8;
        return hn::BitCast(kBits,
                           hn::OddEven(hn::BitCast(d8, hn::ShiftLeft<24 - kFractionBits>(high)),
                                       hn::BitCast(d8, hn::ShiftLeft<16 - kFractionBits>(low))));
      };
      hn::StoreU(Order::gather(codes(0), codes(1)), kWords,
                 a.codes + (first_group + group) * kGroupElements + lane);
    }
  }
}

template <class Order, class Master>
HWY_NOINLINE void update_weights(const AdamCoefficients c, const CompactArrays a,
                                 const Block& block) {
  using OfMaster = Random<Order, 24, 8>;
  constexpr float kLargest = reference::kLargestShortMaster;
  const Master master(a.weight, a.master);
  const size_t first = block.first_group * kGroupElements;
  const size_t groups = block.groups;
  for (size_t group = 0; group < groups; ++group) {
    const Bits random = OfMaster::of_group(block.random[group]);
    for (size_t lane = 0; lane < kGroupElements; lane += hn::Lanes(kWords)) {
      const size_t i = first + group * kGroupElements + lane;
      const auto updated = [&](size_t half) HWY_ATTR {
        const size_t at = group * kGroupElements + lane + half * hn::Lanes(kD);
        Floats root = hn::Load(kD, block.root + at);
        if (Order::kMatchesFloats && HWY_UNLIKELY(a.v_max != nullptr)) {
          const Floats v = hn::Load(kD, block.v + at);
          const Floats old_max = hn::LoadU(kD, a.v_max + first + at);
          const Floats v_max = hn::IfThenElse(hn::Gt(old_max, v), old_max, v);
          hn::StoreU(v_max, kD, a.v_max + first + at);
          root = hn::Sqrt(v_max);
        }
        const Floats denominator = hn::Add(times(kD, c.root_correction, root), hn::Set(kD, c.eps));
        return hn::Sub(times(kD, c.weight_factor, load_master<Order>(master, i, half)),
                       hn::Div(times(kD, c.step_size, hn::Load(kD, block.m + at)), denominator));
      };
      Floats w0 = updated(0), w1 = updated(1);
      const auto larger = hn::Max(bits_of(hn::Abs(w0)), bits_of(hn::Abs(w1)));
      const bool rare = !hn::AllTrue(kD, hn::Le(float_of(larger), hn::Set(kD, kLargest)));
      if (HWY_UNLIKELY(rare)) w0 = canonical(kD, w0), w1 = canonical(kD, w1);
      if constexpr (std::is_same_v<Master, PairedShortMaster>) {
        if (HWY_UNLIKELY(rare)) w0 = saturate(kD, w0, kLargest), w1 = saturate(kD, w1, kLargest);
        master.template store<Order>(hn::Add(bits_of(w0), OfMaster::of_elements(random, lane, 0)),
                                     hn::Add(bits_of(w1), OfMaster::of_elements(random, lane, 1)),
                                     i);
      } else {
        master.store(kD, w0, i);
        master.store(kD, w1, i + hn::Lanes(kD));
      }
    }
  }
}

// False if the arrays are not this kernel's. A short group, and a block with a moment that is not
// finite, go through the scalar version.
template <class Master, class Gradient, class Order = InTurn>
bool try_update(const AdamCoefficients& c, const CompactArrays& a) {
  static_assert(Order::kMatchesFloats ||
                (Master::kDType == DType::kBFloat16 && Gradient::kDType == DType::kBFloat16));
  if (a.weight_dtype != Master::kDType || a.gradient_dtype != Gradient::kDType) return false;
  if (!Order::kMatchesFloats && a.v_max != nullptr) return false;
  const size_t whole_groups = a.elements / kGroupElements;
  for (Block block; block.first_group < whole_groups; block.first_group += block.groups) {
    block.groups = std::min(kBlockGroups, whole_groups - block.first_group);
    if (update_moments<Order, Master, Gradient>(c, a, c.scales_gradient(), c.decays_gradient(),
                                                block)) {
      store_moments<Order>(a, block);
      update_weights<Order, Master>(c, a, block);
    } else {
      for (size_t i = 0; i < block.groups; ++i)
        reference::update_group(c, a, block.first_group + i);
    }
  }
  if (a.elements % kGroupElements != 0) reference::update_group(c, a, whole_groups);
  return true;
}

bool compact_kernel(const AdamCoefficients& c, const CompactArrays& a) {
  return try_update<PairedShortMaster, Bf16, EvenAndOdd>(c, a) ||
         try_update<PairedShortMaster, Bf16>(c, a) || try_update<PairedShortMaster, Fp32>(c, a) ||
         try_update<Fp16Master, Fp16>(c, a) || try_update<Fp16Master, Fp32>(c, a) ||
         try_update<Fp32Master, Fp32>(c, a);
}

#endif

}  // namespace
}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spillway::optim {

HWY_EXPORT(compact_kernel);

uint64_t noise_of(uint64_t parameter, uint64_t step, uint64_t first_group) {
  return reference::mix(reference::mix(parameter) + step) + first_group * reference::kNoiseStride;
}

void compact_update(const AdamCoefficients& coefficients, const CompactArrays& arrays) {
  if (can_update(arrays.weight_dtype, arrays.gradient_dtype) &&
      HWY_DYNAMIC_DISPATCH(compact_kernel)(coefficients, arrays)) {
    return;
  }
  HWY_ABORT("Adam cannot update %s weights from %s gradients",
            to_string(arrays.weight_dtype).c_str(), to_string(arrays.gradient_dtype).c_str());
}

void unpack_moments(const CompactArrays& from, float* m, float* v) {
  for (size_t i = 0; i < from.elements; ++i) {
    const float root = reference::load_root(from, i);
    m[i] = reference::load_m(from, i);
    v[i] = root * root;
  }
}

void pack_moments(const float* m, const float* v, const CompactArrays& to) {
  for (size_t first = 0; first < to.elements; first += kGroupElements) {
    const size_t count = std::min(kGroupElements, to.elements - first);
    reference::Group ms{}, vs{};
    std::copy_n(m + first, count, ms.begin());
    std::copy_n(v + first, count, vs.begin());
    reference::store_moments(to, first / kGroupElements, ms, vs);
  }
}

void forget_changed(const uint16_t* before, const uint16_t* weight, uint8_t* master,
                    size_t elements) {
  for (size_t i = 0; i < elements; ++i) master[i] = before[i] == weight[i] ? master[i] : 0;
}

}  // namespace spillway::optim
#endif
