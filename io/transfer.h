// The system calls that one request takes, and what each result means. Every back end follows it.
#pragma once

#include <absl/status/status.h>
#include <fcntl.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "io/queue.h"

namespace spillway::io {

// Linux moves no more than this in one call.
inline constexpr size_t kMaxCallBytes = 0x7ffff000;
inline constexpr unsigned kFlushFlags =
    SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;

struct Call {
  enum class Kind {
    kRead,
    kWrite,
    kFlush,  // sync_file_range, as dirty pages cannot be dropped
    kDrop,   // POSIX_FADV_DONTNEED
  };
  Kind kind = Kind::kRead;
  uint64_t offset_bytes = 0;
  // kFlush and kDrop use only its size.
  std::span<std::byte> buffer;
};

// while (!transfer.done()) transfer.advance(<the result of transfer.next()>);
class Transfer {
 public:
  Transfer() = default;
  // `request.file` is an index into `files`.
  Transfer(const Request& request, std::span<const FileRef> files);

  bool done() const { return done_; }
  Call next() const;
  // `result` is a count of bytes, or an errno value negated.
  void advance(int64_t result);
  // Whether next() repeats a call that was interrupted or would have blocked.
  bool retrying() const { return retries_ > 0; }
  // Ends the transfer with an error that did not come from a call.
  void fail(const absl::Status& cause);

  const Request& request() const { return request_; }
  int fd() const { return file_.fd; }
  // Final once done().
  const absl::Status& status() const { return status_; }

 private:
  void advance_data(int64_t result);

  Request request_;
  FileRef file_;
  Call::Kind stage_ = Call::Kind::kRead;
  size_t moved_bytes_ = 0;
  int retries_ = 0;
  bool done_ = true;
  absl::Status status_;
};

// Carries out a transfer on the calling thread.
absl::Status run_blocking(Transfer transfer);
absl::Status run_blocking(FileRef file, Op op, uint64_t offset_bytes, std::span<std::byte> buffer);

// Fills `buffer` from an ordinary file and leaves the page cache to the kernel.
// A file that ends too soon gives DataLoss.
absl::Status read_exactly(int fd, uint64_t offset_bytes, std::span<std::byte> buffer);

}  // namespace spillway::io
