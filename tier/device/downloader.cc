#include "tier/device/downloader.h"

#include <algorithm>

#include "core/status.h"
#include "core/telemetry/stall_log.h"
#include "core/telemetry/trace.h"

namespace spillway::tier {

// One worker's way to the values of a download.
class Downloader::Source final : public ValueSource {
 public:
  Source(Downloader& owner, const Download& download, std::span<std::byte> staging)
      : owner_(owner), download_(download), staging_(staging) {}

  absl::StatusOr<const std::byte*> fetch(uint64_t offset_bytes, uint64_t bytes) override {
    const Original& tensor = *download_.region.tensor;
    Device& device = owner_.device_;
    const auto copy = [&] {
      const DeviceStream stream = device.download_stream();
      const std::byte* from = download_.values + (offset_bytes - download_.region.offset_bytes);
      SPILLWAY_RETURN_IF_ERROR(device.copy(stream, Direction::kDown, staging_.data(), from, bytes));
      SPILLWAY_ASSIGN_OR_RETURN(const EventPtr copied, device.record(stream));
      return device.synchronize(*copied, Reason::kDownloadBeforeRead);
    };
    owner_.downloaded_bytes_[tensor.role] += bytes;
    SPILLWAY_RETURN_IF_ERROR(owner_.replicas_.fail(tensor, copy()));
    return staging_.data();
  }

  void share(absl::FunctionRef<void(ValueSource&)> work) override {
    if (download_.region.bytes <= staging_.size()) return work(*this);
    Shared shared{download_, work};
    const MutexLock lock(owner_.mutex_);
    owner_.help(*owner_.shared_.emplace_back(&shared), staging_);
    while (shared.helpers > 0) owner_.finished_.wait(owner_.mutex_);
  }

 private:
  Downloader& owner_;
  const Download& download_;
  const std::span<std::byte> staging_;
};

// One core sums about 8 GB/s, and a link carries up to seven times that. A worker sleeps while its
// chunk is on the link, so there are two for each core.
uint64_t Downloader::workers_for(const Settings& settings) {
  return std::max<uint64_t>(
      2, std::min<uint64_t>(uint64_t{2} * settings.threads, settings.frames() / 32));
}

absl::Status Downloader::start(std::span<std::byte> staging) {
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  for (; !staging.empty(); staging = staging.subspan(chunk_bytes)) {
    const auto body = [this, own = staging.first(chunk_bytes)] { work(own); };
    SPILLWAY_ASSIGN_OR_RETURN(std::thread worker, try_start_thread("spillway-down", body));
    workers_.push_back(std::move(worker));
  }
  return absl::OkStatus();
}

Downloader::~Downloader() {
  Stalls unseen;
  await_all(unseen);
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Downloader::enqueue(Download download, std::shared_ptr<const void> owner) {
  const MutexLock lock(mutex_);
  ++pending_[download.region.tensor->id].count;
  Loan* loan = nullptr;
  if (owner) {
    loan = &loans_.emplace_back(Loan{std::move(owner), download.region.bytes});
    lent_bytes_ += loan->bytes;
  }
  waiting_.push_back({std::move(download), loan});
  if (!awaiting_values_) has_work_.notify_one();
}

uint64_t Downloader::return_loans(uint64_t bytes, size_t count, Stalls& stalls) {
  std::vector<std::shared_ptr<const void>> owners;  // they go after the lock
  uint64_t returned_bytes = 0;
  const MutexLock lock(mutex_);
  while (lent_bytes_ > bytes && loans_.size() > count) {
    if (!loans_.front().done) {
      finished_.wait(mutex_, stalls.device_seconds);
      continue;
    }
    owners.push_back(std::move(loans_.front().owner));
    returned_bytes += loans_.front().bytes;
    lent_bytes_ -= loans_.front().bytes;
    loans_.pop_front();
  }
  return returned_bytes;
}

void Downloader::work(std::span<std::byte> staging) {
  device_.adopt_thread();
  StallLog::ignore_this_thread();
  while (std::optional<Task> task = take(staging)) {
    const TensorId tensor = task->download.region.tensor->id;
    if (await_values(task->download).ok()) {
      const TraceSpan span("download", task->download.region.tensor->name(), store_.trace().get());
      Source source(*this, task->download, staging);
      task->download.store(source);
    }
    if (task->download.replica) replicas_.end_download(*task->download.replica);
    task->download = {};

    const MutexLock lock(mutex_);
    if (task->loan != nullptr) task->loan->done = true;
    Pending& pending = pending_.at(tensor);
    pending.running = false;
    if (--pending.count == 0) pending_.erase(tensor);
    finished_.notify_all();
  }
}

std::optional<Downloader::Task> Downloader::take(std::span<std::byte> staging) {
  const MutexLock lock(mutex_);
  for (; !stopping_; has_work_.wait(mutex_)) {
    while (!shared_.empty()) help(*shared_.front(), staging);
    if (awaiting_values_) continue;
    for (auto next = waiting_.begin(); next != waiting_.end(); ++next) {
      if (std::exchange(pending_.at(next->download.region.tensor->id).running, true)) continue;
      Task task = std::move(*next);
      waiting_.erase(next);
      awaiting_values_ = true;
      return task;
    }
  }
  return std::nullopt;
}

void Downloader::help(Shared& shared, std::span<std::byte> staging) {
  ++shared.helpers;
  has_work_.notify_one();  // each helper brings the next
  mutex_.unlock();
  Source source(*this, shared.download, staging);
  shared.work(source);
  mutex_.lock();
  std::erase(shared_, &shared);
  if (--shared.helpers == 0) finished_.notify_all();
}

// This thread waits for the values, and not the stream, so that other downloads can pass and no
// chunk of the store stays pinned while the device computes.
absl::Status Downloader::await_values(const Download& download) {
  absl::Status status;
  for (const EventPtr& event : download.ready) {
    status.Update(device_.synchronize(*event, Reason::kValuesBeforeDownload));
  }
  {
    const MutexLock lock(mutex_);
    awaiting_values_ = false;
    if (!waiting_.empty()) has_work_.notify_one();
  }
  return replicas_.fail(*download.region.tensor, status);
}

void Downloader::await(TensorId tensor, Stalls& stalls) {
  const MutexLock lock(mutex_);
  while (pending_.contains(tensor)) finished_.wait(mutex_, stalls.device_seconds);
}

void Downloader::await_all(Stalls& stalls) {
  const MutexLock lock(mutex_);
  while (!pending_.empty()) finished_.wait(mutex_, stalls.device_seconds);
}

}  // namespace spillway::tier
