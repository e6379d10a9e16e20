// Small configs for tests, and the budgets that refusals suggest.
#pragma once

#include <stdexcept>
#include <string>

#include "spillway/config.h"
#include "tests/support/scratch.h"

namespace spillway::testing {

inline Config config_in(const ScratchDir& dir, Bytes host_budget) {
  Config config;
  config.host_budget = host_budget;
  config.spill_dirs = {dir.path()};
  config.thresholds.min_spill_size = Bytes(0);
  return config;
}

// For tests that can be asked to run for longer.
inline uint64_t number_from_environment(const char* variable, uint64_t otherwise) {
  const char* const text = std::getenv(variable);
  return text == nullptr ? otherwise : std::stoull(text);
}

// The size in "set <setting> to 12 MiB or more".
inline Bytes suggested(const std::string& setting, const std::string& message) {
  const std::string phrase = "set " + setting + " to ";
  const size_t at = message.find(phrase);
  if (at == std::string::npos) throw std::runtime_error("no budget is suggested in: " + message);
  const std::string rest = message.substr(at + phrase.size());
  size_t digits = 0;
  const uint64_t count = std::stoull(rest, &digits);
  return rest.substr(digits, 4) == " KiB" ? Bytes::kib(count) : Bytes::mib(count);
}

}  // namespace spillway::testing
