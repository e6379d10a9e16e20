// Times the tiers through real stores. Checksums are on, as ever.
#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "cli/write_speeds.h"
#include "engine/plan/forecast.h"
#include "engine/train/log_length.h"
#include "spillway/config.h"

namespace spillway::cli {

struct Speed {
  double per_second = 0;  // bytes, or for Adam parameters
  // Of one small piece of work, with nothing else under way.
  double median_seconds = 0;
  double slowest_seconds = 0;
};

struct DiskSpeeds {
  Speed read, write, both;
  uint64_t chunk_bytes = 0;
  engine::Sharing sharing;
};
struct LinkSpeeds {
  std::string device;
  Speed up, down;
};

// Each of these advances `progress` by 1. `size` is of the data, of which memory holds a part.
inline constexpr Bytes kLeastSize = Bytes::mib(16);
// With the default sizes, this passes the write cache of most drives.
inline Bytes usual_sustained_size(Bytes size) {
  return Bytes(128 * std::min(size, Bytes::gib(1024)).count());
}
uint64_t most_bytes_written(Bytes size);
absl::StatusOr<DiskSpeeds> measure_disk(Config config, Bytes size, Progress& progress);
// Writes new data until the drives have slowed down, or it has written `most` or all that they have
// room for, or the seconds are over.
absl::StatusOr<WriteSpeeds> measure_writes(const Config& config, Bytes size, Bytes most,
                                           double seconds, Progress& progress);
absl::StatusOr<Speed> measure_memory(const Config& config, Bytes size, Progress& progress);
// For bf16 parameters whose state is in memory.
absl::StatusOr<Speed> measure_adam(Config config, StateFormat format, Bytes size,
                                   Progress& progress);
// Nothing without a GPU.
absl::StatusOr<std::optional<LinkSpeeds>> measure_link(const Config& config, Bytes size,
                                                       Progress& progress);

// Adds what they say to the text, and under the key "writes".
void describe(const WriteSpeeds& writes, Result& result);
// One bf16 parameter of Adam of which nothing stays in memory, and the length that its log would
// have.
std::pair<engine::LogLoad, int> usual_log(const Config& config, StateFormat format,
                                          const tier::DriveRates& drive,
                                          double parameters_per_second);

// The host budget of `measure_update`.
uint64_t budget_for(const Config& config, Bytes size);
// Parameters a second in one update whose state is mostly on disk.
absl::StatusOr<double> measure_update(const Config& config, Bytes size);

}  // namespace spillway::cli
