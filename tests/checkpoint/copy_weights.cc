// Loads a model's weights into a store that cannot hold them, and exports them from there.
//
//   copy_weights MODEL FOLDER    makes FOLDER/same and FOLDER/bf16

#include <spillway/safetensors.h>
#include <spillway/store.h>

#include <iostream>

#include "core/status.h"

namespace spillway {
namespace {

absl::Status copy_weights(const char* model, const std::filesystem::path& folder, bool to_bf16) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto reader, SafetensorsReader::open(model));
  SPILLWAY_ASSIGN_OR_RETURN(Store store,
                            Store::create({.host_budget = Bytes::mib(16), .spill_dirs = {folder}}));
  std::vector<ExportedTensor> exported;
  std::vector<std::byte> piece;
  for (const StoredTensor& tensor : reader.tensors()) {
    const bool converts = to_bf16 && tensor.dtype == "F32";
    const DType dtype = converts ? DType::kBFloat16 : DType::kByte;
    const uint64_t elements = converts ? tensor.elements : tensor.bytes;
    SPILLWAY_ASSIGN_OR_RETURN(const TensorId id, store.add({tensor.name, dtype, elements}));
    for (uint64_t at = 0; at < elements; at += piece.size() / size_of(dtype)) {
      piece.resize(std::min<uint64_t>(elements - at, 1'000'003) * size_of(dtype));
      SPILLWAY_RETURN_IF_ERROR(reader.read(tensor, dtype, at, piece));
      SPILLWAY_RETURN_IF_ERROR(store.write(id, piece, at));
    }
    exported.push_back({tensor.name, converts ? "BF16" : tensor.dtype, tensor.shape,
                        [&store, id, dtype](uint64_t offset_bytes, std::span<std::byte> out) {
                          return store.read(id, out, offset_bytes / size_of(dtype));
                        }});
  }
  return save_safetensors(folder / (to_bf16 ? "bf16" : "same"), exported, Bytes::mib(100));
}

}  // namespace
}  // namespace spillway

int main(int argc, char** argv) {
  absl::Status status = absl::InvalidArgumentError("usage: copy_weights MODEL FOLDER");
  if (argc == 3) status = spillway::copy_weights(argv[1], argv[2], /*to_bf16=*/false);
  if (status.ok()) status = spillway::copy_weights(argv[1], argv[2], /*to_bf16=*/true);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
