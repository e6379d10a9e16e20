#include "libtorch/tiled_autograd.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "libtorch/gradients.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

bool may_overlap(const Layout& layout) {
  std::vector<std::pair<int64_t, int64_t>> by_stride;
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] > 1) by_stride.emplace_back(layout.strides[dim], layout.sizes[dim]);
  }
  std::ranges::sort(by_stride);
  int64_t span = 1;
  for (const auto& [stride, size] : by_stride) {
    if (stride < span) return true;
    span += (size - 1) * stride;
  }
  return false;
}

// The tensor that gets the operand's gradient.
at::Tensor receiver_of(const at::Tensor& operand) {
  if (tiled(operand) == nullptr || !operand.is_view() || !operand.grad_fn()) return operand;
  // A custom function may return a view, and has a backward of its own.
  if (autograd::impl::get_view_autograd_meta(operand)->get_creation_meta() ==
      autograd::CreationMeta::IN_CUSTOM_FUNCTION)
    return operand;
  const at::Tensor base(operand._base());
  const bool plain = base.requires_grad() && base.is_non_overlapping_and_dense() &&
                     base.dtype() == operand.dtype() && base.is_neg() == operand.is_neg() &&
                     !may_overlap(operand);
  return plain ? base : operand;
}

// If nothing looks at a gradient on its way to the parameter, its tiles may go straight to their
// owners. Otherwise each rank has to hold its own whole.
bool is_only_accumulated(const at::Tensor& parameter) {
  const auto* const wanted = autograd::get_current_graph_task_exec_info();
  return (wanted == nullptr || wanted->empty()) && autograd::impl::hooks(parameter).empty() &&
         !autograd::impl::post_acc_grad_hooks(parameter);
}

// What it takes to make an operand's gradient, without keeping the operand.
class GradientRecipe {
 public:
  GradientRecipe(const at::Tensor& operand, const at::Tensor& receiver)
      : whole_(dense_like(receiver)), operand_(whole_), options_(operand.options()) {
    if (!receiver.is_same(operand)) {
      operand_ = {operand.sizes(), operand.strides(),
                  operand.storage_offset() - receiver.storage_offset()};
    }
    const ManagedStorage* const storage = tiled(operand);
    if (storage == nullptr || receiver.numel() == 0) return;
    runtime_ = storage->runtime();
    name_ = storage->name();
    if (receiver.is_leaf() && storage->role() == Role::kParameter &&
        storage->dtype() == dtype_of(operand.scalar_type())) {
      weights_ = storage->id();
      keep_weights_ = operand.storage();
      if (storage->shared()) shared_ = receiver;
    }
  }

  GradientSum make() const {
    const c10::ScalarType type = options_.dtype().toScalarType();
    if (!runtime_)
      return {at::empty_strided(whole_.sizes, whole_.strides, options_).zero_(), operand_};
    TORCH_CHECK(dtype_of(type) != DType::kByte, "spillway: ", name_,
                " is used in tiles and has the dtype ", type,
                ", so it cannot have a gradient; convert it to Float, BFloat16 or Half");
    const auto zeros = [&](Purpose purpose) {
      return ManagedStorage::zeros(runtime_, whole_, type, options_.device(), name_ + ".grad",
                                   purpose);
    };
    if (!shared_.defined())
      return {zeros({.role = Role::kGradient, .weights = weights_}), operand_};
    if (is_only_accumulated(shared_)) {
      at::Tensor& own = shared_.mutable_grad();
      if (!own.defined()) own = zeros({Role::kGradient, /*shared=*/true, weights_});
      if (gradient_id(own, shared_, *stored(shared_)) != TensorId::kNone)
        return {own, operand_, /*delivered=*/true};
    }
    return {zeros({Role::kGradient}), operand_};
  }

 private:
  Layout whole_;
  Layout operand_;
  at::TensorOptions options_;
  std::shared_ptr<Runtime> runtime_;  // null for an ordinary gradient
  std::string name_;
  TensorId weights_ = TensorId::kNone;
  c10::Storage keep_weights_;
  at::Tensor shared_;  // the parameter, if ranks share it
};

struct Recording : torch::CustomClassHolder {
  std::vector<GradientRecipe> recipes;
  Backward backward;
};

struct TiledOperation : autograd::Function<TiledOperation> {
  // In a struct, autograd does not take these for inputs.
  struct Given {
    const at::Tensor& result;
    autograd::variable_list saved;
    c10::intrusive_ptr<Recording> recording;
  };

  static at::Tensor forward(autograd::AutogradContext* context, at::TensorList /*receivers*/,
                            const Given& given) {
    context->save_for_backward(given.saved);
    context->saved_data["recording"] = c10::IValue::make_capsule(given.recording);
    return given.result;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "spillway: an operation that ran in tiles has no second ",
                "derivative; call backward without create_graph, or raise the budget or tile_size");
    const auto& recording =
        static_cast<const Recording&>(*context->saved_data["recording"].toCapsule());
    GradientSums sums(recording.recipes.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      if (context->needs_input_grad(i)) sums[i].emplace(recording.recipes[i].make());
    }
    recording.backward(gradients[0], context->get_saved_variables(), sums);
    autograd::variable_list totals(sums.size() + 1);
    for (size_t i = 0; i < sums.size(); ++i) {
      if (sums[i]) totals[i] = sums[i]->total();
    }
    return totals;
  }
};

}  // namespace

void GradientSum::add(const Tile& tile, const at::Tensor& values) {
  const at::Tensor part = view_of(gradient_, tile.of(operand_));
  if (stored(part) != nullptr) return add_to_gradient(part, values, is_unshared(values));
  part.add_(values.to(part.device()));
}

bool is_recorded(at::TensorList operands) {
  return c10::GradMode::is_enabled() &&
         std::ranges::any_of(operands,
                             [](const at::Tensor& operand) { return operand.requires_grad(); });
}

at::Tensor record(const at::Tensor& result, at::TensorList operands, at::TensorList saved,
                  Backward backward) {
  if (!is_recorded(operands) || !(result.is_floating_point() || result.is_complex())) return result;
  TiledOperation::Given given{result, {}, c10::make_intrusive<Recording>()};
  given.recording->backward = std::move(backward);
  for (const at::Tensor& tensor : saved) {
    const bool as_it_is = !tensor.defined() || !tensor.requires_grad();
    given.saved.push_back(as_it_is ? tensor : tensor.detach());
  }
  autograd::variable_list receivers;
  for (const at::Tensor& operand : operands) {
    given.recording->recipes.emplace_back(operand, receivers.emplace_back(receiver_of(operand)));
  }
  return TiledOperation::apply(at::TensorList(receivers), given);
}

}  // namespace spillway::libtorch
