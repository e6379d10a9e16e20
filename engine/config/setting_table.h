// Every field of Config by name, to and from text.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "spillway/config.h"

namespace spillway {

struct Setting {
  // How it is written in JSON.
  enum class Form { kString, kLiteral, kPath, kPaths };

  // "SPILLWAY_THRESHOLDS_HOST_LOW"
  std::string variable() const;

  std::string name;
  Form form;
  // Only kPaths has other than one value. None stands for the default.
  std::function<absl::Status(Config&, std::span<const std::string>)> set;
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
