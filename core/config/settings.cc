#include "core/config/settings.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <bit>

#include "core/block_cyclic.h"
#include "core/machine.h"
#include "core/paths.h"
#include "core/sizes.h"
#include "core/status.h"

namespace spillway {
namespace {

constexpr uint64_t kMinChunkBytes = Bytes::kib(4).count();
constexpr uint64_t kMaxChunkBytes = Bytes::gib(1).count();
constexpr Bytes kMinTile(256);
constexpr std::chrono::hours kLongestTimeout(24 * 366);
constexpr int kMaxCount = 1024;
// The exchange has at most that many buffers with a lane for each rank, in that share of the
// budget.
constexpr uint64_t kExchangeBuffers = 8;
constexpr uint64_t kExchangeShare = 16;
constexpr uint64_t kMinLaneBytes = BlockCyclic::kMaxBlockElements * sizeof(float);
constexpr uint64_t kMaxLaneBytes = Bytes::mib(4).count();

absl::Status check_count(const char* name, int value) {
  if (value >= 1 && value <= kMaxCount) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, "; set it from 1 to ", kMaxCount, ", or leave it unset"));
}

void share_with_ranks(const Seat& seat, Settings& settings) {
  const uint64_t usual = usual_size_of(settings.host_budget_bytes, settings.host_limit_bytes);
  const uint64_t lanes = kExchangeBuffers * seat.ranks;
  settings.lane_bytes =
      std::clamp(std::bit_floor(usual / kExchangeShare / lanes), kMinLaneBytes, kMaxLaneBytes);
  // A limit counts them by itself.
  if (settings.config.host_budget) settings.exchange_bytes = lanes * settings.lane_bytes;
  settings.host_budget_bytes = minus_or_zero(settings.host_budget_bytes, settings.exchange_bytes);
  if (std::filesystem::path& trace = settings.config.trace; !trace.empty())
    trace.replace_extension(absl::StrCat("rank-", seat.rank, trace.extension().string()));
}

}  // namespace

absl::StatusOr<Settings> Settings::resolve(const Config& config, const Seat& seat) {
  Settings settings{.config = config};
  settings.config.trace = expand_home(config.trace);
  if (config.host_limit) {
    settings.host_limit_bytes = config.host_limit->count();
    if (const uint64_t resident = resident_bytes(); resident >= settings.host_limit_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "host_limit is ", format_bytes(settings.host_limit_bytes), " and the process has ",
          format_bytes(resident), " resident already; it caps the whole process, so raise it"));
    }
  } else if (!config.host_budget) {
    settings.host_limit_bytes =
        resident_bytes() + available_memory_bytes() / 4 * 3 / seat.ranks_here;
  }
  settings.host_budget_bytes = config.host_budget.value_or(Bytes(UINT64_MAX)).count();
  if (settings.elastic()) {
    settings.host_budget_bytes = std::min(settings.host_budget_bytes, settings.host_limit_bytes);
  }
  settings.chunk_bytes = settings.chunk_bytes_under(settings.host_budget_bytes);
  if (seat.ranks > 1) share_with_ranks(seat, settings);
  const int cpus = settings.cpus = std::max(1, available_cpus() / seat.ranks_here);
  const int folders = std::clamp(static_cast<int>(config.spill_dirs.size()), 1, kMaxCount / 16);
  settings.queue_depth = config.queue_depth.value_or(16 * folders);
  settings.threads = config.threads.value_or(std::min(cpus, 16));
  // The drive idles whenever the thread that feeds it waits for a core.
  settings.threads_while_spilling = config.threads.value_or(std::clamp(cpus - 1, 1, 16));

  SPILLWAY_RETURN_IF_ERROR(check_count("queue_depth", settings.queue_depth));
  SPILLWAY_RETURN_IF_ERROR(check_count("threads", settings.threads));
  SPILLWAY_RETURN_IF_ERROR(check_count("log_length", config.log_length.value_or(1)));
  SPILLWAY_RETURN_IF_ERROR(validate(config.thresholds));
  if (config.io_timeout < std::chrono::milliseconds(1) || config.io_timeout > kLongestTimeout) {
    return absl::InvalidArgumentError(absl::StrCat("io_timeout is ", config.io_timeout.count(),
                                                   " ms; set it from 1 ms to a year"));
  }
  const uint64_t chunk = settings.chunk_bytes;
  if (!std::has_single_bit(chunk) || chunk < kMinChunkBytes || chunk > kMaxChunkBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("chunk_size is ", chunk,
                     " bytes; set it to a power of two from 4 KiB to 1 GiB, or leave it unset"));
  }
  if (config.tile_size && *config.tile_size < kMinTile) {
    return absl::InvalidArgumentError(absl::StrCat("tile_size is ", config.tile_size->count(),
                                                   " bytes; set it to ", to_string(kMinTile),
                                                   " or more, or leave it unset"));
  }
  if (settings.frames() <= kWorkingChunks) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the host budget is ", format_bytes(settings.host_budget_bytes),
        seat.ranks > 1 ? " beside the buffers for other ranks," : "", " and Spillway needs ",
        kWorkingChunks + 1, " chunks of ", format_bytes(chunk), " to work; set host_budget to ",
        format_at_least(settings.with_exchange((kWorkingChunks + 1) * chunk)), " or more",
        chunk > kMinChunkBytes ? ", or lower chunk_size" : ""));
  }
  return settings;
}

uint64_t Settings::least_host_budget(const Config& config, const Seat& seat) {
  const uint64_t chunks =
      (kWorkingChunks + 1) * config.chunk_size.value_or(Bytes(kMinChunkBytes)).count();
  return seat.ranks == 1 ? chunks : 2 * (chunks + kExchangeBuffers * seat.ranks * kMinLaneBytes);
}

uint64_t Settings::with_exchange(uint64_t store_bytes) const {
  if (exchange_bytes == 0) return store_bytes;
  return store_bytes + std::max(exchange_bytes, divide_up(store_bytes, kExchangeShare - 1));
}

uint64_t Settings::chunk_bytes_under(uint64_t budget_bytes) const {
  if (config.chunk_size) return config.chunk_size->count();
  return std::clamp(std::bit_floor(budget_bytes / 256), kMinChunkBytes, Bytes::mib(4).count());
}

uint64_t prefetch_bytes(const Thresholds& thresholds, uint64_t usual_size_bytes) {
  const Bytes standard = std::min(Bytes(usual_size_bytes / 8), Bytes::mib(512));
  return thresholds.prefetch_depth.value_or(standard).count();
}

absl::Status validate(const Thresholds& thresholds) {
  const auto [low, high] = thresholds.host;
  if (!(low >= 0 && low <= high && high <= 1)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the host watermarks are low ", low, " and high ", high, "; set 0 <= low <= high <= 1"));
  }
  for (const Role role : kRoles) {
    if (thresholds.lowest_tier[role] == Tier::kDevice) {
      return absl::InvalidArgumentError(
          absl::StrCat("the lowest tier for the role ", to_string(role),
                       " is the device, which holds only copies; set it to kHost or kDisk"));
    }
  }
  return absl::OkStatus();
}

}  // namespace spillway
