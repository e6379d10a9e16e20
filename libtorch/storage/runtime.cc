#include "libtorch/storage/runtime.h"

#include <absl/strings/strip.h>

#include <bit>

#include "core/config/settings.h"
#include "core/sizes.h"
#include "core/threads.h"
#include "core/wire.h"
#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/storage/micro_batch.h"

namespace spillway::libtorch {
namespace {

constexpr const char* kPrefix = "spillway: ";
// Large enough for a product to run at full speed, and for a drive to have several requests.
constexpr uint64_t kMaxTileBytes = Bytes::mib(32).count();

struct Runtimes {
  ForkWatch fork_watch;
  Mutex mutex{LockLevel::kRuntimeList};
  std::vector<std::weak_ptr<Runtime>> made ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since LibTorch may allocate until the process ends.
Runtimes& runtimes() {
  static auto* const instance = new Runtimes;
  return *instance;
}

struct LastUse {
  std::weak_ptr<Runtime> runtime;
  std::string tensor;
};
thread_local LastUse last_use;

// `room_bytes` is what leases may hold. An element-wise operation holds up to five tiles.
TileSizes tiles_for(Runtime& runtime, uint64_t room_bytes) {
  const uint64_t large = room_bytes / 4 * 3;
  const uint64_t usual = std::clamp<uint64_t>(std::bit_floor(room_bytes / 8), 256, kMaxTileBytes);
  const std::optional<Bytes>& given = runtime.config.tile_size;
  return {runtime.least_of_ranks(given ? given->count() : usual),
          runtime.least_of_ranks(given ? std::min(given->count(), large) : large),
          runtime.least_of_ranks(large)};
}

// Tensors that are never freed would keep a rank's thread running into the libraries' end.
void leave_other_ranks() {
  for (const auto& runtime : Runtime::all()) runtime->engine.leave();
}

void make_way_on_host(size_t coming_bytes) {
  for (const auto& runtime : Runtime::all()) {
    check(runtime->engine.release_host_memory(Bytes(coming_bytes)));
  }
}

}  // namespace

Runtime::Runtime(Engine made) : engine(std::move(made)) {
  const uint64_t limit = engine.memory_report().host.limit_bytes;
  const uint64_t budget = config.host_budget.value_or(Bytes(UINT64_MAX)).count();
  const uint64_t room = usual_size_of(minus_or_zero(budget, kWorkingChunks * chunk_bytes), limit);
  host_tiles = tiles_for(*this, room);
  if (limit > 0) watch_cpu_allocator(&make_way_on_host);
}

uint64_t Runtime::least_of_ranks(uint64_t own) {
  for (const std::string& other : check(engine.all_gather(wire::packed(own))))
    own = std::min(own, wire::unpacked<uint64_t>(other));
  return own;
}

void Runtime::size_device_tiles() {
  // Under a limit, a weight that is used whole shares the card with two copies of its gradient.
  const std::optional<Bytes> budget = engine.config().device_budget;
  const uint64_t room = budget ? budget->count() : engine.memory_report().device.limit_bytes / 6;
  device_tiles = tiles_for(*this, room);
  device_tiles.tile_bytes = std::min(device_tiles.tile_bytes, host_tiles.tile_bytes);
}

std::shared_ptr<Runtime> Runtime::create(Engine engine) {
  if (engine.ranks() > 1) {
    [[maybe_unused]] static const int registered = std::atexit(&leave_other_ranks);
  }
  auto runtime = std::make_shared<Runtime>(std::move(engine));
  runtime->note_use("the start");
  Runtimes& known = runtimes();
  const UnwindableLock lock(known.mutex);
  std::erase_if(known.made, [](const auto& weak) { return weak.expired(); });
  known.made.push_back(runtime);
  return runtime;
}

std::vector<std::shared_ptr<Runtime>> Runtime::all() {
  std::vector<std::shared_ptr<Runtime>> alive;
  Runtimes& known = runtimes();
  if (known.fork_watch.in_child()) return alive;
  const UnwindableLock lock(known.mutex);
  for (const auto& weak : known.made) {
    if (auto runtime = weak.lock()) alive.push_back(std::move(runtime));
  }
  return alive;
}

std::shared_ptr<Runtime> Runtime::last_used() { return last_use.runtime.lock(); }
const std::string& Runtime::last_used_tensor() { return last_use.tensor; }

void Runtime::note_use(const std::string& tensor_name) {
  last_use.runtime = weak_from_this();
  last_use.tensor = tensor_name;
  uses_.fetch_add(1, std::memory_order_relaxed);
}

Runtime::Turn Runtime::take_turn() {
  // A thread of the parent may have had it at the fork. The engine refuses a child anyway.
  if (fork_watch_.in_child()) return {};
  TORCH_CHECK(MicroBatch::current() == nullptr,
              "spillway: the work of interleave can only run forward and backward passes; zero, "
              "clip, step, move, save or interleave before or after it");
  TORCH_CHECK(!planning || planning_thread.load() == std::this_thread::get_id(),
              "spillway: another thread is making a plan, which would undo this call; wait for it "
              "to end");
  constexpr std::chrono::seconds kPatience(20);
  Turn turn{.lock = std::unique_lock(turn_, std::defer_lock)};
  // A closure's backward pass may run on autograd's thread, so any use of a weight counts.
  for (uint64_t uses = uses_; !turn.lock.try_lock_for(kPatience); uses = uses_) {
    TORCH_CHECK(uses != uses_ || step_idle_since.load() > StepScope::Clock::now() - kPatience,
                "spillway: an optimizer's step on another thread seems to wait for this call, "
                "which waits for that step to end. A step cannot have other threads take steps, "
                "clip or save; do those one after another");
  }
  return turn;
}

void Runtime::complete(MemoryReport& report) const {
  report.saved_outside = activations.largest_outside();
  const UnwindableLock lock(mutex);
  if (auto warning = graphs.warning(trainers.size()))
    report.warnings.push_back(*std::move(warning));
}

void throw_error(const absl::Status& status) {
  TORCH_CHECK_VALUE(!absl::IsInvalidArgument(status), kPrefix, std::string(status.message()));
  TORCH_CHECK(absl::IsResourceExhausted(status), kPrefix, std::string(status.message()));
  MemoryReport rest;
  if (const auto runtime = Runtime::last_used()) runtime->complete(rest);
  TORCH_CHECK_WITH(OutOfMemoryError, false, kPrefix, std::string(status.message()),
                   to_string(rest));
}

std::string message_of(const c10::Error& error) {
  return std::string(absl::StripPrefix(error.msg(), kPrefix));
}

}  // namespace spillway::libtorch
