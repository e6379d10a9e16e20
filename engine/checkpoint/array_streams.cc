#include "engine/checkpoint/array_streams.h"

#include "core/status.h"

namespace spillway::engine {

absl::Status ArrayStreams::produce(size_t index, checkpoint::Sink sink) {
  std::optional<ArraySource>& source = sources_[index];
  std::exchange(next_, index + 1) == index ? window_.pop() : window_.clear();
  Stalls stall;
  const absl::Status status = annotate(stream(source.value(), sink, stall), source->name);
  source->engine.copies.charge_state(kCheckpointName, stall);
  if (source->read_once) source.reset();
  return status;
}

absl::Status ArrayStreams::stream(const ArraySource& source, checkpoint::Sink sink,
                                  Stalls& stalls) {
  // The sink sums a piece and then copies it, and finds it in the cache the second time.
  constexpr size_t kPieceBytes = Bytes::kib(64).count();
  tier::TensorStore& store = source.engine.store;
  const uint64_t end = source.extent.offset_bytes + source.extent.bytes;
  const auto read_ahead = [&](uint64_t position) {
    const uint64_t depth_bytes = store.read_ahead_bytes();
    window_.fill(minus_or_zero(depth_bytes, end - position),
                 [&](size_t ahead) { return fetch(next_ + ahead, depth_bytes); });
  };
  // Nothing can be read ahead before its updates have ended.
  for (; awaited_ < sources_.size(); ++awaited_) {
    for (const PendingUpdatePtr& update : sources_[awaited_]->updates)
      SPILLWAY_RETURN_IF_ERROR(update->wait(Range::kToEnd, stalls));
  }
  for (const LogPtr& log : source.logs) {
    give_way(source.engine.pipeline);
    SPILLWAY_RETURN_IF_ERROR(log->fold(source.logged, store.now() + 1, stalls));
    // The masters are written last of all.
    if (const Operand master = log->base(UpdateTarget::kMaster);
        master.buffer && master.buffer != source.extent.buffer) {
      store.expect(extent_of(master, {0, log->range.size()}), tier::kNever);
    }
  }

  const Operands operands = {Operand{source.extent.buffer, 1}};
  tier::Segments segments(store, operands, {source.extent.offset_bytes, end});
  while (const std::optional<Segment> segment = segments.next()) {
    read_ahead(segment->begin);
    give_way(source.engine.pipeline);
    const tier::Extent chunk = extent_of(operands[0], *segment);
    SPILLWAY_RETURN_IF_ERROR(store.read_chunk(chunk, stalls, [&](std::span<const std::byte> bytes) {
      for (size_t at = 0; at < bytes.size(); at += kPieceBytes)
        sink(bytes.subspan(at, std::min(kPieceBytes, bytes.size() - at)));
    }));
    if (source.read_once) store.discard(chunk);
    store.expect(chunk, source.next_use);
  }
  return absl::OkStatus();
}

// Asks for the start of that array, or of the fold that comes before it.
std::optional<uint64_t> ArrayStreams::fetch(size_t index, uint64_t depth_bytes) const {
  if (index == sources_.size()) return std::nullopt;
  const ArraySource& source = sources_[index].value();
  for (const LogPtr& log : source.logs) log->prefetch_fold(depth_bytes / 2);
  const auto& [buffer, offset_bytes, bytes, access] = source.extent;
  tier::TensorStore& store = source.engine.store;
  store.prefetch({buffer, offset_bytes, std::min(bytes, depth_bytes / 2)}, store.now());
  // A fold reads about twice what its arrays have.
  return source.logs.empty() ? bytes : 2 * bytes;
}

// It works for a fifth of the time at least, so that it ends even if updates never pause.
void ArrayStreams::give_way(Pipeline& pipeline) {
  constexpr double kIdleForEachBusySecond = 4;
  if (!running_) return;
  const double busy_seconds = running_->seconds() - idle_seconds_;
  const Stopwatch idle;
  pipeline.wait_while_busy(kIdleForEachBusySecond * busy_seconds - idle_seconds_);
  idle_seconds_ += idle.seconds();
}

}  // namespace spillway::engine
