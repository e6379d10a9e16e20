#include "engine/sweep.h"

#include <algorithm>

#include "core/status.h"

namespace spillway::engine {
namespace {

// Small enough that a second pass over a piece finds it in the core's own cache.
constexpr uint64_t kMaxPieceElements = 32 << 10;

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

void prefetch_segment(tier::TensorStore& store, const Streams& streams, Segment segment, Tick due) {
  for (const Stream& stream : streams) {
    if (stream.buffer && stream.access != Access::kOverwrite) {
      store.prefetch(extent_of(stream, segment), due);
    }
  }
}

absl::Status visit_segment(tier::TensorStore& store, const Streams& streams, Segment segment,
                           Stalls& stalls, Visit visit) {
  absl::InlinedVector<tier::Extent, kMaxStreams> extents;
  for (const Stream& stream : streams) {
    if (stream.buffer) extents.push_back(extent_of(stream, segment));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const tier::Pin pin, store.pin(extents, tier::Tenure::kBrief, stalls));

  for (Piece piece{.first = segment.begin}; piece.first < segment.end;
       piece.first += piece.elements) {
    piece.elements = kMaxPieceElements;
    for (size_t i = 0, extent = 0; i < kMaxStreams; ++i) {
      if (!streams[i].buffer) continue;
      const size_t width = streams[i].element_bytes;
      const auto bytes = pin.bytes(extent++, (piece.first - segment.begin) * width);
      piece.data[i] = bytes.data();
      piece.elements = std::min(piece.elements, bytes.size() / width);
    }
    visit(piece);
  }
  for (const Stream& stream : streams) {
    if (stream.buffer) store.expect(extent_of(stream, segment), stream.next_use);
  }
  return absl::OkStatus();
}

absl::Status sweep(tier::TensorStore& store, const Prefetcher& prefetcher, const Streams& streams,
                   Segment range, Stalls& stalls, Visit visit) {
  const Tick now = prefetcher.now();
  const uint64_t depth_bytes = prefetcher.depth_bytes();
  uint64_t fetched = range.begin;
  for (uint64_t at = range.begin; at < range.end;) {
    const Segment segment = segment_at(store, streams, at, range.end);
    at = segment.end;
    fetched = std::max(fetched, at);
    while (fetched < range.end && bytes_of(streams, {at, fetched}) < depth_bytes) {
      const Segment ahead = segment_at(store, streams, fetched, range.end);
      prefetch_segment(store, streams, ahead, now);
      fetched = ahead.end;
    }
    SPILLWAY_RETURN_IF_ERROR(visit_segment(store, streams, segment, stalls, visit));
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
