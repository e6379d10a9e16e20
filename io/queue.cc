#include "io/queue.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>

#include "core/notice.h"
#include "io/backends.h"

namespace spillway::io {

void stop_read_ahead(FileRef file) {
  if (!file.direct) posix_fadvise(file.fd, 0, 0, POSIX_FADV_RANDOM);
}

absl::StatusOr<std::unique_ptr<Queue>> make_queue(const QueueOptions& options) {
  constexpr int kMaxDepth = 4096;
  if (options.depth < 1 || options.depth > kMaxDepth) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "queue_depth is %d; set it to a number from 1 to %d", options.depth, kMaxDepth));
  }
  for (const FileRef& file : options.files) stop_read_ahead(file);
  if (options.backend == IoBackend::kThreads) return make_thread_queue(options);

  auto ring = make_uring_queue(options);
  if (ring.ok()) return ring;
  const std::string refusal =
      "io_uring is not available (" + std::string(ring.status().message()) + ")";
  if (options.backend == IoBackend::kIoUring) {
    return absl::UnavailableError(refusal + "; set io_backend to kAuto or kThreads");
  }
  notice(refusal + "; using pread and pwrite on threads, which gives the same results");
  return make_thread_queue(options);
}

}  // namespace spillway::io
