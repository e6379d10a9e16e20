#include "engine/ranks/transport.h"

#include <cstring>
#include <map>
#include <numeric>

#include "core/status.h"
#include "optim/gradient.h"

namespace spillway::engine {
namespace {

// Each lane starts with this many, of which the first says whether its sender has failed.
constexpr uint64_t kMarkBytes = 8;

}  // namespace

Bucket::Bucket(int ranks, std::span<std::byte> memory, const DeviceLanes* device)
    : ranks_(ranks),
      lane_bytes_(memory.size() / ranks),
      lanes_(ranks, lane_bytes_),
      memory_(memory),
      device_(device) {}

absl::StatusOr<uint64_t> Bucket::add(const Slice& slice, const std::byte* bytes,
                                     std::optional<DeviceStream> stream) {
  std::vector<std::byte*> ends(ranks_);
  for (int rank = 0; rank < ranks_; ++rank)
    ends[rank] = memory_.data() + rank * lane_bytes_ + lanes_.used_bytes(rank);
  const Slice taken = lanes_.take(slice);
  if (taken.bytes() == 0) return 0;
  slices_.push_back(taken);
  if (stream) {
    SPILLWAY_ASSIGN_OR_RETURN(tier::EventPtr packed, device_->pack(taken, bytes, ends, *stream));
    from_device_.push_back(std::move(packed));
    return taken.bytes();
  }
  for (int rank = 0; rank < ranks_ && device_ != nullptr; ++rank) {
    from_host_.emplace_back(ends[rank], taken.bytes_at(rank, ranks_));
  }
  taken.layout(ranks_).each_run(taken.begin, taken.end,
                                [&](int owner, uint64_t at, uint64_t length) {
                                  std::memcpy(ends[owner], bytes + (at - taken.begin), length);
                                  ends[owner] += length;
                                });
  return taken.bytes();
}

void Bucket::complete(DeviceLanes& device) const {
  for (const std::span<const std::byte> bytes : from_host_) device.upload(bytes);
  device.wait_for(from_device_, tier::Reason::kValuesBeforeScatter);
}

void Bucket::clear() {
  lanes_ = Lanes(ranks_, lane_bytes_);
  slices_.clear();
  from_host_.clear();
  from_device_.clear();
}

absl::StatusOr<std::unique_ptr<Transport>> Transport::create(Collectives& collectives,
                                                             Shards& shards, Health& health,
                                                             uint64_t lane_bytes,
                                                             tier::Device* device) {
  const uint64_t bytes =
      collectives.ranks() * (kBuckets * lane_bytes + 2 * (kMarkBytes + lane_bytes));
  SPILLWAY_ASSIGN_OR_RETURN(auto memory, tier::Arena::create(round_up(bytes, io::kAlignment)));
  std::unique_ptr<Transport> transport(
      new Transport(collectives, shards, health, lane_bytes, std::move(memory)));
  if (DeviceCollectives* const between_gpus = collectives.on_device()) {
    const std::span<std::byte> host = transport->memory_->memory();
    SPILLWAY_RETURN_IF_ERROR(transport->memory_->pin_for(*device, host.size()));
    SPILLWAY_ASSIGN_OR_RETURN(std::byte* const twin, between_gpus->allocate(host.size()));
    transport->device_ =
        std::make_unique<DeviceLanes>(*between_gpus, *device, transport->ranks_, host.data(), twin);
  }
  return transport;
}

Transport::Transport(Collectives& collectives, Shards& shards, Health& health, uint64_t lane_bytes,
                     std::unique_ptr<tier::Arena> memory)
    : collectives_(collectives),
      shards_(shards),
      health_(health),
      lane_bytes_(lane_bytes),
      memory_(std::move(memory)),
      sent_(memory_->memory().subspan(kBuckets * ranks_ * lane_bytes,
                                      ranks_ * (kMarkBytes + lane_bytes))),
      received_(std::to_address(sent_.end()), sent_.size()),
      lanes_(ranks_) {}

Bucket Transport::make_bucket(size_t index) const {
  const uint64_t bytes = ranks_ * lane_bytes_;
  return {ranks_, memory_->memory().subspan(index * bytes, bytes), device_.get()};
}

uint64_t Transport::room_at(int owner, std::span<const Slice> slices) const {
  uint64_t bytes = 0;
  for (const Slice& slice : slices) bytes += slice.room_at(owner, ranks_);
  return bytes;
}

std::span<std::byte> Transport::begin_lane(uint64_t bytes) {
  sent_end_ += sent_sizes_.emplace_back(kMarkBytes + bytes);
  return sent_.subspan(sent_end_ - bytes, bytes);
}

void Transport::copy_lane(std::span<std::byte> to, std::span<const std::byte> from) {
  if (device_) return device_->copy(to, from.data());
  std::ranges::copy(from, to.begin());
}

absl::Status Transport::swap_lanes(std::vector<uint64_t> bytes) {
  for (uint64_t at = 0; const uint64_t size : sent_sizes_) {
    const std::span<std::byte> mark = sent_.subspan(std::exchange(at, at + size), 1);
    mark[0] = static_cast<std::byte>(!health_.final_error().ok());
    if (device_) device_->upload(mark);
  }
  for (uint64_t& size : bytes) size += kMarkBytes;
  const std::span<const std::byte> sent = sent_.first(sent_end_);
  const std::span<std::byte> received = received_.first(std::reduce(bytes.begin(), bytes.end()));
  SPILLWAY_RETURN_IF_ERROR(device_ ? device_->all_to_all(sent, sent_sizes_, received, bytes)
                                   : collectives_.all_to_all(sent, sent_sizes_, received, bytes));
  sent_bytes += sent.size() - sent_sizes_[rank_];
  received_bytes += received.size() - bytes[rank_];
  sent_sizes_.clear();
  sent_end_ = 0;
  std::byte* lane = received.data();
  for (int rank = 0; rank < ranks_; lane += bytes[rank++]) {
    if (device_) device_->download({lane, 1});
    lanes_[rank] = lane + kMarkBytes;
  }
  if (device_) SPILLWAY_RETURN_IF_ERROR(device_->finish());
  for (const std::byte* start : lanes_) all_sound_ &= *(start - kMarkBytes) == std::byte{};
  return absl::OkStatus();
}

absl::Status Transport::gather(const ExchangePlan& plan, std::span<const DeviceBytes> targets,
                               absl::FunctionRef<void(const Slice&, Fill)> deliver) {
  std::span<const std::byte> previous;
  std::vector<uint64_t> coming(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::vector<Slice>& reads = plan.reads[rank];
    const std::span<std::byte> lane = begin_lane(room_at(rank_, reads));
    if (rank > 0 && reads == plan.reads[rank - 1]) {
      copy_lane(lane, previous);
    } else {
      for (uint64_t at = 0; const Slice& slice : reads) {
        health_.fail(shards_.read(slice, lane.subspan(at, slice.bytes_at(rank_, ranks_))))
            .IgnoreError();
        at += slice.room_at(rank_, ranks_);
      }
      if (device_) device_->upload(lane);
    }
    previous = lane;
    coming[rank] = room_at(rank, plan.reads[rank_]);
  }
  SPILLWAY_RETURN_IF_ERROR(swap_lanes(std::move(coming)));
  if (!all_sound_) return absl::OkStatus();
  if (device_) SPILLWAY_RETURN_IF_ERROR(unpack_on_device(plan.reads[rank_], targets));

  for (const Slice& slice : plan.reads[rank_]) {
    const BlockCyclic layout = slice.layout(ranks_);
    deliver(slice, [&](uint64_t offset, std::span<std::byte> out) {
      layout.each_run(offset, offset + out.size(), [&](int owner, uint64_t at, uint64_t length) {
        std::memcpy(&out[at - offset],
                    lanes_[owner] + (layout.before(owner, at) - slice.begin_at(owner, ranks_)),
                    length);
      });
    });
    for (int rank = 0; rank < ranks_; ++rank) lanes_[rank] += slice.room_at(rank, ranks_);
  }
  return absl::OkStatus();
}

// A slice that has no target there is brought down into the host's lanes.
absl::Status Transport::unpack_on_device(std::span<const Slice> slices,
                                         std::span<const DeviceBytes> targets) {
  std::vector<std::byte*> lanes = lanes_;
  for (size_t i = 0; i < slices.size(); ++i) {
    device_->wait_for(targets[i].pending, tier::Reason::kBlockBeforeGather);
    for (int owner = 0; owner < ranks_; ++owner) {
      targets[i].data != nullptr
          ? device_->unpack(slices[i], owner, lanes[owner], targets[i].data)
          : device_->download({lanes[owner], slices[i].bytes_at(owner, ranks_)});
      lanes[owner] += slices[i].room_at(owner, ranks_);
    }
  }
  return device_->finish();
}

absl::Status Transport::scatter(const ExchangePlan& plan, const Bucket* own) {
  if (own != nullptr && device_) own->complete(*device_);
  std::vector<uint64_t> coming(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const auto lane = own != nullptr ? own->lane(rank) : std::span<const std::byte>();
    const std::span<std::byte> room = begin_lane(lane.size());
    if (!lane.empty()) copy_lane(room, lane);
    coming[rank] = room_at(rank_, plan.buckets[rank]);
  }
  SPILLWAY_RETURN_IF_ERROR(swap_lanes(std::move(coming)));

  const std::vector<Sum> sums = sums_of(plan);
  SPILLWAY_ASSIGN_OR_RETURN(const auto results, reduce(sums));
  for (size_t i = 0; i < sums.size(); ++i)
    health_.fail(shards_.write(sums[i].slice, results[i])).IgnoreError();
  return absl::OkStatus();
}

// The n-th time that each rank has sent a slice makes one sum.
std::vector<Transport::Sum> Transport::sums_of(const ExchangePlan& plan) {
  std::vector<Sum> sums;
  std::map<std::pair<Slice, int>, size_t> places;
  for (int rank = 0; rank < ranks_; ++rank) {
    std::map<Slice, int> times;
    for (const Slice& slice : plan.buckets[rank]) {
      const auto [place, is_new] = places.try_emplace({slice, times[slice]++}, sums.size());
      if (is_new) sums.push_back({slice, {}});
      sums[place->second].addends.push_back(lanes_[rank]);
      lanes_[rank] += slice.room_at(rank_, ranks_);
    }
  }
  return sums;
}

// Each mean replaces its first addend. Values that are written have no others.
absl::StatusOr<std::vector<std::span<std::byte>>> Transport::reduce(std::span<const Sum> sums) {
  std::vector<std::span<std::byte>> results;
  for (const auto& [slice, addends] : sums) {
    const std::span result = results.emplace_back(addends[0], slice.bytes_at(rank_, ranks_));
    const std::optional<DType> dtype =
        slice.version.started() && !result.empty() ? shards_.dtype_of(slice) : std::nullopt;
    if (device_) {
      if (dtype) device_->mean(*dtype, addends, result);
      device_->download(result);
    } else if (dtype) {
      sum_.resize(result.size() / size_of(*dtype));
      const optim::Values sum{DType::kFloat32, sum_.data()};
      for (size_t i = 0; i < addends.size(); ++i) {
        (i == 0 ? optim::convert : optim::accumulate)(sum, {*dtype, addends[i]}, sum_.size());
      }
      optim::scale(sum, 1 / static_cast<float>(ranks_), sum_.size());
      optim::convert({*dtype, result.data()}, {DType::kFloat32, sum_.data()}, sum_.size());
    }
  }
  if (device_) SPILLWAY_RETURN_IF_ERROR(device_->finish());
  return results;
}

}  // namespace spillway::engine
