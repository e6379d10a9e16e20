// Copies tensors from the host's frames to their replicas, each chunk as soon as it is updated.
#pragma once

#include <deque>
#include <thread>

#include "engine/replicas.h"

namespace spillway::engine {

class Core;

// Safe from several threads.
class Uploader {
 public:
  Uploader(Core& core, tier::Device& device, Replicas& replicas);
  // Finishes the uploads that have begun and forgets the rest.
  ~Uploader();

  // Uploads it in the background, after those before it. `values` are read ahead from the disk.
  void enqueue(ReplicaPtr replica, BufferPtr values);
  // Uploads it on this thread, unless that has begun elsewhere or the host is writing the tensor.
  absl::Status upload(Replica& replica, Stalls& stalls);

  uint64_t uploaded_bytes(Role role) const { return uploaded_bytes_[role]; }

 private:
  struct Job {
    ReplicaPtr replica;
    BufferPtr values;
  };

  void work();
  ReplicaPtr take();
  absl::Status copy(Replica& replica, const Stream& values, std::span<const Ticket> updates,
                    Stalls& stalls);
  absl::Status send(Replica& replica, const Piece& piece, const Stalls& stalls);

  Core& core_;
  tier::Device& device_;
  Replicas& replicas_;
  PerRole<std::atomic<uint64_t>> uploaded_bytes_;

  Mutex mutex_;
  CondVar has_work_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  // The first jobs, whose reads from the disk have been asked for.
  size_t fetched_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t fetched_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace spillway::engine
