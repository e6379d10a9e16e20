// spillway doctor

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include <fstream>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/spill_file.h"
#include "optim/adam.h"
#include "tier/host/arena.h"

namespace spillway::cli {
namespace {

namespace fs = std::filesystem;

struct Check {
  enum class Verdict { kOk, kWarning, kError };

  std::string name;
  std::string finding;
  std::string remedy;  // empty if all is well
  Verdict verdict = remedy.empty() ? Verdict::kOk : Verdict::kWarning;
};

std::string first_line(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

Check check_io_uring() {
  const absl::Status status = io::make_queue({IoBackend::kIoUring}).status();
  if (status.ok()) return {"io_uring", "available"};
  const std::string message(status.message());
  return {
      "io_uring", message.substr(0, message.find(';')) + ", so threads do the I/O",
      "use Linux 5.6 or later with the sysctl kernel.io_uring_disabled=0; in a container, allow "
      "the io_uring calls in its seccomp profile"};
}

Check check_locked_memory(Bytes budget) {
  const auto arena = tier::Arena::create(round_up(budget.count(), kHugePageBytes));
  if (!arena.ok())
    return {"locked memory", std::string(arena.status().message()), "lower host_budget",
            Check::Verdict::kError};
  if ((*arena)->pinned_bytes() >= budget.count())
    return {"locked memory", "enough for a host budget of " + to_string(budget)};
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return {"locked memory",
          "the limit is " + format_bytes(limit.rlim_cur) + ", so the rest of a host budget of " +
              to_string(budget) + " may be swapped out, and its I/O takes more CPU",
          "ulimit -l unlimited, or memlock in /etc/security/limits.conf; with Docker, --ulimit "
          "memlock=-1"};
}

Check check_huge_pages(const fs::path& root) {
  const std::string file = "sys/kernel/mm/transparent_hugepage/enabled";
  const std::string mode = first_line(root / file);
  if (absl::StrContains(mode, "[always]") || absl::StrContains(mode, "[madvise]"))
    return {"huge pages", "available"};
  return {"huge pages", "off, which can halve the speed of direct I/O",
          mode.empty() ? "use a kernel with transparent huge pages"
                       : "as root: echo madvise > /" + file};
}

Check check_memory(const Config& config, const fs::path& root) {
  const uint64_t total = total_memory_bytes(root);
  const uint64_t available = available_memory_bytes(root);
  const bool limited = total < installed_memory_bytes() / 100 * 99;
  const Bytes wanted = config.host_limit.value_or(config.host_budget.value_or(Bytes()));
  return {"memory",
          absl::StrFormat("%s available of %s, %s", format_bytes(available), format_bytes(total),
                          limited ? "which is the cgroup's limit" : "with no cgroup limit"),
          wanted.count() <= available ? ""
                                      : "lower the host's budget or limit from " +
                                            to_string(wanted) + ", or free more memory"};
}

Check check_cpus(const fs::path& root) {
  const int cpus = available_cpus(root);
  return {"CPUs", absl::StrFormat("%d within the cgroup's quota and the affinity mask", cpus),
          cpus > 1 ? "" : "give the process a second CPU, so that Adam and I/O can overlap"};
}

Check check_simd() {
  const std::string target = optim::simd_target();
  const bool narrow = target.starts_with("SS") || target == "EMU128" || target == "SCALAR";
  return {
      "SIMD", "Adam runs on " + target,
      narrow
          ? "use a CPU with AVX2 or later; in a virtual machine, pass the host's CPU model through"
          : ""};
}

Check check_gpu() {
  const auto device = tier::open_device(0);
  const absl::StatusOr<tier::DeviceMemory> card =
      device.ok() ? (*device)->memory() : device.status();
  if (card.ok()) {
    return {"GPU",
            absl::StrFormat("%s, with %s free of %s", (*device)->name(),
                            format_bytes(card->free_bytes), format_bytes(card->total_bytes))};
  }
  return {
      "GPU", std::string(card.status().message()),
      "nothing, to train on the CPU; otherwise check nvidia-smi, and build against a CUDA build "
      "of torch or with the CUDA Toolkit 12 or later",
      absl::IsUnavailable(card.status()) ? Check::Verdict::kOk : Check::Verdict::kError};
}

std::string file_system_of(const std::string& device, const fs::path& root) {
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // id parent device subtree mount-point options [tags...] - type source type-options
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (fields.end() - dash > 1 && fields.size() > 2 && fields[2] == device) return dash[1];
  }
  return "an unknown file system";
}

Check check_drive(const std::string& name, const io::SpillFile& file, const fs::path& root) {
  const std::string device = absl::StrFormat("%d:%d", major(file.device()), minor(file.device()));
  const std::string type = file_system_of(device, root);
  const std::string elsewhere = "set spill_dirs to a folder on a local NVMe drive";
  if (io::is_in_ram(file.folder()))
    return {name, "in RAM, so spilling frees no memory", elsewhere, Check::Verdict::kError};
  for (const char* remote : {"nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "9p", "afs",
                             "virtiofs", "fuse."}) {
    if (type.starts_with(remote))
      return {name, "a network or FUSE mount (" + type + ")", elsewhere};
  }
  const std::string finding = type + ", with " + format_bytes(file.free_bytes()) + " free";
  // A partition has its drive's queue.
  const fs::path block = root / "sys/dev/block" / device;
  if (first_line(block / "queue/rotational") != "1" &&
      first_line(block / "../queue/rotational") != "1")
    return {name, finding};
  return {name, finding + ", on a spinning disk or a virtual one that says so",
          "measure it with spillway bench; if it is slow, " + elsewhere};
}

void check_folder(const fs::path& folder, const fs::path& root, std::vector<Check>& checks) {
  const std::string name = "folder " + folder.string();
  const absl::StatusOr<io::SpillFile> file = io::SpillFile::create(folder);
  if (!file.ok()) {
    const std::string message(file.status().message());
    const size_t split = std::min(message.rfind("; "), message.size() - 2);
    checks.push_back(
        {name, message.substr(0, split), message.substr(split + 2), Check::Verdict::kError});
    return;
  }
  checks.push_back(check_drive(name, *file, root));
  checks.push_back(file->ref().direct
                       ? Check{"O_DIRECT", "works in " + folder.string()}
                       : Check{"O_DIRECT",
                               "refused in " + folder.string() + ", so I/O is buffered and slower",
                               "use a folder on ext4 or XFS"});
}

}  // namespace

absl::StatusOr<Result> doctor(const Config& config, const fs::path& root) {
  std::vector<Check> checks = {check_io_uring(),
                               check_locked_memory(config.host_budget.value_or(Bytes::gib(1))),
                               check_huge_pages(root),
                               check_memory(config, root),
                               check_cpus(root),
                               check_simd(),
                               check_gpu()};
  for (const fs::path& folder : config.spill_dirs) check_folder(folder, root, checks);
  if (config.spill_dirs.empty()) check_folder(io::default_spill_folder(), root, checks);

  Result result;
  for (const auto& [name, finding, remedy, verdict] : checks) {
    const char* const word = std::array{"ok", "warning", "error"}[static_cast<size_t>(verdict)];
    absl::StrAppendFormat(&result.text, "%-8s %s: %s\n", word, name, finding);
    if (!remedy.empty()) result.text += "         Remedy: " + remedy + "\n";
    result.json["checks"].push_back(
        {{"name", name}, {"verdict", word}, {"finding", finding}, {"remedy", remedy}});
    result.passed &= verdict != Check::Verdict::kError;
  }
  return result;
}

}  // namespace spillway::cli
