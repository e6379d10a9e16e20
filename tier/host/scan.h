// Walks several buffers in step, a segment at a time, so that size is never a reason to refuse.
#pragma once

#include <absl/functional/function_ref.h>

#include <array>

#include "core/read_ahead.h"
#include "core/sizes.h"
#include "tier/host/tensor_store.h"

namespace spillway::tier {

// As an operand's next use, this leaves the rank of its chunks as it is.
inline constexpr Tick kAsBefore = kNever - 1;

// One of the arrays of a scan.
struct Operand {
  // What that many elements take, from the start of a group on.
  uint64_t bytes_of(uint64_t elements) const {
    return divide_up(elements, group_elements) * element_bytes;
  }

  BufferPtr buffer;  // if null, its pointer is null
  size_t element_bytes = 0;
  Access access = Access::kRead;
  Tick next_use = kNever;        // after the scan
  uint64_t offset_elements = 0;  // where the scan's element 0 is
  // That many elements share `element_bytes`. A scan starts at a group, and no piece splits one.
  size_t group_elements = 1;
};

inline constexpr size_t kMaxOperands = kWorkingChunks;
using Operands = std::array<Operand, kMaxOperands>;

// Elements that are adjacent in every operand. Unless an operand has an offset or the scan starts
// elsewhere, `first` is a multiple of optim::kSumBlockElements.
struct Piece {
  uint64_t first = 0;
  size_t elements = 0;
  std::array<std::byte*, kMaxOperands> data{};

  template <typename T>
  T* as(size_t operand) const {
    return reinterpret_cast<T*>(data[operand]);
  }
};
using Visit = absl::FunctionRef<void(const Piece&)>;

struct ScanOptions {
  // Small enough that a second pass over a piece finds it in the core's own cache.
  size_t piece_elements = 32 << 10;
  // For what will spill soon and has no other writer: see ChunkHasher.
  bool makes_checksums = false;
};

// The elements from `begin` up to `end`.
struct Segment {
  uint64_t size() const { return end - begin; }

  uint64_t begin = 0;
  uint64_t end = 0;
};

Extent extent_of(const Operand& operand, Segment segment);
// The first elements of [begin, end) that are pinned together. That is one chunk of the narrowest
// operand without groups, or less if the others would then exceed kWorkingChunks.
Segment segment_at(const TensorStore& store, const Operands& operands, uint64_t begin,
                   uint64_t end);
uint64_t bytes_of(const Operands& operands, Segment segment);
// Returns the bytes that have to be read.
uint64_t prefetch_segment(TensorStore& store, const Operands& operands, Segment segment, Tick due);
absl::Status visit_segment(TensorStore& store, const Operands& operands, Segment segment,
                           Stalls& stalls, Visit visit, const ScanOptions& options = {});

// Yields the segments of a range in order, and asks the disk for those that follow.
class Segments {
 public:
  Segments(TensorStore& store, const Operands& operands, Segment range)
      : store_(store), operands_(operands), rest_(range) {}
  std::optional<Segment> next();

 private:
  TensorStore& store_;
  const Operands& operands_;
  Segment rest_;
  ReadAhead window_;
  uint64_t fetched_end_ = 0;
};

// Visits the range in order on this thread, reading ahead.
absl::Status scan(TensorStore& store, const Operands& operands, Segment range, Stalls& stalls,
                  Visit visit);

}  // namespace spillway::tier
