// The seam to the operating system's I/O: an asynchronous queue of reads and writes.
#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "spillway/config.h"

namespace spillway::io {

// Buffers, offsets and lengths of spill I/O are multiples of this.
inline constexpr size_t kAlignment = 4096;

// An open file. It outlives the queues that use it.
struct FileRef {
  int fd = -1;
  // False if it goes through the page cache. The queue then drops the pages behind each request.
  bool direct = false;
};

enum class Op { kRead, kWrite };

struct Request {
  Op op = Op::kRead;
  size_t file = 0;  // an index into QueueOptions::files
  uint64_t offset_bytes = 0;
  // The queue owns it until the request's completion is reaped.
  std::span<std::byte> buffer;
  uint64_t tag = 0;
  // A file that is not the queue's, in place of `file`. The caller keeps it open meanwhile.
  FileRef source;
  // Unless it is zero, the file may end once a read has had that many bytes.
  uint64_t needed_bytes = 0;
};

// OK only if every byte moved. Short and interrupted transfers are finished inside the queue.
struct Completion {
  uint64_t tag = 0;
  absl::Status status;
};

// One thread at a time drives a queue. Only `wake` may be called from others.
// The destructor waits until the kernel has let go of every buffer.
// A forked child must neither use nor destroy its parent's queue.
class Queue {
 public:
  virtual ~Queue() = default;

  // Starts a batch. The caller keeps at most QueueOptions::depth requests unreaped.
  // Each request yields exactly one completion, whatever goes wrong.
  virtual void submit(std::span<const Request> requests) = 0;
  // Appends the completions that are ready, waiting for the first one or for `wake`.
  virtual void reap(std::vector<Completion>& completions) = 0;
  // Makes the current or next `reap` return, even with nothing.
  virtual void wake() = 0;

  // Its index follows those of the files so far.
  virtual void add_file(FileRef file) = 0;
  // Makes requests within `memory` cheaper, as far as the limits allow, and returns the bytes
  // registered. It may touch every page, and none may be released until another call replaces it.
  virtual uint64_t register_memory(std::span<std::byte> memory) = 0;
  // "io_uring" or "threads".
  virtual std::string name() const = 0;
};

struct QueueOptions {
  IoBackend backend = IoBackend::kAuto;
  std::vector<FileRef> files;
  int depth = 16;
};

absl::StatusOr<std::unique_ptr<Queue>> make_queue(const QueueOptions& options);

}  // namespace spillway::io
