// Streams a whole safetensors file out or in, with a checksum for its header and each tensor.
#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <map>

#include "checkpoint/weights_files.h"
#include "core/checksum.h"
#include "core/progress.h"
#include "io/file_stream.h"

namespace spillway::checkpoint {

// These take, and give, a tensor's next bytes.
using Sink = absl::FunctionRef<void(std::span<const std::byte>)>;
using Tap = absl::FunctionRef<void(std::span<std::byte>)>;

struct Outgoing {
  StoredTensor tensor;
  // Gives the sink all of its bytes. It may be called more than once.
  std::function<absl::Status(Sink)> produce;
  // Unless it is zero, ranks share the tensor in such blocks, and `produce` gives this one's.
  uint64_t block_bytes = 0;
};

// Adapt a function that copies the bytes at an offset, piece by piece.
using CopyAt = absl::FunctionRef<absl::Status(uint64_t offset_bytes, std::span<std::byte>)>;
absl::Status in_pieces(uint64_t bytes, uint64_t piece_bytes, CopyAt copy);
Outgoing copied_out(StoredTensor tensor, uint64_t piece_bytes,
                    std::function<absl::Status(uint64_t offset_bytes, std::span<std::byte>)> copy);

struct FileSums {
  uint64_t header = 0;
  std::map<std::string, uint64_t> tensors;
};

absl::Status name_is_taken(const std::string& name);
// The length and the JSON with which a file of these tensors begins.
absl::StatusOr<std::string> make_header(std::span<const Outgoing> tensors);

// Makes a new file and syncs it.
absl::StatusOr<FileSums> write_tensor_file(const std::filesystem::path& path,
                                           std::span<const Outgoing> tensors,
                                           const io::Workspace& workspace);
// Whether writing the tensors would give those sums. It stops at the first difference.
absl::StatusOr<bool> would_give(std::span<const Outgoing> tensors, const FileSums& sums);

// Checks the header alone.
absl::StatusOr<Shard> open_tensor_file(const std::filesystem::path& path, const FileSums& sums);

// Goes through a file once, and checks every tensor that it passes. It keeps its first error.
class TensorFileReader {
 public:
  TensorFileReader(const Shard& file, const FileSums& sums, const io::Workspace& workspace);

  // Skips to that place, which is not behind it. The entry has that many more bytes.
  void read(size_t entry, uint64_t offset_bytes, std::span<std::byte> out);
  // Skips to the start of that entry, or to the end.
  absl::Status finish(size_t entry);

 private:
  std::span<const std::byte> take(uint64_t most);
  void skip_to(uint64_t offset_bytes);

  const Shard& file_;
  const FileSums& sums_;
  io::FileReader reader_;
  Progress progress_;
  Checksum sum_;
  size_t entry_ = 0;
  uint64_t offset_bytes_ = 0;
  absl::Status status_;
};

absl::Status verify_tensor_file(const Shard& file, const FileSums& sums,
                                const io::Workspace& workspace);

}  // namespace spillway::checkpoint
