#include "engine/core.h"

#include <absl/strings/str_cat.h>

#include "core/notice.h"
#include "core/sizes.h"
#include "core/status.h"
#include "engine/device_tier.h"
#include "engine/trace_file.h"

namespace spillway::engine {
namespace {

template <typename Map>
absl::StatusOr<typename Map::mapped_type> look_up(const Map& map, typename Map::key_type id,
                                                  const char* kind) {
  const auto found = map.find(id);
  if (found != map.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no ", kind, " with the id ",
                                          static_cast<uint64_t>(id),
                                          "; it was removed, or never added to this store"));
}

template <typename Map>
typename Map::mapped_type take_out(Map& map, typename Map::key_type id) {
  auto node = map.extract(id);
  return node ? std::move(node.mapped()) : nullptr;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Core>> Core::create(const Settings& settings,
                                                   const tier::Seams& seams) {
  SPILLWAY_ASSIGN_OR_RETURN(auto store, tier::TensorStore::create(settings, seams));
  std::shared_ptr<Core> core(new Core(std::move(store)), [](Core* made) {
    if (!made->forked()) delete made;
  });
  if (const auto& log = core->store->trace()) {
    SPILLWAY_ASSIGN_OR_RETURN(core->trace_file_, TraceFile::open(settings, log));
  }
  return core;
}

Core::Core(std::unique_ptr<tier::TensorStore> tensor_store)
    : store(std::move(tensor_store)),
      prefetcher(*store),
      pipeline(*store, prefetcher),
      config_(store->settings().config) {}

// The device's threads use everything else, `device_` included, until they have ended.
Core::~Core() { owned_device_.reset(); }

absl::Status Core::use_device(int index) {
  SPILLWAY_RETURN_IF_ERROR(health());
  const MutexLock lock(tiers_mutex_);
  if (owned_device_) {
    if (owned_device_->index == index) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat("this store already uses device ",
                                                      owned_device_->index,
                                                      "; make another one for device ", index));
  }
  Settings settings = store->settings();
  settings.config.device_budget = config_.device_budget;
  const uint64_t staging_chunks = Downloader::workers_for(settings) * Downloader::kChunksPerWorker;
  // Giving the caller its current device back afterwards would wake that one, if it is another.
  absl::StatusOr<tier::AttachedDevice> attached;
  const auto attach = [&] { attached = store->attach_device(index, staging_chunks); };
  SPILLWAY_ASSIGN_OR_RETURN(std::thread opener, try_start_thread("spillway-open", attach));
  opener.join();
  SPILLWAY_RETURN_IF_ERROR(attached.status());
  owned_device_ = std::make_unique<DeviceTier>(*this, index, settings, *attached);
  prefetcher.attach(*owned_device_);
  device_ = owned_device_.get();
  return absl::OkStatus();
}

absl::StatusOr<DeviceTier*> Core::require_device() const {
  SPILLWAY_RETURN_IF_ERROR(health());
  if (DeviceTier* const tier = device_) return tier;
  return absl::FailedPreconditionError("this store has no device; call use_device first");
}

absl::Status Core::fail_device(const Tensor& tensor, const absl::Status& status) {
  if (status.ok()) return status;
  const DeviceTier& tier = *device_;
  pipeline.fail(absl::InternalError(absl::StrCat(
      tier.device.name(), " has failed, as seen at ", tensor.name(), ": ", status.message(),
      ". Any earlier kernel may be the cause; ", tier.replicas.describe_budget())));
  return pipeline.failure();
}

void Core::invalidate_replica(Tensor& tensor) const {
  if (DeviceTier* const tier = device_) tier->replicas.invalidate(tensor.id);
}

absl::Status Core::health() const {
  if (!forked()) return pipeline.failure();
  return absl::FailedPreconditionError(
      "a forked child cannot use its parent's tensors; copy them out before the fork");
}

absl::Status Core::rescue(const std::filesystem::path& folder) {
  if (forked()) return health();
  return pipeline.resume([&] {
    if (!store->cannot_write()) return absl::OkStatus();
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    SPILLWAY_RETURN_IF_ERROR(annotate(
        store->spill_to(folder), "the spill drive takes no more writes, and nor can this one"));
    notice("the spill drive takes no more writes, so this run now spills to " + folder.string());
    return absl::OkStatus();
  });
}

absl::StatusOr<TensorId> Core::add(const TensorSpec& spec, TensorId weights) {
  SPILLWAY_RETURN_IF_ERROR(health());
  const uint64_t chunk_bytes = store->settings().chunk_bytes;
  if (spec.elements > kMaxChunksPerTensor * (chunk_bytes / sizeof(float))) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec.name, " has ", spec.elements, " elements, too many for chunks of ",
                     format_bytes(chunk_bytes), "; check its size, or raise chunk_size"));
  }
  auto name = std::make_shared<Name>(spec.name);
  // A gradient gets its buffer when it gets its values.
  BufferPtr values = spec.role == Role::kGradient
                         ? nullptr
                         : store->make_buffer(spec.role, spec.elements * size_of(spec.dtype), name);
  const MutexLock lock(mutex_);
  const auto id = static_cast<TensorId>(++last_id_);
  tensors_.emplace(id,
                   std::make_shared<Tensor>(id, spec, weights, std::move(name), std::move(values)));
  return id;
}

StateId Core::add(std::shared_ptr<State> state) {
  const MutexLock lock(mutex_);
  const auto id = static_cast<StateId>(++last_id_);
  state->seed = states_added_++;
  states_[id] = std::move(state);
  return id;
}

absl::StatusOr<std::shared_ptr<Tensor>> Core::find(TensorId id) const {
  SPILLWAY_RETURN_IF_ERROR(health());
  const MutexLock lock(mutex_);
  return look_up(tensors_, id, "tensor");
}

absl::StatusOr<std::shared_ptr<Tensor>> Core::find_on_host(TensorId id) {
  SPILLWAY_ASSIGN_OR_RETURN(auto tensor, find(id));
  SPILLWAY_RETURN_IF_ERROR(await_downloads(*tensor));
  return tensor;
}

absl::StatusOr<std::shared_ptr<State>> Core::find(StateId id) const {
  SPILLWAY_RETURN_IF_ERROR(health());
  const MutexLock lock(mutex_);
  return look_up(states_, id, "optimizer state");
}

std::shared_ptr<Tensor> Core::remove(TensorId id) {
  if (forked()) return nullptr;
  prefetcher.forget(id);
  if (DeviceTier* const tier = device_) tier->replicas.forget(id);
  const MutexLock lock(mutex_);
  return take_out(tensors_, id);
}

std::shared_ptr<State> Core::remove(StateId id) {
  if (forked()) return nullptr;
  const MutexLock lock(mutex_);
  return take_out(states_, id);
}

void Core::retire_seed(uint64_t seed) {
  const MutexLock lock(mutex_);
  states_added_ = std::max(states_added_, seed + 1);
}

void Core::announce_copy(uint64_t bytes) {
  bytes = std::min(bytes, store->limit().budget_bytes());
  const MutexLock lock(mutex_);
  if (bytes <= copy_bytes_) return;
  store->announce(Role::kGradient, std::exchange(copy_bytes_, bytes), -1);
  store->announce(Role::kGradient, bytes, 1);
}

absl::Status Core::await_downloads(Tensor& tensor) {
  DeviceTier* const tier = device_;
  if (tier == nullptr) return absl::OkStatus();
  Stalls stall;
  tier->downloader.await(tensor.id, stall);
  charge(tensor, stall);
  return health();
}

absl::Status Core::await_updates(Tensor& tensor, uint64_t end_elements) {
  Stalls stall;
  for (const Ticket& ticket : tensor.updates) {
    SPILLWAY_RETURN_IF_ERROR(pipeline.wait(ticket, stall, end_elements));
  }
  if (end_elements >= tensor.elements) tensor.updates.clear();
  charge(tensor, stall);
  return absl::OkStatus();
}

absl::Status Core::sweep(const Tensor& tensor, const Streams& streams, Segment range, Visit visit) {
  Stalls stall;
  const absl::Status status = engine::sweep(*store, prefetcher, streams, range, stall, visit);
  charge(tensor, stall);
  return status.ok() ? status : annotate(status, tensor.name());
}

void Core::charge(const Tensor& tensor, const Stalls& stall) {
  if (stall.seconds() > 0) charge(tensor.name(), tensor.role, stall);
}

void Core::charge(const std::string& name, Role role, const Stalls& stall) {
  if (stall.seconds() == 0 || Unattended::active()) return;
  stall_log.add(name, role, stall);
  if (trace() == nullptr) return;
  // The waits of one call are shown end to end, up to now.
  TraceLog::Clock::time_point end = TraceLog::Clock::now();
  for (const auto& [activity, seconds] : {std::pair("wait for disk", stall.disk_seconds),
                                          std::pair("wait for host", stall.host_seconds),
                                          std::pair("wait for device", stall.device_seconds),
                                          std::pair("wait for ranks", stall.rank_seconds),
                                          std::pair("wait for update", stall.update_seconds)}) {
    if (seconds == 0) continue;
    const auto begin = end - std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
    trace()->span(activity, name, begin, std::exchange(end, begin));
  }
}

void Core::count_step(bool skipped) {
  ++(skipped ? skipped_steps : steps);
  prefetcher.adapt_depth(stall_log.total().disk_seconds);
  if (trace() == nullptr) return;
  trace()->end_step(steps + skipped_steps, prefetcher.depth_bytes());
  trace_file_->refresh();
}

Stream Core::stream_of(Tensor& tensor, Access access) const {
  const Tick next_use = tensor.role != Role::kActivation ? prefetcher.next_use(tensor.subject)
                        : access == Access::kRead        ? prefetcher.now()
                                                         : prefetcher.latest_next_use();
  return {tensor.values, size_of(tensor.dtype), access, next_use};
}

MemoryReport Core::memory_report() const {
  MemoryReport report = store->memory_report();
  if (DeviceTier* const tier = device_) report.device = tier->replicas.memory_report();
  return report;
}

absl::Status Core::with_report(const absl::Status& status) const {
  if (!absl::IsResourceExhausted(status)) return status;
  return {status.code(), absl::StrCat(status.message(), "\n", to_string(memory_report()))};
}

absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t size, uint64_t offset_elements,
                                    uint64_t elements) {
  if (offset_elements <= size) {
    const uint64_t rest = size - offset_elements;
    if (elements == Range::kToEnd) elements = rest;
    if (elements <= rest) return Segment{offset_elements, offset_elements + elements};
  }
  return absl::OutOfRangeError(absl::StrCat(
      tensor.name(), " has ", size, " elements, and the range from ", offset_elements,
      elements == Range::kToEnd ? "" : absl::StrCat(" with ", elements), " goes beyond them"));
}

absl::StatusOr<uint64_t> elements_in(const Tensor& tensor, size_t bytes) {
  if (bytes % size_of(tensor.dtype) == 0) return bytes / size_of(tensor.dtype);
  return absl::InvalidArgumentError(absl::StrCat(tensor.name(), " holds ", to_string(tensor.dtype),
                                                 ", and ", bytes,
                                                 " bytes are not a whole number of those"));
}

absl::StatusOr<Segment> range_of(const Tensor& tensor, uint64_t offset_elements, size_t bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(const uint64_t elements, elements_in(tensor, bytes));
  return check_range(tensor, offset_elements, elements);
}

}  // namespace spillway::engine
