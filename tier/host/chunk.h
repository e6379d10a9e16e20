// The unit of placement, and its life cycle.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "spillway/types.h"
#include "tier/disk/backing.h"

namespace spillway::tier {

// A moment on the clock of whoever predicts uses. Only distances from the present matter.
using Tick = uint64_t;
inline constexpr Tick kNever = std::numeric_limits<Tick>::max();

// An index of a chunk-sized place in the arena.
using Frame = int64_t;
inline constexpr Frame kNoFrame = -1;

enum class ChunkState : uint8_t {
  kEmpty,      // all zeros, and stored nowhere
  kBlank,      // all zeros, in a frame
  kDirty,      // the only current copy is in a frame
  kSealed,     // the same, and its checksum is known
  kWriting,    // on its way to disk; the frame may be read
  kClean,      // in a frame and on disk
  kOnDisk,     // on disk alone
  kReading,    // on its way to a frame
  kUnchecked,  // read, and left for its first user to check
  kChecking,   // that user is at it
  kFailed,     // its read failed; it keeps the frame until those who waited have seen that
};

enum class ChunkEvent : uint8_t {
  kZero,
  kShare,
  kModify,
  kSeal,
  kTransfer,
  kArrive,
  kCheck,
  kSucceed,
  kFail,
  kDrop
};

// Every transition there is. Nothing for an event that cannot happen in that state.
constexpr std::optional<ChunkState> after(ChunkState state, ChunkEvent event) {
  using enum ChunkState;
  switch (event) {
    case ChunkEvent::kZero:
      if (state == kEmpty) return kBlank;
      break;
    case ChunkEvent::kShare:
      if (state == kEmpty) return kOnDisk;
      break;
    case ChunkEvent::kModify:
      if (state != kWriting && state != kReading && state != kChecking && state != kFailed)
        return kDirty;
      break;
    case ChunkEvent::kSeal:
      if (state == kDirty) return kSealed;
      break;
    case ChunkEvent::kArrive:
      if (state == kReading) return kUnchecked;
      break;
    case ChunkEvent::kCheck:
      if (state == kUnchecked) return kChecking;
      break;
    case ChunkEvent::kTransfer:
      if (state == kDirty || state == kSealed) return kWriting;
      if (state == kOnDisk || state == kChecking) return kReading;
      break;
    case ChunkEvent::kSucceed:
      if (state == kWriting || state == kReading || state == kChecking) return kClean;
      break;
    case ChunkEvent::kFail:
      if (state == kWriting) return kDirty;
      if (state == kReading) return kFailed;
      break;
    case ChunkEvent::kDrop:
      if (state == kBlank) return kEmpty;
      if (state == kClean || state == kUnchecked || state == kFailed) return kOnDisk;
      break;
  }
  return std::nullopt;
}

constexpr bool in_flight(ChunkState state) {
  return state == ChunkState::kReading || state == ChunkState::kWriting;
}
constexpr bool needs_write(ChunkState state) {
  return state == ChunkState::kDirty || state == ChunkState::kSealed;
}
constexpr bool valid_on_host(ChunkState state) {
  using enum ChunkState;
  return state != kEmpty && state != kOnDisk && state != kReading && state != kFailed;
}
constexpr bool valid_on_disk(ChunkState state) {
  using enum ChunkState;
  return state == kClean || state == kOnDisk || state == kReading || state == kUnchecked ||
         state == kChecking;
}

// The chunks of one tensor are adjacent in an array. After ChunkCache::add, its mutex guards them.
struct Chunk {
  bool needs_slot() const { return !in_place || writers > 0; }

  Role role = Role::kParameter;
  uint32_t bytes = 0;  // what a transfer moves: a multiple of io::kAlignment
  // Of a tensor that is leased whole: how many of its chunks come before and after this one.
  uint32_t before = 0;
  uint32_t behind = 0;
  uint64_t smallest_tensor_bytes = 0;
  bool spare = false;     // the run could do without it
  bool in_place = false;  // it starts out backed by source files

  ChunkState state = ChunkState::kEmpty;
  bool wished = false;      // in the prefetch queue
  bool prefetched = false;  // read ahead, and not used since
  bool overtaken = false;   // it was needed while its prefetch still waited for the drive
  bool leaving = false;     // being written to free its frame, and nobody has asked for it since
  bool claimed = false;     // wanted by the lease that is being placed: it may move but not leave
  bool filling = false;     // its frame is being filled by a thread that has released the mutex
  uint32_t pins = 0;        // it may neither move nor leave
  uint32_t held_pins = 0;   // those of `pins` that callers hold for as long as they like
  uint32_t keepers = 0;     // tensors in it whose own lowest tier is the host
  uint32_t writers = 0;     // if it is in place, those who have written it or may
  Frame frame = kNoFrame;
  Tick next_use = kNever;
  uint64_t serial = 0;  // the order of adding
  // It keeps one that it does not share, so that it is written to the same place again.
  BackingPtr backing;
  uint64_t sealed_checksum = 0;
};

}  // namespace spillway::tier
