// The operations that can use a tensor a tile at a time. Each of these functions returns the call's
// results, or nothing, having done nothing, if its arguments are not of a kind that it can tile.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "libtorch/platform/internals.h"
#include "libtorch/storage/runtime.h"
#include "libtorch/tiling/schemas.h"

namespace spillway::libtorch {

template <typename Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) each_tensor(element, visit);
  }
}

struct Invocation {
  // Without "aten::".
  std::string_view name() const { return name_of(op); }
  // None if the operation has no such argument.
  c10::IValue operator[](std::string_view argument) const {
    const std::optional<int> index = op.schema().argumentIndexWithName(argument);
    return index ? arguments[*index] : c10::IValue();
  }
  const at::Tensor& tensor(size_t index) const { return arguments[index].toTensor(); }
  // Those among the arguments and in their lists.
  std::vector<at::Tensor> tensors() const {
    std::vector<at::Tensor> all;
    for (const c10::IValue& argument : arguments)
      each_tensor(argument, [&](const at::Tensor& each) { all.push_back(each); });
    return all;
  }

  const c10::OperatorHandle& op;
  c10::ArrayRef<c10::IValue> arguments;
};

using Results = std::optional<torch::jit::Stack>;

// As the `memory_format` of the call asks, and otherwise as `pattern` is, if that is defined.
Layout layout_asked_for(const Invocation& call, c10::IntArrayRef sizes, const at::Tensor& pattern);
c10::Device device_asked_for(const Invocation& call, c10::Device usual);
bool asks_for_plain_memory(const Invocation& call);
// The dtype in which the tensor takes part in a product.
c10::ScalarType cast_type(const at::Tensor& tensor);
// The tensor, or a copy that is not in the store.
at::Tensor ordinary(const at::Tensor& tensor);

// _grouped_mm, indexing, and products with one expert. The experts need not be tiled.
Results use_experts(const Invocation& call);
// copy_, and within a build clone, _to_copy, cat and stack, of weights that are still in their
// files.
Results copy_from_files(const Invocation& call);
// The clone with which `contiguous` or `reshape` rearranges a weight. Savers do that to a whole
// model at once, so these results go into the store once they pile up.
Results rearrange_weights(const Invocation& call);

// linear, matmul and their kin.
Results multiply_in_tiles(const Invocation& call);
// addmm_ and addr_ on a tiled matrix.
Results add_product_in_tiles(const Invocation& call);
// embedding, index_select, index_put_ and their kin, on rows.
Results use_rows_in_tiles(const Invocation& call);
// cat and stack.
Results join_in_tiles(const Invocation& call);
// slice_backward and select_backward.
Results spread_in_tiles(const Invocation& call);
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

bool has_out(const c10::FunctionSchema& schema);
// For an operation that writes its result in place or to `out`, the one that returns it instead.
std::optional<c10::OperatorHandle> functional_form_of(const c10::OperatorHandle& op);
Results write_result_in_tiles(const Invocation& call, const c10::OperatorHandle& functional);

// A factory whose result is optimizer state, or more than the budget could hold. `name` is asked
// for only then.
Results make_in_store(const Invocation& call, const std::shared_ptr<Runtime>& runtime, Role role,
                      const std::function<std::string(c10::IntArrayRef)>& name);

}  // namespace spillway::libtorch
