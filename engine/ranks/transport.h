// Moves the bytes that a plan names between the ranks. One thread uses it.
#pragma once

#include "engine/ranks/device_lanes.h"
#include "engine/ranks/shards.h"

namespace spillway::engine {

// Slices that go to their owners together.
class Bucket {
 public:
  // `memory` has a lane for each rank. `device` is null where the collectives run between hosts.
  Bucket(int ranks, std::span<std::byte> memory, const DeviceLanes* device);

  // Takes as much of the start of the slice as has room, and returns how many bytes that is. With a
  // stream, `bytes` are in device memory and are copied on that stream.
  absl::StatusOr<uint64_t> add(const Slice& slice, const std::byte* bytes,
                               std::optional<DeviceStream> stream);
  // Makes the lanes' twins complete, before the exchange reads them.
  void complete(DeviceLanes& device) const;
  void clear();

  const std::vector<Slice>& slices() const { return slices_; }
  std::span<const std::byte> lane(int rank) const {
    return memory_.subspan(rank * lane_bytes_, lanes_.used_bytes(rank));
  }

  uint64_t pass = 0;

 private:
  int ranks_;
  uint64_t lane_bytes_;
  Lanes lanes_;
  std::vector<Slice> slices_;
  std::span<std::byte> memory_;
  const DeviceLanes* device_;
  std::vector<std::span<const std::byte>> from_host_;
  std::vector<tier::EventPtr> from_device_;
};

// Copies the bytes of an array from that offset on.
using Fill = absl::FunctionRef<void(uint64_t offset_bytes, std::span<std::byte>)>;

// An error of the collectives or the device is returned. An error of this rank's shards goes to its
// health, and the cycle goes on, since the other ranks are still to hear of it.
class Transport {
 public:
  static constexpr size_t kBuckets = 3;

  // `device` is the engine's, and is needed if the collectives run between GPUs.
  static absl::StatusOr<std::unique_ptr<Transport>> create(Collectives& collectives, Shards& shards,
                                                           Health& health, uint64_t lane_bytes,
                                                           tier::Device* device);

  bool on_device() const { return device_ != nullptr; }
  // Each of kBuckets has memory of its own.
  Bucket make_bucket(size_t index) const;

  // An all-gather of each slice that all ranks read. This rank's go to their `targets` on the
  // device if they have any. Then `deliver` gets each, in order, unless an owner has failed.
  absl::Status gather(const ExchangePlan& plan, std::span<const DeviceBytes> targets,
                      absl::FunctionRef<void(const Slice&, Fill)> deliver);
  // A reduce-scatter of each slice that all ranks send. `own` is null if this one sends none.
  absl::Status scatter(const ExchangePlan& plan, const Bucket* own);

  // False once any rank's lane has come with the mark of a failure.
  bool all_sound() const { return all_sound_; }

  std::atomic<uint64_t> sent_bytes = 0;
  std::atomic<uint64_t> received_bytes = 0;

 private:
  // What the ranks have sent for one slice, in their order.
  struct Sum {
    Slice slice;
    std::vector<std::byte*> addends;
  };

  Transport(Collectives& collectives, Shards& shards, Health& health, uint64_t lane_bytes,
            std::unique_ptr<tier::Arena> memory);
  // Starts a lane of `sent_`, and returns its room.
  std::span<std::byte> begin_lane(uint64_t bytes);
  void copy_lane(std::span<std::byte> to, std::span<const std::byte> from);
  // Sets `lanes_` to what each rank has sent, of which the sizes are given.
  absl::Status swap_lanes(std::vector<uint64_t> bytes);
  uint64_t room_at(int owner, std::span<const Slice> slices) const;
  absl::Status unpack_on_device(std::span<const Slice> slices,
                                std::span<const DeviceBytes> targets);
  std::vector<Sum> sums_of(const ExchangePlan& plan);
  // Returns where on the host this rank's part of each sum's result is.
  absl::StatusOr<std::vector<std::span<std::byte>>> reduce(std::span<const Sum> sums);

  Collectives& collectives_;
  Shards& shards_;
  Health& health_;
  const int rank_ = collectives_.rank();
  const int ranks_ = collectives_.ranks();
  const uint64_t lane_bytes_;
  const std::unique_ptr<tier::Arena> memory_;  // of `sent_`, `received_` and the buckets
  std::unique_ptr<DeviceLanes> device_;
  const std::span<std::byte> sent_;
  const std::span<std::byte> received_;
  std::vector<uint64_t> sent_sizes_;
  uint64_t sent_end_ = 0;
  std::vector<std::byte*> lanes_;
  std::vector<float> sum_;
  bool all_sound_ = true;
};

}  // namespace spillway::engine
