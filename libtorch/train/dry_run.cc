#include "libtorch/train/dry_run.h"

#include <c10/util/ScopeExit.h>

#include "libtorch/autograd/journal.h"
#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/train/other_optimizers.h"
#include "libtorch/train/trainer.h"

namespace spillway::libtorch {
namespace {

// Parameters with the gradients that they had, and have no more.
std::vector<std::pair<at::Tensor, at::Tensor>> take_gradients(Runtime& runtime) {
  std::vector<std::pair<at::Tensor, at::Tensor>> taken;
  absl::flat_hash_set<const c10::TensorImpl*> seen;
  const UnwindableLock lock(runtime.mutex);
  for (const Trainer* trainer : runtime.trainers) {
    for (const at::Tensor& parameter : trainer->parameters()) {
      if (seen.insert(parameter.unsafeGetTensorImpl()).second) {
        taken.emplace_back(parameter, std::exchange(parameter.mutable_grad(), {}));
      }
    }
  }
  return taken;
}

// Returns what gives the optimizers' groups the options that they have now.
std::vector<std::function<void()>> keep_options(Runtime& runtime) {
  std::vector<std::function<void()>> put_back;
  const UnwindableLock lock(runtime.mutex);
  for (Trainer* trainer : runtime.trainers) {
    put_back.emplace_back([&runtime, trainer, groups = trainer->owner().param_groups()] {
      const UnwindableLock later(runtime.mutex);
      if (!runtime.trainers.contains(trainer)) return;
      auto& now = trainer->owner().param_groups();
      for (size_t i = 0; i < std::min(now.size(), groups.size()); ++i)
        set_options(now[i].options(), groups[i].options());
    });
  }
  return put_back;
}

}  // namespace

Plan dry_run(Runtime& runtime, std::span<const std::function<void()>> steps) {
  const Runtime::Turn turn = runtime.take_turn();
  runtime.planning_thread = std::this_thread::get_id();
  TORCH_CHECK(!runtime.planning.exchange(true),
              "spillway: a plan is being made already; a step cannot make another");
  const auto put_back = c10::make_scope_exit(
      [&runtime, taken = take_gradients(runtime), options = keep_options(runtime)] {
        for (const auto& [parameter, gradient] : taken) parameter.mutable_grad() = gradient;
        for (const auto& each : options) each();
        forget_rehearsed_states();
        runtime.planning = false;
      });

  trim_cpu_allocator();
  std::exception_ptr thrown;
  std::vector<std::function<absl::Status()>> guarded;
  for (const std::function<void()>& step : steps) {
    guarded.emplace_back([&] {
      try {
        step();
        return absl::OkStatus();
      } catch (const c10::OutOfMemoryError& error) {
        return absl::ResourceExhaustedError(message_of(error));
      } catch (...) {
        thrown = std::current_exception();
        return absl::AbortedError("the step threw");
      }
    });
  }
  absl::StatusOr<Plan> plan;
  Journal({runtime.device()}, Journal::Scope::kTensors).rehearse([&] {
    plan = runtime.engine.plan(guarded);
  });
  if (thrown) std::rethrow_exception(thrown);
  return check(std::move(plan));
}

}  // namespace spillway::libtorch
