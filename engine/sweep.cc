#include "engine/sweep.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/status.h"
#include "tier/sealer.h"

namespace spillway::engine {
namespace {

// The pinned bytes of a segment, by stream.
class Pinned {
 public:
  Pinned(const tier::Pin& pin, const Streams& streams, Segment segment)
      : pin_(pin), streams_(streams), segment_(segment) {}

  // As many elements as are adjacent, up to `most`. None if the first group is not.
  Piece piece_at(uint64_t first, size_t most) const {
    const uint64_t rest = segment_.end - first;
    Piece piece{.first = first, .elements = std::min(most, rest)};
    each_stream([&](size_t i, const Stream& stream, size_t extent) {
      const auto bytes = pin_.bytes(extent, stream.bytes_of(first - segment_.begin));
      piece.data[i] = bytes.data();
      piece.elements =
          std::min(piece.elements, bytes.size() / stream.element_bytes * stream.group_elements);
    });
    if (piece.elements < rest) piece.elements -= piece.elements % group_elements();
    return piece;
  }

  // Visits a copy of a group that lies in two chunks of a stream with an offset.
  size_t visit_split_group(uint64_t first, Visit visit) const {
    Piece piece{.first = first, .elements = std::min(group_elements(), segment_.end - first)};
    std::array<std::vector<std::byte>, kMaxStreams> copies;
    const auto copy = [&](bool back) {
      each_stream([&](size_t i, const Stream& stream, size_t extent) {
        if (back && stream.access == Access::kRead) return;
        copies[i].resize(stream.bytes_of(piece.elements));
        piece.data[i] = copies[i].data();
        for (size_t at = 0; at < copies[i].size();) {
          const auto stored = pin_.bytes(extent, stream.bytes_of(first - segment_.begin) + at);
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

  void seal_before(uint64_t end, tier::Sealer& sealer) const {
    each_stream([&](size_t /*i*/, const Stream& stream, size_t extent) {
      sealer.advance(extent, stream.bytes_of(end - segment_.begin));
    });
  }

 private:
  size_t group_elements() const {
    return std::ranges::max_element(streams_, {}, &Stream::group_elements)->group_elements;
  }
  template <typename Each>
  void each_stream(Each each) const {
    for (size_t i = 0, extent = 0; i < kMaxStreams; ++i) {
      if (streams_[i].buffer) each(i, streams_[i], extent++);
    }
  }

  const tier::Pin& pin_;
  const Streams& streams_;
  const Segment segment_;
};

}  // namespace

tier::Extent extent_of(const Stream& stream, Segment segment) {
  return {stream.buffer, stream.bytes_of(stream.offset_elements + segment.begin),
          stream.bytes_of(segment.end - segment.begin), stream.access};
}

Segment segment_at(const tier::TensorStore& store, const Streams& streams, uint64_t begin,
                   uint64_t end) {
  const uint64_t chunk_bytes = store.settings().chunk_bytes;
  size_t narrowest = sizeof(float);
  for (const Stream& stream : streams) {
    if (stream.buffer && stream.group_elements == 1)
      narrowest = std::min(narrowest, stream.element_bytes);
  }
  uint64_t length = chunk_bytes / narrowest;
  uint64_t chunks = 0;
  for (const Stream& stream : streams) {
    if (!stream.buffer) continue;
    chunks +=
        divide_up(stream.bytes_of(length), chunk_bytes) + (stream.offset_elements > 0 ? 1 : 0);
  }
  if (chunks > kWorkingChunks) length /= 2;
  return {begin, std::min(end, (begin / length + 1) * length)};
}

uint64_t bytes_of(const Streams& streams, Segment segment) {
  uint64_t bytes = 0;
  for (const Stream& stream : streams) {
    if (stream.buffer) bytes += stream.bytes_of(segment.end - segment.begin);
  }
  return bytes;
}

uint64_t prefetch_segment(tier::TensorStore& store, const Streams& streams, Segment segment,
                          Tick due) {
  uint64_t bytes = 0;
  for (const Stream& stream : streams) {
    if (stream.buffer && stream.access != Access::kOverwrite) {
      bytes += store.prefetch(extent_of(stream, segment), due);
    }
  }
  return bytes;
}

absl::Status visit_segment(tier::TensorStore& store, const Streams& streams, Segment segment,
                           Stalls& stalls, Visit visit, const Manner& manner) {
  absl::InlinedVector<tier::Extent, kMaxStreams> extents;
  for (const Stream& stream : streams) {
    if (stream.buffer) extents.push_back(extent_of(stream, segment));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const tier::Pin pin, store.pin(extents, tier::Tenure::kBrief, stalls));

  const Pinned pinned(pin, streams, segment);
  std::optional<tier::Sealer> sealer;
  if (manner.seal) sealer.emplace(pin);
  for (uint64_t at = segment.begin; at < segment.end;) {
    const Piece piece = pinned.piece_at(at, manner.piece_elements);
    if (piece.elements > 0) visit(piece);
    at += piece.elements > 0 ? piece.elements : pinned.visit_split_group(at, visit);
    if (sealer) pinned.seal_before(at, *sealer);
  }
  for (const Stream& stream : streams) {
    if (!stream.buffer) continue;
    // A chunk of groups serves several segments, and has to stay until the last of them.
    const tier::Extent extent = extent_of(stream, segment);
    const uint64_t end = extent.offset_bytes + extent.bytes;
    if (stream.group_elements == 1 || end % store.settings().chunk_bytes == 0 ||
        end == stream.buffer->bytes()) {
      store.expect(extent, stream.next_use);
    }
  }
  return absl::OkStatus();
}

ReadAhead::ReadAhead(tier::TensorStore& store, const Prefetcher& prefetcher, const Streams& streams,
                     Segment range)
    : store_(store),
      streams_(streams),
      now_(prefetcher.now()),
      depth_bytes_(prefetcher.depth_bytes()),
      rest_(range) {}

std::optional<Segment> ReadAhead::next() {
  if (rest_.begin >= rest_.end) return std::nullopt;
  const Segment segment = segment_at(store_, streams_, rest_.begin, rest_.end);
  rest_.begin = segment.end;
  fetched_ = std::max(fetched_, segment.end);
  while (fetched_ < rest_.end && bytes_of(streams_, {segment.end, fetched_}) < depth_bytes_) {
    const Segment ahead = segment_at(store_, streams_, fetched_, rest_.end);
    prefetch_segment(store_, streams_, ahead, now_);
    fetched_ = ahead.end;
  }
  return segment;
}

absl::Status sweep(tier::TensorStore& store, const Prefetcher& prefetcher, const Streams& streams,
                   Segment range, Stalls& stalls, Visit visit, const Manner& manner) {
  ReadAhead ahead(store, prefetcher, streams, range);
  while (const std::optional<Segment> segment = ahead.next()) {
    SPILLWAY_RETURN_IF_ERROR(visit_segment(store, streams, *segment, stalls, visit, manner));
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
