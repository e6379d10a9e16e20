#include "engine/clipping.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>

#include "core/status.h"
#include "engine/gradients.h"

namespace spillway::engine {
namespace {

// Such a scale rounds nothing, so it may be put off behind another.
bool is_exact(const Tensor& gradient, float scale) {
  int exponent = 0;
  return scale == 1 || (gradient.dtype != DType::kFloat16 && std::frexp(scale, &exponent) == 0.5F);
}

// The gradients that are present, each ready for another scale.
absl::StatusOr<std::vector<std::shared_ptr<Tensor>>> gradients_to_scale(
    Core& core, std::span<const Parameter> parameters) {
  SPILLWAY_RETURN_IF_ERROR(core.health());
  std::vector<std::shared_ptr<Tensor>> gradients;
  for (const Parameter& parameter : parameters) {
    SPILLWAY_ASSIGN_OR_RETURN(auto found, present_gradient(core, parameter));
    if (!found) continue;
    Tensor& gradient = *gradients.emplace_back(std::move(found));
    const MutexLock lock(gradient.mutex);
    if (!is_exact(gradient, gradient.gradient.scale))
      SPILLWAY_RETURN_IF_ERROR(apply_scale(core, gradient));
  }
  return gradients;
}

void note_scale(std::span<const std::shared_ptr<Tensor>> gradients, float scale) {
  for (const auto& gradient : gradients) {
    const MutexLock lock(gradient->mutex);
    gradient->gradient.scale *= scale;
  }
}

absl::StatusOr<double> squares_of(Core& core, std::span<const std::shared_ptr<Tensor>> gradients) {
  double total = 0;
  for (const auto& found : gradients) {
    Tensor& gradient = *found;
    const MutexLock lock(gradient.mutex);
    SPILLWAY_ASSIGN_OR_RETURN(const double squares, sum_of_squares(core, gradient));
    total += squares * gradient.gradient.scale * gradient.gradient.scale;
  }
  return total;
}

}  // namespace

absl::Status unscale_grad(Core& core, std::span<const Parameter> parameters, double loss_scale) {
  const auto factor = static_cast<float>(1 / loss_scale);
  if (!std::isnormal(factor) || factor < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the loss scale is ", loss_scale, "; it must be above 0, and within the range of fp32"));
  }
  SPILLWAY_ASSIGN_OR_RETURN(auto gradients, gradients_to_scale(core, parameters));
  // A tied weight may be listed twice.
  std::ranges::sort(gradients);
  gradients.erase(std::ranges::unique(gradients).begin(), gradients.end());
  note_scale(gradients, factor);
  return absl::OkStatus();
}

absl::StatusOr<double> gradient_norm(Core& core, TensorId gradient) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, present_gradient(core, {.gradient = gradient}));
  if (!found) return 0;
  SPILLWAY_ASSIGN_OR_RETURN(const double squares, squares_of(core, {&found, 1}));
  return std::sqrt(squares);
}

absl::Status scale_gradient(Core& core, TensorId gradient, float factor) {
  if (!(factor >= 0 && factor <= 1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the factor is ", factor, "; it must be from 0 to 1"));
  }
  const Parameter parameter{.gradient = gradient};
  SPILLWAY_ASSIGN_OR_RETURN(const auto gradients, gradients_to_scale(core, {&parameter, 1}));
  note_scale(gradients, factor);
  return absl::OkStatus();
}

absl::StatusOr<Clipping> clip_grad_norm(Core& core, std::span<const Parameter> parameters,
                                        double max_norm, AddUp add_up) {
  if (!(max_norm >= 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_norm is ", max_norm, "; it must be at least 0"));
  }
  const auto gradients = gradients_to_scale(core, parameters);
  SPILLWAY_ASSIGN_OR_RETURN(const double total, add_up(gradients.ok() ? squares_of(core, *gradients)
                                                                      : gradients.status()));

  // LibTorch's formula.
  const double norm = std::sqrt(total);
  const double scale = max_norm / (norm + 1e-6);
  const Clipping clipping{norm, scale >= 1 ? 1.0F : static_cast<float>(scale)};
  note_scale(*gradients, clipping.scale);
  return clipping;
}

}  // namespace spillway::engine
