#include "core/machine.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "core/sizes.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words read_lines(const fs::path& file) {
  Words lines;
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

Words split_words(const std::string& line) { return absl::StrSplit(line, ' ', absl::SkipEmpty()); }

bool list_contains(const std::string& comma_separated, const std::string& item) {
  return ("," + comma_separated + ",").find("," + item + ",") != std::string::npos;
}

// Empty for "max" and "-1", which is how cgroups say that there is no limit.
std::optional<uint64_t> number_at(const Words& words, size_t index) {
  uint64_t number = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &number)) return std::nullopt;
  return number;
}

std::optional<uint64_t> read_number(const fs::path& file, size_t word_index = 0) {
  const Words lines = read_lines(file);
  return lines.empty() ? std::nullopt : number_at(split_words(lines[0]), word_index);
}

// From a file of lines like "<key> <number>".
std::optional<uint64_t> read_field(const fs::path& file, const std::string& key) {
  for (const std::string& line : read_lines(file)) {
    if (line.starts_with(key + " ")) return number_at(split_words(line), 1);
  }
  return std::nullopt;
}

struct Cgroup {
  bool v1 = false;
  fs::path path;  // within its hierarchy
};

// Where both versions are mounted, a controller that v1 lists is absent from v2.
std::optional<Cgroup> own_cgroup(const fs::path& root, const std::string& controller) {
  std::optional<Cgroup> v2;
  for (const std::string& line : read_lines(root / "proc/self/cgroup")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));  // id:controllers:path
    if (fields.size() != 3) continue;
    if (list_contains(fields[1], controller)) return Cgroup{.v1 = true, .path = fields[2]};
    if (fields[1].empty()) v2 = Cgroup{.v1 = false, .path = fields[2]};
  }
  return v2;
}

fs::path unescape_mount_path(const std::string& field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

// The folders of this process's cgroup for `controller`, and of those ancestors that are mounted.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  const std::optional<Cgroup> cgroup = own_cgroup(root, controller);
  if (!cgroup) return {};
  std::vector<fs::path> folders;
  for (const std::string& line : read_lines(root / "proc/self/mountinfo")) {
    // id parent device subtree mount-point options [tags...] - type source type-options
    const Words fields = split_words(line);
    const auto dash = std::find(fields.begin(), fields.end(), "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 4) continue;
    if (dash[1] != (cgroup->v1 ? "cgroup" : "cgroup2")) continue;
    if (cgroup->v1 && !list_contains(dash[3], controller)) continue;

    // A container often mounts only its own subtree, while its path is still given in full.
    const fs::path below = cgroup->path.lexically_relative(unescape_mount_path(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / unescape_mount_path(fields[4]).relative_path());
    for (const fs::path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

std::vector<unsigned> affinity_cpus() {
  // One cpu_set_t holds 1024 CPUs, and the call fails if the kernel's mask is wider than ours.
  std::vector<cpu_set_t> mask(16);
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  const bool known = sched_getaffinity(0, mask_bytes, mask.data()) == 0;
  const size_t end = known ? 8 * mask_bytes : sysconf(_SC_NPROCESSORS_ONLN);
  std::vector<unsigned> cpus;
  for (unsigned cpu = 0; cpu < end; ++cpu) {
    if (!known || CPU_ISSET_S(cpu, mask_bytes, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<uint64_t> quota_cpus(const fs::path& folder) {
  std::optional<uint64_t> quota_us = read_number(folder / "cpu.max", 0);
  std::optional<uint64_t> period_us = read_number(folder / "cpu.max", 1);
  if (!period_us) {
    quota_us = read_number(folder / "cpu.cfs_quota_us");
    period_us = read_number(folder / "cpu.cfs_period_us");
  }
  if (!quota_us || !period_us || *period_us == 0) return std::nullopt;
  return divide_up(*quota_us, *period_us);
}

uint64_t system_available_bytes(const fs::path& root) {
  if (const auto kib = read_field(root / "proc/meminfo", "MemAvailable:")) return *kib << 10;
  return static_cast<uint64_t>(sysconf(_SC_AVPHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* stat_prefix;  // of the counts that include descendants
};

// Past memory.high a process is not killed, but it is throttled until it all but stops.
constexpr MemoryFiles kMemoryLimits[] = {
    {"memory.max", "memory.current", ""},
    {"memory.high", "memory.current", ""},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
};

// Under v1, the limit of an ancestor that is not mounted shows only among the statistics.
std::optional<uint64_t> limit_bytes(const fs::path& folder, const MemoryFiles& files) {
  const std::optional<uint64_t> own = read_number(folder / files.limit);
  if (!own) return std::nullopt;
  return std::min(*own,
                  read_field(folder / "memory.stat", "hierarchical_memory_limit").value_or(*own));
}

std::optional<uint64_t> headroom_bytes(const fs::path& folder, const MemoryFiles& files) {
  const std::optional<uint64_t> limit = limit_bytes(folder, files);
  if (!limit) return std::nullopt;
  uint64_t used = read_number(folder / files.usage).value_or(0);
  // Not "file" or "cache": those include tmpfs, which cannot be dropped.
  for (const std::string list : {"active_file", "inactive_file"}) {
    used -=
        std::min(used, read_field(folder / "memory.stat", files.stat_prefix + list).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

int available_cpus(const fs::path& root) {
  uint64_t cpus = affinity_cpus().size();
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    cpus = std::min(cpus, quota_cpus(folder).value_or(cpus));
  }
  return std::max(1, static_cast<int>(cpus));
}

uint64_t available_memory_bytes(const fs::path& root) {
  uint64_t bytes = system_available_bytes(root);
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryLimits) {
      bytes = std::min(bytes, headroom_bytes(folder, files).value_or(bytes));
    }
  }
  return bytes;
}

uint64_t total_memory_bytes(const fs::path& root) {
  const std::optional<uint64_t> kib = read_field(root / "proc/meminfo", "MemTotal:");
  uint64_t bytes = kib ? *kib << 10 : installed_memory_bytes();
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryLimits) {
      bytes = std::min(bytes, limit_bytes(folder, files).value_or(bytes));
    }
  }
  return bytes;
}

std::optional<uint64_t> windows_free_bytes(const fs::path& root) {
  const Words release = read_lines(root / "proc/sys/kernel/osrelease");
  if (release.empty() || release[0].find("WSL2") == std::string::npos) return std::nullopt;
  std::error_code error;
  const fs::space_info space = fs::space(root / "mnt/c", error);
  return error ? std::nullopt : std::optional(space.available);
}

std::string machine_identity() {
  const Words boot = read_lines("/proc/sys/kernel/random/boot_id");
  return boot.empty() ? std::to_string(gethostid()) : boot[0];
}

uint64_t installed_memory_bytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

std::vector<unsigned> usable_nodes(const fs::path& root) {
  const std::vector<unsigned> cpus = affinity_cpus();
  std::vector<unsigned> nodes;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(root / "sys/devices/system/node", error)) {
    const std::string name = entry.path().filename();
    const auto has = [&](unsigned cpu) {
      return fs::exists(entry.path() / ("cpu" + std::to_string(cpu)), error);
    };
    unsigned node = 0;
    if (name.starts_with("node") && absl::SimpleAtoi(name.substr(4), &node) &&
        std::ranges::any_of(cpus, has)) {
      nodes.push_back(node);
    }
  }
  std::ranges::sort(nodes);
  return nodes;
}

// A forked child would read its parent's figure, but has no store to ask on behalf of.
uint64_t resident_bytes() {
  static const int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  std::array<char, 128> line{};
  if (pread(statm, line.data(), line.size() - 1, 0) <= 0) return 0;
  return number_at(split_words(line.data()), 1).value_or(0) * sysconf(_SC_PAGESIZE);
}

uint64_t peak_resident_bytes() {
  for (const std::string& line : read_lines("/proc/self/status")) {
    if (line.starts_with("VmHWM:")) return std::stoull(line.substr(6)) << 10;
  }
  return 0;
}

}  // namespace spillway
