#include "libtorch/autograd/gradient_hook.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "libtorch/storage/devices.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

struct HookTable {
  Mutex mutex;
  absl::flat_hash_map<const c10::TensorImpl*, std::weak_ptr<GradientHook>> by_parameter
      ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since optimizers in static variables may outlive anything.
HookTable& hook_table() {
  static auto* const instance = new HookTable;
  return *instance;
}

std::shared_ptr<GradientHook> find_hook(const at::Tensor& parameter) {
  HookTable& all = hook_table();
  const UnwindableLock lock(all.mutex);
  const auto found = all.by_parameter.find(parameter.unsafeGetTensorImpl());
  return found == all.by_parameter.end() ? nullptr : found->second.lock();
}

// A node's stream cannot be set otherwise. See ThrowFlag in internals.cc for the means.
c10::Stream& stream_of_input(autograd::InputMetadata& input);
template <c10::Stream autograd::InputMetadata::* kStream>
struct InputStream {
  friend c10::Stream& stream_of_input(autograd::InputMetadata& input) { return input.*kStream; }
};
template struct InputStream<&autograd::InputMetadata::stream_>;

// A custom function's forward runs without either kind of gradient, after its edges have been made.
bool is_forward_pass() {
  const bool in_function =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  return (c10::GradMode::is_enabled() || in_function) && autograd::get_current_graph_task_id() < 0;
}

thread_local std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> unshared_incoming;

// Before the node runs, autograd has exactly one reference to the gradient. Later it has several.
class NoteUnshared final : public autograd::FunctionPreHook {
 public:
  explicit NoteUnshared(const autograd::Node& node) : node_(node) {}

  autograd::variable_list operator()(const autograd::variable_list& inputs) override {
    unshared_incoming.reset();
    const at::Tensor& incoming = inputs.at(0);
    if (incoming.defined() && incoming.is_cuda() && node_.pre_hooks().back().get() == this &&
        is_unshared(incoming)) {
      unshared_incoming = incoming.storage().getWeakStorageImpl();
    }
    return inputs;
  }

 private:
  const autograd::Node& node_;
};

void await_end_of_backward(const std::shared_ptr<Runtime>& runtime) {
  const int task = autograd::get_current_graph_task_id();
  // Interleaved passes come here in turn, each on its own thread.
  static thread_local std::pair<const Runtime*, int> last;
  if (task < 0 || std::exchange(last, {runtime.get(), task}) ==
                      std::pair<const Runtime*, int>(runtime.get(), task))
    return;
  runtime->has_run_backward = true;
  autograd::Engine::get_default_engine().queue_callback(
      [runtime] { check(runtime->engine.end_backward()); });
}

struct NodeMutex : autograd::Node {
  static std::mutex& of(autograd::Node& node) { return node.*&NodeMutex::mutex_; }
};

// With `grad_dtype`, a gradient may have another dtype than its parameter, and has to keep it.
at::Tensor in_store(const at::Tensor& gradient, const at::Tensor& parameter,
                    const ManagedStorage& weights, bool lends) {
  if (gradient.dtype() == parameter.dtype() || gradient.scalar_type() == c10::kFloat)
    return managed_gradient(gradient, parameter, weights, lends);
  TORCH_CHECK(!weights.shared(), "spillway: ranks exchange the gradient of ", weights.name(),
              " in its weights' dtype; leave its grad_dtype as it was");
  if (ManagedStorage::of(gradient) != nullptr) return gradient;
  const Role role =
      dtype_of(gradient.scalar_type()) == DType::kByte ? Role::kActivation : Role::kGradient;
  at::Tensor copy =
      ManagedStorage::zeros(weights.runtime(), dense_like(gradient), gradient.scalar_type(),
                            gradient.device(), weights.name() + ".grad", {role});
  copy_by_tiles(split(copy), copy, gradient);
  return copy;
}

class CatchHook final : public autograd::FunctionPostHook {
 public:
  CatchHook(at::Tensor parameter, autograd::Node& node)
      : parameter_(std::move(parameter)), node_(node) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& inputs) override {
    // Another thread's backward pass may be adding to the same gradient.
    const std::lock_guard lock(NodeMutex::of(node_));
    at::Tensor& gradient = parameter_.mutable_grad();
    const ManagedStorage* const weights = ManagedStorage::of(parameter_);
    if (weights != nullptr && gradient.defined() && replaceable(gradient, inputs.at(0), *weights) &&
        weights->dtype() == dtype_of(parameter_.scalar_type())) {
      // A hook of the user's has seen it by now, and may have kept an alias.
      const bool lends =
          is_unshared(gradient) || (GradientHook::is_incoming_and_unshared(gradient) &&
                                    !autograd::impl::post_acc_grad_hooks(parameter_));
      gradient = in_store(gradient, parameter_, *weights, lends);
    }
    unshared_incoming.reset();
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
  autograd::Node& node_;
};

}  // namespace

struct GradientHook::Hooks {
  explicit Hooks(const at::Tensor& parameter) {
    // A frozen parameter has no node, and may be thawed between two steps.
    const bool trained = parameter.requires_grad();
    parameter.set_requires_grad(true);
    node = autograd::impl::grad_accumulator(parameter);
    parameter.set_requires_grad(trained);
    auto note = std::make_unique<NoteUnshared>(*node);
    before = note.get();
    node->add_pre_hook(std::move(note));
    after = node->add_post_hook(std::make_unique<CatchHook>(parameter, *node));
  }
  ~Hooks() {
    std::erase_if(node->pre_hooks(), [&](const auto& hook) { return hook.get() == before; });
    node->del_post_hook(after);
  }
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;

  decltype(autograd::impl::grad_accumulator(at::Tensor())) node;
  const autograd::FunctionPreHook* before = nullptr;
  uintptr_t after = 0;
};

GradientHook::GradientHook(at::Tensor parameter) : parameter_(std::move(parameter)) {}

GradientHook::~GradientHook() {
  HookTable& all = hook_table();
  const UnwindableLock lock(all.mutex);
  const auto own = all.by_parameter.find(parameter_.unsafeGetTensorImpl());
  if (own != all.by_parameter.end() && own->second.expired()) all.by_parameter.erase(own);
}

std::shared_ptr<GradientHook> GradientHook::of(const at::Tensor& parameter) {
  HookTable& all = hook_table();
  const UnwindableLock lock(all.mutex);
  std::weak_ptr<GradientHook>& known = all.by_parameter[parameter.unsafeGetTensorImpl()];
  std::shared_ptr<GradientHook> hook = known.lock();
  if (!hook) known = hook = std::shared_ptr<GradientHook>(new GradientHook(parameter));
  return hook;
}

void GradientHook::attach() {
  const std::lock_guard lock(mutex_);
  if (!hooks_ || autograd::impl::try_get_grad_accumulator(parameter_) != hooks_->node) {
    hooks_ = std::make_unique<Hooks>(parameter_);
  }
}

void GradientHook::note_use(const at::Tensor& tensor) {
  const autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr || !meta->requires_grad_ || meta->grad_fn_ || !is_forward_pass()) return;
  auto node = meta->grad_accumulator_.lock();
  if (node && !node->input_metadata(0).is_same_shape(tensor) && find_hook(tensor)) {
    node = {};
    autograd::impl::set_grad_accumulator(tensor, decltype(meta->grad_accumulator_)(node));
  }
  const bool hooked = node && !node->post_hooks().empty();
  if (hooked && (tensor.is_cpu() || node->input_metadata(0).stream() == stream_of(tensor.device())))
    return;
  const std::shared_ptr<GradientHook> hook = find_hook(tensor);
  if (!hook) return;
  hook->attach();
  if (node) stream_of_input(node->mutable_input_metadata(0)) = stream_of(tensor.device());
}

bool GradientHook::is_incoming_and_unshared(const at::Tensor& values) {
  return unshared_incoming && values.has_storage() &&
         unshared_incoming->_unsafe_get_target() == values.storage().unsafeGetStorageImpl();
}

}  // namespace spillway::libtorch
