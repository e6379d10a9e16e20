#include "engine/train/guesser.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spillway::engine {
namespace {

// A wider guess is right more often, and leaves more weights undecided. A wrong one costs far more,
// so a scale may be off by the factor that is typical, to this power, within these limits.
constexpr float kTypicalSpreads = 5;
constexpr float kLeastFactor = 1.6F;
constexpr float kMostFactor = 3;
// A schedule may turn round or speed up, so the rate may move by this many times its last change.
constexpr double kRateChanges = 3;

float median_of(std::span<float> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

}  // namespace

void Guesser::note(const optim::UpdateInputs& inputs) {
  const double lr = optim::learning_rate_of(inputs.options);
  lr_change_ = std::abs(lr - optim::learning_rate_of(options_));
  other_options_changed_ = steps_ == 0 || optim::with_learning_rate(options_, lr) != inputs.options;
  options_ = inputs.options;
  scales_[steps_++ % kRememberedSteps] = inputs.gradient_scale;
}

std::optional<optim::UpdateGuess> Guesser::guess(const optim::UpdateInputs& next,
                                                 DType weight_dtype) const {
  if (other_options_changed_) return std::nullopt;
  absl::InlinedVector<float, kRememberedSteps> recent(
      scales_.begin(), scales_.begin() + std::min<uint64_t>(steps_, kRememberedSteps));
  const float usual = median_of(recent);
  const auto [least, most] = std::pair(recent.front(), recent.back());
  if (!(least > 0)) return std::nullopt;
  optim::UpdateGuess guess{next, next};
  guess.low.gradient_scale = guess.high.gradient_scale = usual;

  // An fp32 weight shows every bit of the inputs, so they have to repeat exactly.
  if (weight_dtype == DType::kFloat32)
    return lr_change_ == 0 && usual == most && recent[1] == most ? std::optional(guess)
                                                                 : std::nullopt;
  if (least < most) {
    for (float& each : recent) each = std::max(each / usual, usual / each);
    const float factor =
        std::clamp(std::pow(median_of(recent), kTypicalSpreads), kLeastFactor, kMostFactor);
    guess.low.gradient_scale = usual / factor;
    // Clipping never makes a gradient larger.
    guess.high.gradient_scale = std::min(usual * factor, std::max(most, 1.0F));
  }
  const double lr = optim::learning_rate_of(options_);
  const double leeway = kRateChanges * lr_change_;
  if (!std::isfinite(lr + leeway)) return std::nullopt;
  guess.low.options = optim::with_learning_rate(options_, std::max(0.0, lr - leeway));
  guess.high.options = optim::with_learning_rate(options_, lr + leeway);
  return guess;
}

}  // namespace spillway::engine
