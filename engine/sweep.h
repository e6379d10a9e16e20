// Walks several buffers in step, a segment at a time, so that size is never a reason to refuse.
#pragma once

#include <absl/functional/function_ref.h>

#include <array>

#include "core/sizes.h"
#include "engine/prefetcher.h"
#include "tier/tensor_store.h"

namespace spillway::engine {

struct Stream {
  // What that many elements take, from the start of a group on.
  uint64_t bytes_of(uint64_t elements) const {
    return divide_up(elements, group_elements) * element_bytes;
  }

  std::shared_ptr<tier::Buffer> buffer;  // if null, its pointer is null
  size_t element_bytes = 0;
  Access access = Access::kRead;
  Tick next_use = tier::kNever;  // after the sweep
  uint64_t offset_elements = 0;  // where the sweep's element 0 is
  // That many elements share `element_bytes`. A sweep starts at a group, and no piece splits one.
  size_t group_elements = 1;
};

inline constexpr size_t kMaxStreams = 6;
using Streams = std::array<Stream, kMaxStreams>;

// Elements that are adjacent in every stream. Unless a stream has an offset or the sweep starts
// elsewhere, `first` is a multiple of optim::kSumBlockElements.
struct Piece {
  uint64_t first = 0;
  size_t elements = 0;
  std::array<std::byte*, kMaxStreams> data{};

  template <typename T>
  T* as(size_t stream) const {
    return reinterpret_cast<T*>(data[stream]);
  }
};
using Visit = absl::FunctionRef<void(const Piece&)>;

struct Manner {
  // Small enough that a second pass over a piece finds it in the core's own cache.
  size_t piece_elements = 32 << 10;
  // For what will spill soon and has no other writer: see tier::Sealer.
  bool seal = false;
};

// Elements that are pinned together: one chunk of the narrowest stream without groups, or less if
// the others would then exceed kWorkingChunks.
struct Segment {
  uint64_t begin = 0;
  uint64_t end = 0;
};

tier::Extent extent_of(const Stream& stream, Segment segment);
// The first segment of [begin, end).
Segment segment_at(const tier::TensorStore& store, const Streams& streams, uint64_t begin,
                   uint64_t end);
uint64_t bytes_of(const Streams& streams, Segment segment);
// Returns the bytes that have to be read.
uint64_t prefetch_segment(tier::TensorStore& store, const Streams& streams, Segment segment,
                          Tick due);
absl::Status visit_segment(tier::TensorStore& store, const Streams& streams, Segment segment,
                           Stalls& stalls, Visit visit, const Manner& manner = {});

// Yields the segments of a range in order, and asks the disk for those that follow.
class ReadAhead {
 public:
  ReadAhead(tier::TensorStore& store, const Prefetcher& prefetcher, const Streams& streams,
            Segment range);
  std::optional<Segment> next();

 private:
  tier::TensorStore& store_;
  const Streams& streams_;
  const Tick now_;
  const uint64_t depth_bytes_;
  Segment rest_;
  uint64_t fetched_ = 0;
};

// Visits [begin, end) in order on this thread, reading ahead.
absl::Status sweep(tier::TensorStore& store, const Prefetcher& prefetcher, const Streams& streams,
                   Segment range, Stalls& stalls, Visit visit, const Manner& manner = {});

}  // namespace spillway::engine
