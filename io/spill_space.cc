#include "io/spill_space.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <limits>

#include "core/notice.h"
#include "core/paths.h"
#include "core/sizes.h"
#include "core/status.h"

namespace spillway::io {
namespace {

constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();

uint64_t saturating_product(uint64_t a, uint64_t b) {
  return a > kUnlimited / b ? kUnlimited : a * b;
}

absl::Status over_budget(uint64_t bytes, uint64_t budget_bytes) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("spilling needs %s and the disk budget is %s; set disk_budget to %s or more",
                      format_bytes(bytes), format_bytes(budget_bytes), format_at_least(bytes)));
}

// A drive is known by the first file on it.
size_t drive_of(const std::vector<SpillFile>& files, size_t file) {
  return std::ranges::find(files, files[file].device(), &SpillFile::device) - files.begin();
}

// Each drive's speed, shared among its files. Equal weights where that cannot be measured.
std::vector<double> measure_weights(std::vector<SpillFile>& files, uint64_t limit_bytes) {
  std::vector<double> equal(files.size(), 1);
  const auto sharers = [&](size_t file) {
    return std::ranges::count(files, files[file].device(), &SpillFile::device);
  };
  if (sharers(0) == std::ssize(files)) return equal;

  std::vector<double> weights(files.size());
  for (size_t file = 0; file < files.size(); ++file) {
    const size_t drive = drive_of(files, file);
    weights[file] =
        drive == file ? files[file].measure_speed(limit_bytes) / static_cast<double>(sharers(file))
                      : weights[drive];
    if (weights[file] == 0) return equal;
  }
  return weights;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SpillSpace>> SpillSpace::open(
    std::vector<std::filesystem::path> folders, uint64_t slot_bytes,
    std::optional<uint64_t> budget_bytes) {
  if (slot_bytes == 0 || slot_bytes % kAlignment != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a spill slot of %d bytes is not a positive multiple of %d", slot_bytes, kAlignment));
  }
  if (folders.empty()) folders.push_back(default_spill_folder());
  std::vector<SpillFile> files;
  for (const std::filesystem::path& folder : folders) {
    SPILLWAY_ASSIGN_OR_RETURN(SpillFile file, SpillFile::create(expand_home(folder)));
    files.push_back(std::move(file));
  }
  return std::unique_ptr<SpillSpace>(new SpillSpace(std::move(files), slot_bytes, budget_bytes));
}

SpillSpace::SpillSpace(std::vector<SpillFile> files, uint64_t slot_bytes,
                       std::optional<uint64_t> budget_bytes)
    : files_(std::move(files)),
      slot_bytes_(slot_bytes),
      budget_bytes_(budget_bytes),
      stripes_(measure_weights(files_, budget_bytes.value_or(kUnlimited))) {}

absl::Status SpillSpace::reserve(uint64_t slots, RunSlowCall run) {
  const uint64_t reserved = reserved_slots();
  if (slots <= reserved) return absl::OkStatus();

  const uint64_t budget_slots = budget_bytes_ ? *budget_bytes_ / slot_bytes_ : kUnlimited;
  if (slots > budget_slots)
    return over_budget(saturating_product(slots, slot_bytes_), *budget_bytes_);

  // Growing a file waits for its direct I/O in flight, so it should happen seldom.
  const uint64_t step = std::min(reserved / 8, Bytes::gib(1).count() / slot_bytes_);
  const uint64_t ahead = std::min(reserved + step, budget_slots);
  if (ahead > slots && grow_to(ahead, run).ok()) return absl::OkStatus();
  return grow_to(slots, run);
}

absl::Status SpillSpace::set_budget(std::optional<uint64_t> budget_bytes, uint64_t needed_slots,
                                    RunSlowCall run) {
  const uint64_t slots = budget_bytes.value_or(kUnlimited) / slot_bytes_;
  const uint64_t least = std::max(needed_slots, stripes_.slots_taken());
  if (slots < std::min(least, reserved_slots()))
    return over_budget(least * slot_bytes_, *budget_bytes);
  shrink_to(slots, /*thoroughly=*/true, run);
  budget_bytes_ = budget_bytes;
  return absl::OkStatus();
}

void SpillSpace::shrink_to(uint64_t slots, bool thoroughly, RunSlowCall run) {
  const uint64_t spare =
      thoroughly ? reserved_slots() - stripes_.slots_taken() : stripes_.slots_never_taken();
  const uint64_t count = std::min(spare, minus_or_zero(reserved_slots(), slots));
  if (count == 0) return;
  most_slots_ = most_reserved_slots();
  const std::vector<Slot> holes = stripes_.give_up(count);
  for (size_t file = 0; file < files_.size(); ++file) {
    const uint64_t bytes = stripes_.slots_in(file) * slot_bytes_;
    run([&] { files_[file].shrink_to(bytes); });
  }
  run([&] {
    absl::Status status;
    for (const auto& [file, index] : holes)
      status.Update(files_[file].punch_hole(index * slot_bytes_, slot_bytes_));
    if (!status.ok()) notice(std::string(status.message()));
  });
}

// The Windows drive is a guess, which a budget overrules.
uint64_t SpillSpace::free_bytes_of(size_t file) const {
  const uint64_t own = files_[file].free_bytes();
  return budget_bytes_ > 0U ? own : std::min(own, files_[file].windows_bytes().value_or(own));
}

uint64_t SpillSpace::free_bytes() const {
  uint64_t bytes = 0;
  for (size_t file = 0; file < files_.size(); ++file) {
    if (drive_of(files_, file) == file) bytes += std::min(free_bytes_of(file), kUnlimited - bytes);
  }
  return bytes;
}

absl::StatusOr<FileRef> SpillSpace::move_to(const std::filesystem::path& folder, uint64_t slots,
                                            RunSlowCall run) {
  absl::StatusOr<std::unique_ptr<SpillSpace>> opened;
  run([&] { opened = open({folder}, slot_bytes_, budget_bytes_); });
  SPILLWAY_ASSIGN_OR_RETURN(const auto other, std::move(opened));
  SPILLWAY_RETURN_IF_ERROR(other->reserve(slots, run));
  std::ranges::move(files_, std::back_inserter(retired_));
  files_ = std::move(other->files_);
  most_slots_ = most_reserved_slots();
  stripes_ = other->stripes_;
  return files_[0].ref();
}

Slot SpillSpace::take() {
  Slot slot = stripes_.take();
  slot.file += retired_.size();
  return slot;
}

void SpillSpace::give_back(Slot slot) {
  if (is_retired(slot.file)) return;
  slot.file -= retired_.size();
  stripes_.give_back(slot);
}

const std::filesystem::path& SpillSpace::folder(size_t file) const {
  return (file < retired_.size() ? retired_[file] : files_[file - retired_.size()]).folder();
}

absl::Status SpillSpace::grow_to(uint64_t slots, RunSlowCall run) {
  // A quota or another writer can refuse space that looked free. The plan is then made again
  // without that file.
  std::vector<absl::Status> refusals(files_.size());
  while (const auto plan = stripes_.plan(slots, find_room(refusals))) {
    size_t grown = 0;
    for (; grown < files_.size(); ++grown) {
      absl::Status status;
      run([&] { status = files_[grown].grow_to((*plan)[grown] * slot_bytes_); });
      if (!status.ok()) {
        refusals[grown] = std::move(status);
        break;
      }
    }
    if (grown == files_.size()) {
      stripes_.adopt(*plan);
      return absl::OkStatus();
    }
    for (size_t file = 0; file < grown; ++file) {
      const uint64_t bytes = stripes_.slots_in(file) * slot_bytes_;
      run([&] { files_[file].shrink_to(bytes); });
    }
  }
  return no_room_error(slots, refusals);
}

Room SpillSpace::find_room(const std::vector<absl::Status>& refusals) const {
  const uint64_t largest_file_slots = std::min<uint64_t>(file_size_limit_bytes() / slot_bytes_,
                                                         std::numeric_limits<uint32_t>::max());
  Room room;
  for (size_t file = 0; file < files_.size(); ++file) {
    const uint64_t held = stripes_.slots_in(file);
    const bool can_grow = refusals[file].ok() && held < largest_file_slots;
    room.files.push_back({can_grow ? largest_file_slots - held : 0, drive_of(files_, file)});
    room.drive_slots.push_back(free_bytes_of(file) / slot_bytes_);
  }
  return room;
}

absl::Status SpillSpace::no_room_error(uint64_t slots,
                                       const std::vector<absl::Status>& refusals) const {
  const uint64_t more_bytes = saturating_product(slots - reserved_slots(), slot_bytes_);
  const uint64_t limit_bytes = file_size_limit_bytes();
  bool limited = false;
  std::vector<std::string> causes;
  for (size_t file = 0; file < files_.size(); ++file) {
    const uint64_t free_bytes = free_bytes_of(file);
    std::string cause = "has " + format_bytes(free_bytes) + " free";
    if (free_bytes < files_[file].free_bytes())
      cause += " on the Windows drive C: (set disk_budget if WSL keeps its files on another)";
    if (!refusals[file].ok()) {
      cause = "refused it (" + std::string(refusals[file].message()) + ")";
    } else if (limit_bytes < stripes_.slots_in(file) * slot_bytes_ + free_bytes) {
      cause += ", but this process may write no file over " + format_bytes(limit_bytes);
      limited = true;
    }
    causes.push_back("spill folder '" + files_[file].folder().string() + "' " + cause);
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("%sspilling needs %s more and %s; %s, or add a folder on another drive "
                      "to spill_dirs",
                      limited ? "" : "the disk is too full: ", format_bytes(more_bytes),
                      absl::StrJoin(causes, ", and "),
                      limited ? "raise that limit (ulimit -f)" : "free some space there"));
}

std::vector<FileRef> SpillSpace::files() const {
  std::vector<FileRef> refs;
  for (const auto* files : {&retired_, &files_}) {
    std::ranges::transform(*files, std::back_inserter(refs), &SpillFile::ref);
  }
  return refs;
}

}  // namespace spillway::io
