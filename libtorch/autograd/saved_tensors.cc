#include "libtorch/autograd/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>

#include "libtorch/autograd/dequantized.h"
#include "libtorch/platform/accelerator.h"
#include "libtorch/platform/internals.h"
#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

thread_local const HookScope* scope = nullptr;

class Spilling final : public autograd::SavedVariableHooks {
 public:
  explicit Spilling(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    const std::shared_ptr<Runtime> runtime = std::move(runtime_);
    version_ = VersionCheck(tensor);
    recipe_ = tensor.is_neg() || tensor.is_conj() ? nullptr : Dequantized::of(tensor);
    if (recipe_) {
      weights_ = recipe_->weights();
      written_ = Dequantized::watch(tensor);
    }
    if (runtime && !recipe_) activation_ = runtime->activations.save(tensor);
    if (recipe_ || (activation_ && !is_tagged(tensor))) {
      layout_.emplace(tensor);
      type_ = tensor.scalar_type();
    } else {
      whole_ = tensor.tensor_data();
    }
    if (runtime && (!tensor.is_cuda() || !is_capturing())) runtime->activations.drain();
  }

  at::Tensor call_unpack_hook() override {
    c10::Storage storage = recipe_       ? (*written_ ? *written_ : recipe_->compute())
                           : activation_ ? activation_->fetch(activation_.use_count() == 1)
                                         : c10::Storage();
    at::Tensor tensor = layout_ ? tensor_on(std::move(storage), type_, *layout_) : whole_;
    version_.check(tensor);
    return tensor;
  }

 private:
  std::shared_ptr<Runtime> runtime_;  // until it is packed, and null if nothing may spill
  VersionCheck version_;
  std::shared_ptr<Activation> activation_;
  std::shared_ptr<const Dequantized> recipe_;
  std::vector<c10::Storage> weights_;  // that it is computed from
  // A write through `.data` does not count as a new version, and backward has to see it.
  std::shared_ptr<const c10::Storage> written_;
  // Either of these.
  at::Tensor whole_;
  std::optional<Layout> layout_;
  c10::ScalarType type_ = c10::kByte;
};

class Copying final : public autograd::SavedVariableHooks {
 public:
  explicit Copying(Hooks usual)
      : usual_(usual ? std::move(usual) : std::make_unique<Spilling>(nullptr)) {}

  void call_pack_hook(const at::Tensor& tensor) override { usual_->call_pack_hook(tensor); }
  at::Tensor call_unpack_hook() override {
    at::Tensor tensor = usual_->call_unpack_hook();
    if (stored(tensor) == nullptr || tiled(tensor) != nullptr) return tensor;
    const c10::NoGradGuard no_grad;
    return tensor.clone();
  }

 private:
  const Hooks usual_;
};

// It runs nothing itself. Behind it is LibTorch's own, or Python's.
struct HookedEngine final : autograd::Engine {
  explicit HookedEngine(autograd::Engine& first) : behind(first) {}
  // Never destroyed, since a graph may be made until the process ends.
  static autograd::Engine& instance() {
    static auto* const engine = new HookedEngine(get_default_engine());
    return *engine;
  }

  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    return behind.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
  }
  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return behind.make_anomaly_metadata();
  }
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<autograd::NodeCreationHook>> get_node_creation_hooks() override {
    return behind.get_node_creation_hooks();
  }
#endif

  Hooks get_default_saved_variable_hooks() override {
    return SavingCopies::is_on() ? std::make_unique<Copying>(usual_hooks()) : usual_hooks();
  }

  Hooks usual_hooks() {
    if (scope != nullptr) return scope->make();
    if (Hooks own = behind.get_default_saved_variable_hooks()) return own;
    std::shared_ptr<Runtime> runtime = Runtime::last_used();
    if (runtime && !runtime->activations.may_spill()) runtime = nullptr;
    if (!runtime && !Dequantized::any_alive()) return nullptr;
    return std::make_unique<Spilling>(std::move(runtime));
  }

  autograd::Engine& behind;
};

}  // namespace

void install_saved_tensor_hooks() {
  [[maybe_unused]] static const bool installed = [] {
    HookedEngine::instance();
    autograd::set_default_engine_stub(&HookedEngine::instance);
    return true;
  }();
}

HookScope::HookScope(std::function<Hooks()> make)
    : make_(std::move(make)),
      backward_pass_(autograd::get_current_graph_task_id()),
      outer_(std::exchange(scope, this)) {}
HookScope::~HookScope() { scope = outer_; }

Hooks HookScope::make() const {
  return autograd::get_current_graph_task_id() == backward_pass_ ? make_() : nullptr;
}

void VersionCheck::check(const at::Tensor& tensor) const {
  TORCH_CHECK(counter_.current_version() == version_,
              "a tensor that backward needs, with the sizes ", tensor.sizes(),
              ", has been modified by an inplace operation: it is at version ",
              counter_.current_version(), " and was saved at version ", version_);
}

}  // namespace spillway::libtorch
