// A patch turns old weights into new ones, for any update that a guess covers.
//
// It has the new value of each weight that changes in the same way under all those updates. For
// the few that are undecided it has the state and the gradient instead, and the usual kernel
// settles them once the inputs are known. A patch never leaves its process, so its layout is free
// to change.
#pragma once

#include "optim/bounds.h"

namespace spillway::optim {

// Reads the arrays, and adds their elements to the end of the patch.
void extend_patch(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& arrays,
                  std::vector<std::byte>& patch);

// Updates the weights of `arrays`, which needs no other pointer. The patch has to have all of those
// elements, however they were divided when it was made.
void apply_patch(const UpdateRule& rule, const UpdateInputs& inputs,
                 std::span<const std::byte> patch, const UpdateArrays& arrays);

}  // namespace spillway::optim
