// A device with its replicas, and the threads that copy to and from them.
#pragma once

#include "tier/device/downloader.h"
#include "tier/device/uploader.h"

namespace spillway::tier {

struct Card {
  int index = 0;
  std::shared_ptr<Device> device;
  uint64_t bytes = 0;
};
// As `open_device`, but it leaves the calling thread's current device alone.
absl::StatusOr<Card> open_card(int index);

struct DeviceTier {
  DeviceTier(TensorStore& store, Health& health, const Settings& settings, const Card& card)
      : device(*card.device),
        replicas(device, settings, card.bytes, health),
        uploader(store, device, replicas),
        downloader(store, device, replicas) {}

  // Starts a download of values in the caller's device memory, once the work so far on `stream` has
  // made them. Without an owner that keeps them, they are first copied aside on that stream.
  // kResourceExhausted changes nothing, and any other error is final.
  absl::Status hand_in(Download download, DeviceStream stream, std::shared_ptr<const void> owner,
                       Stalls& stalls);
  // Before others allocate that much of the card. Returns the bytes that it freed or let go of.
  uint64_t make_way(uint64_t coming_bytes);
  void await_transfers(Stalls& stalls);
  void report(Stats& stats) const;

  Device& device;
  Replicas replicas;
  Uploader uploader;
  Downloader downloader;
};

// A store starts without a device, and may be given one at any time. Safe from several threads,
// except that they call `open` one at a time.
class OptionalDevice {
 public:
  OptionalDevice(TensorStore& store, Health& health) : store_(store), health_(health) {}

  // It does nothing if that device is open already.
  absl::Status open(int index, std::optional<Bytes> budget);
  // Finishes the transfers and ends the threads. Call it while all that they use is still there.
  void close() { owned_.reset(), tier_ = nullptr; }

  // Null without one.
  DeviceTier* get() const { return tier_; }
  absl::StatusOr<DeviceTier*> require() const;

 private:
  TensorStore& store_;
  Health& health_;
  // The store keeps these for good, even if the threads then fail to start.
  Card card_;
  std::span<std::byte> staging_;
  std::unique_ptr<DeviceTier> owned_;
  std::atomic<DeviceTier*> tier_ = nullptr;
};

}  // namespace spillway::tier
