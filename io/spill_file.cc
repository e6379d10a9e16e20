#include "io/spill_file.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>

#include "core/machine.h"
#include "core/notice.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/stopwatch.h"
#include "io/file_stream.h"
#include "io/transfer.h"

namespace spillway::io {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kProbeBytes = 2 * kAlignment;

// Some drives and file systems shortcut zeros and repeats.
void fill_with_noise(std::span<std::byte> bytes) {
  uint64_t state = 1;
  for (std::byte& byte : bytes) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    byte = static_cast<std::byte>(state >> 56);
  }
}

std::string about(const fs::path& folder, const std::string& rest) {
  return "spill folder '" + folder.string() + "' " + rest;
}

absl::Status full_error(const fs::path& folder, const std::string& cause) {
  return absl::ResourceExhaustedError(
      about(folder,
            "is full (" + cause + "); free some space there, or set spill_dirs to another drive"));
}

absl::Status open_error(const fs::path& folder, int error) {
  const std::string cause = std::generic_category().message(error);
  switch (error) {
    case ENOENT:
      return absl::NotFoundError(
          about(folder, "does not exist; create it, or set spill_dirs to an existing folder"));
    case ENOTDIR:
      return absl::InvalidArgumentError(
          about(folder, "is not a folder; set spill_dirs to an existing folder"));
    case EROFS:
    case EACCES:
    case EPERM:
      return absl::PermissionDeniedError(
          about(folder, "is read-only for this user (" + cause +
                            "); make it writable, or set spill_dirs to a folder that is"));
    case ENOSPC:
    case EDQUOT:
      return full_error(folder, cause);
    default:
      return {
          absl::ErrnoToStatusCode(error),
          about(folder, "cannot hold a file (" + cause + "); set spill_dirs to another folder")};
  }
}

// Btrfs would copy on each write, beyond the space that is reserved. It takes that flag only from
// a file that has none about compression. Other file systems refuse it.
void write_in_place(int fd) {
  int flags = 0;
  if (ioctl(fd, FS_IOC_GETFLAGS, &flags) != 0) return;
  flags &= ~(FS_COMPR_FL | FS_NOCOMP_FL);
  ioctl(fd, FS_IOC_SETFLAGS, &flags);
  flags |= FS_NOCOW_FL;
  ioctl(fd, FS_IOC_SETFLAGS, &flags);
}

// A page that has reached a drive can leave memory, and one of tmpfs cannot.
bool keeps_synced_pages(const fs::path& folder) {
  int error = 0;
  const NamelessFile file = NamelessFile::create(folder, error);
  AlignedBuffer page(kAlignment);
  if (error != 0 || file_size_limit_bytes() < kAlignment ||
      !run_blocking({file.fd()}, Op::kWrite, 0, page.bytes()).ok() || fdatasync(file.fd()) != 0) {
    return false;
  }
  posix_fadvise(file.fd(), 0, 0, POSIX_FADV_DONTNEED);
  void* const mapped = mmap(nullptr, kAlignment, PROT_READ, MAP_SHARED, file.fd(), 0);
  if (mapped == MAP_FAILED) return false;
  unsigned char resident = 0;
  mincore(mapped, 1, &resident);
  munmap(mapped, kAlignment);
  // Such pages also stay under an overlay that never syncs, but only tmpfs cannot map its blocks.
  fiemap blocks{.fm_length = kAlignment};
  return (resident & 1) != 0 && ioctl(file.fd(), FS_IOC_FIEMAP, &blocks) != 0;
}

}  // namespace

bool is_in_ram(const fs::path& folder) {
  struct statfs info{};
  if (statfs(folder.c_str(), &info) != 0) return false;
  // An overlay does not say what its upper layer is.
  if (info.f_type == OVERLAYFS_SUPER_MAGIC) return keeps_synced_pages(folder);
  return info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC;
}

fs::path default_spill_folder() {
  const char* from_environment = std::getenv("TMPDIR");
  const bool is_set = from_environment != nullptr && *from_environment != '\0';
  const char* first_choice = is_set ? from_environment : "/tmp";
  const char* second_choice = "/var/tmp";
  const bool second_is_better =
      is_in_ram(first_choice) && !is_in_ram(second_choice) && access(second_choice, W_OK) == 0;
  return second_is_better ? second_choice : first_choice;
}

uint64_t file_size_limit_bytes() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

SpillFile::SpillFile(fs::path folder, NamelessFile file)
    : folder_(std::move(folder)), file_(std::move(file)) {
  struct stat info{};
  if (fstat(file_.fd(), &info) == 0) device_ = info.st_dev;
}

absl::StatusOr<SpillFile> SpillFile::create(const fs::path& folder) {
  int error = 0;
  NamelessFile opened = NamelessFile::create(folder, error);
  if (error != 0) return open_error(folder, error);
  write_in_place(opened.fd());
  SpillFile file(folder, std::move(opened));
  SPILLWAY_RETURN_IF_ERROR(file.probe());
  file.shrink_to(0);
  return file;
}

absl::Status SpillFile::probe() {
  if (const uint64_t limit = file_size_limit_bytes(); limit < kProbeBytes) {
    return absl::ResourceExhaustedError(
        about(folder_, "cannot be used, as this process may write no file over " +
                           format_bytes(limit) + "; raise that limit (ulimit -f)"));
  }
  if (const absl::Status plain = write_and_read_back(0); !plain.ok()) {
    const std::string cause(plain.message());
    if (absl::IsResourceExhausted(plain)) return full_error(folder_, cause);
    return {plain.code(),
            about(folder_, "failed a test (" + cause + "); set spill_dirs to another drive")};
  }

  // Some file systems take the flag and then fail the write. The odd block shows that no
  // alignment above kAlignment is needed.
  absl::Status direct = set_direct(true);
  if (direct.ok()) direct = write_and_read_back(kAlignment);
  if (!direct.ok()) SPILLWAY_RETURN_IF_ERROR(set_direct(false));

  if (is_in_ram(folder_)) {
    notice(about(folder_,
                 "is in RAM, so spilling to it frees no memory; set spill_dirs to a "
                 "folder on a drive"));
  } else if (!direct.ok()) {
    notice(about(folder_, "does not take direct I/O (" + std::string(direct.message()) +
                              "); using buffered I/O, which is slower"));
  }
  return absl::OkStatus();
}

absl::Status SpillFile::set_direct(bool direct) {
  if (direct != direct_ && fcntl(file_.fd(), F_SETFL, direct ? O_DIRECT : 0) != 0) {
    return absl::ErrnoToStatus(errno, "setting O_DIRECT");
  }
  direct_ = direct;
  return absl::OkStatus();
}

absl::Status SpillFile::write_and_read_back(uint64_t offset_bytes) const {
  AlignedBuffer written(kAlignment);
  AlignedBuffer read(kAlignment);
  fill_with_noise(written.bytes());
  SPILLWAY_RETURN_IF_ERROR(run_blocking(ref(), Op::kWrite, offset_bytes, written.bytes()));
  SPILLWAY_RETURN_IF_ERROR(run_blocking(ref(), Op::kRead, offset_bytes, read.bytes()));
  if (std::ranges::equal(written.bytes(), read.bytes())) return absl::OkStatus();
  return absl::DataLossError("a block read back differently from how it was written");
}

absl::Status SpillFile::grow_to(uint64_t bytes) {
  if (bytes <= size_bytes_) return absl::OkStatus();
  absl::Status status = allocate_to(bytes);
  if (status.ok()) {
    size_bytes_ = bytes;
  } else {
    shrink_to(size_bytes_);  // A failed allocation keeps the blocks that it did get.
  }
  return status;
}

absl::Status SpillFile::allocate_to(uint64_t bytes) const {
  const auto start = static_cast<off_t>(size_bytes_);
  const auto length = static_cast<off_t>(bytes - size_bytes_);
  if (TEMP_FAILURE_RETRY(fallocate(file_.fd(), 0, start, length)) == 0) return absl::OkStatus();
  if (errno != EOPNOTSUPP && errno != ENOSYS) return absl::ErrnoToStatus(errno, "fallocate");

  AlignedBuffer zeros(std::min(bytes - size_bytes_, Bytes::mib(1).count()));
  for (uint64_t at = size_bytes_; at < bytes; at += zeros.bytes().size()) {
    const auto piece = zeros.bytes().first(std::min<uint64_t>(zeros.bytes().size(), bytes - at));
    SPILLWAY_RETURN_IF_ERROR(run_blocking(ref(), Op::kWrite, at, piece));
  }
  return absl::OkStatus();
}

void SpillFile::shrink_to(uint64_t bytes) {
  if (TEMP_FAILURE_RETRY(ftruncate(file_.fd(), static_cast<off_t>(bytes))) != 0) {
    notice(about(folder_, "would not take space back; it is freed when Spillway stops"));
  }
  size_bytes_ = bytes;
}

absl::Status SpillFile::punch_hole(uint64_t offset_bytes, uint64_t bytes) const {
  if (TEMP_FAILURE_RETRY(fallocate(file_.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                   static_cast<off_t>(offset_bytes), static_cast<off_t>(bytes))) ==
      0)
    return absl::OkStatus();
  return absl::UnavailableError(
      about(folder_, "would not take space back; it is freed when Spillway stops"));
}

uint64_t SpillFile::free_bytes() const {
  struct statvfs info{};
  // Some file systems give no figures. Growing the file is then the only test.
  if (fstatvfs(file_.fd(), &info) != 0 || info.f_blocks == 0) {
    return std::numeric_limits<int64_t>::max();
  }
  // Writing into preallocated blocks still needs some for metadata, and so do other programs.
  const uint64_t margin = std::min<uint64_t>(info.f_blocks / 64 * info.f_frsize, 64 << 20);
  return minus_or_zero(info.f_bavail * info.f_frsize, margin);
}

std::optional<uint64_t> SpillFile::windows_bytes() const {
  struct stat root{};
  if (stat("/", &root) != 0 || root.st_dev != device_) return std::nullopt;
  const std::optional<uint64_t> behind = windows_free_bytes();
  // Blocks that are only allocated take no room there yet.
  return behind ? std::optional(minus_or_zero(*behind, size_bytes_)) : std::nullopt;
}

double SpillFile::measure_speed(uint64_t limit_bytes) {
  constexpr uint64_t kRounds = 4;
  const uint64_t room =
      std::min({Bytes::mib(16).count(), limit_bytes, free_bytes(), file_size_limit_bytes()});
  const uint64_t request_bytes = room / kRounds / kAlignment * kAlignment;
  if (request_bytes == 0 || !grow_to(kRounds * request_bytes).ok()) return 0;

  AlignedBuffer buffer(request_bytes);
  fill_with_noise(buffer.bytes());
  // Other work on the machine only ever adds time, so the fastest round is the truest.
  double best = 0;
  for (uint64_t at = 0; at < size_bytes_; at += request_bytes) {
    const Stopwatch taken;
    if (!run_blocking(ref(), Op::kWrite, at, buffer.bytes()).ok()) break;
    if (!run_blocking(ref(), Op::kRead, at, buffer.bytes()).ok()) break;
    best = std::max(best, 2 * static_cast<double>(request_bytes) / std::max(taken.seconds(), 1e-9));
  }
  shrink_to(0);
  return best;
}

}  // namespace spillway::io
