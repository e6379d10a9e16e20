// Activation checkpointing for LibTorch. It needs no Offload.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace spillway {

namespace libtorch {
// Calls `first` now. Backward calls `again` with tensors that equal `inputs`.
void run_recomputed(const std::vector<at::Tensor>& inputs, const std::function<void()>& first,
                    std::function<void(const std::vector<at::Tensor>&)> again);
}  // namespace libtorch

// Returns `function(arguments...)` and keeps none of the tensors that it saves for backward. When
// backward needs them, it calls the function again, with the random state and the autocast settings
// of the first call. The gradients are the same to the bit. The second call starts from the
// values that the first one found, and what it writes to tensors that were there before it, such as
// batch norm's statistics, is undone. For that, each such tensor is copied until backward.
//
// The function and the arguments are copied, and whatever they refer to must last until backward.
// The second call is on autograd's thread, and what it throws comes from `backward`.
// Tensors that are arguments themselves are saved as autograd saves any other, so they may spill.
template <typename Function, typename... Arguments>
  requires std::invocable<Function&, Arguments&...>
auto recompute(Function function, Arguments... arguments) {
  const auto each_tensor = [](std::tuple<Arguments...>& all, const auto& visit) {
    const auto one = [&]<typename Argument>(Argument& argument) {
      if constexpr (std::is_same_v<Argument, at::Tensor>) visit(argument);
    };
    std::apply([&](Arguments&... each) { (one(each), ...); }, all);
  };
  std::tuple<Arguments...> others(arguments...);
  std::vector<at::Tensor> inputs;
  each_tensor(others, [&](at::Tensor& tensor) { inputs.push_back(std::exchange(tensor, {})); });

  std::optional<std::decay_t<std::invoke_result_t<Function&, Arguments&...>>> result;
  libtorch::run_recomputed(
      inputs, [&] { result.emplace(std::invoke(function, arguments...)); },
      [function, others, each_tensor](const std::vector<at::Tensor>& saved) {
        Function copy = function;
        std::tuple<Arguments...> all = others;
        size_t next = 0;
        each_tensor(all, [&](at::Tensor& tensor) { tensor = saved[next++]; });
        std::apply(copy, all);
      });
  return *std::move(result);
}

}  // namespace spillway
