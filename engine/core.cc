#include "engine/core.h"

#include <absl/strings/str_cat.h>

#include "core/notice.h"
#include "core/sizes.h"
#include "core/status.h"
#include "engine/device_tier.h"
#include "engine/trace_file.h"

namespace spillway::engine {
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
  if (owned_device_ && owned_device_->index == index) return absl::OkStatus();
  Settings settings = store->settings();
  settings.config.device_budget = config_.device_budget;
  // Giving the caller its current device back afterwards would wake that one, if it is another.
  absl::StatusOr<tier::AttachedDevice> attached;
  const auto attach = [&] {
    attached = store->attach_device(index, Downloader::workers_for(settings));
  };
  SPILLWAY_ASSIGN_OR_RETURN(std::thread opener, try_start_thread("spillway-open", attach));
  opener.join();
  SPILLWAY_RETURN_IF_ERROR(attached.status());
  auto tier = std::make_unique<DeviceTier>(*this, index, settings, *attached);
  SPILLWAY_RETURN_IF_ERROR(tier->uploader.start());
  SPILLWAY_RETURN_IF_ERROR(tier->downloader.start(attached->staging));
  owned_device_ = std::move(tier);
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

absl::StatusOr<Core::Turn> Core::take_turn() {
  if (forked()) return health();
  if (rehearsing && rehearsing_thread.load() != std::this_thread::get_id()) {
    return absl::FailedPreconditionError(
        "another thread is making a plan, during which no step would count; wait for it to end");
  }
  return Turn(turn_);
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
  return registry.add(spec, weights, std::move(name), std::move(values));
}

absl::StatusOr<std::shared_ptr<Tensor>> Core::find(TensorId id) const {
  SPILLWAY_RETURN_IF_ERROR(health());
  return registry.find(id);
}

absl::StatusOr<std::shared_ptr<Tensor>> Core::find_on_host(TensorId id) {
  SPILLWAY_ASSIGN_OR_RETURN(auto tensor, find(id));
  SPILLWAY_RETURN_IF_ERROR(await_downloads(*tensor));
  return tensor;
}

absl::StatusOr<std::shared_ptr<State>> Core::find(StateId id) const {
  SPILLWAY_RETURN_IF_ERROR(health());
  return registry.find(id);
}

std::shared_ptr<Tensor> Core::remove(TensorId id) {
  if (forked()) return nullptr;
  prefetcher.forget(id);
  if (DeviceTier* const tier = device_) tier->replicas.forget(id);
  return registry.remove(id);
}

void Core::announce_copy(uint64_t bytes) {
  bytes = std::min(bytes, store->limit().budget_bytes());
  const MutexLock lock(copy_mutex_);
  if (bytes <= copy_bytes_) return;
  copy_room_.emplace(*store, Role::kGradient, copy_bytes_ = bytes);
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

absl::Status Core::sweep(const Tensor& tensor, const Streams& streams, Segment range, Visit visit,
                         const Manner& manner) {
  Stalls stall;
  const absl::Status status =
      engine::sweep(*store, prefetcher, streams, range, stall, visit, manner);
  charge(tensor, stall);
  return status.ok() ? status : annotate(status, tensor.name());
}

void Core::charge(const Tensor& tensor, const Stalls& stall) {
  if (stall.seconds() > 0) charge(tensor.name(), tensor.role, stall);
}

void Core::charge(const std::string& name, Role role, const Stalls& stall) {
  if (stall.seconds() == 0 || Unattended::active()) return;
  stall_log.add(name, role, stall);
  if (trace() != nullptr) trace_waits(*trace(), name, stall);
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

absl::Status check_unleased(Tensor& tensor) {
  if (tensor.leases.host + tensor.leases.device == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      tensor.name(),
      " is leased; end the lease before accumulating, clipping, stepping, clearing or loading"));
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
