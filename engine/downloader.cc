#include "engine/downloader.h"

#include <algorithm>

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/trace.h"
#include "engine/access.h"
#include "engine/gradients.h"

namespace spillway::engine {
namespace {

// Reads device memory from start to end through two chunks of host memory, one copy ahead.
class Reader {
 public:
  Reader(tier::Device& device, std::span<const std::byte> source, std::span<std::byte> staging)
      : device_(device),
        source_(source),
        staging_(staging),
        chunk_bytes_(staging.size() / Downloader::kChunksPerWorker) {
    ask_through(0);
  }

  // Valid to the end of its chunk. After an error the bytes are zeros, as a copy may be under way.
  const std::byte* at(uint64_t offset_bytes) {
    const uint64_t chunk = offset_bytes / chunk_bytes_;
    ask_through(chunk + 1);
    await(chunk);
    if (status_.ok()) return &staging_[offset_bytes % staging_.size()];
    zeros_.resize(chunk_bytes_);
    return zeros_.data();
  }

  // Waits for copies that were never read, since the staging memory is used again.
  absl::Status finish() {
    for (uint64_t chunk = 0; chunk < copies_.size(); ++chunk) await(chunk);
    return status_;
  }

 private:
  void ask_through(uint64_t last) {
    for (; asked_ <= last && asked_ * chunk_bytes_ < source_.size() && status_.ok(); ++asked_) {
      status_ = ask(asked_ * chunk_bytes_, copies_[asked_ % copies_.size()]);
    }
  }

  absl::Status ask(uint64_t offset_bytes, tier::EventPtr& copied) {
    const DeviceStream stream = device_.download_stream();
    SPILLWAY_RETURN_IF_ERROR(device_.copy(
        stream, tier::Direction::kDown, &staging_[offset_bytes % staging_.size()],
        source_.data() + offset_bytes, std::min(chunk_bytes_, source_.size() - offset_bytes)));
    SPILLWAY_ASSIGN_OR_RETURN(copied, device_.record(stream));
    return absl::OkStatus();
  }

  void await(uint64_t chunk) {
    if (const auto copied = std::exchange(copies_[chunk % copies_.size()], nullptr)) {
      status_.Update(device_.synchronize(*copied, tier::Reason::kDownloadBeforeRead));
    }
  }

  tier::Device& device_;
  const std::span<const std::byte> source_;
  const std::span<std::byte> staging_;
  const uint64_t chunk_bytes_;
  uint64_t asked_ = 0;
  std::array<tier::EventPtr, Downloader::kChunksPerWorker> copies_;
  absl::Status status_;
  std::vector<std::byte> zeros_;
};

}  // namespace

// One thread copies and sums about 8 GB/s, and a link carries up to four times that.
uint64_t Downloader::workers_for(const Settings& settings) {
  return std::clamp(settings.threads / 4, 1, 4);
}

Downloader::Downloader(Core& core, tier::Device& device, Replicas& replicas,
                       std::span<std::byte> staging)
    : core_(core), device_(device), replicas_(replicas) {
  const uint64_t share = kChunksPerWorker * core.store->settings().chunk_bytes;
  for (; !staging.empty(); staging = staging.subspan(share)) {
    workers_.push_back(
        start_thread("spillway-down", [this, own = staging.first(share)] { work(own); }));
  }
}

Downloader::~Downloader() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Downloader::enqueue(Download download) {
  const MutexLock lock(mutex_);
  ++pending_[download.replica->tensor->id].count;
  waiting_.push_back(std::move(download));
  changed_.notify_all();
}

void Downloader::work(std::span<std::byte> staging) {
  device_.adopt_thread();
  while (std::optional<Download> download = take()) {
    const TensorId tensor = download->replica->tensor->id;
    run(*download, staging);
    replicas_.end_download(*download->replica);
    download.reset();

    const MutexLock lock(mutex_);
    Pending& pending = pending_.at(tensor);
    pending.running = false;
    if (--pending.count == 0) pending_.erase(tensor);
    changed_.notify_all();
  }
}

std::optional<Download> Downloader::take() {
  const MutexLock lock(mutex_);
  for (; !stopping_ || !waiting_.empty(); changed_.wait(mutex_)) {
    for (auto next = waiting_.begin(); next != waiting_.end(); ++next) {
      if (std::exchange(pending_.at(next->replica->tensor->id).running, true)) continue;
      Download download = std::move(*next);
      waiting_.erase(next);
      return download;
    }
  }
  return std::nullopt;
}

// This thread waits for the values, and not the stream, so that no chunk of the store stays pinned
// while the device computes.
void Downloader::run(const Download& download, std::span<std::byte> staging) {
  Tensor& tensor = *download.replica->tensor;
  for (const tier::EventPtr& event : download.ready) {
    const absl::Status ready = device_.synchronize(*event, tier::Reason::kValuesBeforeDownload);
    if (!core_.fail_device(tensor, ready).ok()) return;
  }

  const TraceSpan span("download", tensor.name(), core_.trace());
  Reader reader(device_, {download.replica->data, tensor.bytes()}, staging);
  const auto source = [&](uint64_t offset_bytes) { return reader.at(offset_bytes); };
  const Unattended nobody_waits;
  const MutexLock lock(tensor.mutex);
  if (download.adds) {
    // Its caller has been told of success, so the gradient keeps any error until it is cleared.
    tensor.gradient.damage = accumulate(core_, tensor, source, /*is_use=*/false);
  } else {
    core_.pipeline.fail(store_values(core_, tensor, {0, tensor.elements}, source));
  }
  core_.fail_device(tensor, reader.finish()).IgnoreError();
  downloaded_bytes_[tensor.role] += tensor.bytes();
}

void Downloader::await(TensorId tensor, Stalls& stalls) {
  const MutexLock lock(mutex_);
  if (!pending_.contains(tensor)) return;
  const Stopwatch waited;
  while (pending_.contains(tensor)) changed_.wait(mutex_);
  stalls.device_seconds += waited.seconds();
}

void Downloader::await_all(Stalls& stalls) {
  const MutexLock lock(mutex_);
  if (pending_.empty()) return;
  const Stopwatch waited;
  while (!pending_.empty()) changed_.wait(mutex_);
  stalls.device_seconds += waited.seconds();
}

}  // namespace spillway::engine
