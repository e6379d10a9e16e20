// Copies tensors from the host's frames to their replicas, each chunk as soon as it is updated.
#pragma once

#include <deque>
#include <thread>

#include "tier/device/replicas.h"
#include "tier/host/scan.h"

namespace spillway::tier {

struct Upload {
  ReplicaPtr replica;
  BufferPtr values;             // the host's, to be read ahead from the disk
  Tick host_next_use = kNever;  // when the host needs those again afterwards
};

// The link stays busy only if its next copies are queued behind the one that runs. So one thread
// queues copies without waiting for them, and another lets go of their chunks once they are done.
// A thread that held those pins itself could wait for ever for the room for its next chunk.
//
// Safe from several threads.
class Uploader {
 public:
  Uploader(TensorStore& store, Device& device, Replicas& replicas);
  // Finishes the uploads that have begun and forgets the rest.
  ~Uploader();
  absl::Status start();

  // Uploads it in the background, after those before it.
  void enqueue(Upload upload);
  // Queues its copies on this thread, unless that has begun elsewhere or the host is writing the
  // tensor.
  absl::Status run(const Upload& upload, Stalls& stalls);
  // Waits for the copies that have been queued so far.
  void await_copies(Stalls& stalls);
  // Waits until the uploads that have been enqueued so far have ended, and hold no tensor.
  void await_all(Stalls& stalls);

  uint64_t uploaded_bytes(Role role) const { return uploaded_bytes_[role]; }

 private:
  // A copy on the upload stream, or with no pin the end of an upload.
  struct Queued {
    ReplicaPtr replica;
    std::optional<Pin> pin;
    EventPtr copied;
    bool arrived = false;
  };

  void issue();
  std::optional<Upload> take();
  absl::Status copy(const Upload& upload, const Original::Source& source, Stalls& stalls);
  absl::Status send(const ReplicaPtr& replica, Segment segment, Pin pin, const Stalls& stalls);
  void retire();

  TensorStore& store_;
  Device& device_;
  Replicas& replicas_;
  const size_t most_queued_;
  PerRole<std::atomic<uint64_t>> uploaded_bytes_;

  Mutex mutex_{LockLevel::kUploads};
  CondVar has_work_;
  CondVar has_run_;
  std::deque<Upload> waiting_ ABSL_GUARDED_BY(mutex_);
  ReadAhead window_ ABSL_GUARDED_BY(mutex_);
  uint64_t enqueued_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t run_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // It is held while a copy is put on the stream, so that `queued_` has the stream's order.
  Mutex queue_mutex_{LockLevel::kUploadStream};
  CondVar queue_changed_;
  std::deque<Queued> queued_ ABSL_GUARDED_BY(queue_mutex_);
  uint64_t retired_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  uint64_t issued_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  size_t pins_ ABSL_GUARDED_BY(queue_mutex_) = 0;
  bool queue_closed_ ABSL_GUARDED_BY(queue_mutex_) = false;

  std::thread issuer_;
  std::thread retirer_;
};

}  // namespace spillway::tier
