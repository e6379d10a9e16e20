// Reads or writes one file from end to end, with many requests in flight and no page cache.
#pragma once

#include <array>
#include <vector>

#include "io/queue.h"

namespace spillway::io {

// Memory that O_DIRECT accepts. The size is a multiple of kAlignment.
class AlignedBuffer {
 public:
  explicit AlignedBuffer(size_t bytes) : blocks_(bytes / kAlignment) {}
  std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(blocks_)); }

 private:
  struct alignas(kAlignment) Block {
    std::array<std::byte, kAlignment> bytes;
  };
  std::vector<Block> blocks_;
};

// What a stream works with. One stream at a time uses it.
struct Workspace {
  std::span<std::byte> memory;  // aligned, and at least kAlignment bytes
  IoBackend backend = IoBackend::kAuto;
};

// The first error is kept, and later calls then do nothing. Destruction waits for the kernel.
class FileStream {
 public:
  const absl::Status& status() const { return status_; }

 protected:
  // It takes `fd` to O_DIRECT if the file system allows that.
  FileStream(int fd, Op op, const Workspace& workspace);

  std::span<std::byte> memory_of(uint64_t block) const;
  // Moves the first `bytes` of a block. Only the file's last block is short.
  void start(uint64_t block, size_t bytes);
  // Until that block's memory is the caller's again.
  void await(uint64_t block);
  void await_all();

  const size_t block_bytes_;
  const size_t depth_;
  uint64_t position_ = 0;

 private:
  void set_direct(bool direct);
  void move_blocking(uint64_t offset_bytes, std::span<std::byte> bytes);

  FileRef file_;
  const Op op_;
  const Workspace workspace_;
  absl::Status status_;
  std::vector<bool> busy_;
  std::unique_ptr<Queue> queue_;  // made for the second block
};

class FileWriter : public FileStream {
 public:
  FileWriter(int fd, const Workspace& workspace) : FileStream(fd, Op::kWrite, workspace) {}

  void write(std::span<const std::byte> bytes);
  // Hands the rest to the kernel. It does not sync the file.
  absl::Status finish();
};

class FileReader : public FileStream {
 public:
  FileReader(int fd, uint64_t file_bytes, const Workspace& workspace)
      : FileStream(fd, Op::kRead, workspace), file_bytes_(file_bytes) {}

  // From one to `most` of the next bytes, which the file must have. They last until the next call,
  // and mean nothing after an error.
  std::span<const std::byte> next(uint64_t most);

 private:
  const uint64_t file_bytes_;
  uint64_t started_ = 0;  // blocks
};

}  // namespace spillway::io
