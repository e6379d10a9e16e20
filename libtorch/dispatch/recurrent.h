// Recurrent layers on a GPU, where cuDNN wants all weights of a module in one block of memory.
#pragma once

#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {

// For lstm, gru, rnn_tanh and rnn_relu: whether the managed weights are too many to lease at once.
bool has_too_many_weights(const Invocation& call);

// Does what the module's `flatten_parameters` would, which cannot since it compares addresses. It
// does nothing unless all weights are managed, apart from each other and without aliases. cuDNN
// then makes a copy for each call, as it does for ordinary weights that are not flat.
void flatten_weights(const Invocation& call);

}  // namespace spillway::libtorch
