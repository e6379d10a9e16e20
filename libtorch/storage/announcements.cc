#include "libtorch/storage/announcements.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "core/notice.h"
#include "core/sizes.h"

namespace spillway::libtorch {
namespace {

bool is_quiet(const Runtime& runtime) { return runtime.config.quiet || runtime.engine.rank() > 0; }

std::string each_rank(const Runtime& runtime) {
  const int ranks = runtime.engine.ranks();
  return ranks == 1 ? "" : absl::StrCat(" on each of ", ranks, " ranks");
}

void announce_writes(const Runtime& runtime, const std::string& optimizer, Bytes written) {
  notice(written == Bytes()
             ? absl::StrCat("what ", optimizer, " trains fits in memory, with its state")
             : absl::StrCat("a step of ", optimizer, " will write about ", to_string(written),
                            " to the drive", each_rank(runtime)));
}

}  // namespace

void announce_start(const Runtime& runtime) {
  if (is_quiet(runtime)) return;
  const Config& config = runtime.config;
  const Bytes limit(runtime.engine.memory_report().host.limit_bytes);
  const std::string host =
      config.host_budget
          ? absl::StrCat("keeping up to ", to_string(*config.host_budget), " of tensors in RAM")
          : absl::StrCat("keeping the process within ", to_string(limit), " of RAM");
  const std::string folders = absl::StrJoin(
      config.spill_dirs, " and ",
      [](std::string* out, const auto& folder) { absl::StrAppend(out, folder.string()); });
  notice(absl::StrCat(host, each_rank(runtime), ", and spilling ",
                      config.disk_budget ? "up to " + to_string(*config.disk_budget) : "the rest",
                      " to ", folders));
}

void announce_device(const Runtime& runtime) {
  if (is_quiet(runtime)) return;
  const std::string card = runtime.engine.stats().device_name;
  const std::optional<Bytes> budget = runtime.engine.config().device_budget;
  const Bytes limit(runtime.engine.memory_report().device.limit_bytes);
  notice(budget
             ? absl::StrCat("keeping up to ", to_string(*budget), " of tensors on the ", card)
             : absl::StrCat("using what the run leaves of ", to_string(limit), " on the ", card));
}

void announce_step(const Runtime& runtime, std::span<const RuleGroup> groups) {
  if (is_quiet(runtime) || groups.empty()) return;
  const auto* const adam = std::get_if<AdamOptions>(&groups[0].options);
  const char* const name = adam == nullptr                ? "SGD"
                           : adam->decoupled_weight_decay ? "AdamW"
                                                          : "Adam";
  if (const auto written = runtime.engine.forecast_writes(groups); written.ok())
    announce_writes(runtime, name, *written);
}

// It writes whatever it changes and memory does not hold. It changes the weights with gradients.
void announce_own_step(const Runtime& runtime, const std::string& optimizer) {
  if (is_quiet(runtime)) return;
  const Stats stats = runtime.engine.stats();
  const PerRole<uint64_t>& spilled = stats.disk.bytes_by_role;
  const uint64_t trained = spilled.gradient + stats.host.bytes_by_role.gradient;
  const uint64_t weights = minus_or_zero(trained, stats.host.bytes_by_role.parameter);
  announce_writes(runtime, optimizer, Bytes(weights + spilled.gradient + spilled.optimizer_state));
}

}  // namespace spillway::libtorch
