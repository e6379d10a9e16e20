// Reads the master weights of a checkpoint without an engine.
#pragma once

#include "engine/checkpoint/parts.h"

namespace spillway::engine {

// A tensor in one of a part's files. Reading it checks no sum, so verify the file first.
struct SavedPlace {
  const StoredTensor& tensor() const { return file->tensors()[index]; }
  absl::Status read(uint64_t offset_bytes, std::span<std::byte> out) const {
    return file->read_at(index, offset_bytes, out);
  }

  const checkpoint::JoinedFile* file = nullptr;
  size_t index = 0;
};

std::optional<DType> trainable_dtype(const std::string& spelling);
absl::Status check_masters_fit(const StoredTensor& values, const StoredTensor& masters);
// Values of a trainable dtype in another, from their masters unless those have no file.
absl::Status read_converted(SavedPlace values, SavedPlace masters, DType to, uint64_t offset_bytes,
                            std::span<std::byte> out);

// As CheckpointReader::read_masters.
absl::Status read_part_masters(const checkpoint::Folder& folder, const std::string& part, int rank,
                               std::span<const std::string> names,
                               const CheckpointReader::TakeMasters& take);

}  // namespace spillway::engine
