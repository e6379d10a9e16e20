// Applies settings that are given as text: one by name, a file of them, or the environment's.
#pragma once

#include <absl/status/statusor.h>

#include "core/config/setting_table.h"

namespace spillway {

// These are the functions of spillway/config_file.h, for a caller that can measure the tiers.
absl::Status set_setting(Config& config, const std::string& name, const std::string& value,
                         const Capacities& capacities);
absl::StatusOr<Config> load_config(const std::filesystem::path& path, Config base,
                                   const Capacities& capacities);
absl::StatusOr<Config> with_environment(Config base, const Capacities& capacities);

}  // namespace spillway
