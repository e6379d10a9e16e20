#include "io/transfer.h"

#include <absl/strings/str_format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/sizes.h"
#include "core/status.h"

namespace spillway::io {
namespace {

// A file that never makes progress must end in an error and not in a busy loop.
constexpr int kMaxRetries = 1000;

// When a thread exits, io_uring ends its unfinished requests with ECANCELED or EFAULT.
// A buffer that really is bad still fails, once the retries run out.
bool worth_retrying(int64_t result) {
  return result == -EINTR || result == -EAGAIN || result == -ECANCELED || result == -EFAULT;
}

bool unsupported(int64_t result) {
  return result == -ENOSYS || result == -EOPNOTSUPP || result == -EINVAL || result == -ESPIPE;
}

absl::Status error_from(int64_t result) {
  const int error = static_cast<int>(-result);
  const std::string text = std::generic_category().message(error);
  return {error == EIO ? absl::StatusCode::kDataLoss : absl::ErrnoToStatusCode(error), text};
}

int64_t make_call(int fd, const Call& call) {
  const auto offset = static_cast<off_t>(call.offset_bytes);
  const auto length = static_cast<off_t>(call.buffer.size());
  int64_t result = 0;
  switch (call.kind) {
    case Call::Kind::kRead:
      result = pread(fd, call.buffer.data(), call.buffer.size(), offset);
      break;
    case Call::Kind::kWrite:
      result = pwrite(fd, call.buffer.data(), call.buffer.size(), offset);
      break;
    case Call::Kind::kFlush:
      result = sync_file_range(fd, offset, length, kFlushFlags);
      break;
    case Call::Kind::kDrop:
      return -posix_fadvise(fd, offset, length, POSIX_FADV_DONTNEED);
  }
  return result < 0 ? -errno : result;
}

}  // namespace

Transfer::Transfer(const Request& request, std::span<const FileRef> files)
    : request_(request),
      stage_(request.op == Op::kRead ? Call::Kind::kRead : Call::Kind::kWrite),
      done_(request.buffer.empty()) {
  if (request.source.fd >= 0) {
    file_ = request.source;
  } else if (request.file < files.size()) {
    file_ = files[request.file];
  } else {
    fail(absl::InvalidArgumentError(
        absl::StrFormat("there is no file %d among the queue's %d", request.file, files.size())));
  }
}

Call Transfer::next() const {
  if (stage_ == Call::Kind::kFlush || stage_ == Call::Kind::kDrop) {
    return {stage_, request_.offset_bytes, request_.buffer};
  }
  const size_t bytes = std::min(request_.buffer.size() - moved_bytes_, kMaxCallBytes);
  return {stage_, request_.offset_bytes + moved_bytes_,
          request_.buffer.subspan(moved_bytes_, bytes)};
}

void Transfer::advance(int64_t result) {
  if (worth_retrying(result) && ++retries_ <= kMaxRetries) return;
  retries_ = 0;
  switch (stage_) {
    case Call::Kind::kRead:
    case Call::Kind::kWrite:
      advance_data(result);
      break;
    case Call::Kind::kFlush:
      // A buffered write learns only here that the drive refused it.
      if (result < 0 && !unsupported(result)) fail(error_from(result));
      stage_ = Call::Kind::kDrop;
      break;
    case Call::Kind::kDrop:
      done_ = true;  // It is only advice: the bytes have moved, whatever the result.
      break;
  }
}

void Transfer::advance_data(int64_t result) {
  if (result < 0) return fail(error_from(result));
  if (result == 0) {
    const char* cause = request_.op == Op::kRead ? "the file ended" : "the file took no more";
    return fail(absl::DataLossError(absl::StrFormat("%s after %d bytes", cause, moved_bytes_)));
  }
  moved_bytes_ += static_cast<size_t>(result);
  if (moved_bytes_ < (request_.needed_bytes > 0 ? request_.needed_bytes : request_.buffer.size()))
    return;
  done_ = file_.direct;
  stage_ = request_.op == Op::kWrite ? Call::Kind::kFlush : Call::Kind::kDrop;
}

void Transfer::fail(const absl::Status& cause) {
  done_ = true;
  status_ = annotate(
      cause, absl::StrFormat("%s %s at offset %d", request_.op == Op::kRead ? "reading" : "writing",
                             format_bytes(request_.buffer.size()), request_.offset_bytes));
}

absl::Status run_blocking(Transfer transfer) {
  while (!transfer.done()) transfer.advance(make_call(transfer.fd(), transfer.next()));
  return transfer.status();
}

absl::Status run_blocking(FileRef file, Op op, uint64_t offset_bytes, std::span<std::byte> buffer) {
  return run_blocking(
      Transfer({.op = op, .offset_bytes = offset_bytes, .buffer = buffer}, {&file, 1}));
}

absl::Status read_exactly(int fd, uint64_t offset_bytes, std::span<std::byte> buffer) {
  // All that `direct` means to a transfer is that it has no pages to drop.
  return run_blocking({.fd = fd, .direct = true}, Op::kRead, offset_bytes, buffer);
}

}  // namespace spillway::io
