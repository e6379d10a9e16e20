// A Config from a JSON file, from SPILLWAY_* variables or from text, and back to JSON. These are
// safe from several threads. An error names the setting, and the file or variable that gave it.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

#include "spillway/config.h"

namespace spillway {

// "8GiB", "8 gb", "1.5G", "1e9" or "4096". GB and its like are powers of 1000, and GiB and a lone G
// powers of 1024.
absl::StatusOr<Bytes> parse_bytes(const std::string& text);

// Sets a field by its path, as in ("thresholds.host.low", "0.9") or ("host_budget", "80%"). "auto"
// gives it its default. On failure the config is unchanged.
absl::Status set_setting(Config& config, const std::string& name, const std::string& value);

// `base` with the settings of a JSON file, which may have comments and trailing commas. Relative
// paths in it start from its folder.
absl::StatusOr<Config> load_config(const std::filesystem::path& path, Config base = {});

// `base` with the settings of the file that SPILLWAY_CONFIG names, and then of variables such as
// SPILLWAY_HOST_BUDGET and SPILLWAY_THRESHOLDS_HOST_LOW. Creating a store does this.
absl::StatusOr<Config> with_environment(Config base = {});

// The settings that differ from their defaults, as `load_config` reads them.
std::string to_json(const Config& config);

}  // namespace spillway
