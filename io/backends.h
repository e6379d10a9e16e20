// The implementations that make_queue chooses between.
#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "io/queue.h"

namespace spillway::io {

// The kernel's limit on one registered buffer.
inline constexpr size_t kMaxPieceBytes = size_t{1} << 30;

// The kernel's would cache pages outside any request, which nothing would drop.
void stop_read_ahead(FileRef file);

// Memory is registered in pieces of `piece_bytes`. An error says why the kernel refused the ring.
absl::StatusOr<std::unique_ptr<Queue>> make_uring_queue(const QueueOptions& options,
                                                        size_t piece_bytes = kMaxPieceBytes);

absl::StatusOr<std::unique_ptr<Queue>> make_thread_queue(const QueueOptions& options);

}  // namespace spillway::io
