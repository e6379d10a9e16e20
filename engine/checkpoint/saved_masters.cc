#include "engine/checkpoint/saved_masters.h"

#include <deque>

#include "core/status.h"
#include "optim/element.h"

namespace spillway::engine {

std::optional<DType> trainable_dtype(const std::string& spelling) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (spelling == spelling_of(dtype)) return dtype;
  }
  return std::nullopt;
}

absl::Status read_converted(SavedPlace values, SavedPlace masters, DType to, uint64_t offset_bytes,
                            std::span<std::byte> out) {
  const DType from = *trainable_dtype(values.tensor().dtype);
  const uint64_t first = offset_bytes / size_of(to);
  const size_t count = out.size() / size_of(to);
  std::vector<std::byte> weights(count * size_of(from));
  SPILLWAY_RETURN_IF_ERROR(values.read(first * size_of(from), weights));
  const auto format = masters.file == nullptr
                          ? std::nullopt
                          : optim::MasterFormat::of_saved(from, masters.tensor().dtype);
  std::vector<std::byte> stored(format ? count * format->bytes() : 0);
  if (format) SPILLWAY_RETURN_IF_ERROR(masters.read(first * format->bytes(), stored));
  for (size_t i = 0; i < count; ++i) {
    optim::store_element(to, out.data(), i,
                         format ? format->load(weights.data(), stored.data(), i)
                                : optim::load_element(from, weights.data(), i));
  }
  return absl::OkStatus();
}

absl::Status check_masters_fit(const StoredTensor& values, const StoredTensor& masters) {
  const std::optional<DType> dtype = trainable_dtype(values.dtype);
  const bool suits = dtype && optim::MasterFormat::of_saved(*dtype, masters.dtype);
  if (suits && masters.elements == values.elements) return absl::OkStatus();
  return absl::DataLossError("the masters of " + values.name + " do not fit it");
}

absl::Status read_part_masters(const checkpoint::Folder& folder, const std::string& part, int rank,
                               std::span<const std::string> names,
                               const CheckpointReader::TakeMasters& take) {
  std::deque<checkpoint::JoinedFile> files;
  std::map<std::string, SavedPlace> values, masters;
  const CheckpointBuffer buffer;
  for (const std::string_view kind : {kTensorsFile, kFrozenFile, kMastersFile}) {
    const std::string name = part + std::string(kind);
    // Shared tensors are read whole here, so the files of all ranks are checked.
    SPILLWAY_ASSIGN_OR_RETURN(const auto whole, checkpoint::JoinedFile::open(folder, name));
    SPILLWAY_ASSIGN_OR_RETURN(auto own, checkpoint::JoinedFile::open(folder, name, rank, rank + 1));
    const checkpoint::JoinedFile& file = files.emplace_back(std::move(own));
    for (size_t i = 0; i < file.tensors().size(); ++i)
      (kind == kMastersFile ? masters : values)[file.tensors()[i].name] = {&file, i};
    for (const std::string& each : whole.files_to_verify())
      SPILLWAY_RETURN_IF_ERROR(folder.verify(each, buffer.workspace()));
  }
  for (const std::string& name : names) {
    if (!values.contains(name) || !masters.contains(name))
      return absl::NotFoundError(name + " has no masters in it");
    SPILLWAY_RETURN_IF_ERROR(check_masters_fit(values[name].tensor(), masters[name].tensor()));
    const auto give = [&](uint64_t at, std::span<std::byte> piece) {
      SPILLWAY_RETURN_IF_ERROR(
          read_converted(values[name], masters[name], DType::kFloat32, at, piece));
      return take(name, at / sizeof(float),
                  {reinterpret_cast<const float*>(piece.data()), piece.size() / sizeof(float)});
    };
    SPILLWAY_RETURN_IF_ERROR(checkpoint::in_pieces(values[name].tensor().elements * sizeof(float),
                                                   Bytes::mib(4).count(), give));
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
