#include "tier/host/refusal.h"

#include <absl/strings/str_cat.h>

#include <numeric>

#include "core/sizes.h"

namespace spillway::tier {
namespace {

constexpr const char* kRefusalPayload = "spillway/refusal";

}  // namespace

uint64_t smallest_host_budget(const Settings& settings, const Refusal& refusal,
                              std::span<const uint64_t> range_bytes) {
  const uint64_t others = refusal.held_chunks + refusal.host_only_chunks;
  uint64_t chunk = settings.chunk_bytes;
  const uint64_t own = kWorkingChunks + refusal.withdrawn_chunks;
  uint64_t budget = round_for_people((refusal.wanted_chunks + others + own) * chunk);
  // A larger budget may bring larger chunks, which round every range up further.
  while (settings.chunk_bytes_under(budget) > chunk) {
    chunk = settings.chunk_bytes_under(budget);
    uint64_t chunks = divide_up(others * settings.chunk_bytes, chunk) + own;
    for (const uint64_t bytes : range_bytes) chunks += divide_up(bytes, chunk);
    budget = std::max(budget, round_for_people(chunks * chunk));
  }
  return budget;
}

absl::Status explain(const Settings& settings, const Refusal& refusal,
                     std::span<const uint64_t> range_bytes) {
  const uint64_t chunk = settings.chunk_bytes;
  std::string message =
      absl::StrCat("needs ", format_bytes(std::reduce(range_bytes.begin(), range_bytes.end())),
                   " at once and the host budget is ", format_bytes(settings.host_budget_bytes));
  if (refusal.held_chunks > 0) {
    absl::StrAppend(&message, "; other leases hold ", format_bytes(refusal.held_chunks * chunk));
  }
  if (refusal.host_only_chunks > 0) {
    absl::StrAppend(&message, "; lowest_tier keeps ",
                    format_bytes(refusal.host_only_chunks * chunk), " off the disk");
  }
  const uint64_t budget = smallest_host_budget(settings, refusal, range_bytes);
  if (budget > settings.host_budget_bytes) {
    absl::StrAppend(&message, "; set host_budget to ",
                    format_at_least(settings.with_exchange(budget)), " or more");
  } else {
    absl::StrAppend(&message,
                    " and leave no gap that large; end them first, lease the tensors together "
                    "in one call, or raise host_budget");
  }
  return refusal_error(message);
}

absl::Status refusal_error(const std::string& predicate) {
  absl::Status status = absl::ResourceExhaustedError(predicate);
  status.SetPayload(kRefusalPayload, {});
  return status;
}

bool is_refusal(const absl::Status& status) {
  return status.GetPayload(kRefusalPayload).has_value();
}

}  // namespace spillway::tier
