#include "checkpoint/durable.h"

#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>

#include "core/paths.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/spill_file.h"
#include "io/transfer.h"

namespace spillway::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStaging = ".spillway-partial-";
constexpr std::string_view kAside = ".spillway-previous-";
// In a folder whose successor waits aside.
constexpr std::string_view kReplaced = ".spillway-replaced";

absl::Status failure(const char* verb, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " '", path.string(), "'"));
}

io::UniqueFd open_folder(const fs::path& folder) {
  return io::UniqueFd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

bool is_there(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

fs::path aside(const fs::path& target) {
  return target.parent_path() / (std::string(kAside) + target.filename().string());
}

void remove_folder_of_files(const fs::path& folder) {
  for (const std::string& name : names_in(folder)) unlink((folder / name).c_str());
  rmdir(folder.c_str());
}

absl::Status make_folders(const fs::path& folder) {
  if (is_there(folder)) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(make_folders(folder.parent_path()));
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) return failure("make", folder);
  return sync_folder(folder.parent_path());
}

absl::Status move(const fs::path& from, const fs::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : failure("replace", to);
}

// overlayfs cannot rename a folder of a lower layer. So the new one waits aside, the old one is
// marked as replaced, and then it is emptied and removed.
absl::Status replace_by_emptying(const fs::path& staging, const fs::path& target) {
  SPILLWAY_RETURN_IF_ERROR(move(staging, aside(target)));
  SPILLWAY_RETURN_IF_ERROR(sync_folder(target.parent_path()));
  if (mkdir((target / kReplaced).c_str(), 0777) != 0) return failure("replace", target);
  SPILLWAY_RETURN_IF_ERROR(sync_folder(target));
  return finish_replacing(target);
}

// Beside the folder, since NFS shows other machines only the locks on files open for writing.
fs::path lock_of(fs::path staging) { return staging.replace_extension(".lock"); }

void remove_staging(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_symlink(folder, ignored)) remove_folder_of_files(folder);
  unlink(lock_of(folder).c_str());
}

// Its owner holds the lock from before it is made until after it has gone.
void remove_if_abandoned(const fs::path& folder) {
  const io::UniqueFd lock(open(lock_of(folder).c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
  if (lock.valid() ? flock(lock.get(), LOCK_EX | LOCK_NB) == 0 : errno == ENOENT)
    remove_staging(folder);
}

}  // namespace

absl::StatusOr<io::UniqueFd> create_file(const fs::path& path, uint64_t bytes) {
  if (const uint64_t limit = io::file_size_limit_bytes(); bytes > limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat(path.filename().string(), " needs ", format_bytes(bytes),
                     ", and this process may write no file over ", format_bytes(limit),
                     "; raise that limit (ulimit -f)"));
  }
  io::UniqueFd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return failure("make", path);
  // Direct writes that extend a file would run one at a time.
  if (TEMP_FAILURE_RETRY(fallocate(fd.get(), 0, 0, static_cast<off_t>(bytes))) != 0 &&
      (errno == ENOSPC || errno == EDQUOT)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the drive has no room for the ", format_bytes(bytes), " of ",
                     path.filename().string(), "; free some space, or save to another"));
  }
  return fd;
}

absl::Status sync(const io::UniqueFd& fd, const fs::path& path) {
  return fsync(fd.get()) == 0 ? absl::OkStatus() : failure("sync", path);
}

absl::Status sync_folder(const fs::path& folder) {
  const io::UniqueFd fd = open_folder(folder);
  if (!fd.valid()) return failure("open", folder);
  // Some file systems have no such call for folders, as they write their entries through.
  return fsync(fd.get()) == 0 || errno == EINVAL ? absl::OkStatus() : failure("sync", folder);
}

absl::Status write_text_file(const fs::path& path, const std::string& text) {
  SPILLWAY_ASSIGN_OR_RETURN(const io::UniqueFd fd, create_file(path, text.size()));
  std::vector<char> bytes(text.begin(), text.end());
  SPILLWAY_RETURN_IF_ERROR(annotate(
      io::run_blocking({fd.get()}, io::Op::kWrite, 0, std::as_writable_bytes(std::span(bytes))),
      path.filename()));
  return sync(fd, path);
}

absl::StatusOr<std::vector<std::string>> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error) {
    return absl::ErrnoToStatus(error.value(), "folder '" + folder.string() + "' cannot be listed");
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<fs::path> resolve(const fs::path& path) {
  if (path.empty()) return absl::InvalidArgumentError("the path is empty");
  std::error_code error;
  fs::path whole = fs::absolute(expand_home(path), error);
  if (!error) whole = fs::weakly_canonical(whole, error);
  if (error) return absl::ErrnoToStatus(error.value(), "the path cannot be followed");
  return whole.has_filename() ? whole : whole.parent_path();
}

fs::path published_at(const fs::path& target) {
  const bool gone =
      is_there(aside(target)) && (is_there(target / kReplaced) || names_in(target).empty());
  return gone ? aside(target) : target;
}

absl::Status finish_replacing(const fs::path& target) {
  if (published_at(target) == target) return absl::OkStatus();
  if (is_there(target / kReplaced)) {
    for (const std::string& name : names_in(target)) {
      if (name != kReplaced) unlink((target / name).c_str());
    }
    SPILLWAY_RETURN_IF_ERROR(sync_folder(target));
    if (names_in(target).size() == 1) rmdir((target / kReplaced).c_str());
  }
  rmdir(target.c_str());
  SPILLWAY_RETURN_IF_ERROR(move(aside(target), target));
  return sync_folder(target.parent_path());
}

fs::path target_of(const fs::path& folder) {
  const std::string name = folder.filename();
  return name.starts_with(kAside) ? folder.parent_path() / name.substr(kAside.size()) : folder;
}

bool is_mount_point(const fs::path& folder) {
  struct statx info{};
  return statx(AT_FDCWD, folder.c_str(), 0, 0, &info) == 0 &&
         (info.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

bool is_staging(const fs::path& folder) { return folder.filename().string().starts_with(kStaging); }

absl::StatusOr<Staging> Staging::create(const fs::path& parent) {
  SPILLWAY_RETURN_IF_ERROR(make_folders(parent));
  for (const std::string& name : names_in(parent)) {
    if (is_staging(name)) remove_if_abandoned((parent / name).replace_extension());
  }
  for (std::random_device random;;) {
    fs::path path = parent / (std::string(kStaging) + absl::StrCat(random(), random()));
    io::UniqueFd lock(open(lock_of(path).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!lock.valid()) return failure("make a folder in", parent);
    TEMP_FAILURE_RETRY(flock(lock.get(), LOCK_EX));
    if (!is_there(lock_of(path))) continue;  // another process took it for abandoned
    Staging staging(std::move(path), std::move(lock));
    if (mkdir(staging.path().c_str(), 0777) != 0) return failure("make a folder in", parent);
    return staging;
  }
}

Staging::~Staging() {
  if (lock_.valid()) remove_staging(path_);
}

absl::Status Staging::publish_as(const fs::path& target) {
  SPILLWAY_RETURN_IF_ERROR(sync_folder(path_));
  const bool replaces = is_there(target);
  if (!replaces ||
      renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) != 0) {
    if (replaces) {
      remove_folder_of_files(aside(target));
      if (std::rename(target.c_str(), aside(target).c_str()) != 0)
        return errno == EXDEV ? replace_by_emptying(path_, target) : failure("replace", target);
    }
    SPILLWAY_RETURN_IF_ERROR(move(path_, target));
  }
  if (absl::Status synced = sync_folder(target.parent_path()); !synced.ok()) {
    lock_ = {};  // a crash may yet bring the old folder back, so it keeps its files
    return synced;
  }
  remove_folder_of_files(aside(target));
  return absl::OkStatus();
}

absl::StatusOr<bool> Staging::publish_if_free(const fs::path& target) {
  SPILLWAY_RETURN_IF_ERROR(sync_folder(path_));
  if (std::rename(path_.c_str(), target.c_str()) != 0) {
    if (errno == ENOTEMPTY || errno == EEXIST) return false;
    return failure("replace", target);
  }
  SPILLWAY_RETURN_IF_ERROR(sync_folder(target.parent_path()));
  return true;
}

absl::Status Staging::publish_files(const fs::path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) SPILLWAY_RETURN_IF_ERROR(move(path_ / name, folder / name));
  return sync_folder(folder);
}

}  // namespace spillway::checkpoint
