// The operations that can use a tensor a tile at a time. Each of these functions returns the call's
// results, or nothing, having done nothing, if its arguments are not of a kind that it can tile.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "libtorch/runtime.h"

namespace spillway::libtorch {

struct Invocation {
  // Without "aten::".
  std::string_view name() const {
    const std::string_view whole = op.schema().name();
    return whole.substr(whole.find("::") + 2);
  }
  // None if the operation has no such argument.
  c10::IValue operator[](std::string_view argument) const {
    const std::optional<int> index = op.schema().argumentIndexWithName(argument);
    return index ? arguments[*index] : c10::IValue();
  }
  const at::Tensor& tensor(size_t index) const { return arguments[index].toTensor(); }

  const c10::OperatorHandle& op;
  c10::ArrayRef<c10::IValue> arguments;
};

using Results = std::optional<torch::jit::Stack>;

// linear, matmul, mm and addmm.
Results multiply_in_tiles(const Invocation& call);
// embedding, and index_select of rows.
Results look_up_in_tiles(const Invocation& call);
// lstm, gru, rnn_tanh and rnn_relu.
Results recur_in_tiles(const Invocation& call);
Results map_in_tiles(const Invocation& call);
// copy_, clone and _to_copy.
Results copy_in_tiles(const Invocation& call);
// Whether that _to_copy is to a GPU, which would use its result in tiles.
bool outgrows_its_device(const Invocation& call);
Results reduce_in_tiles(const Invocation& call);
// equal and allclose.
Results compare_in_tiles(const Invocation& call);
// A factory whose result the budget could not hold. `name` is asked for only then.
Results make_in_store(const Invocation& call, const std::shared_ptr<Runtime>& runtime, Role role,
                      const std::function<std::string(c10::IntArrayRef)>& name);

}  // namespace spillway::libtorch
