#include "io/file_stream.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "io/transfer.h"

namespace spillway::io {
namespace {

constexpr size_t kDepth = 16;
constexpr size_t kMaxBlockBytes = Bytes::mib(4).count();

}  // namespace

FileStream::FileStream(int fd, Op op, const Workspace& workspace)
    : block_bytes_(
          std::clamp(std::bit_floor(workspace.memory.size() / kDepth), kAlignment, kMaxBlockBytes)),
      depth_(std::min(kDepth, workspace.memory.size() / block_bytes_)),
      file_{fd},
      op_(op),
      workspace_(workspace),
      busy_(depth_) {
  set_direct(true);
}

void FileStream::set_direct(bool direct) {
  if (fcntl(file_.fd, F_SETFL, direct ? O_DIRECT : 0) == 0) file_.direct = direct;
}

std::span<std::byte> FileStream::memory_of(uint64_t block) const {
  return workspace_.memory.subspan(block % depth_ * block_bytes_, block_bytes_);
}

// Some file systems take O_DIRECT and then refuse the call.
void FileStream::move_blocking(uint64_t offset_bytes, std::span<std::byte> bytes) {
  absl::Status moved = run_blocking(file_, op_, offset_bytes, bytes);
  if (absl::IsInvalidArgument(moved) && file_.direct) {
    set_direct(false);
    moved = run_blocking(file_, op_, offset_bytes, bytes);
  }
  status_.Update(moved);
}

void FileStream::start(uint64_t block, size_t bytes) {
  if (!status_.ok()) return;
  const uint64_t offset_bytes = block * block_bytes_;
  const std::span<std::byte> memory = memory_of(block).first(bytes);
  if (block == 0 || bytes < block_bytes_) {
    const size_t aligned = bytes / kAlignment * kAlignment;
    move_blocking(offset_bytes, memory.first(aligned));
    if (aligned == bytes) return;
    await_all();
    set_direct(false);
    return move_blocking(offset_bytes + aligned, memory.subspan(aligned));
  }
  if (!queue_) {
    auto made = make_queue({workspace_.backend, {file_}, static_cast<int>(depth_)});
    if (!made.ok()) return status_.Update(made.status());
    queue_ = *std::move(made);
  }
  const Request request{op_, 0, offset_bytes, memory, block % depth_};
  busy_[request.tag] = true;
  queue_->submit({&request, 1});
}

void FileStream::await(uint64_t block) {
  while (busy_[block % depth_]) {
    std::vector<Completion> completions;
    queue_->reap(completions);
    for (const Completion& completion : completions) {
      busy_[completion.tag] = false;
      status_.Update(completion.status);
    }
  }
}

void FileStream::await_all() {
  for (uint64_t block = 0; block < depth_; ++block) await(block);
}

void FileWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty() && status().ok()) {
    const uint64_t block = position_ / block_bytes_;
    await(block);
    const std::span<std::byte> room = memory_of(block).subspan(position_ % block_bytes_);
    const size_t count = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), count);
    position_ += count;
    bytes = bytes.subspan(count);
    if (count == room.size()) start(block, block_bytes_);
  }
}

absl::Status FileWriter::finish() {
  start(position_ / block_bytes_, position_ % block_bytes_);
  await_all();
  return status();
}

std::span<const std::byte> FileReader::next(uint64_t most) {
  const uint64_t block = position_ / block_bytes_;
  for (; started_ < block + depth_ && started_ * block_bytes_ < file_bytes_; ++started_) {
    const uint64_t bytes = std::min(block_bytes_, file_bytes_ - started_ * block_bytes_);
    // A short block would wait for all the others.
    if (bytes < block_bytes_ && started_ > block) break;
    start(started_, bytes);
  }
  await(block);
  const std::span<std::byte> rest = memory_of(block).subspan(position_ % block_bytes_);
  const size_t count = std::min(rest.size(), most);
  position_ += count;
  return rest.first(count);
}

}  // namespace spillway::io
