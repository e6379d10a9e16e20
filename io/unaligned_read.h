// Reads any bytes of a source file, although direct I/O moves only whole blocks.
#pragma once

#include <array>

#include "core/sizes.h"
#include "io/queue.h"
#include "spillway/source_file.h"

namespace spillway::io {

// It has a buffer for the blocks of one request at a time.
class UnalignedRead {
 public:
  static constexpr uint64_t kMostBytes = Bytes::kib(512).count();

  Request request(const SourceFile& file, uint64_t offset_bytes, uint64_t bytes) {
    // NOLINTNEXTLINE(modernize-make-unique): that would touch the pages which no read needs.
    if (!blocks_) blocks_.reset(new Blocks);
    const uint64_t skipped = offset_bytes % kAlignment;
    const std::span all(blocks_->bytes);
    result_ = all.subspan(skipped, bytes);
    return {.offset_bytes = offset_bytes - skipped,
            .buffer = all.first(round_up(skipped + bytes, kAlignment)),
            .source = {file.fd(), file.is_direct()},
            .needed_bytes = skipped + bytes};
  }
  // The bytes that were asked for, once the request has ended.
  std::span<const std::byte> result() const { return result_; }

 private:
  struct alignas(kAlignment) Blocks {
    std::array<std::byte, kMostBytes + kAlignment> bytes;
  };

  std::unique_ptr<Blocks> blocks_;
  std::span<const std::byte> result_;
};

}  // namespace spillway::io
