#include "spillway/source_file.h"

#include <absl/strings/str_cat.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <thread>
#include <tuple>

#include "core/mutex.h"
#include "core/paths.h"
#include "core/status.h"
#include "io/backends.h"
#include "io/file_watch.h"
#include "io/transfer.h"
#include "io/unaligned_read.h"
#include "io/unique_fd.h"

namespace spillway {

// What a file system says of a file. Every change of any kind moves `changed`.
struct FileStamp {
  std::chrono::nanoseconds modified{};
  std::chrono::nanoseconds changed{};
  uint64_t bytes = 0;
  std::pair<dev_t, ino_t> identity;
  // Its links, its mode, its owners and its path.
  std::tuple<nlink_t, mode_t, uid_t, gid_t, std::filesystem::path> standing;
};

namespace {

std::string path_of_descriptor(int fd) { return absl::StrCat("/proc/self/fd/", fd); }

absl::StatusOr<FileStamp> stamp_of(int fd) {
  struct stat found{};
  if (fstat(fd, &found) != 0) return absl::ErrnoToStatus(errno, "fstat");
  const auto time_of = [](const timespec& time) {
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  };
  std::error_code ignored;
  return FileStamp{time_of(found.st_mtim),
                   time_of(found.st_ctim),
                   static_cast<uint64_t>(found.st_size),
                   {found.st_dev, found.st_ino},
                   {found.st_nlink, found.st_mode, found.st_uid, found.st_gid,
                    std::filesystem::read_symlink(path_of_descriptor(fd), ignored)}};
}

// A file's times advance in ticks, so a write within the tick of the last one would not show.
void await_next_tick(std::chrono::nanoseconds changed) {
  using std::chrono::milliseconds;
  const bool is_coarse = (changed % std::chrono::seconds(1)).count() == 0;
  const milliseconds tick(is_coarse ? 2000 : 20);
  const auto age = std::chrono::system_clock::now().time_since_epoch() - changed;
  if (age > -tick && age < tick) std::this_thread::sleep_for(tick - age);
}

// A loader may open a file once for each of its tensors, and they then share a descriptor.
struct OpenFiles {
  using Key = std::tuple<std::pair<dev_t, ino_t>, std::chrono::nanoseconds, std::filesystem::path>;

  Mutex mutex;
  std::map<Key, std::weak_ptr<const SourceFile>> by_key ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since another thread may be loading as the process ends.
OpenFiles& open_files() {
  static auto* const instance = new OpenFiles;
  return *instance;
}

}  // namespace

struct SourceFile::Impl {
  std::filesystem::path path;
  io::UniqueFd fd;
  bool is_direct = false;
  FileStamp first;
  std::optional<io::FileWatch> watch;

  Mutex mutex{LockLevel::kSourceFile};
  FileStamp accepted ABSL_GUARDED_BY(mutex);
};

SourceFile::SourceFile(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
SourceFile::~SourceFile() = default;

const std::filesystem::path& SourceFile::path() const { return impl_->path; }
uint64_t SourceFile::bytes() const { return impl_->first.bytes; }
int SourceFile::fd() const { return impl_->fd.get(); }
bool SourceFile::is_direct() const { return impl_->is_direct; }

absl::StatusOr<std::shared_ptr<const SourceFile>> SourceFile::open(
    const std::filesystem::path& path) {
  const io::UniqueFd fd(::open(expand_home(path).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, "cannot open " + path.string());
  return reopen(fd.get(), path);
}

absl::StatusOr<std::shared_ptr<const SourceFile>> SourceFile::reopen(int fd,
                                                                     std::filesystem::path path) {
  auto impl = std::make_unique<Impl>();
  SPILLWAY_ASSIGN_OR_RETURN(impl->first, stamp_of(fd));
  if (!S_ISREG(std::get<1>(impl->first.standing)))
    return absl::InvalidArgumentError(path.string() + " is not a regular file");
  OpenFiles& known = open_files();
  const OpenFiles::Key key(impl->first.identity, impl->first.changed, path);
  {
    const UnwindableLock lock(known.mutex);
    std::erase_if(known.by_key, [](const auto& entry) { return entry.second.expired(); });
    if (auto same = known.by_key[key].lock()) return same;
  }
  impl->fd = io::UniqueFd(::open(path_of_descriptor(fd).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  // Some file systems take the flag, and refuse the reads.
  alignas(io::kAlignment) std::array<std::byte, io::kAlignment> block;
  impl->is_direct = impl->fd.valid() && pread(impl->fd.get(), block.data(), block.size(), 0) >= 0;
  if (!impl->is_direct) {
    impl->fd = io::UniqueFd(::open(path_of_descriptor(fd).c_str(), O_RDONLY | O_CLOEXEC));
    if (!impl->fd.valid()) return absl::ErrnoToStatus(errno, "cannot open " + path.string());
    io::stop_read_ahead({impl->fd.get()});
  }
  impl->watch.emplace(path_of_descriptor(fd).c_str());
  await_next_tick(impl->first.changed);
  impl->path = std::move(path);
  {
    const MutexLock lock(impl->mutex);
    impl->accepted = impl->first;
  }
  std::shared_ptr<const SourceFile> file(new SourceFile(std::move(impl)));
  const UnwindableLock lock(known.mutex);
  known.by_key[key] = file;
  return file;
}

bool SourceFile::is_in_use(const std::filesystem::path& path) {
  struct stat found{};
  if (stat(path.c_str(), &found) != 0) return false;
  OpenFiles& known = open_files();
  const UnwindableLock lock(known.mutex);
  return std::ranges::any_of(known.by_key, [&](const auto& entry) {
    return std::get<0>(entry.first) == std::pair(found.st_dev, found.st_ino) &&
           !entry.second.expired();
  });
}

// A writer can put the time of modification back, and not the time of change. So a new time of
// change counts as a write, unless something else has happened that explains it and no write was
// seen. The watch sees nothing of what other machines do, and the file's standing shows some of it.
absl::Status SourceFile::check_unchanged() const {
  const MutexLock lock(impl_->mutex);
  SPILLWAY_ASSIGN_OR_RETURN(const FileStamp now, stamp_of(fd()));
  FileStamp& accepted = impl_->accepted;
  const bool has_new_standing = now.standing != accepted.standing;
  const auto is_explained = [&] {
    const auto [writes, others] = impl_->watch->counts();
    return writes == 0 && (others > 0 || has_new_standing);
  };
  if (now.modified != accepted.modified || now.bytes != accepted.bytes ||
      (now.changed != accepted.changed && !is_explained())) {
    return absl::DataLossError(
        "the file has been changed since its weights were loaded, and they are still read from it; "
        "load them again, and next time write a new file and rename it");
  }
  if (now.changed != accepted.changed) accepted = now;
  return absl::OkStatus();
}

bool SourceFile::is_untouched() const {
  const absl::StatusOr<FileStamp> now = stamp_of(fd());
  return now.ok() && now->changed == impl_->first.changed && now->modified == impl_->first.modified;
}

absl::Status SourceFile::read(uint64_t offset_bytes, std::span<std::byte> out) const {
  io::BlockBuffers blocks(1);
  absl::Status status;
  for (uint64_t done = 0; done < out.size() && status.ok(); done += io::kMostUnalignedBytes) {
    const io::UnalignedRead part(*this, offset_bytes + done,
                                 std::min(out.size() - done, io::kMostUnalignedBytes), blocks[0]);
    status = io::run_blocking(io::Transfer(part.request, {}));
    if (status.ok()) std::ranges::copy(part.result, &out[done]);
  }
  absl::Status unchanged = check_unchanged();
  unchanged.Update(status);
  return annotate(unchanged, "cannot read " + path().string());
}

}  // namespace spillway
