// A parameter in plain arrays, which the engine's has to equal bit for bit.
#pragma once

#include "optim/compact_reference.h"
#include "optim/gradient.h"
#include "optim/update_rule.h"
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
        state{master, master, master} {}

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
    const optim::AdamArrays exact{elements, dtype, dtype, weights.data(), master.data()};
    const optim::CompactArrays compact{elements, dtype, dtype, weights.data(), master.data()};
    for (size_t i = 0; i < elements; ++i) {
      all[i] = format == StateFormat::kExact ? optim::reference::load_master(exact, i)
                                             : optim::reference::load_master(compact, i);
    }
    return all;
  }

  void update(const ByteVector& gradient, uint64_t seed, const RuleOptions& options = {},
              float scale = 1) {
    *this = settled();
    const optim::UpdateRule& rule = optim::UpdateRule::of(options, format);
    optim::UpdateArrays all{
        0, elements, dtype, gradient_dtype, weights.data(), master.data(), gradient.data()};
    for (size_t i = 0; i < rule.arrays_for(options); ++i) all.state[i] = state[i].data();
    rule.update({options, ++steps, seed, scale, has_optional_array}, all);
    has_optional_array |= rule.uses_optional_array(options);
    stepped = weights;
  }

  DType dtype;
  DType gradient_dtype;
  StateFormat format;
  size_t elements;
  ByteVector weights;
  ByteVector stepped;  // the weights as the last step or load left them
  // These have room for the largest format.
  std::vector<float> master;
  std::array<std::vector<float>, optim::kMaxStateArrays> state;
  bool has_optional_array = false;
  uint64_t steps = 0;
};

}  // namespace spillway::testing
