// The caller's side of a device: streams and memory of its own, with copies standing in for
// kernels.
#pragma once

#include <algorithm>

#include "tests/support/status.h"
#include "tests/tier/device/back_end.h"
#include "tier/host/arena.h"

// Where there is no GPU, the test shows as skipped.
#define SKIP_WITHOUT_DEVICE()                                                           \
  if (const absl::Status opened = tier::open_device(back_end::device_index()).status(); \
      absl::IsUnavailable(opened))                                                      \
  GTEST_SKIP() << opened.message()

namespace spillway::testing {

class Workbench {
 public:
  using ByteSpan = std::span<const uint8_t>;

  Workbench() { must(host_->pin_for(*device_, host_->memory().size())); }
  ~Workbench() {
    host_.reset();  // waits for both streams
    for (std::byte* memory : allocations_) device_->free(memory);
    EXPECT_EQ(back_end::take_violations(), "");
  }

  tier::Device& device() const { return *device_; }
  DeviceStream stream() const { return device_->upload_stream(); }
  DeviceStream other_stream() const { return device_->download_stream(); }

  // It lasts as long as the workbench.
  std::span<std::byte> allocate(size_t bytes) {
    return {allocations_.emplace_back(must(device_->allocate(bytes + 1))), bytes};
  }
  void write(DeviceStream on, std::span<std::byte> target, ByteSpan bytes) {
    const std::span<uint8_t> pinned = host_bytes(bytes.size());
    std::ranges::copy(bytes, pinned.begin());
    must(device_->copy(on, tier::Direction::kUp, target.data(), std::as_bytes(pinned).data(),
                       bytes.size()));
  }
  // The result is filled once the stream gets there.
  ByteSpan read(DeviceStream on, std::span<const std::byte> source) {
    const std::span<uint8_t> pinned = host_bytes(source.size());
    must(device_->copy(on, tier::Direction::kDown, std::as_writable_bytes(pinned).data(),
                       source.data(), source.size()));
    return pinned;
  }
  // Waits for both streams.
  std::vector<uint8_t> finished(ByteSpan bytes = {}) const {
    back_end::finish(stream());
    back_end::finish(other_stream());
    return {bytes.begin(), bytes.end()};
  }

 private:
  // A ring, so a result lasts until half of it has been used again.
  std::span<uint8_t> host_bytes(size_t count) {
    const std::span<std::byte> ring = host_->memory();
    if (used_ + count > ring.size()) {
      finished();
      used_ = 0;
    }
    return {reinterpret_cast<uint8_t*>(&ring[std::exchange(used_, used_ + count)]), count};
  }

  const std::unique_ptr<tier::Device> device_ = must(tier::open_device(back_end::device_index()));
  std::unique_ptr<tier::Arena> host_ = must(tier::Arena::create(Bytes::mib(64).count()));
  size_t used_ = 0;
  std::vector<std::byte*> allocations_;
};

}  // namespace spillway::testing
