#include "optim/compact.h"

#include <type_traits>

#include "optim/compact_reference.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/compact.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/masters-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

using reference::kBitsOfTwo;
using reference::kFractionBits;

// Its lanes divide a group.
using D = hn::CappedTag<float, 16>;
using Floats = hn::Vec<D>;
using Bits = hn::Vec<hn::RebindToUnsigned<D>>;
constexpr D kD;
constexpr hn::RebindToUnsigned<D> kBits;
constexpr hn::RebindToSigned<D> kInts;

// The update makes three passes over a block, which stays in the first-level cache. Each is short
// enough for a CPU to overlap one vector with the next.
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
HWY_INLINE void fold([[maybe_unused]] uint32_t* largest) {
#if HWY_TARGET != HWY_SCALAR
  const size_t lanes = hn::Lanes(kBits);
  for (size_t left = kBlockGroups * lanes / 2; left >= kBlockGroups; left /= 2) {
    for (size_t i = 0; i < left; i += lanes) {
      const Bits low = hn::Load(kBits, largest + 2 * i);
      const Bits high = hn::Load(kBits, largest + 2 * i + lanes);
      hn::Store(hn::Max(hn::ConcatEven(kBits, high, low), hn::ConcatOdd(kBits, high, low)), kBits,
                largest + i);
    }
  }
#endif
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

HWY_INLINE Bits bits_of(Floats value) { return hn::BitCast(kBits, value); }
HWY_INLINE Floats float_of(Bits bits) { return hn::BitCast(kD, bits); }

HWY_INLINE Bits random_of(const Block& block, size_t group, size_t lane) {
  return hn::Xor(hn::Set(kBits, block.random[group]), hn::LoadU(kBits, &reference::kFlips[lane]));
}

// These two are the curve from 2 on.
HWY_INLINE Floats expand(Floats code) {
  return float_of(hn::Sub(hn::ShiftLeft<1>(bits_of(code)), hn::Set(kBits, kBitsOfTwo)));
}
HWY_INLINE Floats compress(Floats magnitude) {
  return float_of(hn::Add(hn::ShiftRight<1>(bits_of(magnitude)), hn::Set(kBits, kBitsOfTwo / 2)));
}
// The code is in the eight bits above the fraction.
HWY_INLINE Bits round_code(Floats code, Bits random) {
  return hn::Add(bits_of(hn::Add(code, hn::Set(kD, reference::kFixedPoint))),
                 hn::And(random, hn::Set(kBits, (1 << kFractionBits) - 1)));
}

// A bf16 weight and the signed byte below it.
struct ShortMaster {
  static constexpr DType kDType = DType::kBFloat16;
  uint16_t* weight;
  uint8_t* remainder;

  ShortMaster(void* weights, void* masters)
      : weight(static_cast<uint16_t*>(weights)), remainder(static_cast<uint8_t*>(masters)) {}

  HWY_INLINE void prefetch(size_t i) const {
    hwy::Prefetch(weight + i);
    hwy::Prefetch(remainder + i);
  }
  HWY_INLINE Floats load(D d, size_t i) const {
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, D>(), reinterpret_cast<int8_t*>(remainder + i));
    const auto bottom = hn::ShiftLeft<8>(hn::BitCast(kBits, hn::PromoteTo(kInts, bytes)));
    return float_of(hn::Add(bits_of(Bf16::load(d, weight + i)), bottom));
  }
  HWY_INLINE void store(Floats value, Bits random, size_t i) const {
    const hn::Rebind<uint16_t, D> d16;
    const hn::Rebind<uint8_t, D> d8;
    const Bits bits = hn::Add(bits_of(value), hn::ShiftRight<24>(random));
    const Bits top = hn::ShiftRight<16>(hn::Add(bits, hn::Set(kBits, 0x8000)));
    hn::StoreU(hn::TruncateTo(d16, top), d16, weight + i);
    hn::StoreU(hn::TruncateTo(d8, hn::ShiftRight<8>(bits)), d8, remainder + i);
  }
};

// It changes only the block. False if a moment is not finite.
template <class Master, class Gradient>
HWY_NOINLINE bool update_moments(const AdamCoefficients c, const CompactArrays a, Block& block) {
  const Master master(a.weight, a.master);
  const auto* const gradient = static_cast<const typename Gradient::Stored*>(a.gradient);
  const bool scaled = c.gradient_scale != 1;
  const bool decayed = c.gradient_decay != 0;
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
    for (size_t lane = 0; lane < kGroupElements; lane += hn::Lanes(kD)) {
      const size_t i = first + lane;
      Floats g = Gradient::load(kD, gradient + i);
      if (scaled) g = Gradient::scale(kD, g, c.gradient_scale);
      if (HWY_UNLIKELY(decayed)) g = hn::Add(g, times(kD, c.gradient_decay, master.load(kD, i)));

      const auto codes = hn::PromoteTo(
          kInts, hn::LoadU(hn::Rebind<int16_t, D>(), reinterpret_cast<int16_t*>(a.codes + i)));
      const Floats m_code = hn::ConvertTo(kD, hn::ShiftRight<8>(codes));
      const Floats magnitude = hn::Max(hn::Abs(m_code), expand(m_code));
      const Floats old_m = times(kD, scales.m, hn::CopySignToAbs(magnitude, m_code));
      // This code is below 2 only while its scale is zero.
      const Floats root_code = hn::ConvertTo(kD, hn::And(codes, hn::Set(kInts, 0xff)));
      const Floats old_root = times(kD, scales.root, expand(root_code));

      const Floats m = hn::Add(times(kD, c.beta1, old_m), times(kD, c.one_minus_beta1, g));
      const Floats v = hn::Add(hn::Mul(times(kD, c.beta2, old_root), old_root),
                               hn::Mul(times(kD, c.one_minus_beta2, g), g));
      hn::Store(m, kD, block.m + group * kGroupElements + lane);
      hn::Store(v, kD, block.v + group * kGroupElements + lane);
      largest_m = hn::Max(largest_m, bits_of(hn::Abs(m)));
      largest_v = hn::Max(largest_v, bits_of(v));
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

template <class Master>
HWY_NOINLINE void update_weights(const AdamCoefficients c, const CompactArrays a, Block& block) {
  constexpr float kLargest = reference::kLargestShortMaster;
  const Master master(a.weight, a.master);
  const size_t first = block.first_group * kGroupElements;
  const size_t elements = block.groups * kGroupElements;
  for (size_t at = 0; at < elements; at += hn::Lanes(kD)) {
    const size_t i = first + at;
    const Floats v = hn::Load(kD, block.v + at);
    Floats root = hn::Sqrt(v);
    hn::Store(root, kD, block.root + at);
    if (HWY_UNLIKELY(a.v_max != nullptr)) {
      const Floats old_max = hn::LoadU(kD, a.v_max + i);
      const Floats v_max = hn::IfThenElse(hn::Gt(old_max, v), old_max, v);
      hn::StoreU(v_max, kD, a.v_max + i);
      root = hn::Sqrt(v_max);
    }
    const Floats denominator = hn::Add(times(kD, c.root_correction, root), hn::Set(kD, c.eps));
    const Floats step = hn::Div(times(kD, c.step_size, hn::Load(kD, block.m + at)), denominator);
    Floats w = hn::Sub(times(kD, c.weight_factor, master.load(kD, i)), step);
    const bool rare = !hn::AllTrue(kD, hn::Le(hn::Abs(w), hn::Set(kD, kLargest)));
    if (HWY_UNLIKELY(rare)) w = canonical(kD, w);
    if constexpr (std::is_same_v<Master, ShortMaster>) {
      if (HWY_UNLIKELY(rare)) w = saturate(kD, w, kLargest);
      master.store(w, random_of(block, at / kGroupElements, at % kGroupElements), i);
    } else {
      master.store(kD, w, i);
    }
  }
}

HWY_NOINLINE void store_moments(const CompactArrays a, const Block& block) {
  const hn::Rebind<uint16_t, D> d16;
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
    for (size_t lane = 0; lane < kGroupElements; lane += hn::Lanes(kD)) {
      const size_t at = group * kGroupElements + lane;
      const Floats m = hn::Load(kD, block.m + at);
      const Floats magnitude = times(kD, of_m.inverse[group], hn::Abs(m));
      const Floats m_code = hn::CopySignToAbs(hn::Min(magnitude, compress(magnitude)), m);
      const Floats root = times(kD, of_root.inverse[group], hn::Load(kD, block.root + at));
      const Floats root_code = compress(hn::Max(root, hn::Set(kD, reference::kSmallestRoot)));

      const Bits random = random_of(block, group, lane);
      const Bits high = hn::ShiftRight<kFractionBits - 8>(
          round_code(m_code, hn::ShiftRight<kFractionBits>(random)));
      const Bits low = hn::ShiftRight<kFractionBits>(round_code(root_code, random));
      const Bits codes =
          hn::Or(hn::And(high, hn::Set(kBits, 0xff00)), hn::And(low, hn::Set(kBits, 0xff)));
      hn::StoreU(hn::TruncateTo(d16, codes), d16, a.codes + first_group * kGroupElements + at);
    }
  }
}

// False if the dtypes are not this kernel's. A short group, and a block with a moment that is not
// finite, go through the scalar version.
template <class Master, class Gradient>
bool try_update(const AdamCoefficients& c, const CompactArrays& a) {
  if (a.weight_dtype != Master::kDType || a.gradient_dtype != Gradient::kDType) return false;
  const size_t whole_groups = a.elements / kGroupElements;
  for (Block block; block.first_group < whole_groups; block.first_group += block.groups) {
    block.groups = std::min(kBlockGroups, whole_groups - block.first_group);
    if (update_moments<Master, Gradient>(c, a, block)) {
      update_weights<Master>(c, a, block);
      store_moments(a, block);
    } else {
      for (size_t i = 0; i < block.groups; ++i)
        reference::update_group(c, a, block.first_group + i);
    }
  }
  if (a.elements % kGroupElements != 0) reference::update_group(c, a, whole_groups);
  return true;
}

bool compact_kernel(const AdamCoefficients& c, const CompactArrays& a) {
  return try_update<ShortMaster, Bf16>(c, a) || try_update<ShortMaster, Fp32>(c, a) ||
         try_update<Fp16Master, Fp16>(c, a) || try_update<Fp16Master, Fp32>(c, a) ||
         try_update<Fp32Master, Fp32>(c, a);
}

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
  if (HWY_DYNAMIC_DISPATCH(compact_kernel)(coefficients, arrays)) return;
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
