#include "checkpoint/weights_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>

#include "checkpoint/durable.h"
#include "checkpoint/json_walk.h"
#include "core/status.h"
#include "io/transfer.h"

namespace spillway::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kSniffBytes = 256;

struct OpenFile {
  io::UniqueFd fd;
  uint64_t size_bytes = 0;

  absl::StatusOr<std::string> read(uint64_t offset_bytes, uint64_t bytes) const {
    std::string text(bytes, '\0');
    SPILLWAY_RETURN_IF_ERROR(
        io::read_exactly(fd.get(), offset_bytes, std::as_writable_bytes(std::span(text))));
    return text;
  }
};

absl::StatusOr<OpenFile> open_file(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  io::UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) {
    if (errno != ENOENT) return absl::ErrnoToStatus(errno, "it cannot be opened");
    std::error_code ignored;
    return absl::NotFoundError(fs::is_symlink(path, ignored)
                                   ? "it is a link to a file that is missing; download it again"
                                   : "it does not exist; check the path, or download it");
  }
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError("it is not a regular file; pass a .safetensors file");
  }
  if (info.st_size == 0) return absl::DataLossError("it is empty");
  return OpenFile{std::move(fd), static_cast<uint64_t>(info.st_size)};
}

// An error if a file that begins with `start` is one of the things often mistaken for weights.
absl::Status refuse_lookalike(const std::string& start) {
  const std::string text = absl::AsciiStrToLower(absl::StripLeadingAsciiWhitespace(start));
  const bool is_pickle = start.size() >= 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (is_pickle || start.starts_with("PK\x03\x04")) {
    return absl::InvalidArgumentError(
        absl::StrFormat("it is a %s, as torch.save writes, and not safetensors; convert it with "
                        "safetensors.torch.save_file",
                        is_pickle ? "pickle" : "zip file"));
  }
  if (start.starts_with("GGUF")) {
    return absl::InvalidArgumentError(
        "it is a GGUF file; download the model's safetensors instead");
  }
  if (start.starts_with("version https://git-lfs")) {
    return absl::InvalidArgumentError(
        "it is a Git LFS pointer and not the file itself; run `git lfs pull` in its repository");
  }
  if (text.starts_with("<!doctype html") || text.starts_with("<html")) {
    return absl::InvalidArgumentError(
        "it is an HTML page, such as a sign-in or error page; download the raw file instead");
  }
  return absl::OkStatus();
}

absl::Status cut_off(uint64_t size_bytes, uint64_t needed_bytes) {
  return absl::DataLossError(
      absl::StrFormat("it is cut off, as by an interrupted download: it has %d bytes and needs %d",
                      size_bytes, needed_bytes));
}

absl::StatusOr<std::string> read_header_text(const OpenFile& file) {
  SPILLWAY_ASSIGN_OR_RETURN(const std::string start,
                            file.read(0, std::min(file.size_bytes, kSniffBytes)));
  uint64_t length = 0;
  std::memcpy(&length, start.data(), std::min(start.size(), sizeof(length)));
  // A real length can begin with the same bytes as a pickle or a zip file.
  if (length > kMaxJsonBytes || start.size() <= kLengthBytes || start[kLengthBytes] != '{') {
    SPILLWAY_RETURN_IF_ERROR(refuse_lookalike(start));
  }
  if (file.size_bytes < kLengthBytes) return cut_off(file.size_bytes, kLengthBytes);
  if (length == 0 || length > kMaxJsonBytes) {
    return absl::DataLossError(absl::StrFormat(
        "it does not begin as safetensors does: its header would have %d bytes, and the format "
        "allows 1 to %d",
        length, kMaxJsonBytes));
  }
  if (file.size_bytes < kLengthBytes + length)
    return cut_off(file.size_bytes, kLengthBytes + length);
  return file.read(kLengthBytes, length);
}

std::vector<std::string> ending_in(std::vector<std::string> names, const char* suffix) {
  std::erase_if(names, [&](const std::string& name) { return !name.ends_with(suffix); });
  return names;
}

}  // namespace

absl::StatusOr<fs::path> find_weights(const fs::path& folder) {
  SPILLWAY_ASSIGN_OR_RETURN(std::vector<std::string> names, list_folder(folder));
  // Such as the "._" twins that macOS adds to archives.
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  for (const char* usual : {kSingleFile, kIndex}) {
    if (std::ranges::count(names, usual) > 0) return folder / usual;
  }
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<std::string> found = ending_in(names, suffix);
    if (found.size() == 1) return folder / found[0];
    if (found.size() > 1) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "folder '%s' holds %d *%s files, such as %s and %s; pass the one to load, or add "
          "model.safetensors.index.json if they are shards",
          folder.string(), found.size(), suffix, quote(found[0]), quote(found[1])));
    }
  }
  std::string remedy = "download the model's weights, or pass another path";
  for (const char* suffix : {".bin", ".pt", ".pth"}) {
    if (const std::vector<std::string> found = ending_in(names, suffix); !found.empty()) {
      remedy = "if " + quote(found[0]) +
               " is a pickle of the weights, convert it with safetensors.torch.save_file";
    }
  }
  return absl::NotFoundError("folder '" + folder.string() + "' holds no .safetensors file; " +
                             remedy);
}

absl::StatusOr<Shard> load_shard(const fs::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(OpenFile file, open_file(path));
  SPILLWAY_ASSIGN_OR_RETURN(const std::string json, read_header_text(file));
  SPILLWAY_ASSIGN_OR_RETURN(Header header, parse_header(json));
  const uint64_t data_start_bytes = kLengthBytes + json.size();
  const uint64_t end_bytes = data_start_bytes + header.data_bytes;
  if (file.size_bytes < end_bytes) return cut_off(file.size_bytes, end_bytes);
  if (file.size_bytes > end_bytes) {
    return absl::DataLossError(
        absl::StrFormat("it has %d bytes after its last tensor", file.size_bytes - end_bytes));
  }
  return Shard{path, std::move(file.fd), data_start_bytes, header.data_bytes,
               std::move(header.entries)};
}

absl::StatusOr<std::string> read_json_text(const fs::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const OpenFile file, open_file(path));
  if (file.size_bytes > kMaxJsonBytes) {
    return absl::DataLossError(absl::StrFormat(
        "it has %d bytes, and a manifest or an index may have %d", file.size_bytes, kMaxJsonBytes));
  }
  return file.read(0, file.size_bytes);
}

absl::StatusOr<ShardIndex> load_index(const fs::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const std::string json, read_json_text(path));
  SPILLWAY_RETURN_IF_ERROR(refuse_lookalike(json.substr(0, kSniffBytes)));
  return parse_index(json);
}

}  // namespace spillway::checkpoint
