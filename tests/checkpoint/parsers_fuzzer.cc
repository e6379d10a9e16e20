// For libFuzzer: any bytes as a header, an index, a manifest and a whole file of weights.

#include <absl/strings/str_format.h>
#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint/manifest.h"
#include "core/checksum.h"

namespace spillway::checkpoint {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check_header(std::string_view text) {
  const absl::StatusOr<Header> header = parse_header(text);
  if (!header.ok()) return;
  uint64_t total = 0;
  for (const auto& [tensor, offset] : header->entries) {
    require(offset <= header->data_bytes && tensor.bytes <= header->data_bytes - offset);
    total += tensor.bytes;
  }
  require(total == header->data_bytes);
}

void check_index(std::string_view text) {
  for (const auto& [shard, names] : parse_index(text).value_or(ShardIndex())) {
    const std::filesystem::path path = std::filesystem::path(shard).lexically_normal();
    require(path.is_relative() && !path.empty() && *path.begin() != "..");
  }
}

// No mutation would pass the checksum, so it is added here.
void check_manifest(std::string_view start) {
  const absl::StatusOr<Manifest> manifest =
      parse_manifest(absl::StrFormat("%s\"checksum\": \"%016x\"\n}\n", std::string(start),
                                     checksum(std::as_bytes(std::span(start)))));
  if (!manifest.ok()) return;
  for (const auto& [name, sums] : manifest->files) require(name.find('/') == std::string::npos);
  const std::string text = to_text(*manifest);
  const absl::StatusOr<Manifest> again = parse_manifest(text);
  require(again.ok() && to_text(*again) == text);
}

void check_file(std::string_view bytes) {
  static const int fd = memfd_create("weights", 0);
  require(ftruncate(fd, 0) == 0 && pwrite(fd, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  const auto reader = SafetensorsReader::open("/proc/self/fd/" + std::to_string(fd));
  if (!reader.ok()) return;
  for (const StoredTensor& tensor : reader->tensors()) {
    require(tensor.bytes <= bytes.size());
    std::vector<std::byte> out(tensor.bytes);
    require(reader->read(tensor, DType::kByte, 0, out).ok());
    out.resize(std::min<uint64_t>(tensor.elements, 64) * sizeof(uint16_t));
    reader->read(tensor, DType::kBFloat16, 0, out).IgnoreError();
  }
}

}  // namespace
}  // namespace spillway::checkpoint

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  spillway::checkpoint::check_header(text);
  spillway::checkpoint::check_index(text);
  spillway::checkpoint::check_manifest(text);
  spillway::checkpoint::check_file(text);
  return 0;
}
