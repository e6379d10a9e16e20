// Decides how much of the card Spillway may hold, and in what slabs. Plain arithmetic.
#pragma once

#include <absl/status/status.h>

#include <deque>

#include "spillway/config.h"
#include "tier/device/device.h"

namespace spillway::tier {

// A `device_budget` is simply obeyed. Without one, Spillway shares `device_limit` with whatever
// else is on the card. While that is growing, Spillway keeps only working room. Once it has
// settled, Spillway takes what its peak leaves. Freeing memory synchronises the card, so each step
// in which Spillway has had to give way makes it remember peaks for twice as many steps.
class DeviceBudget {
 public:
  DeviceBudget(const Config& config, uint64_t card_bytes);

  bool fixed() const { return fixed_.has_value(); }
  bool settled() const { return fixed() || settled_; }

  // `own_bytes` are those of the card's used bytes that Spillway holds.
  void observe(DeviceMemory card, uint64_t own_bytes);
  // Others are about to allocate that much. Returns what Spillway may keep of `own_bytes`.
  uint64_t make_way(uint64_t coming_bytes, uint64_t own_bytes);
  // The blocks of one lease.
  void note_demand(uint64_t bytes) { demand_bytes_ = std::max(demand_bytes_, bytes); }
  void fix(uint64_t bytes) { fixed_ = bytes; }
  void settle();
  void unsettle() { settled_ = false; }

  uint64_t limit_bytes() const { return limit_bytes_; }
  uint64_t outside_bytes() const { return outside_bytes_; }
  // What Spillway may grow to.
  uint64_t bytes() const;
  // What it must shrink to.
  uint64_t ceiling_bytes() const;
  // What it keeps when others run short.
  uint64_t floor_bytes() const;
  // What gradients may hold of others' memory on their way down. It does not vary with the card's
  // use.
  uint64_t loan_bytes() const;
  // The next slab for a block of `needed_bytes`, or zero. With `whole`, one that any lease fits in.
  uint64_t slab_bytes(uint64_t needed_bytes, uint64_t own_bytes, uint64_t all_tensors_bytes,
                      bool whole) const;

  // The message goes on from the tensors' names: "needs 512 MiB at once and ...".
  absl::Status refusal(uint64_t needed_bytes, uint64_t held_bytes) const;
  std::string describe() const;

 private:
  std::optional<uint64_t> fixed_;
  uint64_t card_bytes_;
  uint64_t limit_bytes_;
  uint64_t demand_bytes_ = 0;
  uint64_t outside_bytes_ = 0;
  // The most that others held between calls of `settle`: in each of the last times, in all of
  // those, and since.
  std::deque<uint64_t> peaks_;
  uint64_t peak_bytes_ = 0;
  uint64_t recent_peak_bytes_ = 0;
  size_t remembered_ = 1;
  bool gave_way_ = false;
  bool settled_ = false;
};

}  // namespace spillway::tier
