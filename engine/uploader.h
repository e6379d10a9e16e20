// Copies tensors from the host's frames to their replicas, each chunk as soon as it is updated.
#pragma once

#include <deque>
#include <thread>

#include "engine/replicas.h"

namespace spillway::engine {

class Core;

// The link stays busy only if its next copies are queued behind the one that runs. So one thread
// queues copies without waiting for them, and another lets go of their chunks once they are done.
// A thread that held those pins itself could wait for ever for the room for its next chunk.
//
// Safe from several threads.
class Uploader {
 public:
  Uploader(Core& core, tier::Device& device, Replicas& replicas);
  // Finishes the uploads that have begun and forgets the rest.
  ~Uploader();
  absl::Status start();

  // Uploads it in the background, after those before it. `values` are read ahead from the disk.
  void enqueue(ReplicaPtr replica, BufferPtr values);
  // Queues its copies on this thread, unless that has begun elsewhere or the host is writing the
  // tensor.
  absl::Status upload(const ReplicaPtr& replica, Stalls& stalls);
  // Waits for the copies that have been queued so far.
  void await_copies(Stalls& stalls);

  uint64_t uploaded_bytes(Role role) const { return uploaded_bytes_[role]; }

 private:
  struct Job {
    ReplicaPtr replica;
    BufferPtr values;
  };
  // A copy on the upload stream, or with no pin the end of an upload.
  struct Queued {
    ReplicaPtr replica;
    std::optional<tier::Pin> pin;
    tier::EventPtr copied;
    bool arrived = false;
  };

  void issue();
  ReplicaPtr take();
  absl::Status copy(const ReplicaPtr& replica, const Stream& values,
                    std::span<const Ticket> updates, Stalls& stalls);
  absl::Status send(const ReplicaPtr& replica, Segment segment, tier::Pin pin,
                    const Stalls& stalls);
  void retire();

  Core& core_;
  tier::Device& device_;
  Replicas& replicas_;
  const size_t most_queued_;
  PerRole<std::atomic<uint64_t>> uploaded_bytes_;

  Mutex mutex_;
  CondVar has_work_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  // The first jobs, whose reads from the disk have been asked for.
  size_t fetched_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t fetched_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  Mutex queue_mutex_;  // held while a copy is put on the stream, so that `queued_` has its order
  CondVar queue_changed_;
  std::deque<Queued> queued_ ABSL_GUARDED_BY(queue_mutex_);
  uint64_t retired_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  uint64_t issued_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  size_t pins_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  bool queue_closed_ ABSL_GUARDED_BY(queue_mutex_) = false;

  std::thread issuer_;
  std::thread retirer_;
};

}  // namespace spillway::engine
