#include "engine/ranks/peers.h"

#include "core/status.h"

namespace spillway::engine {
namespace {

class IntoMemory final : public PendingRead {
 public:
  IntoMemory(const Slice& slice, std::byte* bytes)
      : PendingRead(slice), begin_(slice.begin), bytes_(bytes) {}

 private:
  absl::Status take(const Slice& part, Fill fill) override {
    fill(part.begin, {bytes_ + (part.begin - begin_), part.bytes()});
    return absl::OkStatus();
  }

  const uint64_t begin_;
  std::byte* const bytes_;
};

}  // namespace

absl::StatusOr<Barrier> Peers::barrier(const std::string& what,
                                       const absl::StatusOr<std::string>& own,
                                       const Tensor* subject) {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  std::unique_lock turn(barrier_turn_);
  SPILLWAY_RETURN_IF_ERROR(send_later(nullptr));
  gatherer_.drop_copies();
  Stalls stall;
  SPILLWAY_ASSIGN_OR_RETURN(std::vector<std::string> notes,
                            exchange_.await_barrier(what, note_of(own), stall));
  turn.release();
  std::shared_ptr<void> hold(this, [](Peers* peers) {
    peers->exchange_.resume();
    peers->barrier_turn_.unlock();
  });
  subject != nullptr ? copies_.charge(*subject, stall)
                     : stalls_.add("(other ranks)", Role::kGradient, stall);
  SPILLWAY_ASSIGN_OR_RETURN(notes, results_of(std::move(notes)));
  return Barrier{std::move(notes), std::move(hold)};
}

absl::Status Peers::agree(const std::string& what, const absl::Status& own, const Tensor* subject) {
  return barrier(what, empty_note(own), subject).status();
}

absl::Status Peers::read(const Tensor& subject, const Slice& slice, std::byte* bytes) {
  const auto pending = std::make_shared<IntoMemory>(slice, bytes);
  exchange_.request(pending);
  Stalls stall;
  absl::Status status = exchange_.await(*pending, stall);
  copies_.charge(subject, stall);
  return status;
}

absl::Status Peers::send(const Tensor& subject, const Slice& slice, const std::byte* bytes,
                         std::optional<DeviceStream> stream) {
  Stalls stall;
  absl::Status status = exchange_.send(slice, bytes, stream, stall);
  copies_.charge(subject, stall);
  return status;
}

// The pieces are of one size everywhere, since they decide what is summed together.
absl::Status Peers::send_copy(const GatheredCopy& copy, const Slice& slice) {
  const Tensor& subject = copy.source.shard->tensor();
  const size_t width = size_of(subject.dtype);
  std::vector<std::byte> piece;
  for (Slice part = slice; part.begin < slice.end; part.begin = part.end) {
    part.end = std::min(slice.end, part.begin + exchange_.bucket_bytes());
    piece.resize(part.bytes());
    SPILLWAY_RETURN_IF_ERROR(
        copy.local->read(copy.place_of({part.begin / width, part.end / width}), piece.data()));
    SPILLWAY_RETURN_IF_ERROR(send(subject, part, piece.data()));
  }
  return absl::OkStatus();
}

absl::Status Peers::send_later(CopyPtr copy, const Slice& slice) {
  std::pair earlier(std::move(copy), slice);
  {
    const MutexLock lock(mutex_);
    std::swap(unsent_, earlier);
  }
  return earlier.first ? fail(send_copy(*earlier.first, earlier.second)) : absl::OkStatus();
}

}  // namespace spillway::engine
