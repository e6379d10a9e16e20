// A parameter in plain arrays, which the engine's has to equal bit for bit.
#pragma once

#include "optim/compact_reference.h"
#include "optim/gradient.h"
#include "tests/engine/fixture.h"

namespace spillway::testing {

struct PlainParameter {
  PlainParameter(DType type, DType gradient_type, size_t count, StateFormat state_format)
      : dtype(type),
        gradient_dtype(gradient_type),
        format(state_format),
        elements(count),
        weights(count * size_of(type)),
        stepped(weights),
        master(count),
        m(count),
        v(count) {}

  // As the next step finds it: a bf16 weight that has changed since the last has lost its master.
  PlainParameter settled() const {
    PlainParameter copy = *this;
    const size_t low_bytes = optim::master_bytes(dtype, format);
    for (size_t i = 0; i < elements && dtype == DType::kBFloat16; ++i) {
      if (std::memcmp(&weights[2 * i], &stepped[2 * i], 2) == 0) continue;
      std::memset(reinterpret_cast<uint8_t*>(copy.master.data()) + i * low_bytes, 0, low_bytes);
    }
    copy.stepped = weights;
    return copy;
  }

  std::vector<float> masters() {
    std::vector<float> all(elements);
    for (size_t i = 0; i < elements; ++i) {
      all[i] = format == StateFormat::kExact ? optim::reference::load_master(exact({}), i)
                                             : optim::reference::load_master(compact({}, 0), i);
    }
    return all;
  }

  void update(const ByteVector& gradient, uint64_t seed) {
    *this = settled();
    const auto c = optim::AdamCoefficients::make({}, ++steps, 1);
    format == StateFormat::kExact ? optim::adam_update(c, exact(gradient))
                                  : optim::compact_update(c, compact(gradient, seed));
    stepped = weights;
  }

  optim::AdamArrays exact(const ByteVector& gradient) {
    return {elements,      dtype,           gradient_dtype, weights.data(),
            master.data(), gradient.data(), m.data(),       v.data()};
  }
  // These arrays are smaller, so they borrow the exact ones.
  optim::CompactArrays compact(const ByteVector& gradient, uint64_t seed) {
    return {elements,
            dtype,
            gradient_dtype,
            weights.data(),
            master.data(),
            gradient.data(),
            reinterpret_cast<uint16_t*>(m.data()),
            reinterpret_cast<optim::Scales*>(v.data()),
            nullptr,
            optim::noise_of(seed, steps, 0)};
  }

  DType dtype;
  DType gradient_dtype;
  StateFormat format;
  size_t elements;
  ByteVector weights;
  ByteVector stepped;  // the weights as the last step or load left them
  std::vector<float> master, m, v;
  uint64_t steps = 0;
};

}  // namespace spillway::testing
