// Recurrent layers with a tiled weight. LibTorch's fused kernels want all weights at once, so these
// are made of products, and the input's projection is one product for the whole sequence.

#include <ATen/ATen.h>

#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// Those that the layer lacks are undefined.
struct Weights {
  Tensor input, hidden, input_bias, hidden_bias, projection;
};

// The hidden state, and an LSTM's cell.
using State = std::vector<Tensor>;

State advance(std::string_view kind, const Tensor& from_input, const State& state,
              const Weights& weights) {
  const Tensor from_hidden = at::linear(state[0], weights.hidden, weights.hidden_bias);
  if (kind == "gru") {
    const std::vector<Tensor> input = from_input.chunk(3, 1);
    const std::vector<Tensor> hidden = from_hidden.chunk(3, 1);
    const Tensor fresh = (input[2] + (input[0] + hidden[0]).sigmoid() * hidden[2]).tanh();
    return {fresh + (input[1] + hidden[1]).sigmoid() * (state[0] - fresh)};
  }
  const Tensor sum = from_input + from_hidden;
  if (kind != "lstm") return {kind == "rnn_tanh" ? sum.tanh() : sum.relu()};
  const std::vector<Tensor> gates = sum.chunk(4, 1);
  const Tensor cell = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh();
  const Tensor hidden = gates[3].sigmoid() * cell.tanh();
  return {weights.projection.defined() ? at::linear(hidden, weights.projection) : hidden, cell};
}

// `rows` are packed: at each time, those of the sequences that are that long. The others keep their
// state meanwhile.
Tensor run_layer(std::string_view kind, const Tensor& rows, c10::IntArrayRef batch_sizes,
                 const Weights& weights, bool reversed, State& state) {
  std::vector<Tensor> steps =
      at::linear(rows, weights.input, weights.input_bias).split_with_sizes(batch_sizes);
  for (size_t i = 0; i < steps.size(); ++i) {
    Tensor& step = steps[reversed ? steps.size() - 1 - i : i];
    const int64_t active = step.size(0);
    State next;
    for (const Tensor& part : state) next.push_back(part.slice(0, 0, active));
    next = advance(kind, step, next, weights);
    step = next[0];
    for (size_t part = 0; part < state.size(); ++part) {
      state[part] = active == state[part].size(0)
                        ? next[part]
                        : at::cat({next[part], state[part].slice(0, active)});
    }
  }
  return at::cat(steps);
}

}  // namespace

Results recur_in_tiles(const Invocation& call) {
  const bool packed = call["batch_sizes"].isTensor();
  const bool batch_first = !packed && call["batch_first"].toBool();
  const Tensor input = batch_first ? call.tensor(0).transpose(0, 1) : call.tensor(0);
  std::vector<int64_t> batch_sizes;
  if (packed) {
    const Tensor sizes = call["batch_sizes"].toTensor().contiguous();
    batch_sizes.assign(sizes.const_data_ptr<int64_t>(),
                       sizes.const_data_ptr<int64_t>() + sizes.numel());
  } else {
    batch_sizes.assign(input.size(0), input.size(1));
  }
  const State initial =
      call["hx"].isTensor() ? State{call["hx"].toTensor()} : call["hx"].toTensorVector();
  const bool projects = initial.size() == 2 && initial[0].size(2) != initial[1].size(2);
  const std::vector<Tensor> parameters = call["params"].toTensorVector();
  const int64_t directions = call["bidirectional"].toBool() ? 2 : 1;

  Tensor rows = packed ? input : input.flatten(0, 1);
  std::vector<std::vector<Tensor>> finals(initial.size());
  size_t taken = 0;
  const auto take = [&](bool present) { return present ? parameters.at(taken++) : Tensor(); };
  for (int64_t layer = 0; layer < call["num_layers"].toInt(); ++layer) {
    if (layer > 0) rows = at::dropout(rows, call["dropout"].toDouble(), call["train"].toBool());
    std::vector<Tensor> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const bool biased = call["has_biases"].toBool();
      const Weights weights{take(true), take(true), take(biased), take(biased), take(projects)};
      State state;
      for (const Tensor& part : initial) state.push_back(part[layer * directions + direction]);
      outputs.push_back(run_layer(call.name(), rows, batch_sizes, weights, direction == 1, state));
      for (size_t part = 0; part < state.size(); ++part) finals[part].push_back(state[part]);
    }
    rows = directions == 1 ? outputs[0] : at::cat(outputs, 1);
  }

  if (!packed) rows = rows.unflatten(0, {input.size(0), input.size(1)});
  torch::jit::Stack results{batch_first ? rows.transpose(0, 1) : rows};
  for (const std::vector<Tensor>& part : finals) results.emplace_back(at::stack(part));
  return results;
}

}  // namespace spillway::libtorch
