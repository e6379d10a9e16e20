// Guesses the inputs of a parameter's next update from those of its last few.
#pragma once

#include <optional>

#include "optim/bounds.h"

namespace spillway::engine {

// Not thread-safe.
class Guesser {
 public:
  // Call it for each update, in order.
  void note(const optim::UpdateInputs& inputs);
  // `next` is what the next update will get if its options stay as they are. There is no guess
  // while too little is known, or if weights of that dtype would show every difference within it.
  std::optional<optim::UpdateGuess> guess(const optim::UpdateInputs& next,
                                          DType weight_dtype) const;

 private:
  static constexpr size_t kRememberedSteps = 8;

  std::array<float, kRememberedSteps> scales_{};
  uint64_t steps_ = 0;
  RuleOptions options_;
  // Between the last two updates.
  double lr_change_ = 0;
  bool other_options_changed_ = true;
};

}  // namespace spillway::engine
