// Reads and writes weights in the safetensors format, a piece at a time.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "spillway/source_file.h"

namespace spillway {

// One tensor in a weights file.
struct StoredTensor {
  std::string name;
  std::string dtype;  // as the file spells it: "F32", "BF16", "I64", "F8_E4M3"
  std::vector<uint64_t> shape;
  uint64_t elements = 0;
  uint64_t bytes = 0;
};

// The tensors of one file, or of the shards of one model. Safe to read from several threads.
class SafetensorsReader {
 public:
  // `path` is a file, a `*.safetensors.index.json`, or a folder that holds one of them. Every
  // header is checked here, against the size of its file too; the error names the file and fault.
  // In a folder, model.safetensors comes first, then model.safetensors.index.json, then the only
  // index, then the only .safetensors file. With an index, the tensors are those that it lists.
  static absl::StatusOr<SafetensorsReader> open(const std::filesystem::path& path);

  SafetensorsReader(SafetensorsReader&&) noexcept;
  SafetensorsReader& operator=(SafetensorsReader&&) noexcept;
  ~SafetensorsReader();

  // Sorted by name. These and the result of `find` live as long as the reader.
  std::span<const StoredTensor> tensors() const;
  // Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;

  // Fills `out` with the elements from `offset_elements` on, rounded to nearest even into `dtype`.
  // The tensor must be F64, F32, F16 or BF16. With kByte, the offset counts bytes and any tensor
  // is copied as it is stored. Values are those of LibTorch's `to(dtype)`, but for a NaN's sign and
  // payload. A call takes at most 256 KiB of memory, and `out` need not be aligned.
  absl::Status read(const StoredTensor& tensor, DType dtype, uint64_t offset_elements,
                    std::span<std::byte> out) const;
  // Where a tensor lies, for `Store::back_with_files`. All but F32, F16 and BF16 count as bytes.
  absl::StatusOr<FileRange> locate(const StoredTensor& tensor) const;

 private:
  struct Impl;
  explicit SafetensorsReader(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

struct ExportedTensor {
  std::string name;
  std::string dtype;  // as in StoredTensor
  std::vector<uint64_t> shape;
  // Fills `out` with its bytes from that offset on. The calls go from its start to its end, in
  // pieces of 4 MiB.
  std::function<absl::Status(uint64_t offset_bytes, std::span<std::byte> out)> read;
};

// Writes one file if `path` ends in .safetensors. Otherwise it is a folder, which is made if need
// be and gets model.safetensors, or shards of at most `shard_size` with an index. A larger tensor
// has a shard to itself. Older weights of those names are replaced once all the new are on disk, so
// an error until then, one of `read` too, leaves them as they were. A file that is a link is
// replaced, and not what it leads to. One that belongs to a checkpoint is refused.
absl::Status save_safetensors(const std::filesystem::path& path,
                              std::span<const ExportedTensor> tensors,
                              Bytes shard_size = Bytes::gib(4));

}  // namespace spillway
