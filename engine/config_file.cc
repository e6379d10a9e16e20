// Settings from text, where a size may be a share of this machine's drives or GPU.

#include "spillway/config_file.h"

#include "core/config/config_text.h"
#include "core/status.h"
#include "io/spill_space.h"
#include "tier/device/device_tier.h"

namespace spillway {
namespace {

absl::StatusOr<std::optional<uint64_t>> free_disk_bytes(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto space,
                            io::SpillSpace::open(config.spill_dirs, io::kAlignment, 0));
  return space->free_bytes();
}

absl::StatusOr<std::optional<uint64_t>> card_bytes(const Config& /*config*/) {
  const absl::StatusOr<tier::Card> card = tier::open_card(0);
  if (absl::IsUnavailable(card.status())) return std::nullopt;
  SPILLWAY_RETURN_IF_ERROR(card.status());
  return card->bytes;
}

constexpr Capacities kThisMachine{free_disk_bytes, card_bytes};

}  // namespace

absl::Status set_setting(Config& config, const std::string& name, const std::string& value) {
  return set_setting(config, name, value, kThisMachine);
}

absl::StatusOr<Config> load_config(const std::filesystem::path& path, Config base) {
  return load_config(path, std::move(base), kThisMachine);
}

absl::StatusOr<Config> with_environment(Config base) {
  return with_environment(std::move(base), kThisMachine);
}

}  // namespace spillway
