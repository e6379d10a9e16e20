#include "libtorch/dispatch/recurrent.h"

#include <ATen/ops/_cudnn_rnn_flatten_weight.h>
#include <ATen/ops/cudnn_is_acceptable.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/assignment.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {

bool has_too_many_weights(const Invocation& call) {
  uint64_t bytes = 0;
  for (const c10::IValue& weight : call["params"].toListRef()) {
    const ManagedStorage* const storage = stored(weight.toTensor());
    if (storage == nullptr) continue;
    bytes += weight.toTensor().nbytes();
    if (bytes > storage->tiles().tiled_above_bytes) return true;
  }
  return false;
}

void flatten_weights(const Invocation& call) {
  const at::Tensor& input = call.tensor(0);
  const std::vector<at::Tensor> weights = call["params"].toTensorVector();
  const ManagedStorage* const first = stored(weights[0]);
  const auto movable = [&](const at::Tensor& weight) {
    const ManagedStorage* const storage = stored(weight);
    return storage != nullptr && storage->runtime() == first->runtime() &&
           storage->has_one_user() && !storage->shared() && weight.is_leaf() &&
           !weight.is_inference() && weight.device() == input.device() &&
           weight.dtype() == weights[0].dtype() &&
           std::ranges::count_if(
               weights, [&](const at::Tensor& other) { return other.is_same(weight); }) == 1;
  };
  const c10::InferenceMode not_for_inference_only(false);
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  if (!std::ranges::all_of(weights, movable) || !at::cudnn_is_acceptable(input)) return;

  // In the order of cuDNN's numbers for them.
  constexpr std::array<std::string_view, 4> kModes = {"rnn_relu", "rnn_tanh", "lstm", "gru"};
  const std::vector<at::Tensor> states =
      call["hx"].isTensor() ? std::vector{call["hx"].toTensor()} : call["hx"].toTensorVector();
  const int64_t hidden = states.back().size(2);
  const int64_t layers = call["num_layers"].toInt();
  const bool bidirectional = call["bidirectional"].toBool();
  std::vector<at::Tensor> flat;
  flat.reserve(weights.size());
  for (const at::Tensor& weight : weights) flat.push_back(Window(weight)->clone());
  at::_cudnn_rnn_flatten_weight(flat, std::ssize(weights) / layers / (bidirectional ? 2 : 1),
                                weights[0].size(1),
                                std::ranges::find(kModes, call.name()) - kModes.begin(), hidden,
                                states[0].size(2) == hidden ? 0 : states[0].size(2), layers,
                                /*batch_first=*/false, bidirectional);

  Adoption adoption(first->runtime());
  for (const at::Tensor& each : flat) adoption.add(each, first->name(), /*shared=*/true);
  adoption.commit();
  for (size_t i = 0; i < weights.size(); ++i) {
    stored(weights[i])->settle_masters();
    copy_masters(flat[i], weights[i]);
  }

  for (size_t i = 0; i < weights.size(); ++i) weights[i].set_data(flat[i]);
}

}  // namespace spillway::libtorch
