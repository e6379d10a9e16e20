// Every field of Config by name, to and from text.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "spillway/config.h"

namespace spillway {

// Measures what a size such as "80%" is a share of. Each gives nothing if the machine lacks it.
struct Capacities {
  using Measure = absl::StatusOr<std::optional<uint64_t>> (*)(const Config&);
  Measure free_disk_bytes;
  Measure card_bytes;
};

struct Setting {
  // How it is written in JSON.
  enum class Form { kString, kLiteral, kPath, kPaths };

  // "SPILLWAY_THRESHOLDS_HOST_LOW"
  std::string variable() const;

  std::string name;
  Form form;
  // Only kPaths has other than one value. None stands for the default.
  std::function<absl::Status(Config&, std::span<const std::string>, const Capacities&)> set;
  std::function<std::vector<std::string>(const Config&)> get;
};

// A setting comes after those that its shares refer to.
std::span<const Setting> all_settings();

struct NearSetting {
  const Setting* setting;
  size_t distance;  // in letters to change, not counting case, punctuation or a missing prefix
};
NearSetting nearest_setting(const std::string& name);

}  // namespace spillway
