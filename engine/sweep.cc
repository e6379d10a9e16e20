#include "engine/sweep.h"

#include <algorithm>

#include "core/status.h"

namespace spillway::engine {
namespace {

tier::Extent extent_of(const Stream& stream, Segment segment) {
  return {stream.buffer, (stream.offset_elements + segment.begin) * stream.element_bytes,
          (segment.end - segment.begin) * stream.element_bytes, stream.access};
}

}  // namespace

Segment segment_at(const tier::TensorStore& store, const Streams& streams, uint64_t begin,
                   uint64_t end) {
  size_t narrowest = sizeof(float);
  for (const Stream& stream : streams) {
    if (stream.buffer) narrowest = std::min(narrowest, stream.element_bytes);
  }
  const uint64_t length = store.settings().chunk_bytes / narrowest;
  return {begin, std::min(end, (begin / length + 1) * length)};
}

uint64_t bytes_of(const Streams& streams, Segment segment) {
  uint64_t bytes = 0;
  for (const Stream& stream : streams) {
    if (stream.buffer) bytes += (segment.end - segment.begin) * stream.element_bytes;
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

  for (Piece piece{.first = segment.begin}; piece.first < segment.end;
       piece.first += piece.elements) {
    piece.elements = manner.piece_elements;
    for (size_t i = 0, extent = 0; i < kMaxStreams; ++i) {
      if (!streams[i].buffer) continue;
      const size_t width = streams[i].element_bytes;
      const auto bytes = pin.bytes(extent++, (piece.first - segment.begin) * width);
      piece.data[i] = bytes.data();
      piece.elements = std::min(piece.elements, bytes.size() / width);
    }
    visit(piece);
  }
  if (manner.seal) pin.seal();
  for (const Stream& stream : streams) {
    if (stream.buffer) store.expect(extent_of(stream, segment), stream.next_use);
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
                   Segment range, Stalls& stalls, Visit visit) {
  ReadAhead ahead(store, prefetcher, streams, range);
  while (const std::optional<Segment> segment = ahead.next()) {
    SPILLWAY_RETURN_IF_ERROR(visit_segment(store, streams, *segment, stalls, visit));
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
