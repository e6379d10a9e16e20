#include "engine/courier.h"

#include <cstring>
#include <map>
#include <numeric>

#include "core/status.h"

namespace spillway::engine {
namespace {

// Each lane starts with this many, of which the first says whether its sender has failed.
constexpr uint64_t kMarkBytes = 8;

}  // namespace

Bucket::Bucket(int ranks, uint64_t lane_bytes)
    : ranks_(ranks),
      lane_bytes_(lane_bytes),
      lanes_(ranks, lane_bytes),
      memory_(ranks * lane_bytes) {}

uint64_t Bucket::add(const Slice& slice, const std::byte* bytes) {
  std::vector<std::byte*> ends(ranks_);
  for (int rank = 0; rank < ranks_; ++rank)
    ends[rank] = memory_.data() + rank * lane_bytes_ + lanes_.used_bytes(rank);
  const Slice taken = lanes_.take(slice);
  taken.spread(ranks_).each_run(taken.begin, taken.end,
                                [&](int owner, uint64_t at, uint64_t length) {
                                  std::memcpy(ends[owner], bytes + (at - taken.begin), length);
                                  ends[owner] += length;
                                });
  if (taken.bytes() > 0) slices_.push_back(taken);
  return taken.bytes();
}

void Bucket::clear() {
  lanes_ = Lanes(ranks_, lane_bytes_);
  slices_.clear();
}

Courier::Courier(Collectives& collectives, Shares& shares, uint64_t lane_bytes)
    : collectives_(collectives),
      shares_(shares),
      sent_(ranks_ * (kMarkBytes + lane_bytes)),
      received_(sent_.size()),
      lanes_(ranks_) {}

uint64_t Courier::room_at(int owner, std::span<const Slice> slices) const {
  uint64_t bytes = 0;
  for (const Slice& slice : slices) bytes += slice.room_at(owner, ranks_);
  return bytes;
}

std::span<std::byte> Courier::begin_lane(uint64_t bytes) {
  sent_end_ += sent_sizes_.emplace_back(kMarkBytes + bytes);
  return std::span(sent_).subspan(sent_end_ - bytes, bytes);
}

absl::Status Courier::swap_lanes(std::vector<uint64_t> bytes) {
  for (uint64_t at = 0; const uint64_t size : sent_sizes_)
    sent_[std::exchange(at, at + size)] = static_cast<std::byte>(!fault.ok());
  for (uint64_t& size : bytes) size += kMarkBytes;
  const uint64_t total = std::reduce(bytes.begin(), bytes.end());
  SPILLWAY_RETURN_IF_ERROR(collectives_.all_to_all(std::span(sent_).first(sent_end_), sent_sizes_,
                                                   std::span(received_).first(total), bytes));
  sent_bytes += sent_end_ - sent_sizes_[rank_];
  received_bytes += total - bytes[rank_];
  sent_sizes_.clear();
  sent_end_ = 0;
  const std::byte* lane = received_.data();
  for (int rank = 0; rank < ranks_; lane += bytes[rank++]) {
    all_sound_ &= *lane == std::byte{};
    lanes_[rank] = lane + kMarkBytes;
  }
  return absl::OkStatus();
}

absl::Status Courier::gather(const Round& round,
                             absl::FunctionRef<void(const Slice&, Fill)> deliver) {
  std::span<const std::byte> previous;
  std::vector<uint64_t> coming(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::vector<Slice>& reads = round.reads[rank];
    const std::span<std::byte> lane = begin_lane(room_at(rank_, reads));
    if (rank > 0 && reads == round.reads[rank - 1]) {
      std::ranges::copy(previous, lane.begin());
    } else {
      for (uint64_t at = 0; const Slice& slice : reads) {
        if (fault.ok())
          fault = shares_.read(slice, lane.subspan(at, slice.bytes_at(rank_, ranks_)));
        at += slice.room_at(rank_, ranks_);
      }
    }
    previous = lane;
    coming[rank] = room_at(rank, round.reads[rank_]);
  }
  SPILLWAY_RETURN_IF_ERROR(swap_lanes(std::move(coming)));
  if (!all_sound_) return absl::OkStatus();

  for (const Slice& slice : round.reads[rank_]) {
    const Spread spread = slice.spread(ranks_);
    deliver(slice, [&](uint64_t offset, std::span<std::byte> out) {
      spread.each_run(offset, offset + out.size(), [&](int owner, uint64_t at, uint64_t length) {
        std::memcpy(&out[at - offset],
                    lanes_[owner] + (spread.before(owner, at) - slice.begin_at(owner, ranks_)),
                    length);
      });
    });
    for (int rank = 0; rank < ranks_; ++rank) lanes_[rank] += slice.room_at(rank, ranks_);
  }
  return absl::OkStatus();
}

absl::Status Courier::scatter(const Round& round, const Bucket* own) {
  std::vector<uint64_t> coming(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const auto lane = own != nullptr ? own->lane(rank) : std::span<const std::byte>();
    std::ranges::copy(lane, begin_lane(lane.size()).begin());
    coming[rank] = room_at(rank_, round.buckets[rank]);
  }
  SPILLWAY_RETURN_IF_ERROR(swap_lanes(std::move(coming)));

  // The n-th time that each rank has sent a slice makes one sum.
  std::vector<std::pair<Slice, std::vector<const std::byte*>>> sums;
  std::map<std::pair<Slice, int>, size_t> places;
  for (int rank = 0; rank < ranks_; ++rank) {
    std::map<Slice, int> times;
    for (const Slice& slice : round.buckets[rank]) {
      const auto [place, is_new] = places.try_emplace({slice, times[slice]++}, sums.size());
      if (is_new) sums.push_back({slice, {}});
      sums[place->second].second.push_back(lanes_[rank]);
      lanes_[rank] += slice.room_at(rank_, ranks_);
    }
  }
  for (const auto& [slice, addends] : sums) {
    if (!fault.ok()) break;
    fault = slice.version.started()
                ? shares_.add_mean(slice, addends)
                : shares_.write(slice, {addends[0], slice.bytes_at(rank_, ranks_)});
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
