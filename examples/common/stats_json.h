// Spillway's statistics as JSON, for the scripts that present them.
#pragma once

#include <nlohmann/json.hpp>

#include "spillway/stats.h"

namespace spillway {

inline void to_json(nlohmann::json& json, const TierStats& tier) {
  json = {{"budget_bytes", tier.budget_bytes},
          {"used_bytes", tier.used_bytes},
          {"peak_bytes", tier.peak_bytes},
          {"parameter_bytes", tier.bytes_by_role.parameter},
          {"gradient_bytes", tier.bytes_by_role.gradient},
          {"optimizer_state_bytes", tier.bytes_by_role.optimizer_state}};
}

inline void to_json(nlohmann::json& json, const Stalls& stalls) {
  json = {{"count", stalls.count},
          {"disk_seconds", stalls.disk_seconds},
          {"host_seconds", stalls.host_seconds},
          {"update_seconds", stalls.update_seconds}};
}

inline void to_json(nlohmann::json& json, const Stats& stats) {
  json = {{"device_name", stats.device_name},
          {"device", stats.device},
          {"host", stats.host},
          {"disk", stats.disk},
          {"uploaded_bytes", stats.uploaded_bytes},
          {"downloaded_bytes", stats.downloaded_bytes},
          {"disk_read_bytes", stats.disk_read_bytes},
          {"disk_written_bytes", stats.disk_written_bytes},
          {"stalls", stats.stalls},
          {"steps", stats.steps},
          {"skipped_steps", stats.skipped_steps},
          {"io_backend", stats.io_backend},
          {"direct_io", stats.direct_io},
          {"simd", stats.simd}};
}

}  // namespace spillway
