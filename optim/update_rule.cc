#include "optim/update_rule.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <cmath>

#include "core/status.h"
#include "optim/compact.h"
#include "optim/sgd.h"

namespace spillway::optim {
namespace {

static_assert(kStateAlignmentElements == kGroupElements);

absl::Status check_below(const char* name, double value, double limit = HUGE_VAL) {
  if (value >= 0 && value < limit) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      name, " is ", value, "; it must be at least 0 and ", limit == 1 ? "below 1" : "finite"));
}

// Adam and AdamW.

constexpr std::array<StateArray, 3> kExactAdamArrays = {{{"m"}, {"v"}, {"v_max"}}};
constexpr std::array<StateArray, 3> kCompactAdamArrays = {
    {{"codes", "U16", sizeof(uint16_t)},
     {"scales", "F32", sizeof(Scales), kGroupElements},
     {"v_max"}}};

absl::Status check(const AdamOptions& options) {
  SPILLWAY_RETURN_IF_ERROR(check_below("lr", options.lr));
  SPILLWAY_RETURN_IF_ERROR(check_below("beta1", options.beta1, 1));
  SPILLWAY_RETURN_IF_ERROR(check_below("beta2", options.beta2, 1));
  SPILLWAY_RETURN_IF_ERROR(check_below("eps", options.eps));
  return check_below("weight_decay", options.weight_decay);
}

std::string text_of(const AdamOptions& o) {
  return absl::StrFormat("lr %.17g, betas %.17g and %.17g, eps %.17g, %s %.17g%s", o.lr, o.beta1,
                         o.beta2, o.eps, o.decoupled_weight_decay ? "decay" : "L2", o.weight_decay,
                         o.amsgrad ? ", amsgrad" : "");
}

bool uses_maximum(const RuleOptions& options) { return std::get<AdamOptions>(options).amsgrad; }

AdamCoefficients adam_coefficients(const UpdateInputs& in) {
  return AdamCoefficients::make(std::get<AdamOptions>(in.options), in.step, in.gradient_scale);
}

float* floats(void* array) { return static_cast<float*>(array); }

CompactArrays compact_moments(size_t elements, const StatePointers& state, uint64_t noise) {
  return {.elements = elements,
          .codes = static_cast<uint16_t*>(state[0]),
          .scales = static_cast<Scales*>(state[1]),
          .noise = noise};
}

void update_exact_adam(const UpdateInputs& in, const UpdateArrays& a) {
  adam_update(adam_coefficients(in),
              {a.elements, a.weight_dtype, a.gradient_dtype, a.weight, a.master, a.gradient,
               floats(a.state[0]), floats(a.state[1]), floats(a.state[2])});
}

void update_compact_adam(const UpdateInputs& in, const UpdateArrays& a) {
  compact_update(adam_coefficients(in),
                 {a.elements, a.weight_dtype, a.gradient_dtype, a.weight, a.master, a.gradient,
                  static_cast<uint16_t*>(a.state[0]), static_cast<Scales*>(a.state[1]),
                  floats(a.state[2]), noise_of(in.seed, in.step, a.first / kGroupElements)});
}

void unpack_adam(uint64_t /*first*/, size_t elements, const StatePointers& from,
                 const StatePointers& to) {
  unpack_moments(compact_moments(elements, from, 0), floats(to[0]), floats(to[1]));
}

void pack_adam(uint64_t first, size_t elements, const StatePointers& from,
               const StatePointers& to) {
  pack_moments(floats(from[0]), floats(from[1]),
               compact_moments(elements, to, noise_of(0, 0, first / kGroupElements)));
}

// SGD.

constexpr std::array<StateArray, 1> kSgdArrays = {{{"momentum"}}};

absl::Status check(const SgdOptions& options) {
  SPILLWAY_RETURN_IF_ERROR(check_below("lr", options.lr));
  SPILLWAY_RETURN_IF_ERROR(check_below("momentum", options.momentum));
  SPILLWAY_RETURN_IF_ERROR(check_below("weight_decay", options.weight_decay));
  if (!std::isfinite(options.dampening)) return check_below("dampening", options.dampening);
  if (!options.nesterov || (options.momentum > 0 && options.dampening == 0))
    return absl::OkStatus();
  return absl::InvalidArgumentError("nesterov needs a momentum above 0 and a dampening of 0");
}

std::string text_of(const SgdOptions& o) {
  return absl::StrFormat("SGD, lr %.17g, momentum %.17g, dampening %.17g, L2 %.17g%s", o.lr,
                         o.momentum, o.dampening, o.weight_decay, o.nesterov ? ", nesterov" : "");
}

bool uses_momentum(const RuleOptions& options) {
  return std::get<SgdOptions>(options).momentum != 0;
}

template <StateFormat Format>
void update_sgd(const UpdateInputs& in, const UpdateArrays& a) {
  sgd_update(SgdCoefficients::make(in), Format, a);
}

void convert_nothing(uint64_t /*first*/, size_t /*elements*/, const StatePointers& /*from*/,
                     const StatePointers& /*to*/) {}

using enum StateFormat;

// In the order of RuleKind, and then of StateFormat.
constexpr std::array<UpdateRule, 4> kRules = {{
    {RuleKind::kAdam, kExact, "Adam", kExactAdamArrays, &StateSummary::amsgrad, true, uses_maximum,
     update_exact_adam, unpack_adam},
    {RuleKind::kAdam, kCompact, "Adam", kCompactAdamArrays, &StateSummary::amsgrad, true,
     uses_maximum, update_compact_adam, pack_adam},
    {RuleKind::kSgd, kExact, "SGD", kSgdArrays, &StateSummary::momentum, false, uses_momentum,
     update_sgd<kExact>, convert_nothing},
    {RuleKind::kSgd, kCompact, "SGD", kSgdArrays, &StateSummary::momentum, false, uses_momentum,
     update_sgd<kCompact>, convert_nothing},
}};

}  // namespace

std::vector<uint64_t> StateArray::shape_of(uint64_t elements) const {
  if (group_elements == 1) return {elements};
  return {divide_up(elements, group_elements), group_bytes / sizeof(float)};
}

const UpdateRule& UpdateRule::of(RuleKind kind, StateFormat format) {
  return kRules.at(2 * static_cast<size_t>(kind) + static_cast<size_t>(format));
}

StateSummary UpdateRule::summarize(uint64_t steps, uint64_t seed, size_t array_count) const {
  StateSummary summary{.format = format, .steps = steps, .seed = seed, .rule = kind};
  summary.*optional_flag = array_count == arrays.size();
  return summary;
}

absl::Status check_options(const RuleOptions& options) {
  return std::visit([](const auto& own) { return check(own); }, options);
}

std::string describe(const RuleOptions& options) {
  return std::visit([](const auto& own) { return text_of(own); }, options);
}

}  // namespace spillway::optim
