// Makes files and folders appear whole or not at all, even across a crash.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <vector>

#include "io/unique_fd.h"

namespace spillway::checkpoint {

// A new file, with that many bytes allocated where the file system can.
absl::StatusOr<io::UniqueFd> create_file(const std::filesystem::path& path, uint64_t bytes);
// A failure is final: a second try could succeed without the data being there.
absl::Status sync(const io::UniqueFd& fd, const std::filesystem::path& path);
absl::Status sync_folder(const std::filesystem::path& folder);
// Makes a new file and syncs it.
absl::Status write_text_file(const std::filesystem::path& path, const std::string& text);
// Its names, sorted.
absl::StatusOr<std::vector<std::string>> list_folder(const std::filesystem::path& folder);
// The same, or none if it cannot be listed.
inline std::vector<std::string> names_in(const std::filesystem::path& folder) {
  return list_folder(folder).value_or(std::vector<std::string>());
}
// Absolute, with links resolved and no slash at the end.
absl::StatusOr<std::filesystem::path> resolve(const std::filesystem::path& path);
// Where the folder is that was last published as `target`. That is elsewhere only after a crash on
// a file system that cannot exchange two names.
std::filesystem::path published_at(const std::filesystem::path& target);
// Brings it from there to `target`.
absl::Status finish_replacing(const std::filesystem::path& target);
// The `target` for which `published_at` may give this folder.
std::filesystem::path target_of(const std::filesystem::path& folder);
bool is_mount_point(const std::filesystem::path& folder);
bool is_staging(const std::filesystem::path& folder);

// A hidden folder of files, which goes when this does. So do those that dead processes left there.
class Staging {
 public:
  // Makes `parent` too.
  static absl::StatusOr<Staging> create(const std::filesystem::path& parent);
  Staging(Staging&&) = default;
  Staging& operator=(Staging&&) = delete;
  ~Staging();

  const std::filesystem::path& path() const { return path_; }
  // Puts the folder in the place of `target` in the parent, whose files go. Its own are synced.
  absl::Status publish_as(const std::filesystem::path& target);
  // The same unless `target` has any files, in which case it returns false and changes nothing.
  absl::StatusOr<bool> publish_if_free(const std::filesystem::path& target);
  // Moves those files into that folder, in that order.
  absl::Status publish_files(const std::filesystem::path& folder,
                             const std::vector<std::string>& names);

 private:
  Staging(std::filesystem::path path, io::UniqueFd lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  std::filesystem::path path_;
  io::UniqueFd lock_;
};

}  // namespace spillway::checkpoint
