// Tells which new weights are the same for every clip scale and learning rate within a guess.
//
// The bounds are exact for the kernels' own rounding, by this argument. A kernel is a chain of IEEE
// operations and conversions. Each of them is a real function followed by a rounding, and rounding
// never reverses the order of two values. So wherever the real function is monotonic in an
// argument, the rounded one is too. A sum, a root and a product with a factor of known sign are
// monotonic, and a square and a quotient are once the sign of their argument is known. The bounds
// therefore run the kernel's own operations in the kernel's own order, each on the ends that make
// its result least and greatest. By induction, every value that the kernel computes for inputs
// within the guess lies between two that are computed here, with no margin needed. That the whole
// update is not monotonic in the scale costs only tightness, since the first and the second moment
// are bounded as if each had a scale of its own.
//
// The order says nothing about a NaN, or about the sign of a zero. So an element counts as decided
// only if its divisor is finite and above zero and both ends of its master are finite and on the
// same side of zero. An infinity or a NaN anywhere earlier reaches one of those tests, because
// ends are chosen by comparisons and never by a minimum or a maximum that could drop it.
#pragma once

#include "optim/update_rule.h"

namespace spillway::optim {

// The inputs that an update is expected to have. The two ends differ only in the gradient's scale
// and the learning rate, which are finite and not negative.
struct UpdateGuess {
  bool covers(const UpdateInputs& inputs) const;

  UpdateInputs low;
  UpdateInputs high;
};

double learning_rate_of(const RuleOptions& options);
RuleOptions with_learning_rate(RuleOptions options, double lr);

enum class Verdict : uint8_t { kSame = 0, kChanged = 1, kUndecided = 2 };

// Reads the arrays, and gives a verdict for each element. `weights` gets the new value of each one
// that is decided.
void judge_update(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& arrays,
                  Verdict* verdicts, void* weights);

}  // namespace spillway::optim
