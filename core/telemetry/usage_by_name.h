// Adds up the bytes that each tensor takes of a tier, for a memory report.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "spillway/memory_report.h"

namespace spillway {

class UsageByName {
 public:
  void add(const std::string& name, Role role, uint64_t bytes) {
    if (bytes > 0) bytes_[{name, role}] += bytes;
  }

  std::vector<Holder> largest() const {
    constexpr size_t kCount = 8;
    std::vector<Holder> all;
    all.reserve(bytes_.size());
    for (const auto& [key, bytes] : bytes_) all.push_back({key.first, key.second, bytes});
    std::ranges::sort(all, [](const Holder& a, const Holder& b) {
      return std::tie(b.bytes, a.name, a.role) < std::tie(a.bytes, b.name, b.role);
    });
    all.resize(std::min(all.size(), kCount));
    return all;
  }

 private:
  absl::flat_hash_map<std::pair<std::string, Role>, uint64_t> bytes_;
};

}  // namespace spillway
