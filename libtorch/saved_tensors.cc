#include "libtorch/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>

#include "libtorch/intercept.h"
#include "libtorch/internals.h"
#include "libtorch/runtime.h"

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
    activation_ = runtime->activations.save(tensor);
    if (activation_ && !is_tagged(tensor)) {
      layout_.emplace(tensor);
      type_ = tensor.scalar_type();
    } else {
      whole_ = tensor.tensor_data();
    }
    runtime->activations.drain();
  }

  at::Tensor call_unpack_hook() override {
    c10::Storage storage =
        activation_ ? activation_->fetch(activation_.use_count() == 1) : c10::Storage();
    at::Tensor tensor = layout_ ? tensor_on(std::move(storage), type_, *layout_) : whole_;
    version_.check(tensor);
    return tensor;
  }

 private:
  std::shared_ptr<Runtime> runtime_;  // until it is packed
  VersionCheck version_;
  std::shared_ptr<Activation> activation_;
  // Either of these.
  at::Tensor whole_;
  std::optional<Layout> layout_;
  c10::ScalarType type_ = c10::kByte;
};

struct HookedEngine final : autograd::Engine {
  // It ends as LibTorch's own does, which stops its threads.
  static autograd::Engine& instance() {
    static HookedEngine engine;
    return engine;
  }

  Hooks get_default_saved_variable_hooks() override {
    if (scope != nullptr) return scope->make();
    std::shared_ptr<Runtime> runtime = Runtime::last_used();
    if (!runtime || !(runtime->activations.may_spill() || is_in_autocast())) return nullptr;
    return std::make_unique<Spilling>(std::move(runtime));
  }
};

}  // namespace

bool install_saved_tensor_hooks() {
  static const bool installed = [] {
    if (&autograd::Engine::get_default_engine() != &autograd::Engine::get_base_engine())
      return false;
    autograd::set_default_engine_stub(&HookedEngine::instance);
    return true;
  }();
  return installed;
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
