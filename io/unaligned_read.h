// Reads any bytes of a source file, although direct I/O moves only whole blocks.
#pragma once

#include <sys/mman.h>

#include <new>

#include "core/sizes.h"
#include "io/queue.h"
#include "spillway/source_file.h"

namespace spillway::io {

// The most that one such read may ask for.
inline constexpr uint64_t kMostUnalignedBytes = Bytes::kib(512).count();

// Room for the blocks of so many reads at once, which is allocated at its first use. It is on huge
// pages, since a drive takes a request on scattered small ones at as little as a third of its rate.
class BlockBuffers {
 public:
  explicit BlockBuffers(size_t count) : bytes_(round_up(count * kEachBytes, kHugePageBytes)) {}

  std::span<std::byte> operator[](size_t index) {
    if (!memory_) {
      memory_.reset(static_cast<std::byte*>(operator new(bytes_, kPageAlignment)));
      madvise(memory_.get(), bytes_, MADV_HUGEPAGE);
    }
    return {memory_.get() + index * kEachBytes, kEachBytes};
  }

 private:
  static constexpr size_t kEachBytes = kMostUnalignedBytes + kAlignment;
  static constexpr std::align_val_t kPageAlignment{kHugePageBytes};
  struct Free {
    void operator()(std::byte* memory) const { operator delete(memory, kPageAlignment); }
  };

  const size_t bytes_;
  std::unique_ptr<std::byte, Free> memory_;
};

struct UnalignedRead {
  UnalignedRead() = default;
  UnalignedRead(const SourceFile& file, uint64_t offset_bytes, uint64_t bytes,
                std::span<std::byte> blocks) {
    const uint64_t skipped = offset_bytes % kAlignment;
    request = {.offset_bytes = offset_bytes - skipped,
               .buffer = blocks.first(round_up(skipped + bytes, kAlignment)),
               .source = {file.fd(), file.is_direct()},
               .needed_bytes = skipped + bytes};
    result = blocks.subspan(skipped, bytes);
  }

  Request request;
  // The bytes that were asked for, once the request has ended.
  std::span<const std::byte> result;
};

}  // namespace spillway::io
