// What holds the memory of each tier at one moment.
#pragma once

#include <string>
#include <vector>

#include "spillway/stats.h"

namespace spillway {

// All tensors of one name and role. Optimizer state has the name of its weights.
struct Holder {
  std::string name;
  Role role = Role::kParameter;
  uint64_t bytes = 0;
};

struct TierReport : TierStats {
  // The cap on the whole process or card. Zero if there is none.
  uint64_t limit_bytes = 0;
  // What the rest of the process has resident, or others use of the card.
  uint64_t outside_bytes = 0;
  // The largest first, and eight at most.
  std::vector<Holder> largest;
};

struct MemoryReport {
  TierReport device;
  TierReport host;
  TierReport disk;
  // With LibTorch: the largest tensors that are saved for backward and are not in the store. They
  // are known only while activations may spill.
  std::vector<Holder> saved_outside;
  std::vector<std::string> warnings;
};

// For people to read.
std::string to_string(const MemoryReport& report);

}  // namespace spillway
