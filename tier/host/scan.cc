#include "tier/host/scan.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/status.h"
#include "tier/host/chunk_hasher.h"

namespace spillway::tier {
namespace {

// The pinned bytes of a segment, by operand.
class Pinned {
 public:
  Pinned(const Pin& pin, const Operands& operands, Segment segment)
      : pin_(pin), operands_(operands), segment_(segment) {}

  // As many elements as are adjacent, up to `most`. None if the first group is not.
  Piece piece_at(uint64_t first, size_t most) const {
    const uint64_t rest = segment_.end - first;
    Piece piece{.first = first, .elements = std::min(most, rest)};
    each_operand([&](size_t i, const Operand& operand, size_t extent) {
      const auto bytes = pin_.bytes(extent, operand.bytes_of(first - segment_.begin));
      piece.data[i] = bytes.data();
      piece.elements =
          std::min(piece.elements, bytes.size() / operand.element_bytes * operand.group_elements);
    });
    if (piece.elements < rest) piece.elements -= piece.elements % group_elements();
    return piece;
  }

  // Visits a copy of a group that lies in two chunks of an operand with an offset.
  size_t visit_split_group(uint64_t first, Visit visit) const {
    Piece piece{.first = first, .elements = std::min(group_elements(), segment_.end - first)};
    std::array<std::vector<std::byte>, kMaxOperands> copies;
    const auto copy = [&](bool back) {
      each_operand([&](size_t i, const Operand& operand, size_t extent) {
        if (back && operand.access == Access::kRead) return;
        copies[i].resize(operand.bytes_of(piece.elements));
        piece.data[i] = copies[i].data();
        for (size_t at = 0; at < copies[i].size();) {
          const auto stored = pin_.bytes(extent, operand.bytes_of(first - segment_.begin) + at);
          const size_t bytes = std::min(stored.size(), copies[i].size() - at);
          back ? std::memcpy(stored.data(), &copies[i][at], bytes)
               : std::memcpy(&copies[i][at], stored.data(), bytes);
          at += bytes;
        }
      });
    };
    copy(/*back=*/false);
    visit(piece);
    copy(/*back=*/true);
    return piece.elements;
  }

  void hash_before(uint64_t end, ChunkHasher& hasher) const {
    each_operand([&](size_t /*i*/, const Operand& operand, size_t extent) {
      hasher.advance(extent, operand.bytes_of(end - segment_.begin));
    });
  }

 private:
  size_t group_elements() const {
    return std::ranges::max_element(operands_, {}, &Operand::group_elements)->group_elements;
  }
  template <typename Each>
  void each_operand(Each each) const {
    for (size_t i = 0, extent = 0; i < kMaxOperands; ++i) {
      if (operands_[i].buffer) each(i, operands_[i], extent++);
    }
  }

  const Pin& pin_;
  const Operands& operands_;
  const Segment segment_;
};

}  // namespace

Extent extent_of(const Operand& operand, Segment segment) {
  return {operand.buffer, operand.bytes_of(operand.offset_elements + segment.begin),
          operand.bytes_of(segment.end - segment.begin), operand.access};
}

Segment segment_at(const TensorStore& store, const Operands& operands, uint64_t begin,
                   uint64_t end) {
  const uint64_t chunk_bytes = store.settings().chunk_bytes;
  size_t narrowest = sizeof(float);
  for (const Operand& operand : operands) {
    if (operand.buffer && operand.group_elements == 1)
      narrowest = std::min(narrowest, operand.element_bytes);
  }
  uint64_t length = chunk_bytes / narrowest;
  uint64_t chunks = 0;
  for (const Operand& operand : operands) {
    if (!operand.buffer) continue;
    chunks +=
        divide_up(operand.bytes_of(length), chunk_bytes) + (operand.offset_elements > 0 ? 1 : 0);
  }
  if (chunks > kWorkingChunks) length /= 2;
  return {begin, std::min(end, (begin / length + 1) * length)};
}

uint64_t bytes_of(const Operands& operands, Segment segment) {
  uint64_t bytes = 0;
  for (const Operand& operand : operands) {
    if (operand.buffer) bytes += operand.bytes_of(segment.end - segment.begin);
  }
  return bytes;
}

uint64_t prefetch_segment(TensorStore& store, const Operands& operands, Segment segment, Tick due) {
  uint64_t bytes = 0;
  for (const Operand& operand : operands) {
    // A pack is read for the sake of its other tenants.
    if (operand.buffer && (operand.access != Access::kOverwrite || operand.buffer->packed())) {
      bytes += store.prefetch(extent_of(operand, segment), due);
    }
  }
  return bytes;
}

absl::Status visit_segment(TensorStore& store, const Operands& operands, Segment segment,
                           Stalls& stalls, Visit visit, const ScanOptions& options) {
  absl::InlinedVector<Extent, kMaxOperands> extents;
  for (const Operand& operand : operands) {
    if (operand.buffer) extents.push_back(extent_of(operand, segment));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const Pin pin, store.pin(extents, Tenure::kBrief, stalls));

  const Pinned pinned(pin, operands, segment);
  std::optional<ChunkHasher> hasher;
  if (options.makes_checksums) hasher.emplace(pin);
  for (uint64_t at = segment.begin; at < segment.end;) {
    const Piece piece = pinned.piece_at(at, options.piece_elements);
    if (piece.elements > 0) visit(piece);
    at += piece.elements > 0 ? piece.elements : pinned.visit_split_group(at, visit);
    if (hasher) pinned.hash_before(at, *hasher);
  }
  for (const Operand& operand : operands) {
    if (!operand.buffer || operand.next_use == kAsBefore) continue;
    // A chunk of groups serves several segments, and has to stay until the last of them.
    const Extent extent = extent_of(operand, segment);
    const uint64_t end = extent.offset_bytes + extent.bytes;
    if (operand.group_elements == 1 || end % store.settings().chunk_bytes == 0 ||
        end == operand.buffer->bytes()) {
      store.expect(extent, operand.next_use);
    }
  }
  return absl::OkStatus();
}

std::optional<Segment> Segments::next() {
  if (rest_.begin >= rest_.end) return std::nullopt;
  const Segment segment = segment_at(store_, operands_, rest_.begin, rest_.end);
  rest_.begin = segment.end;
  fetched_end_ = std::max(fetched_end_, segment.end);
  window_.pop();
  window_.fill(store_.read_ahead_bytes(), [this](size_t /*ahead*/) -> std::optional<uint64_t> {
    if (fetched_end_ == rest_.end) return std::nullopt;
    const Segment later = segment_at(store_, operands_, fetched_end_, rest_.end);
    fetched_end_ = later.end;
    prefetch_segment(store_, operands_, later, store_.now());
    return bytes_of(operands_, later);
  });
  return segment;
}

absl::Status scan(TensorStore& store, const Operands& operands, Segment range, Stalls& stalls,
                  Visit visit) {
  Segments segments(store, operands, range);
  while (const std::optional<Segment> segment = segments.next()) {
    SPILLWAY_RETURN_IF_ERROR(visit_segment(store, operands, *segment, stalls, visit));
  }
  return absl::OkStatus();
}

}  // namespace spillway::tier
