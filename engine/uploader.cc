#include "engine/uploader.h"

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/trace.h"
#include "engine/core.h"

namespace spillway::engine {
namespace {

// Each holds one chunk at a time, so that its pin ends by itself. Two keep the link busy.
constexpr int kWorkers = 2;

}  // namespace

Uploader::Uploader(Core& core, tier::Device& device, Replicas& replicas)
    : core_(core), device_(device), replicas_(replicas) {
  for (int i = 0; i < kWorkers; ++i) {
    workers_.push_back(start_thread("spillway-up", [this] { work(); }));
  }
}

Uploader::~Uploader() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Uploader::enqueue(ReplicaPtr replica, BufferPtr values) {
  const MutexLock lock(mutex_);
  jobs_.push_back({std::move(replica), std::move(values)});
  has_work_.notify_one();
}

void Uploader::work() {
  device_.adopt_thread();
  while (const ReplicaPtr replica = take()) {
    Stalls unseen;
    // After a failure the replica is still wanted, and its lease tries again and is told.
    upload(*replica, unseen).IgnoreError();
  }
}

ReplicaPtr Uploader::take() {
  const MutexLock lock(mutex_);
  while (!stopping_ && jobs_.empty()) has_work_.wait(mutex_);
  if (stopping_) return nullptr;
  const uint64_t depth_bytes = core_.prefetcher.depth_bytes();
  for (; fetched_ < jobs_.size() && fetched_bytes_ < depth_bytes; ++fetched_) {
    const auto& [replica, values] = jobs_[fetched_];
    const uint64_t bytes = std::min(values->bytes(), depth_bytes);
    core_.store->prefetch({values, 0, bytes}, replicas_.next_use(*replica));
    fetched_bytes_ += values->bytes();
  }
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  if (fetched_ > 0) {
    --fetched_;
    fetched_bytes_ -= job.values->bytes();
  }
  return std::move(job.replica);
}

absl::Status Uploader::upload(Replica& replica, Stalls& stalls) {
  Tensor& tensor = *replica.tensor;
  std::optional<std::vector<tier::EventPtr>> last_tenant;
  Stream values;
  std::vector<Ticket> updates;
  {
    // Under this lock, whoever changes the host's copy later sees the upload and waits for it.
    const MutexLock lock(tensor.mutex);
    if (tensor.leases.host_writers > 0) return absl::OkStatus();
    last_tenant = replicas_.begin_upload(replica);
    if (!last_tenant) return absl::OkStatus();
    values = core_.stream_of(tensor, Access::kRead);
    if (!tensor.is_gradient()) updates = tensor.updates;
  }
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
  replicas_.end_upload(replica, status.ok());
  return status;
}

absl::Status Uploader::copy(Replica& replica, const Stream& values, std::span<const Ticket> updates,
                            Stalls& stalls) {
  const Streams streams = {values};
  ReadAhead ahead(*core_.store, core_.prefetcher, streams, {0, replica.tensor->elements});
  while (const std::optional<Segment> segment = ahead.next()) {
    for (const Ticket& update : updates) {
      SPILLWAY_RETURN_IF_ERROR(core_.pipeline.wait_until_past(update, segment->end));
    }
    absl::Status sent;
    const auto visit = [&](const Piece& piece) {
      const Stopwatch copying;
      sent.Update(send(replica, piece, stalls));
      stalls.device_seconds += copying.seconds();
    };
    SPILLWAY_RETURN_IF_ERROR(annotate(
        visit_segment(*core_.store, streams, *segment, stalls, visit, {.piece_elements = SIZE_MAX}),
        replica.tensor->name()));
    SPILLWAY_RETURN_IF_ERROR(core_.fail_device(*replica.tensor, sent));
  }
  return absl::OkStatus();
}

absl::Status Uploader::send(Replica& replica, const Piece& piece, const Stalls& stalls) {
  const Tensor& tensor = *replica.tensor;
  const TraceSpan span("upload", tensor.name(), core_.trace());
  const size_t width = size_of(tensor.dtype);
  const DeviceStream stream = device_.upload_stream();
  SPILLWAY_RETURN_IF_ERROR(device_.copy(stream, tier::Direction::kUp,
                                        replica.data + piece.first * width, piece.data[0],
                                        piece.elements * width));
  SPILLWAY_ASSIGN_OR_RETURN(const tier::EventPtr copied, device_.record(stream));
  uploaded_bytes_[tensor.role] += piece.elements * width;
  if (piece.first + piece.elements == tensor.elements) {
    replicas_.note_last_copy(replica, copied, stalls);
  }
  return device_.synchronize(*copied, tier::Reason::kUploadBeforeUnpin);
}

}  // namespace spillway::engine
