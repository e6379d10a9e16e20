#include "libtorch/dispatch/streamed_step.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "libtorch/dispatch/op_rules.h"
#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/storage/adoption.h"
#include "libtorch/storage/announcements.h"
#include "libtorch/storage/building.h"
#include "libtorch/tiling/tiled_autograd.h"

namespace spillway::libtorch {
namespace {

// Muon has six alive while it works on one matrix.
constexpr size_t kTemporaries = 8;

// LibTorch reads a generator's state through its pointer. That of the CPU takes 5 KiB.
bool may_be_random_state(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == c10::kByte && tensor.dim() == 1 &&
         tensor.nbytes() <= Bytes::kib(8).count();
}

// Memory that cannot be resized is borrowed, or has been lent for good.
bool is_worth_moving(const Runtime& runtime, const at::Tensor& tensor) {
  return tensor.defined() && is_dense(tensor) &&
         (tensor.is_cpu() || (tensor.is_cuda() && tensor.get_device() == runtime.device_index)) &&
         !tensor.requires_grad() && tensor.storage().nbytes() >= kMinMovedBytes &&
         !may_be_random_state(tensor) && tensor.storage().resizable() &&
         ManagedStorage::of(tensor) == nullptr;
}

}  // namespace

std::unique_ptr<StreamedStep> StreamedStep::begin(const std::string& optimizer,
                                                  at::TensorList parameters, bool counts_as_step) {
  const ManagedStorage* first = nullptr;
  for (const at::Tensor& parameter : parameters) {
    const ManagedStorage* const weights = ManagedStorage::of(parameter);
    if (weights == nullptr) continue;
    TORCH_CHECK(!counts_as_step || !weights->shared() || !parameter.requires_grad(),
                "spillway: ", optimizer, " cannot step ", weights->name(),
                ", of which each rank has only a share. Ranks train with Spillway's AdamW, Adam ",
                "or SGD, which offload.manage(optimizer) makes of those of torch.optim");
    if (first == nullptr) first = weights;
  }
  if (first == nullptr) return nullptr;
  // The engine follows one cycle for each backward pass, and a fused step ends that by itself.
  Runtime& runtime = *first->runtime();
  bool ends_cycle = counts_as_step && runtime.has_new_gradients.exchange(false);
  {
    const UnwindableLock lock(runtime.mutex);
    ends_cycle &= runtime.trainers.empty();
  }
  if (ends_cycle && !runtime.planning) {
    expect_another_step();
    runtime.graphs.end_step();
  }
  return std::make_unique<StreamedStep>(first->runtime(), optimizer, counts_as_step,
                                        ends_cycle ? first->id_without_values() : TensorId::kNone);
}

StreamedStep::StreamedStep(std::shared_ptr<Runtime> runtime, std::string optimizer,
                           bool counts_as_step, TensorId weights)
    : StepScope(runtime->step_idle_since),
      runtime_(std::move(runtime)),
      turn_(runtime_->take_turn()),
      optimizer_(std::move(optimizer)),
      counts_as_step_(counts_as_step) {
  // The engine measures the card, and must not wake another that happens to be current.
  const c10::DeviceGuard guard(runtime_->device());
  check(runtime_->engine.begin_own_step(weights));
  open();
  listing_ = std::make_unique<StepListing>(*this);
}

StreamedStep::~StreamedStep() {
  listing_.reset();
  close();
  runtime_->engine.end_own_step();
}

void StreamedStep::adopt(at::TensorList state) {
  const Pause pause;
  Adoption adoption(runtime_);
  for (const at::Tensor& tensor : state) {
    if (is_worth_moving(*runtime_, tensor))
      adoption.add(tensor, name_for(tensor.sizes()), /*shared=*/false, Role::kOptimizerState);
  }
  adoption.commit();
}

Results StreamedStep::before(const Invocation& call, c10::DispatchKeySet keys) {
  const auto lock = listing_->lock();
  move_all_but(kTemporaries);
  const Rule& rule = rule_for(call.op);
  if (rule.kind == OpKind::kShapeOnly && !call.op.schema().is_mutable()) return std::nullopt;
  const std::vector<at::Tensor> tensors = call.tensors();
  if (torch::autograd::get_current_graph_task_id() >= 0 || is_recorded(tensors)) {
    flush();
    return std::nullopt;
  }
  // Autocast and Python's modes may have ended by the time that it would run.
  const bool is_plain = !keys.has_any(c10::autocast_dispatch_keyset) &&
                        !keys.has(c10::DispatchKey::Python) && !c10::InferenceMode::is_enabled();
  Results results = rule.arithmetic && is_plain ? chains_.put_off(call) : std::nullopt;
  if (!results) chains_.run_before(tensors);
  return results;
}

void StreamedStep::note_made(const at::Tensor& tensor) {
  if (!is_worth_moving(*runtime_, tensor) || torch::autograd::get_current_graph_task_id() >= 0)
    return;
  tag(tensor);
  Made made{tensor.storage().getWeakStorageImpl(), tensor.scalar_type(),
            c10::DimVector(tensor.sizes())};
  const UnwindableLock lock(made_mutex_);
  made_.push_back(std::move(made));
}

void StreamedStep::keep_in_place(const c10::StorageImpl* storage) {
  const UnwindableLock lock(made_mutex_);
  for (const Made& made : made_) {
    if (made.storage._unsafe_get_target() == storage)
      made.storage._unsafe_get_target()->set_resizable(false);
  }
}

std::optional<StreamedStep::Made> StreamedStep::take_oldest(size_t spared, bool only_shared) {
  const UnwindableLock lock(made_mutex_);
  if (made_.size() <= spared) return std::nullopt;
  std::erase_if(made_, [](const Made& made) { return made.storage.expired(); });
  const auto end = made_.end() - static_cast<std::ptrdiff_t>(std::min(spared, made_.size()));
  const auto oldest = std::find_if(made_.begin(), end, [&](const Made& made) {
    return made.use.expired() && (made.is_shared || !only_shared);
  });
  if (oldest == end) return std::nullopt;
  Made taken = std::move(*oldest);
  made_.erase(oldest);
  return taken;
}

void StreamedStep::move_all_but(size_t newest, bool only_shared) {
  while (const std::optional<Made> made = take_oldest(newest, only_shared)) {
    if (const auto storage = made->storage.lock()) {
      ManagedStorage::move_in(runtime_, *storage, made->type, name_for(made->sizes),
                              {Role::kOptimizerState});
    }
  }
}

void StreamedStep::flush() {
  const Busy busy;
  const auto lock = listing_->lock();
  chains_.run_all([this] { move_all_but(kTemporaries); });
}

StreamedStep::Uses StreamedStep::catch_up(at::TensorList tensors) {
  Uses uses;
  if (StepListing::any_on_other_threads() && std::ranges::any_of(tensors, is_tagged))
    StepListing::visit_all(/*also_own=*/false,
                           [&](StreamedStep& step) { step.share(tensors, uses); });
  return uses;
}

// It runs on another thread than the step's.
void StreamedStep::share(at::TensorList tensors, Uses& uses) {
  const auto go_back =
      c10::make_scope_exit([own = std::exchange(running, this)] { running = own; });
  try {
    // A step that waits for its threads would let all that they have used pile up. While it is idle
    // no operation of its own is using those, and its next one waits for this call.
    if (is_idle()) move_all_but(kTemporaries, /*only_shared=*/true);
    chains_.run_before(tensors);
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
  const UnwindableLock lock(made_mutex_);
  for (Made& made : made_) {
    const auto is_on_it = [&](const at::Tensor& each) {
      return is_tagged(each) && each.has_storage() &&
             each.storage().unsafeGetStorageImpl() == made.storage._unsafe_get_target();
    };
    if (std::ranges::none_of(tensors, is_on_it)) continue;
    made.is_shared = true;
    const std::shared_ptr<const void> use = made.use.lock();
    made.use = uses.emplace_back(use ? use : std::make_shared<char>());
  }
}

void StreamedStep::expose(const at::Tensor& tensor) {
  if (!is_tagged(tensor) || !tensor.has_storage()) return;
  StreamedStep* const own = current();
  if (own != nullptr) own->flush();
  const Uses uses = catch_up(tensor);
  // A paused step moves nothing, so a pointer that is taken within a lease needs no more than that.
  StepListing::visit_all(/*also_own=*/own != nullptr, [&](StreamedStep& step) {
    step.keep_in_place(tensor.storage().unsafeGetStorageImpl());
  });
}

void StreamedStep::finish() {
  const Busy busy;
  const auto lock = listing_->lock();
  flush();
  // A lease that is still open may have given out addresses.
  if (running == this) move_all_but(0);
  if (failure_) std::rethrow_exception(failure_);
  if (counts_as_step_ && !runtime_->has_announced_own_step.exchange(true))
    announce_own_step(*runtime_, optimizer_);
}

}  // namespace spillway::libtorch
