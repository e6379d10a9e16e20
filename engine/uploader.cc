#include "engine/uploader.h"

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/trace.h"
#include "engine/core.h"

namespace spillway::engine {

// Thirty-two chunks of 4 MiB keep the fastest link busy for over two milliseconds.
Uploader::Uploader(Core& core, tier::Device& device, Replicas& replicas)
    : core_(core),
      device_(device),
      replicas_(replicas),
      most_queued_(std::clamp<size_t>(core.store->settings().frames() / 8, 2, 32)) {}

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

void Uploader::enqueue(ReplicaPtr replica, BufferPtr values) {
  const MutexLock lock(mutex_);
  jobs_.push_back({std::move(replica), std::move(values)});
  has_work_.notify_one();
}

void Uploader::issue() {
  device_.adopt_thread();
  while (const ReplicaPtr replica = take()) {
    Stalls unseen;
    // After a failure the replica is still wanted, and its lease tries again and is told.
    upload(replica, unseen).IgnoreError();
  }
}

ReplicaPtr Uploader::take() {
  const MutexLock lock(mutex_);
  while (!stopping_ && jobs_.empty()) has_work_.wait(mutex_);
  if (stopping_) return nullptr;
  const uint64_t depth_bytes = core_.prefetcher.depth_bytes();
  for (; fetched_ < jobs_.size() && fetched_bytes_ < depth_bytes; ++fetched_) {
    const auto& [replica, values] = jobs_[fetched_];
    const Region& region = replica->region;
    core_.store->prefetch({values, region.offset_bytes(), std::min(region.bytes(), depth_bytes)},
                          replicas_.next_use(*replica));
    fetched_bytes_ += region.bytes();
  }
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  if (fetched_ > 0) {
    --fetched_;
    fetched_bytes_ -= job.replica->region.bytes();
  }
  return std::move(job.replica);
}

absl::Status Uploader::upload(const ReplicaPtr& replica, Stalls& stalls) {
  Tensor& tensor = *replica->region.tensor;
  std::optional<std::vector<tier::EventPtr>> last_tenant;
  Stream values;
  std::vector<Ticket> updates;
  {
    // Under this lock, whoever changes the host's copy later sees the upload and waits for it.
    const MutexLock lock(tensor.mutex);
    if (tensor.leases.host_writers > 0) return absl::OkStatus();
    last_tenant = replicas_.begin_upload(*replica);
    if (!last_tenant) return absl::OkStatus();
    values = core_.stream_of(tensor, Access::kRead);
    if (!tensor.is_gradient()) updates = tensor.updates;
  }
  if (!replica->region.is_whole()) values.next_use = core_.prefetcher.next_use(replica->region);
  // If it will stay on the device, the host needs it no sooner than the optimizer's state.
  if (tensor.role == Role::kParameter && replicas_.all_fit()) {
    values.next_use = std::min(values.next_use, tier::kNever / 2) + core_.prefetcher.cycle();
  }

  absl::Status status;
  const Stopwatch waited;
  for (const tier::EventPtr& event : *last_tenant) {
    status.Update(device_.synchronize(*event, tier::Reason::kBlockBeforeUpload));
  }
  stalls.device_seconds += waited.seconds();
  status = status.ok() ? copy(replica, values, updates, stalls) : core_.fail_device(tensor, status);

  // Even after a failure, the block is in use until the copies so far are done.
  const MutexLock lock(queue_mutex_);
  queued_.push_back({.replica = replica, .arrived = status.ok()});
  ++issued_;
  queue_changed_.notify_all();
  return status;
}

absl::Status Uploader::copy(const ReplicaPtr& replica, const Stream& values,
                            std::span<const Ticket> updates, Stalls& stalls) {
  const Tensor& tensor = *replica->region.tensor;
  const TraceSpan span("upload", tensor.name(), core_.trace());
  const Streams streams = {values};
  ReadAhead ahead(*core_.store, core_.prefetcher, streams, replica->region.elements);
  while (const std::optional<Segment> segment = ahead.next()) {
    for (const Ticket& update : updates) {
      SPILLWAY_RETURN_IF_ERROR(core_.pipeline.wait_until_past(update, segment->end));
    }
    const tier::Extent extent = extent_of(values, *segment);
    auto pin = core_.store->pin({&extent, 1}, tier::Tenure::kBrief, stalls);
    SPILLWAY_RETURN_IF_ERROR(annotate(pin.status(), tensor.name()));
    core_.store->expect(extent, values.next_use);
    const Stopwatch sending;
    const absl::Status sent = send(replica, *segment, *std::move(pin), stalls);
    stalls.device_seconds += sending.seconds();
    SPILLWAY_RETURN_IF_ERROR(core_.fail_device(tensor, sent));
  }
  return absl::OkStatus();
}

// The segment lies in one chunk.
absl::Status Uploader::send(const ReplicaPtr& replica, Segment segment, tier::Pin pin,
                            const Stalls& stalls) {
  const Region& region = replica->region;
  const std::span<const std::byte> from = pin.bytes(0);
  std::byte* const to =
      replica->data + (segment.begin - region.elements.begin) * size_of(region.tensor->dtype);
  const DeviceStream stream = device_.upload_stream();
  absl::StatusOr<tier::EventPtr> copied;
  {
    const MutexLock lock(queue_mutex_);
    while (pins_ >= most_queued_) queue_changed_.wait(queue_mutex_);
    absl::Status status;
    core_.store->pinned_ranges().cover(from, [&] {
      status = device_.copy(stream, tier::Direction::kUp, to, from.data(), from.size());
    });
    SPILLWAY_RETURN_IF_ERROR(status);
    copied = device_.record(stream);
    queued_.push_back({replica, std::move(pin), copied.value_or(nullptr)});
    ++issued_;
    ++pins_;
    queue_changed_.notify_all();
  }
  SPILLWAY_RETURN_IF_ERROR(copied.status());
  uploaded_bytes_[region.tensor->role] += from.size();
  if (segment.end == region.elements.end) replicas_.note_last_copy(*replica, *copied, stalls);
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
      const absl::Status done =
          device_.synchronize(*last->copied, tier::Reason::kUploadBeforeUnpin);
      core_.fail_device(*last->replica->region.tensor, done).IgnoreError();
    }
    for (; !batch.empty(); batch.pop_front()) {
      if (!batch.front().pin) replicas_.end_upload(*batch.front().replica, batch.front().arrived);
    }
  }
}

void Uploader::await_copies(Stalls& stalls) {
  const MutexLock lock(queue_mutex_);
  if (retired_ == issued_) return;
  const Stopwatch waited;
  for (const uint64_t wanted = issued_; retired_ < wanted;) queue_changed_.wait(queue_mutex_);
  stalls.device_seconds += waited.seconds();
}

}  // namespace spillway::engine
