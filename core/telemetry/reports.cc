// The memory report and the plan as text.

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "core/sizes.h"
#include "spillway/memory_report.h"
#include "spillway/plan.h"

namespace spillway {
namespace {

std::string line_of_roles(const PerRole<uint64_t>& bytes) {
  std::vector<std::string> parts;
  for (const Role role : kRoles) {
    if (bytes[role] > 0) parts.push_back(to_string(role) + " " + format_bytes(bytes[role]));
  }
  return parts.empty() ? "" : "  by role: " + absl::StrJoin(parts, ", ") + "\n";
}

std::string lines_of(const std::vector<Holder>& holders) {
  std::string text;
  for (const auto& [name, role, bytes] : holders) {
    absl::StrAppendFormat(&text, "  %10s  %s%s\n", format_bytes(bytes), name,
                          role == Role::kOptimizerState ? " (optimizer state)" : "");
  }
  return text;
}

std::string describe(const char* tier, const char* whole, const TierReport& report) {
  if (report.used_bytes + report.outside_bytes == 0) return "";
  std::string text =
      absl::StrFormat("%s: Spillway holds %s", tier, format_bytes(report.used_bytes));
  if (report.budget_bytes > 0) text += " of a budget of " + format_bytes(report.budget_bytes);
  if (report.outside_bytes > 0) {
    absl::StrAppendFormat(&text, ", and the rest of the %s %s", whole,
                          format_bytes(report.outside_bytes));
  }
  if (report.limit_bytes > 0) text += ", under a limit of " + format_bytes(report.limit_bytes);
  return text + "\n" + line_of_roles(report.bytes_by_role) + lines_of(report.largest);
}

std::string describe(const char* tier, const TierPlan& plan) {
  if (plan.peak_bytes == 0) return "";
  std::string text =
      absl::StrFormat("%s: Spillway holds up to %s", tier, format_bytes(plan.peak_bytes));
  if (plan.outside_bytes > 0) {
    absl::StrAppendFormat(&text, " and the rest up to %s, together %s",
                          format_bytes(plan.outside_bytes), format_bytes(plan.total_bytes));
  }
  absl::StrAppendFormat(&text, "\n%s  needs at least: %s_budget %s",
                        line_of_roles(plan.bytes_by_role), tier,
                        format_at_least(plan.min_budget.count()));
  if (plan.min_limit.count() > 0) {
    absl::StrAppendFormat(&text, ", or %s_limit %s", tier, format_at_least(plan.min_limit.count()));
  }
  return text + "\n";
}

}  // namespace

std::string to_string(const MemoryReport& report) {
  std::string text = describe("device", "card", report.device) +
                     describe("host", "process", report.host) + describe("disk", "", report.disk);
  if (!report.saved_outside.empty()) {
    text += "saved for backward, outside Spillway:\n" + lines_of(report.saved_outside);
  }
  for (const std::string& warning : report.warnings) text += "warning: " + warning + "\n";
  return text;
}

std::string to_string(const Plan& plan) {
  const std::string tiers =
      describe("device", plan.device) + describe("host", plan.host) + describe("disk", plan.disk);
  if (!plan.fits) return "The run does not fit: " + plan.problem + "\nUp to that point:\n" + tiers;
  std::string text = absl::StrFormat(
      "The run fits.\n%sA step takes %.3g s, reads %s and writes %s: %.3g TB written a day.\n",
      tiers, plan.step_seconds, format_bytes(plan.disk_read_bytes),
      format_bytes(plan.disk_written_bytes), plan.terabytes_written_per_day);
  if (plan.log_length > 1)
    absl::StrAppendFormat(&text, "Optimizer state is rewritten once in %d steps.\n",
                          plan.log_length);
  if (plan.disk_written_bytes > 0) {
    absl::StrAppendFormat(&text, "1000 steps use %.2g%% of a drive that is rated for %s.\n",
                          1e5 * static_cast<double>(plan.disk_written_bytes) / kUsualEnduranceBytes,
                          absl::StrFormat("%g TB", kUsualEnduranceBytes / 1e12));
  }
  return text;
}

}  // namespace spillway
