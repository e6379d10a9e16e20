// Brings gradients, and whatever was written on the device, into the store in the background.
#pragma once

#include <deque>
#include <thread>

#include "tier/device/replicas.h"
#include "tier/host/value_source.h"

namespace spillway::tier {

struct Download {
  Region region;
  const std::byte* values = nullptr;  // on the device
  ReplicaPtr replica;                 // that has them, pinned for this download; or null
  std::vector<EventPtr> ready;        // they are made
  // Runs on a worker, and takes the values from the source into the host's copy of the tensor.
  std::function<void(ValueSource&)> store;
};

// A worker copies one chunk at a time into pinned memory of its own, from which it is stored.
// Workers share the chunks of a large gradient. Each tensor's downloads happen in order. Safe from
// several threads.
class Downloader {
 public:
  static uint64_t workers_for(const Settings& settings);

  Downloader(const TensorStore& store, Device& device, Replicas& replicas)
      : store_(store), device_(device), replicas_(replicas) {}
  // Finishes them all.
  ~Downloader();
  // `staging` is pinned host memory, with a chunk for each worker.
  absl::Status start(std::span<std::byte> staging);

  // An `owner` keeps values alive that are in the caller's memory.
  void enqueue(Download download, std::shared_ptr<const void> owner = nullptr);
  // Waits for the oldest downloads that have an owner and lets go of those, until the others hold
  // no more than `bytes` or only `count` are left. Returns the bytes that they held.
  //
  // Workers never let go of one. Its destructor may take locks of the caller's, and an allocator
  // needs no more memory in later steps only if blocks come back at the same points in each.
  uint64_t return_loans(uint64_t bytes, size_t count, Stalls& stalls);
  // A download locks its tensor, so the caller must not hold that lock.
  void await(TensorId tensor, Stalls& stalls);
  void await_all(Stalls& stalls);

  uint64_t downloaded_bytes(Role role) const { return downloaded_bytes_[role]; }

 private:
  struct Pending {
    uint64_t count = 0;
    bool running = false;
  };
  struct Loan {
    std::shared_ptr<const void> owner;
    uint64_t bytes = 0;
    bool done = false;
  };
  struct Task {
    Download download;
    Loan* loan = nullptr;
  };
  class Source;
  // Work on a download that any worker may join.
  struct Shared {
    const Download& download;
    absl::FunctionRef<void(ValueSource&)> work;
    int helpers = 0;
  };

  void work(std::span<std::byte> staging);
  // Helps with shared work until there is a task.
  std::optional<Task> take(std::span<std::byte> staging);
  void help(Shared& shared, std::span<std::byte> staging) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status await_values(const Download& download);

  const TensorStore& store_;
  Device& device_;
  Replicas& replicas_;
  PerRole<std::atomic<uint64_t>> downloaded_bytes_;

  Mutex mutex_{LockLevel::kDownloads};
  CondVar has_work_;
  CondVar finished_;
  std::deque<Task> waiting_ ABSL_GUARDED_BY(mutex_);
  std::deque<Shared*> shared_ ABSL_GUARDED_BY(mutex_);
  // Only one worker waits for the device's computing, so that the others are free to help.
  bool awaiting_values_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_map<TensorId, Pending> pending_ ABSL_GUARDED_BY(mutex_);
  std::deque<Loan> loans_ ABSL_GUARDED_BY(mutex_);
  uint64_t lent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace spillway::tier
