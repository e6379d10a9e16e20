// Streams the arrays of a checkpoint out of the store, and reads ahead from one into the next.
#pragma once

#include <deque>

#include "core/stopwatch.h"
#include "engine/checkpoint/parts.h"

namespace spillway::engine {

struct ArraySource {
  PartEngine engine;
  std::string name;
  tier::Extent extent;
  Tick next_use = tier::kNever;
  // The bytes are there once these have ended, and those elements of the logs have been folded.
  std::vector<PendingUpdatePtr> updates;
  std::vector<LogPtr> logs;
  Segment logged{0, Range::kToEnd};
  bool read_once = false;  // so each chunk is freed as soon as it has been read
  std::shared_ptr<void> keeps;
};

// One thread at a time uses it.
class ArrayStreams {
 public:
  // Add them in the order in which they will be written. The source may be changed until then.
  ArraySource& add(ArraySource source) { return *sources_.emplace_back(std::move(source)); }
  // The stream of the one that was added last.
  std::function<absl::Status(checkpoint::Sink)> last() {
    return std::bind_front(&ArrayStreams::produce, this, sources_.size() - 1);
  }
  // From now on it leaves the drive to the updates for most of the time that they want it.
  void give_way_to_updates() { running_.emplace(); }

 private:
  absl::Status produce(size_t index, checkpoint::Sink sink);
  absl::Status stream(const ArraySource& source, checkpoint::Sink sink, Stalls& stalls);
  std::optional<uint64_t> fetch(size_t index, uint64_t depth_bytes) const;
  void give_way(Pipeline& pipeline);

  std::deque<std::optional<ArraySource>> sources_;
  size_t awaited_ = 0;
  size_t next_ = 0;  // the array at which the window starts
  ReadAhead window_;
  std::optional<Stopwatch> running_;
  double idle_seconds_ = 0;
};

}  // namespace spillway::engine
