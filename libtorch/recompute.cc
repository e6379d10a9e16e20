#include "spillway/recompute.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "libtorch/autograd/journal.h"
#include "libtorch/autograd/saved_tensors.h"
#include "libtorch/dispatch/intercept.h"
#include "libtorch/storage/micro_batch.h"
#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;
using Again = std::function<void(const std::vector<at::Tensor>&)>;

constexpr const char* kAdvice = "; it must do the same each time, so pass what varies as arguments";

class AutocastState {
 public:
  AutocastState() {
    for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA}) {
      settings_.push_back({device, at::autocast::is_autocast_enabled(device),
                           at::autocast::get_autocast_dtype(device)});
    }
  }

  void restore() const {
    for (const auto& [device, enabled, type] : settings_) {
      at::autocast::set_autocast_enabled(device, enabled);
      at::autocast::set_autocast_dtype(device, type);
    }
    at::autocast::set_autocast_cache_enabled(caches_);
  }

 private:
  std::vector<std::tuple<c10::DeviceType, bool, c10::ScalarType>> settings_;
  bool caches_ = at::autocast::is_autocast_cache_enabled();
};

// One tensor that the function saved. It has a value from the second call until it is released.
struct Slot {
  std::vector<int64_t> sizes;
  c10::ScalarType type = c10::kByte;
  VersionCheck version;
  at::Tensor value;
};

// A hook of the second call, which only adds its tensor to a list.
class Listener final : public autograd::SavedVariableHooks {
 public:
  explicit Listener(std::vector<at::Tensor>& saved) : saved_(saved) {}
  void call_pack_hook(const at::Tensor& tensor) override {
    value_ = saved_.emplace_back(tensor.tensor_data());
  }
  at::Tensor call_unpack_hook() override { return value_; }

 private:
  std::vector<at::Tensor>& saved_;  // only until it is packed
  at::Tensor value_;                // the function may run a backward pass of its own
};

std::vector<c10::Device> devices_of(const std::vector<at::Tensor>& inputs) {
  std::vector<c10::Device> devices;
  for (const at::Tensor& input : inputs) {
    if (input.defined()) devices.push_back(input.device());
  }
  if (const auto runtime = Runtime::last_used()) devices.push_back(runtime->device());
  return devices;
}

// One call of `recompute`.
class Frame {
 public:
  Frame(const std::vector<at::Tensor>& inputs, Again again)
      : again_(std::move(again)),
        devices_(devices_of(inputs)),
        first_(devices_, Journal::Scope::kValues) {
    for (const at::Tensor& input : inputs) inputs_.emplace_back(input, /*is_output=*/false);
  }

  std::shared_ptr<Slot> add(const at::Tensor& tensor) {
    auto slot = std::make_shared<Slot>(
        Slot{tensor.sizes().vec(), tensor.scalar_type(), VersionCheck(tensor)});
    const std::lock_guard lock(mutex_);
    slots_.push_back(slot);
    return slot;
  }

  void call_first(const std::function<void()>& first) {
    first_.record(first);
    complete_ = true;
  }

  at::Tensor value_of(const Slot& slot) {
    const std::lock_guard lock(mutex_);
    if (!slot.value.defined()) replay();
    return slot.value;
  }

 private:
  void replay() {
    MicroBatch* const batch = MicroBatch::current();
    const MicroBatch::Hold hold = batch != nullptr ? batch->before_recomputation() : nullptr;
    std::vector<at::Tensor> inputs;
    inputs.reserve(inputs_.size());
    for (const autograd::SavedVariable& input : inputs_) inputs.push_back(input.unpack());
    std::vector<at::Tensor> saved;
    Journal(devices_, Journal::Scope::kValues).rehearse([&] {
      const auto leave = c10::make_scope_exit([outer = AutocastState()] { outer.restore(); });
      first_.undo();
      autocast_.restore();
      // Nobody would clear casts that were cached now, and the next step would use them.
      at::autocast::set_autocast_cache_enabled(false);
      const c10::AutoGradMode recording(true);
      const HookScope listening([&] { return std::make_unique<Listener>(saved); });
      again_(inputs);
    });

    // A backward pass within the first call comes before that call has saved everything.
    TORCH_CHECK(saved.size() == slots_.size() || (!complete_ && saved.size() > slots_.size()),
                "spillway: a recomputed function saved ", slots_.size(),
                " tensors the first time and ", saved.size(), " the second", kAdvice);
    for (size_t i = 0; i < slots_.size(); ++i) {
      const std::shared_ptr<Slot> slot = slots_[i].lock();
      if (!slot) continue;
      TORCH_CHECK(saved[i].sizes() == slot->sizes && saved[i].scalar_type() == slot->type,
                  "spillway: a recomputed function saved ", slot->type, " ",
                  c10::IntArrayRef(slot->sizes), " the first time and ", saved[i].scalar_type(),
                  " ", saved[i].sizes(), " the second", kAdvice);
      slot->value = saved[i];
    }
  }

  const Again again_;
  const std::vector<c10::Device> devices_;
  Journal first_;  // of the first call, so that the second starts from the same values
  const AutocastState autocast_;
  std::vector<autograd::SavedVariable> inputs_;
  std::atomic<bool> complete_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Slot>> slots_;
};

class Recomputed final : public autograd::SavedVariableHooks {
 public:
  explicit Recomputed(std::shared_ptr<Frame> frame) : frame_(std::move(frame)) {}

  void call_pack_hook(const at::Tensor& tensor) override { slot_ = frame_->add(tensor); }
  at::Tensor call_unpack_hook() override {
    at::Tensor value = frame_->value_of(*slot_);
    slot_->version.check(value);
    return value;
  }

 private:
  const std::shared_ptr<Frame> frame_;
  std::shared_ptr<Slot> slot_;
};

}  // namespace

void run_recomputed(const std::vector<at::Tensor>& inputs, const std::function<void()>& first,
                    Again again) {
  if (!c10::GradMode::is_enabled()) return first();
  install_interceptor();
  install_saved_tensor_hooks();
  const auto frame = std::make_shared<Frame>(inputs, std::move(again));
  const HookScope dropping([&] { return std::make_unique<Recomputed>(frame); });
  frame->call_first(first);
}

}  // namespace spillway::libtorch
