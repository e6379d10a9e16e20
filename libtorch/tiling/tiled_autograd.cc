#include "libtorch/tiling/tiled_autograd.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "libtorch/storage/gradients.h"
#include "libtorch/storage/micro_batch.h"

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

// The tensor that may get the operand's gradient in its place.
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

// Whether nothing looks at a gradient between those two places of the graph.
bool is_unwatched(const autograd::Edge& view, const autograd::Edge& base) {
  const auto* const wanted = autograd::get_current_graph_task_exec_info();
  for (autograd::Node* node = view.function.get(); node != base.function.get();
       node = node->next_edge(0).function.get()) {
    if (node == nullptr || node->num_outputs() != 1 || !node->tensor_pre_hooks().empty() ||
        !node->retains_grad_hooks().empty() || !node->pre_hooks().empty() ||
        !node->post_hooks().empty()) {
      return false;
    }
    if (wanted != nullptr && wanted->contains(node) && wanted->at(node).captures_) return false;
  }
  return true;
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
      if (MicroBatch* const batch = MicroBatch::current())
        batch->before_adding_to_gradient(shared_);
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

// The inputs of its node are the operands, and then the bases of those that are views.
struct Recording : torch::CustomClassHolder {
  struct Operand {
    GradientRecipe own;
    std::optional<GradientRecipe> of_base;
    size_t base_input = 0;
  };

  std::vector<Operand> operands;
  Backward backward;
  Derivative derivative;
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
    const auto& recording =
        static_cast<const Recording&>(*context->saved_data["recording"].toCapsule());
    const auto node = autograd::get_current_node();
    const size_t count = recording.operands.size();
    std::vector<bool> wanted(count);
    for (size_t i = 0; i < count; ++i) wanted[i] = context->needs_input_grad(i);
    autograd::variable_list totals;
    if (c10::GradMode::is_enabled() || !recording.backward) {
      TORCH_CHECK(
          recording.derivative, "spillway: of the operations that run in tiles, only ",
          "products have a second derivative; call backward without create_graph, or raise ",
          "the budget or tile_size");
      totals = recording.derivative(gradients[0], context->get_saved_variables(), wanted);
      totals.resize(node->num_outputs() + 1);
      return totals;
    }

    GradientSums sums(count);
    std::vector<size_t> inputs(count);
    for (size_t i = 0; i < count; ++i) {
      const auto& [own, of_base, base_input] = recording.operands[i];
      if (!wanted[i]) continue;
      const bool skips_view =
          of_base && is_unwatched(node->next_edge(i), node->next_edge(base_input));
      inputs[i] = skips_view ? base_input : i;
      sums[i].emplace(skips_view ? of_base->make() : own.make());
    }
    recording.backward(gradients[0], context->get_saved_variables(), sums);
    totals.resize(node->num_outputs() + 1);
    for (size_t i = 0; i < count; ++i) {
      if (sums[i]) totals[inputs[i]] = sums[i]->total();
    }
    return totals;
  }
};

struct Overwrite : autograd::Function<Overwrite> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& target,
                            const at::Tensor& /*values*/, const std::function<void()>& write) {
    write();
    context->mark_dirty({target});
    return target;
  }

  static autograd::variable_list backward(autograd::AutogradContext* /*context*/,
                                          const autograd::variable_list& gradients) {
    return {at::zeros_like(gradients[0]), gradients[0], {}};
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
                  Backward backward, Derivative derivative) {
  if (!is_recorded(operands) || !(result.is_floating_point() || result.is_complex())) return result;
  TiledOperation::Given given{result, {}, c10::make_intrusive<Recording>()};
  for (const at::Tensor& tensor : saved) {
    const bool as_it_is = derivative || !tensor.defined() || !tensor.requires_grad();
    given.saved.push_back(as_it_is ? tensor : tensor.detach());
  }
  autograd::variable_list inputs = operands.vec();
  for (const at::Tensor& operand : operands) {
    auto& recipes = given.recording->operands.emplace_back(Recording::Operand{{operand, operand}});
    const at::Tensor receiver = receiver_of(operand);
    if (receiver.is_same(operand)) continue;
    recipes.of_base.emplace(operand, receiver);
    recipes.base_input = inputs.size();
    inputs.push_back(receiver);
  }
  given.recording->backward = std::move(backward);
  given.recording->derivative = std::move(derivative);
  return TiledOperation::apply(at::TensorList(inputs), given);
}

void record_overwrite(const at::Tensor& target, const at::Tensor& values,
                      const std::function<void()>& write) {
  autograd::check_inplace(target, /*requires_grad=*/true);
  Overwrite::apply(target, values, write);
}

}  // namespace spillway::libtorch
