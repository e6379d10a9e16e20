// Arithmetic on sizes.
#pragma once

#include <cstdint>
#include <string>

#include "spillway/types.h"

namespace spillway {

// What a consumer's NVMe drive of 1 TB is usually rated to take in writes.
inline constexpr double kUsualEnduranceBytes = 600e12;

inline constexpr uint64_t kHugePageBytes = Bytes::mib(2).count();

constexpr uint64_t divide_up(uint64_t value, uint64_t unit) {
  return value / unit + (value % unit != 0 ? 1 : 0);
}
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return divide_up(value, unit) * unit; }
constexpr uint64_t minus_or_zero(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

inline std::string format_bytes(uint64_t bytes) { return to_string(Bytes(bytes)); }

// Rounds up to whole KiB, or from 8 MiB on to whole MiB.
constexpr uint64_t round_for_people(uint64_t bytes) {
  return round_up(bytes, (bytes < Bytes::mib(8).count() ? Bytes::kib(1) : Bytes::mib(1)).count());
}

// For "set the budget to ...": a whole number of KiB or MiB that is never below `bytes`.
inline std::string format_at_least(uint64_t bytes) {
  if (bytes < Bytes::mib(8).count()) return std::to_string(divide_up(bytes, 1 << 10)) + " KiB";
  return std::to_string(divide_up(bytes, 1 << 20)) + " MiB";
}

}  // namespace spillway
