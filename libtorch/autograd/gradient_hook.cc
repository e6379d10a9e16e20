#include "libtorch/autograd/gradient_hook.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/engine.h>

#include "libtorch/storage/devices.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// A node's stream cannot be set otherwise. See ThrowFlag in internals.cc for the means.
c10::Stream& stream_of_input(autograd::InputMetadata& input);
template <c10::Stream autograd::InputMetadata::* kStream>
struct InputStream {
  friend c10::Stream& stream_of_input(autograd::InputMetadata& input) { return input.*kStream; }
};
template struct InputStream<&autograd::InputMetadata::stream_>;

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

// With `grad_dtype`, a gradient may have another dtype than its parameter, and has to keep it. One
// of a dtype that the engine does not sum is stored as plain bytes.
at::Tensor in_store(const at::Tensor& gradient, const at::Tensor& parameter,
                    const ManagedStorage& weights, bool lends) {
  if (weights.dtype() != DType::kByte &&
      (gradient.dtype() == parameter.dtype() || gradient.scalar_type() == c10::kFloat))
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
    if (weights == nullptr) return outputs;
    weights->runtime()->has_new_gradients = true;
    if (weights->shared()) await_end_of_backward(weights->runtime());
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
        incoming.defined() && incoming.has_storage() && share_storage(gradient, incoming);
    return kept || (gradient.use_count() == 1 && gradient.storage().use_count() == 1);
  }

  const at::Tensor parameter_;
  autograd::Node& node_;
};

// A node that is kept has to follow its parameter's shape and the stream, as a new one would.
GradientHook::NodePtr hooked_node(const at::Tensor& parameter, bool makes_one) {
  static auto* const mutex = new Mutex;
  const UnwindableLock lock(*mutex);
  GradientHook::NodePtr node = autograd::impl::try_get_grad_accumulator(parameter);
  if (node && makes_one && !node->input_metadata(0).is_same_shape(parameter)) {
    node = {};
    autograd::impl::set_grad_accumulator(parameter,
                                         decltype(autograd::AutogradMeta::grad_accumulator_)(node));
  }
  if (!node && makes_one) node = autograd::impl::grad_accumulator(parameter);
  if (!node) return node;
  const auto is_own = [](const auto& hook) {
    return dynamic_cast<CatchHook*>(hook.get()) != nullptr;
  };
  if (std::ranges::none_of(node->post_hooks(), is_own)) {
    node->add_pre_hook(std::make_unique<NoteUnshared>(*node));
    node->add_post_hook(std::make_unique<CatchHook>(parameter, *node));
  }
  return node;
}

bool is_forward_pass() {
  // Python's custom functions run without either kind of gradient, after their edges are made.
  const bool in_function =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  return (c10::GradMode::is_enabled() || in_function) && autograd::get_current_graph_task_id() < 0;
}

}  // namespace

GradientHook::NodePtr GradientHook::attach(const at::Tensor& tensor) {
  const autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr || !meta->requires_grad_ || meta->grad_fn_ || tensor.is_inference())
    return {};
  // The gradient of what ranks share is theirs too, which only a fused optimizer has them expect.
  const ManagedStorage* const weights = ManagedStorage::of(tensor);
  if (weights == nullptr || weights->role() != Role::kParameter ||
      (weights->shared() && !weights->runtime()->has_had_trainer)) {
    return {};
  }
  NodePtr node = hooked_node(tensor, /*makes_one=*/c10::GradMode::is_enabled());
  if (node && !tensor.is_cpu() && is_forward_pass()) {
    const c10::Stream current = stream_of(tensor.device());
    if (node->input_metadata(0).stream() != current)
      stream_of_input(node->mutable_input_metadata(0)) = current;
  }
  return node;
}

GradientHook::NodePtr GradientHook::keep(const at::Tensor& parameter) {
  return parameter.requires_grad() && parameter.is_leaf() && !parameter.is_inference()
             ? hooked_node(parameter, /*makes_one=*/true)
             : NodePtr();
}

bool GradientHook::is_incoming_and_unshared(const at::Tensor& values) {
  return unshared_incoming && values.has_storage() &&
         unshared_incoming->_unsafe_get_target() == values.storage().unsafeGetStorageImpl();
}

}  // namespace spillway::libtorch
