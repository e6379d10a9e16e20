#include "engine/components.h"

#include <absl/strings/str_cat.h>

#include "checkpoint/convert.h"
#include "core/notice.h"
#include "core/status.h"
#include "engine/ranks/sharded_group.h"
#include "spillway/config_file.h"

namespace spillway::engine {

absl::StatusOr<std::shared_ptr<Components>> Components::create(const Settings& settings,
                                                               const tier::Seams& seams) {
  SPILLWAY_ASSIGN_OR_RETURN(auto store, tier::TensorStore::create(settings, seams));
  // A forked child has none of the threads, so it leaves everything as it is.
  std::shared_ptr<Components> made(new Components(std::move(store)), [](Components* components) {
    if (!components->health.forked()) delete components;
  });
  if (const auto& log = made->store->trace()) {
    SPILLWAY_ASSIGN_OR_RETURN(made->trace_file, TraceFile::open(settings, log));
  }
  return made;
}

absl::StatusOr<std::shared_ptr<Components>> Components::create(
    const Config& config, const std::shared_ptr<Collectives>& collectives,
    const tier::Seams& seams) {
  const auto create_at = [&](const Seat& seat) -> absl::StatusOr<std::shared_ptr<Components>> {
    SPILLWAY_ASSIGN_OR_RETURN(const Config overridden, with_environment(config));
    SPILLWAY_ASSIGN_OR_RETURN(const Settings settings, Settings::resolve(overridden, seat));
    return create(settings, seams);
  };
  if (!collectives || collectives->ranks() == 1) return create_at({});

  SPILLWAY_ASSIGN_OR_RETURN(const Seat seat, find_seat(*collectives));
  auto made = create_at(seat);
  using Own = absl::StatusOr<Settings>;
  SPILLWAY_ASSIGN_OR_RETURN(
      const uint64_t lane_bytes,
      agree_on_settings(*collectives, made.ok() ? Own((*made)->store->settings()) : made.status()));
  Components& own = **made;
  auto group = std::make_unique<ShardedGroup>(collectives, lane_bytes, *own.store, own.device,
                                              own.schedule, own.copies, own.states, own.tensors,
                                              own.registry, own.stalls, own.health);
  const DeviceCollectives* const between_gpus = collectives->on_device();
  SPILLWAY_RETURN_IF_ERROR(group->start(
      between_gpus == nullptr ? absl::OkStatus() : own.budgets.use_device(between_gpus->device())));
  own.group = std::move(group);
  return made;
}

Components::Components(std::unique_ptr<tier::TensorStore> made) : store(std::move(made)) {
  store->on_lack_of_room([this] { await_updates(); },
                         std::bind_front(&Components::free_spare, this));
}

// Logs take memory only if their role is kept off the disk. Updates that are under way hold their
// gradients, so the room may come without ending any log.
bool Components::free_spare(Tier tier) {
  if (latest_save.finish()) return true;
  if (tier != Tier::kDisk && store->thresholds().lowest_tier.optimizer_state != Tier::kHost)
    return false;
  return await_updates() || end_logs();
}

bool Components::await_updates() {
  Stalls stall;
  const bool finished = pipeline.wait_for_all(stall).ok();
  copies.charge_state("(logs)", stall);
  return finished && stall.update_seconds > 0;
}

// An update that is under way may still hold buffers of a log that has ended.
bool Components::end_logs() {
  const bool had_patches = lookahead.give_way();
  if (!logs.give_way() && !had_patches) return false;
  await_updates();
  return true;
}

// The threads of the group and of the device call into the other components until they have ended.
Components::~Components() {
  latest_save.finish();
  group->leave();
  registry.clear();
  group.reset();
  device.close();
}

absl::Status Components::synchronize() {
  SPILLWAY_RETURN_IF_ERROR(health.status());
  Stalls stall;
  if (tier::DeviceTier* const tier = device.get()) tier->await_transfers(stall);
  absl::Status status = pipeline.wait_for_all(stall);
  lookahead.finish();
  stalls.add("(synchronize)", Role::kParameter, stall);
  return status;
}

absl::Status Components::await_prefetches() {
  Stalls stall;
  if (tier::DeviceTier* const tier = device.get()) tier->uploader.await_all(stall);
  stalls.add("(synchronize)", Role::kParameter, stall);
  return health.status();
}

absl::Status Components::rescue(const std::filesystem::path& folder) {
  if (needs_rescue()) {
    logs.pause();
    lookahead.give_way();
  }
  return pipeline.resume([&] {
    // What was asked of the drive before it mended may still fail.
    if (!health.status().ok()) store->await_transfers();
    if (!store->cannot_write()) return absl::OkStatus();
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    SPILLWAY_RETURN_IF_ERROR(annotate(
        store->spill_to(folder), "the spill drive takes no more writes, and nor can this one"));
    notice("the spill drive takes no more writes, so this run now spills to " + folder.string());
    return absl::OkStatus();
  });
}

bool Components::give_back_spare_space() {
  const uint64_t before = store->stats().disk.used_bytes;
  end_logs();
  store->trim_spill_space(/*thoroughly=*/true);
  return store->stats().disk.used_bytes < before;
}

MemoryReport Components::memory_report() const {
  MemoryReport report = store->memory_report();
  if (tier::DeviceTier* const tier = device.get()) report.device = tier->replicas.memory_report();
  return report;
}

absl::Status Components::with_report(const absl::Status& status) const {
  if (!absl::IsResourceExhausted(status)) return status;
  return {status.code(), absl::StrCat(status.message(), "\n", to_string(memory_report()))};
}

absl::StatusOr<Segment> range_of_bytes(const TensorAccess& tensor, uint64_t offset_elements,
                                       size_t bytes) {
  const DType dtype = tensor.tensor->dtype;
  if (bytes % size_of(dtype) == 0)
    return tensor.check_range(offset_elements, bytes / size_of(dtype));
  return absl::InvalidArgumentError(absl::StrCat(tensor.tensor->name(), " holds ", to_string(dtype),
                                                 ", and ", bytes,
                                                 " bytes are not a whole number of those"));
}

absl::StatusOr<tier::SourceRuns> runs_for(const TensorAccess& tensor,
                                          std::span<const FileRange> ranges) {
  const DType dtype = tensor.tensor->dtype;
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(absl::StrCat(tensor.tensor->name(), why...));
  };
  tier::SourceRuns runs;
  uint64_t bytes = 0;
  for (FileRange range : ranges) {
    if (range.elements == 0) continue;
    if (!range.file || range.offset_bytes > range.file->bytes() ||
        range.elements > (range.file->bytes() - range.offset_bytes) / size_of(range.dtype)) {
      return refuse(" was given a range that is not within ",
                    range.file ? range.file->path().string() : "any file");
    }
    if (dtype == DType::kByte) range.elements *= size_of(std::exchange(range.dtype, DType::kByte));
    const uint64_t width = size_of(range.dtype == DType::kByte ? DType::kByte : dtype);
    if (bytes % width != 0) return refuse(" was given a range that starts within an element");
    const auto convert = checkpoint::find_conversion(range.dtype, dtype).run;
    bytes += runs.emplace_back(tier::SourceRun{std::move(range), bytes, width, convert}).bytes();
  }
  if (bytes == tensor.elements * size_of(dtype)) return runs;
  return refuse(" has ", tensor.elements * size_of(dtype), " bytes, and its ranges give ", bytes);
}

}  // namespace spillway::engine
