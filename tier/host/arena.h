// The host tier's memory: one mapping of huge pages, with addresses to grow into.
#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <memory>
#include <span>

#include "tier/host/page_locker.h"

namespace spillway::tier {

class Arena {
 public:
  // `bytes` is a multiple of 4 KiB. Pages cost nothing until touched. If `release_unit_bytes` is
  // not zero, aligned parts of that size may be released.
  static absl::StatusOr<std::unique_ptr<Arena>> create(uint64_t bytes,
                                                       uint64_t release_unit_bytes = 0);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Aligned to 2 MiB. A forked child does not have it.
  std::span<std::byte> memory() const { return addresses_.first(bytes_); }
  // Against swapping, or by `pin_for` once that has been called.
  uint64_t pinned_bytes() const { return pinned_bytes_; }
  // Asks the kernel about every page.
  uint64_t resident_bytes() const;

  // One thread at a time calls these.
  // Does nothing if it is that large already.
  absl::Status grow_to(uint64_t bytes);
  // From now on, aligned parts of that size may be released.
  void allow_release(uint64_t unit_bytes);
  // Pins the first `bytes` for good, for copies by `device`, which outlives the arena. Call it
  // once.
  absl::Status pin_for(PageLocker& device, uint64_t bytes);

  // These make a part of an arena resident, and give it back. Its bytes are lost either way.
  static void touch(std::span<std::byte> part);
  static void release(std::span<std::byte> part);

 private:
  Arena() = default;

  PageLocker* device_ = nullptr;
  std::span<std::byte> mapping_;
  std::span<std::byte> addresses_;
  std::atomic<uint64_t> bytes_ = 0;
  bool lockable_ = true;
  std::atomic<uint64_t> pinned_bytes_ = 0;
};

}  // namespace spillway::tier
