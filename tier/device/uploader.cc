#include "tier/device/uploader.h"

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/telemetry/trace.h"

namespace spillway::tier {

// Thirty-two chunks of 4 MiB keep the fastest link busy for over two milliseconds.
Uploader::Uploader(TensorStore& store, Device& device, Replicas& replicas)
    : store_(store),
      device_(device),
      replicas_(replicas),
      most_queued_(std::clamp<size_t>(store.settings().frames() / 8, 2, 32)) {}

absl::Status Uploader::start() {
  SPILLWAY_ASSIGN_OR_RETURN(retirer_, try_start_thread("spillway-sent", [this] { retire(); }));
  SPILLWAY_ASSIGN_OR_RETURN(issuer_, try_start_thread("spillway-up", [this] { issue(); }));
  return absl::OkStatus();
}

Uploader::~Uploader() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  if (issuer_.joinable()) issuer_.join();
  {
    const MutexLock lock(queue_mutex_);
    queue_closed_ = true;
  }
  queue_changed_.notify_all();
  if (retirer_.joinable()) retirer_.join();
}

void Uploader::enqueue(Upload upload) {
  const MutexLock lock(mutex_);
  waiting_.push_back(std::move(upload));
  ++enqueued_;
  has_work_.notify_one();
}

void Uploader::issue() {
  device_.adopt_thread();
  while (std::optional<Upload> upload = take()) {
    Stalls unseen;
    // After a failure the replica is still wanted, and its lease tries again and is told.
    run(*upload, unseen).IgnoreError();
    upload.reset();
    const MutexLock lock(mutex_);
    ++run_;
    has_run_.notify_all();
  }
}

std::optional<Upload> Uploader::take() {
  const MutexLock lock(mutex_);
  while (!stopping_ && waiting_.empty()) has_work_.wait(mutex_);
  if (stopping_) return std::nullopt;
  const uint64_t depth_bytes = store_.read_ahead_bytes();
  window_.fill(
      depth_bytes, [&](size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS -> std::optional<uint64_t> {
        if (ahead == waiting_.size()) return std::nullopt;
        const Upload& later = waiting_[ahead];
        const Region& region = later.replica->region;
        if (later.values) {
          store_.prefetch({later.values, region.offset_bytes, std::min(region.bytes, depth_bytes)},
                          replicas_.next_use(*later.replica));
        }
        return region.bytes;
      });
  window_.pop();
  Upload upload = std::move(waiting_.front());
  waiting_.pop_front();
  upload.values = nullptr;
  return upload;
}

absl::Status Uploader::run(const Upload& upload, Stalls& stalls) {
  const ReplicaPtr& replica = upload.replica;
  Original& tensor = *replica->region.tensor;
  std::optional<std::vector<EventPtr>> last_tenant;
  const std::optional<Original::Source> source = tensor.open_for_upload(
      [&] { return (last_tenant = replicas_.begin_upload(*replica)).has_value(); });
  if (!source) return absl::OkStatus();

  absl::Status status;
  const Stopwatch waited;
  for (const EventPtr& event : *last_tenant) {
    status.Update(device_.synchronize(*event, Reason::kBlockBeforeUpload));
  }
  stalls.device_seconds += waited.seconds();
  status = status.ok() ? copy(upload, *source, stalls) : replicas_.fail(tensor, status);

  // Even after a failure, the block is in use until the copies so far are done.
  const MutexLock lock(queue_mutex_);
  queued_.push_back({.replica = replica, .arrived = status.ok()});
  ++issued_;
  queue_changed_.notify_all();
  return status;
}

absl::Status Uploader::copy(const Upload& upload, const Original::Source& source, Stalls& stalls) {
  const Region& region = upload.replica->region;
  const Original& tensor = *region.tensor;
  const TraceSpan span("upload", tensor.name(), store_.trace().get());
  const Operands operands = {Operand{source.values, 1}};
  Segments segments(store_, operands, {region.offset_bytes, region.end_bytes()});
  while (const std::optional<Segment> segment = segments.next()) {
    SPILLWAY_RETURN_IF_ERROR(source.await_bytes_before(segment->end));
    const Extent extent = extent_of(operands[0], *segment);
    auto pin = store_.pin({&extent, 1}, Tenure::kBrief, stalls);
    SPILLWAY_RETURN_IF_ERROR(annotate(pin.status(), tensor.name()));
    store_.expect(extent, upload.host_next_use);
    const Stopwatch sending;
    const absl::Status sent = send(upload.replica, *segment, *std::move(pin), stalls);
    stalls.device_seconds += sending.seconds();
    SPILLWAY_RETURN_IF_ERROR(replicas_.fail(tensor, sent));
  }
  return absl::OkStatus();
}

// The segment is of bytes, and lies in one chunk.
absl::Status Uploader::send(const ReplicaPtr& replica, Segment segment, Pin pin,
                            const Stalls& stalls) {
  const Region& region = replica->region;
  const std::span<const std::byte> from = pin.bytes(0);
  std::byte* const to = replica->data + (segment.begin - region.offset_bytes);
  const DeviceStream stream = device_.upload_stream();
  absl::StatusOr<EventPtr> copied;
  {
    const MutexLock lock(queue_mutex_);
    while (pins_ >= most_queued_) queue_changed_.wait(queue_mutex_);
    absl::Status status;
    store_.pinned_ranges().cover(
        from, [&] { status = device_.copy(stream, Direction::kUp, to, from.data(), from.size()); });
    SPILLWAY_RETURN_IF_ERROR(status);
    copied = device_.record(stream);
    queued_.push_back({replica, std::move(pin), copied.value_or(nullptr)});
    ++issued_;
    ++pins_;
    queue_changed_.notify_all();
  }
  SPILLWAY_RETURN_IF_ERROR(copied.status());
  uploaded_bytes_[region.tensor->role] += from.size();
  if (segment.end == region.end_bytes()) replicas_.note_last_copy(*replica, *copied, stalls);
  return absl::OkStatus();
}

// One wait retires up to half of the queue, and the other half keeps the link busy meanwhile.
void Uploader::retire() {
  device_.adopt_thread();
  std::deque<Queued> batch;
  for (size_t pins = 0;;) {
    {
      const MutexLock lock(queue_mutex_);
      pins_ -= std::exchange(pins, 0);
      retired_ = issued_ - queued_.size();
      queue_changed_.notify_all();
      while (queued_.empty() && !queue_closed_) queue_changed_.wait(queue_mutex_);
      if (queued_.empty()) return;
      for (; !queued_.empty() && (pins < most_queued_ / 2 || !queued_.front().pin);
           queued_.pop_front()) {
        if (batch.emplace_back(std::move(queued_.front())).pin) ++pins;
      }
    }
    const auto last =
        std::find_if(batch.rbegin(), batch.rend(), [](const Queued& each) { return each.copied; });
    if (last != batch.rend()) {
      const absl::Status done = device_.synchronize(*last->copied, Reason::kUploadBeforeUnpin);
      replicas_.fail(*last->replica->region.tensor, done).IgnoreError();
    }
    for (; !batch.empty(); batch.pop_front()) {
      if (!batch.front().pin) replicas_.end_upload(*batch.front().replica, batch.front().arrived);
    }
  }
}

void Uploader::await_copies(Stalls& stalls) {
  const MutexLock lock(queue_mutex_);
  const uint64_t wanted = issued_;
  while (retired_ < wanted) queue_changed_.wait(queue_mutex_, stalls.device_seconds);
}

void Uploader::await_all(Stalls& stalls) {
  {
    const MutexLock lock(mutex_);
    const uint64_t wanted = enqueued_;
    while (run_ < wanted) has_run_.wait(mutex_, stalls.device_seconds);
  }
  await_copies(stalls);
}

}  // namespace spillway::tier
