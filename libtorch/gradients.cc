#include "libtorch/gradients.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "libtorch/devices.h"
#include "libtorch/internals.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// Adds values to an engine gradient that is laid out like `pattern`.
void accumulate(Engine& engine, TensorId id, const at::Tensor& pattern, at::Tensor values) {
  const bool usable = ManagedStorage::of(values) == nullptr && !values.is_neg() &&
                      !values._is_zerotensor() && values.dtype() == pattern.dtype() &&
                      values.device() == pattern.device() &&
                      same_layout(pattern.sizes(), pattern.strides(), values);
  if (!usable) {
    const c10::NoGradGuard no_grad;
    values = at::empty_strided(pattern.sizes(), pattern.strides(), pattern.options()).copy_(values);
  }
  const std::span bytes(static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes());
  const auto hand_in = [&](DeviceStream stream) { return engine.accumulate(id, bytes, stream); };
  check(values.is_cpu() ? engine.accumulate(id, bytes) : on_stream(values.device(), hand_in));
}

// The storage, if the tensor is a whole gradient that the engine may change without a lease.
ManagedStorage* whole_gradient(const at::Tensor& tensor) {
  ManagedStorage* const storage = ManagedStorage::of(tensor);
  const bool whole = storage != nullptr && storage->is_gradient() && covers_storage(tensor) &&
                     storage->dtype() == dtype_of(tensor.scalar_type()) && !tensor.is_neg();
  return whole ? storage : nullptr;
}

class CatchHook final : public autograd::FunctionPostHook {
 public:
  explicit CatchHook(at::Tensor parameter) : parameter_(std::move(parameter)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& inputs) override {
    at::Tensor& gradient = parameter_.mutable_grad();
    const ManagedStorage* const weights = ManagedStorage::of(parameter_);
    if (weights != nullptr && gradient.defined() && replaceable(gradient, inputs.at(0)) &&
        weights->dtype() == dtype_of(parameter_.scalar_type())) {
      gradient = managed_gradient(gradient, parameter_, *weights);
    }
    return outputs;
  }

 private:
  // A gradient that the user set and still refers to has to stay the tensor that it is.
  bool replaceable(const at::Tensor& gradient, const at::Tensor& incoming) const {
    if (gradient.layout() != c10::kStrided || gradient.requires_grad() ||
        !parameter_.is_non_overlapping_and_dense() || ManagedStorage::of(gradient) != nullptr) {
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
                    storage->dtype() == weights.dtype() &&
                    same_layout(parameter.sizes(), parameter.strides(), gradient);
  return fits ? storage->id() : TensorId::kNone;
}

at::Tensor managed_gradient(const at::Tensor& values, const at::Tensor& parameter,
                            const ManagedStorage& weights) {
  const TensorId id = check(weights.engine().add_gradient(weights.id(), parameter.numel()));
  at::Tensor gradient =
      tensor_on(ManagedStorage::for_gradient(weights.runtime(), id, weights.dtype(),
                                             parameter.nbytes(), weights.device()),
                parameter.scalar_type());
  gradient.unsafeGetTensorImpl()->set_sizes_and_strides(parameter.sizes(), parameter.strides());
  tag(gradient);
  accumulate(weights.engine(), id, parameter, values);
  return gradient;
}

bool try_accumulate(const at::Tensor& gradient, const at::Tensor& addend) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  if (storage == nullptr || storage->is_leased() || gradient.requires_grad() ||
      (addend.requires_grad() && c10::GradMode::is_enabled()) ||
      addend.device() != gradient.device() || addend.layout() != c10::kStrided ||
      addend.is_nested() || addend.dtype() != gradient.dtype() ||
      addend.sizes() != gradient.sizes()) {
    return false;
  }
  accumulate(storage->engine(), storage->id(), gradient, addend);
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
