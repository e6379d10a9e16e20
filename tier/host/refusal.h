// Words a lease that cannot fit, with the smallest host budget under which it would.
#pragma once

#include <span>

#include "core/config/settings.h"
#include "tier/host/chunk_cache.h"

namespace spillway::tier {

// `range_bytes` holds the size of each range of the lease.
uint64_t smallest_host_budget(const Settings& settings, const Refusal& refusal,
                              std::span<const uint64_t> range_bytes);

// The message goes on from the tensors' names: "needs 512 MiB at once and ...".
absl::Status explain(const Settings& settings, const Refusal& refusal,
                     std::span<const uint64_t> range_bytes);

// An error whose message goes on from the names of tensors, which the engine puts in front.
absl::Status refusal_error(const std::string& predicate);
bool is_refusal(const absl::Status& status);

}  // namespace spillway::tier
