// Brings gradients, and whatever was written on the device, into the store in the background.
#pragma once

#include <deque>
#include <thread>

#include "engine/replicas.h"

namespace spillway::engine {

class Core;

struct Download {
  ReplicaPtr replica;                 // pinned for this download
  std::vector<tier::EventPtr> ready;  // its values are made
  bool adds = false;                  // to a gradient; otherwise they replace the tensor's
};

// Safe from several threads. Each tensor's downloads happen in order.
class Downloader {
 public:
  // A worker sums one chunk while the next is on its way.
  static constexpr uint64_t kChunksPerWorker = 2;
  static uint64_t workers_for(const Settings& settings);

  // `staging` is pinned host memory, with room for every worker's chunks.
  Downloader(Core& core, tier::Device& device, Replicas& replicas, std::span<std::byte> staging);
  // Finishes them all.
  ~Downloader();

  void enqueue(Download download);
  // A download locks its tensor, so the caller must not hold that lock.
  void await(TensorId tensor, Stalls& stalls);
  void await_all(Stalls& stalls);

  uint64_t downloaded_bytes(Role role) const { return downloaded_bytes_[role]; }

 private:
  struct Pending {
    uint64_t count = 0;
    bool running = false;
  };

  void work(std::span<std::byte> staging);
  std::optional<Download> take();
  void run(const Download& download, std::span<std::byte> staging);

  Core& core_;
  tier::Device& device_;
  Replicas& replicas_;
  PerRole<std::atomic<uint64_t>> downloaded_bytes_;

  Mutex mutex_;
  CondVar changed_;
  std::deque<Download> waiting_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<TensorId, Pending> pending_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace spillway::engine
