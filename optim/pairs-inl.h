// Two ways to deal one vector of 16-bit words out to two vectors of fp32, and to gather it again.
//
// Highway includes this file once for each instruction set, hence the guard that toggles.
#if defined(SPILLWAY_OPTIM_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SPILLWAY_OPTIM_PAIRS_INL_H_
#undef SPILLWAY_OPTIM_PAIRS_INL_H_
#else
#define SPILLWAY_OPTIM_PAIRS_INL_H_
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "optim/lanes-inl.h"

// The scalar target has no vector of two words.
#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {

using D = hn::CappedTag<float, 16>;
constexpr D kD;
constexpr hn::RebindToUnsigned<D> kBits;
constexpr hn::RebindToSigned<D> kInts;
constexpr hn::Repartition<uint16_t, D> kWords;
using Floats = hn::Vec<D>;
using Bits = hn::Vec<decltype(kBits)>;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Bits bits_of(Floats value) { return hn::BitCast(kBits, value); }
HWY_INLINE Floats float_of(Bits bits) { return hn::BitCast(kD, bits); }

// In each order below, `extend` puts the words of half 0 or 1 into the bottoms of lanes that are
// otherwise zero, and `deal` into their tops. `gather` collects the tops. A table of `count` values
// has that of `element` at each place, and the lanes of a half then start at `place`.

struct InTurn {
  // So it can serve arrays of fp32, and those of fp16, which are converted a vector at a time.
  static constexpr bool kMatchesFloats = true;

  static HWY_INLINE Bits extend(Words words, size_t half) {
    const hn::Half<decltype(kWords)> d16;
    return hn::PromoteTo(kBits, half == 0 ? hn::LowerHalf(d16, words) : hn::UpperHalf(d16, words));
  }
  static HWY_INLINE Bits deal(Words words, size_t half) {
    return hn::ShiftLeft<16>(extend(words, half));
  }
  static HWY_INLINE Words gather(Bits first, Bits second) {
    return hn::ConcatOdd(kWords, hn::BitCast(kWords, second), hn::BitCast(kWords, first));
  }
  static HWY_INLINE size_t place(size_t first, size_t half, size_t /*count*/) {
    return first + half * hn::Lanes(kD);
  }
  static constexpr size_t element(size_t place, size_t /*count*/) { return place; }
};

// No word leaves its lane, which saves the shuffles.
struct EvenAndOdd {
  static constexpr bool kMatchesFloats = false;

  static HWY_INLINE Bits extend(Words words, size_t half) {
    const Bits bits = hn::BitCast(kBits, words);
    return half == 0 ? hn::And(bits, hn::Set(kBits, 0xffff)) : hn::ShiftRight<16>(bits);
  }
  static HWY_INLINE Bits deal(Words words, size_t half) {
    const Bits bits = hn::BitCast(kBits, words);
    return half == 0 ? hn::ShiftLeft<16>(bits) : hn::And(bits, hn::Set(kBits, 0xffff0000));
  }
  static HWY_INLINE Words gather(Bits even, Bits odd) {
    return hn::OddEven(hn::BitCast(kWords, odd), hn::BitCast(kWords, hn::ShiftRight<16>(even)));
  }
  static HWY_INLINE size_t place(size_t first, size_t half, size_t count) {
    return (first + half * count) / 2;
  }
  static constexpr size_t element(size_t place, size_t count) {
    return 2 * place % count + 2 * place / count;
  }
};

}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
