#include "engine/downloader.h"

#include <algorithm>

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/trace.h"
#include "engine/access.h"
#include "engine/gradients.h"

namespace spillway::engine {

// One core sums about 8 GB/s, and a link carries up to seven times that. A worker sleeps while its
// chunk is on the link, so there are two for each core.
uint64_t Downloader::workers_for(const Settings& settings) {
  return std::max<uint64_t>(
      2, std::min<uint64_t>(uint64_t{2} * settings.threads, settings.frames() / 32));
}

absl::Status Downloader::start(std::span<std::byte> staging) {
  const uint64_t chunk_bytes = core_.store->settings().chunk_bytes;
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
    loan = &loans_.emplace_back(Loan{std::move(owner), download.region.bytes()});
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
      const Stopwatch waited;
      finished_.wait(mutex_);
      stalls.device_seconds += waited.seconds();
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
  const Unattended nobody_waits;
  while (std::optional<Task> task = take(staging)) {
    const TensorId tensor = task->download.region.tensor->id;
    if (await_values(task->download).ok()) run(task->download, staging);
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
  add_segments(shared, staging);
  mutex_.lock();
  std::erase(shared_, &shared);
  if (--shared.helpers == 0) finished_.notify_all();
}

// This thread waits for the values, and not the stream, so that other downloads can pass and no
// chunk of the store stays pinned while the device computes.
absl::Status Downloader::await_values(const Download& download) {
  absl::Status status;
  for (const tier::EventPtr& event : download.ready) {
    status.Update(device_.synchronize(*event, tier::Reason::kValuesBeforeDownload));
  }
  {
    const MutexLock lock(mutex_);
    awaiting_values_ = false;
    if (!waiting_.empty()) has_work_.notify_one();
  }
  return core_.fail_device(*download.region.tensor, status);
}

void Downloader::run(const Download& download, std::span<std::byte> staging) {
  Tensor& tensor = *download.region.tensor;
  const TraceSpan span("download", tensor.name(), core_.trace());
  const MutexLock lock(tensor.mutex);
  if (!download.adds) replicas_.invalidate_tiles(tensor);
  absl::Status status;
  if (download.adds && download.region.is_whole()) {
    status = add_whole(tensor, download, staging);
  } else {
    const uint64_t length = staging.size() / size_of(tensor.dtype);
    const uint64_t end = download.region.elements.end;
    for (uint64_t at = download.region.elements.begin; at < end && status.ok();) {
      const Segment segment{at, std::min(end, (at / length + 1) * length)};
      status = fetch(download, segment, staging);
      if (!status.ok()) break;
      status = download.adds ? accumulate_part(core_, tensor, segment, staging.data())
                             : store_values(core_, tensor, segment, staging.data());
      at = segment.end;
    }
  }
  // A gradient's caller has been told of success, so it keeps any error until it is cleared.
  download.adds ? tensor.gradient.damage.Update(status) : core_.pipeline.fail(status);
}

absl::Status Downloader::add_whole(Tensor& tensor, const Download& download,
                                   std::span<std::byte> staging) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto target, Addition::prepare(core_, tensor, /*is_use=*/false));
  Addition addition(core_, tensor, target);
  Shared shared{download, addition};
  if (tensor.bytes() <= staging.size()) {
    add_segments(shared, staging);
  } else {
    const MutexLock lock(mutex_);
    help(*shared_.emplace_back(&shared), staging);
    while (shared.helpers > 0) finished_.wait(mutex_);
  }
  return addition.finish();
}

void Downloader::add_segments(const Shared& shared, std::span<std::byte> staging) {
  Stalls unseen;
  while (const std::optional<Segment> segment = shared.addition.next()) {
    const absl::Status fetched = fetch(shared.download, *segment, staging);
    fetched.ok() ? shared.addition.add(*segment, staging.data(), unseen)
                 : shared.addition.fail(fetched);
  }
}

absl::Status Downloader::fetch(const Download& download, Segment segment,
                               std::span<std::byte> staging) {
  const Tensor& tensor = *download.region.tensor;
  const size_t width = size_of(tensor.dtype);
  const uint64_t bytes = (segment.end - segment.begin) * width;
  const auto copy = [&] {
    const DeviceStream stream = device_.download_stream();
    const std::byte* const from =
        download.values + (segment.begin - download.region.elements.begin) * width;
    SPILLWAY_RETURN_IF_ERROR(
        device_.copy(stream, tier::Direction::kDown, staging.data(), from, bytes));
    SPILLWAY_ASSIGN_OR_RETURN(const tier::EventPtr copied, device_.record(stream));
    return device_.synchronize(*copied, tier::Reason::kDownloadBeforeRead);
  };
  downloaded_bytes_[tensor.role] += bytes;
  return core_.fail_device(tensor, copy());
}

void Downloader::await(TensorId tensor, Stalls& stalls) {
  const MutexLock lock(mutex_);
  if (!pending_.contains(tensor)) return;
  const Stopwatch waited;
  while (pending_.contains(tensor)) finished_.wait(mutex_);
  stalls.device_seconds += waited.seconds();
}

void Downloader::await_all(Stalls& stalls) {
  const MutexLock lock(mutex_);
  if (pending_.empty()) return;
  const Stopwatch waited;
  while (!pending_.empty()) finished_.wait(mutex_);
  stalls.device_seconds += waited.seconds();
}

}  // namespace spillway::engine
