#include "io/nameless_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <string>

namespace spillway::io {
namespace {

namespace fs = std::filesystem;

// Each machine and user has one, since not every mount shows locks to other machines.
fs::path hidden_folder_in(const fs::path& folder) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  return folder / (".spillway-" + std::string(host.data()) + "-" + std::to_string(geteuid()));
}

// A file is locked before it gets its first byte.
void remove_abandoned(const fs::path& hidden) {
  std::error_code error;
  for (fs::directory_iterator it(hidden, error), end; !error && it != end; it.increment(error)) {
    const UniqueFd fd(open(it->path().c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
    if (fd.valid() && lseek(fd.get(), 0, SEEK_END) > 0 && flock(fd.get(), LOCK_EX | LOCK_NB) == 0)
      unlink(it->path().c_str());
  }
}

UniqueFd make_locked_file(const fs::path& hidden, std::string& name) {
  UniqueFd fd;
  // Another process may remove the folder as it ends.
  do {
    if (mkdir(hidden.c_str(), 0700) != 0 && errno != EEXIST) return fd;
    name = hidden / "XXXXXX";
    fd = UniqueFd(mkostemp(name.data(), O_CLOEXEC));
  } while (!fd.valid() && errno == ENOENT && access(hidden.c_str(), F_OK) != 0 &&
           !fs::is_symlink(hidden));
  if (fd.valid()) flock(fd.get(), LOCK_EX);
  return fd;
}

}  // namespace

NamelessFile NamelessFile::create(const fs::path& folder, int& error) {
  NamelessFile file;
  file.fd_ = UniqueFd(open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  error = file.fd_.valid() ? 0 : errno;
  if (error != EOPNOTSUPP && error != EISDIR && error != EINVAL) return file;

  file.hidden_folder_ = hidden_folder_in(folder);
  if (std::error_code ignored; !fs::is_symlink(file.hidden_folder_, ignored))
    remove_abandoned(file.hidden_folder_);
  std::string name;
  file.fd_ = make_locked_file(file.hidden_folder_, name);
  if (file.fd_.valid() && (unlink(name.c_str()) != 0 || ftruncate(file.fd(), 0) != 0)) {
    file.fd_ = make_locked_file(file.hidden_folder_, name);
    file.name_ = name;
  }
  error = file.fd_.valid() ? 0 : errno;
  rmdir(file.hidden_folder_.c_str());
  return file;
}

NamelessFile::~NamelessFile() {
  if (!fd_.valid() || hidden_folder_.empty()) return;
  fd_ = {};
  if (!name_.empty()) unlink(name_.c_str());
  rmdir(hidden_folder_.c_str());
}

}  // namespace spillway::io
