#include "optim/sgd.h"

#include <type_traits>

#include "optim/sgd_reference.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/sgd.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "optim/masters-inl.h"

HWY_BEFORE_NAMESPACE();
namespace spillway::optim::HWY_NAMESPACE {
namespace {

// A compact master's last byte is rounded by the element's index.
template <class D>
HWY_INLINE void store_short(D d, const ShortMaster& master, hn::Vec<D> value, size_t i,
                            uint32_t noise, uint32_t index) {
  const hn::RebindToUnsigned<D> du;
  const hn::Rebind<uint16_t, D> du16;
  const hn::Rebind<uint8_t, D> du8;
  const auto [first, second] = reference::kIndexMultipliers;
  auto random = hn::Add(hn::Mul(hn::Iota(du, index), hn::Set(du, first)), hn::Set(du, noise));
  random = hn::Mul(hn::Xor(random, hn::ShiftRight<15>(random)), hn::Set(du, second));
  const auto bits = hn::Add(hn::BitCast(du, saturate(d, value, reference::kLargestShortMaster)),
                            hn::ShiftRight<24>(random));
  const auto top = hn::ShiftRight<16>(hn::Add(bits, hn::Set(du, 0x8000)));
  hn::StoreU(hn::TruncateTo(du16, top), du16, master.weight + i);
  hn::StoreU(hn::TruncateTo(du8, hn::ShiftRight<8>(bits)), du8,
             reinterpret_cast<uint8_t*>(master.remainder) + i);
}

// The operations of optim/sgd_reference.h.
template <class Master, class Gradient>
struct SgdKernel {
  SgdCoefficients c;
  Master master;
  const typename Gradient::Stored* gradient;
  float* momentum;
  uint64_t first;

  template <class D>
  HWY_INLINE void operator()(D d, size_t i) const {
    auto w = master.load(d, i);
    auto g = Gradient::scale(d, Gradient::load(d, gradient + i), c.gradient_scale);
    if (c.weight_decay != 0) g = hn::Add(g, times(d, c.weight_decay, w));
    if (momentum != nullptr) {
      const auto damped = hn::Add(times(d, c.momentum, hn::LoadU(d, momentum + i)),
                                  times(d, c.one_minus_dampening, g));
      const auto now = canonical(d, c.starts_momentum ? g : damped);
      hn::StoreU(now, d, momentum + i);
      g = c.nesterov ? hn::Add(g, times(d, c.momentum, now)) : now;
    }
    w = canonical(d, hn::Sub(w, times(d, c.lr, g)));
    if constexpr (std::is_same_v<Master, ShortMaster>) {
      store_short(d, master, w, i, c.noise, static_cast<uint32_t>(first + i));
    } else if constexpr (std::is_same_v<Master, Bf16Master>) {
      master.store(d, saturate(d, w, kLargestSplitMaster), i);
    } else {
      master.store(d, w, i);
    }
  }
};

// False if the dtypes are not this kernel's.
template <class Master, class Gradient>
bool try_update(const SgdCoefficients& c, const UpdateArrays& a) {
  if (a.weight_dtype != Master::kDType || a.gradient_dtype != Gradient::kDType) return false;
  for_each_vector<float>(a.elements, SgdKernel<Master, Gradient>{
                                         c, Master(a.weight, a.master),
                                         static_cast<const typename Gradient::Stored*>(a.gradient),
                                         static_cast<float*>(a.state[0]), a.first});
  return true;
}

bool sgd_kernel(const SgdCoefficients& c, StateFormat format, const UpdateArrays& a) {
  if (format == StateFormat::kCompact &&
      (try_update<ShortMaster, Bf16>(c, a) || try_update<ShortMaster, Fp32>(c, a))) {
    return true;
  }
  return try_update<Bf16Master, Bf16>(c, a) || try_update<Bf16Master, Fp32>(c, a) ||
         try_update<Fp16Master, Fp16>(c, a) || try_update<Fp16Master, Fp32>(c, a) ||
         try_update<Fp32Master, Fp32>(c, a);
}

}  // namespace
}  // namespace spillway::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spillway::optim {

HWY_EXPORT(sgd_kernel);

SgdCoefficients SgdCoefficients::make(const UpdateInputs& inputs) {
  const auto& options = std::get<SgdOptions>(inputs.options);
  return {
      .gradient_scale = inputs.gradient_scale,
      .weight_decay = static_cast<float>(options.weight_decay),
      .momentum = static_cast<float>(options.momentum),
      .one_minus_dampening = static_cast<float>(1 - options.dampening),
      .lr = static_cast<float>(options.lr),
      .nesterov = options.nesterov,
      .starts_momentum = !inputs.has_optional_array,
      .noise = reference::random_bits(noise_of(inputs.seed, inputs.step, 0), 0),
  };
}

void sgd_update(const SgdCoefficients& coefficients, StateFormat format,
                const UpdateArrays& arrays) {
  if (HWY_DYNAMIC_DISPATCH(sgd_kernel)(coefficients, format, arrays)) return;
  HWY_ABORT("SGD cannot update %s weights from %s gradients",
            to_string(arrays.weight_dtype).c_str(), to_string(arrays.gradient_dtype).c_str());
}

}  // namespace spillway::optim
#endif
