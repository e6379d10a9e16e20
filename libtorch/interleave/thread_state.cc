#include "libtorch/interleave/thread_state.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

namespace spillway::libtorch {
namespace {

int autocast_nesting() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

}  // namespace

ThreadState::ThreadState(Runtime& runtime)
    : runtime_(runtime),
      autocast_nesting_(autocast_nesting()),
      autocast_caches_(at::autocast::is_autocast_cache_enabled()) {
  libtorch_.set_multithreading_enabled(false);
  std::fegetenv(&floating_point_);
}

void ThreadState::run(absl::FunctionRef<void()> body) const {
  const at::ThreadLocalStateGuard as_the_caller(libtorch_);
  const c10::StreamGuard on_its_stream(stream_);
  at::init_num_threads();
  std::fesetenv(&floating_point_);
  at::autocast::set_autocast_cache_enabled(autocast_caches_);
  while (autocast_nesting() < autocast_nesting_) at::autocast::increment_nesting();
  while (autocast_nesting() > autocast_nesting_) at::autocast::decrement_nesting();
  runtime_.note_use("the start");
  Journal::share(journal_);
  const auto leave = c10::make_scope_exit([] { Journal::share(nullptr); });
  body();
}

}  // namespace spillway::libtorch
