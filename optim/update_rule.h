// The seam between the engine and the optimizers: which arrays a parameter's state has, what a
// checkpoint calls them, and the kernel that updates them.
#pragma once

#include <absl/status/status.h>

#include <array>
#include <span>
#include <string>
#include <vector>

#include "core/sizes.h"
#include "optim/master_format.h"

namespace spillway::optim {

// A range of a state that begins and ends at multiples of this holds whole groups of every array.
inline constexpr size_t kStateAlignmentElements = 32;
inline constexpr size_t kMaxStateArrays = 3;
using StatePointers = std::array<void*, kMaxStateArrays>;

struct StateArray {
  // What that many of the parameter's elements take, from the start of a group on.
  uint64_t bytes_of(uint64_t elements) const {
    return divide_up(elements, group_elements) * group_bytes;
  }
  // In a checkpoint.
  std::vector<uint64_t> shape_of(uint64_t elements) const;

  const char* name = nullptr;
  const char* dtype = "F32";  // as safetensors spells it
  // It has that many bytes for each group of that many elements. A group of several has fp32
  // values.
  size_t group_bytes = sizeof(float);
  size_t group_elements = 1;
};

// All that one step of one parameter depends on, beside its arrays.
struct UpdateInputs {
  RuleOptions options;
  uint64_t step = 1;  // it counts from 1
  uint64_t seed =
      0;  // with the step and an element's index, it decides how compact state is rounded
  float gradient_scale = 1;
  // False if the optional array holds nothing yet, and the rule is to give it its first values.
  bool has_optional_array = false;
};

// Adjacent elements of one parameter.
struct UpdateArrays {
  uint64_t first = 0;  // its index in the parameter, which starts a group
  size_t elements = 0;
  DType weight_dtype = DType::kFloat32;
  DType gradient_dtype = DType::kFloat32;  // the weight's, or kFloat32
  void* weight = nullptr;
  void* master = nullptr;  // see MasterFormat
  const void* gradient = nullptr;
  StatePointers state{};  // the optional array is null unless the options use it
};

// One kind of rule on one format of state. These objects are constants that last for ever.
//
// A state has all the rule's arrays but the last, which is optional. That one is fp32 in either
// format, and a state gains it when it is first stepped with options that use it.
struct UpdateRule {
  static const UpdateRule& of(RuleKind kind, StateFormat format);
  static const UpdateRule& of(const RuleOptions& options, StateFormat format) {
    return of(static_cast<RuleKind>(options.index()), format);
  }
  const UpdateRule& in_format(StateFormat other) const { return of(kind, other); }
  const UpdateRule& in_other_format() const {
    return in_format(format == StateFormat::kExact ? StateFormat::kCompact : StateFormat::kExact);
  }

  size_t required_arrays() const { return arrays.size() - 1; }
  size_t arrays_for(const RuleOptions& options) const {
    return required_arrays() + (uses_optional_array(options) ? 1 : 0);
  }
  size_t arrays_in(const StateSummary& summary) const {
    return required_arrays() + (summary.*optional_flag ? 1 : 0);
  }
  StateSummary summarize(uint64_t steps, uint64_t seed, size_t array_count) const;

  const RuleKind kind;
  const StateFormat format;
  const char* const name;
  const std::span<const StateArray> arrays;
  bool StateSummary::* const optional_flag;
  // Whether an optional array of zeros means the same as none.
  const bool optional_starts_as_zeros;

  bool (*const uses_optional_array)(const RuleOptions& options);
  // Each element's result is the same on every CPU, and however the parameter is cut into calls.
  void (*const update)(const UpdateInputs& inputs, const UpdateArrays& arrays);
  // Fills the required arrays of those elements from the other format's.
  void (*const convert)(uint64_t first, size_t elements, const StatePointers& from,
                        const StatePointers& to);
};

// Names the first hyperparameter that is out of range.
absl::Status check_options(const RuleOptions& options);
// Two texts are equal only if the options are.
std::string describe(const RuleOptions& options);

}  // namespace spillway::optim
