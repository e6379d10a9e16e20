#include "libtorch/gradients.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "core/team.h"
#include "libtorch/devices.h"
#include "libtorch/tiled_autograd.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// at::parallel_for is serial in code that is built without LibTorch's own OpenMP. An iterator's
// loop is split within LibTorch.
void on_intra_op_threads(size_t count, Team::Work work) {
  const at::TensorBase items = at::detail::empty_cpu({static_cast<int64_t>(count)}, at::kByte);
  const auto* const first = static_cast<const char*>(items.const_data_ptr());
  const auto loop = [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
    for (int64_t i = 0; i < size; ++i) work(data[0] - first + i);
  };
  at::TensorIteratorConfig().add_const_input(items).build().for_each(loop, /*grain_size=*/1);
}

// Adds values to a whole managed gradient.
void accumulate(const at::Tensor& gradient, at::Tensor values) {
  const ManagedStorage& storage = *stored(gradient);
  if (storage.tiled()) {
    return each_tile(split(gradient), {gradient, values}, [&](const Tile& tile) {
      add_to_gradient(tile.of(gradient), *Window(tile.of(values), Access::kRead, /*on_host=*/true));
    });
  }
  const bool usable = ManagedStorage::of(values) == nullptr && !values.is_neg() &&
                      !values._is_zerotensor() && values.dtype() == gradient.dtype() &&
                      values.device() == gradient.device() &&
                      same_layout(gradient.sizes(), gradient.strides(), values);
  if (!usable) {
    const c10::NoGradGuard no_grad;
    values =
        at::empty_strided(gradient.sizes(), gradient.strides(), gradient.options()).copy_(values);
  }
  Engine& engine = storage.engine();
  const std::span bytes(static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes());
  const auto hand_in = [&](DeviceStream stream) {
    return engine.accumulate(storage.id(), bytes, stream);
  };
  if (!values.is_cpu()) return check(on_stream(values.device(), hand_in));
  const Team team(storage.shared() ? nullptr : on_intra_op_threads);
  check(engine.accumulate(storage.id(), bytes));
}

// The storage, if the tensor is a whole gradient that the engine may change without a lease.
ManagedStorage* whole_gradient(const at::Tensor& tensor) {
  ManagedStorage* const storage = ManagedStorage::of(tensor);
  const bool whole = storage != nullptr && storage->role() == Role::kGradient &&
                     covers_storage(tensor) && storage->dtype() == dtype_of(tensor.scalar_type()) &&
                     !tensor.is_neg();
  return whole ? storage : nullptr;
}

void await_end_of_backward(const std::shared_ptr<Runtime>& runtime) {
  const int task = autograd::get_current_graph_task_id();
  if (task < 0 || runtime->backward_task.exchange(task) == task) return;
  autograd::Engine::get_default_engine().queue_callback(
      [runtime] { check(runtime->engine.end_backward()); });
}

class CatchHook final : public autograd::FunctionPostHook {
 public:
  explicit CatchHook(at::Tensor parameter) : parameter_(std::move(parameter)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& inputs) override {
    at::Tensor& gradient = parameter_.mutable_grad();
    const ManagedStorage* const weights = ManagedStorage::of(parameter_);
    if (weights != nullptr && gradient.defined() && replaceable(gradient, inputs.at(0), *weights) &&
        weights->dtype() == dtype_of(parameter_.scalar_type())) {
      gradient = managed_gradient(gradient, parameter_, *weights);
    }
    if (weights != nullptr && weights->shared()) await_end_of_backward(weights->runtime());
    return outputs;
  }

 private:
  // A gradient that the user set and still refers to has to stay the tensor that it is.
  bool replaceable(const at::Tensor& gradient, const at::Tensor& incoming,
                   const ManagedStorage& weights) const {
    const ManagedStorage* const managed = ManagedStorage::of(gradient);
    if (gradient.layout() != c10::kStrided || gradient.requires_grad() ||
        !parameter_.is_non_overlapping_and_dense() ||
        (managed != nullptr && managed->shared() == weights.shared())) {
      return false;
    }
    // Autograd keeps the incoming tensor's bytes only if nobody else has that tensor.
    const bool kept =
        incoming.defined() && incoming.has_storage() &&
        gradient.storage().unsafeGetStorageImpl() == incoming.storage().unsafeGetStorageImpl();
    return kept || (gradient.use_count() == 1 && gradient.storage().use_count() == 1);
  }

  const at::Tensor parameter_;
};

}  // namespace

bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const at::Tensor& other) {
  if (sizes != other.sizes()) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other.strides()[dim]) return false;
  }
  return true;
}

TensorId gradient_id(const at::Tensor& gradient, const at::Tensor& parameter,
                     const ManagedStorage& weights) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  const bool fits = storage != nullptr && storage->runtime() == weights.runtime() &&
                    storage->dtype() == weights.dtype() && storage->shared() == weights.shared() &&
                    same_layout(parameter.sizes(), parameter.strides(), gradient);
  return fits ? storage->id() : TensorId::kNone;
}

at::Tensor managed_gradient(const at::Tensor& values, const at::Tensor& parameter,
                            const ManagedStorage& weights) {
  at::Tensor gradient =
      ManagedStorage::zeros(weights.runtime(), {parameter.sizes(), parameter.strides()},
                            parameter.scalar_type(), weights.device(), weights.name() + ".grad",
                            {Role::kGradient, weights.shared(), weights.id()});
  accumulate(gradient, values);
  return gradient;
}

bool try_accumulate(const at::Tensor& gradient, const at::Tensor& addend) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  if (storage == nullptr || storage->is_leased() || gradient.requires_grad() ||
      (addend.requires_grad() && c10::GradMode::is_enabled()) ||
      addend.device() != gradient.device() || addend.layout() != c10::kStrided ||
      addend.is_nested() || addend.dtype() != gradient.dtype() ||
      addend.sizes() != gradient.sizes() || share_storage(addend, gradient)) {
    return false;
  }
  accumulate(gradient, addend);
  autograd::impl::bump_version(gradient);
  return true;
}

bool try_zero(const at::Tensor& gradient) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  if (storage == nullptr || storage->is_leased() || gradient.requires_grad()) return false;
  check(storage->engine().zero(storage->id()));
  autograd::impl::bump_version(gradient);
  return true;
}

// The hook is on the accumulator node, which leaves the tensor's own hook slots to the user. A
// tensor refers to that node only weakly, so this keeps it alive.
struct GradientCatcher::Impl {
  at::Tensor parameter;
  decltype(autograd::impl::grad_accumulator(at::Tensor())) accumulator;
  uintptr_t hook = 0;
};

GradientCatcher::GradientCatcher(const at::Tensor& parameter) : impl_(new Impl{parameter}) {
  // A frozen parameter has no accumulator, and may be thawed between two steps.
  const bool trained = parameter.requires_grad();
  parameter.set_requires_grad(true);
  impl_->accumulator = autograd::impl::grad_accumulator(parameter);
  parameter.set_requires_grad(trained);
  impl_->hook = impl_->accumulator->add_post_hook(std::make_unique<CatchHook>(parameter));
}

GradientCatcher::~GradientCatcher() { impl_->accumulator->del_post_hook(impl_->hook); }

bool GradientCatcher::attached() const {
  return autograd::impl::try_get_grad_accumulator(impl_->parameter) == impl_->accumulator;
}

}  // namespace spillway::libtorch
