#include "spillway/safetensors.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/convert.h"
#include "checkpoint/json_walk.h"
#include "checkpoint/weights_files.h"
#include "core/paths.h"
#include "core/status.h"
#include "io/transfer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;
using checkpoint::quote;
using checkpoint::Shard;

constexpr size_t kConversionBufferBytes = Bytes::kib(256).count();

// Puts the file's name on an error, and the remedy on one that says the file is damaged.
absl::Status blame(const fs::path& path, const absl::Status& error) {
  const char* remedy = absl::IsDataLoss(error) ? "; download or export it again" : "";
  return {error.code(),
          "cannot load '" + path.string() + "': " + std::string(error.message()) + remedy};
}

// Each shard keeps only the entries that the index gives to it.
absl::StatusOr<std::vector<Shard>> open_indexed_shards(const fs::path& index_path) {
  const absl::StatusOr<checkpoint::ShardIndex> index = checkpoint::load_index(index_path);
  if (!index.ok()) return blame(index_path, index.status());
  std::vector<Shard> shards;
  for (const auto& [file, names] : *index) {
    const fs::path path = index_path.parent_path() / file;
    absl::StatusOr<Shard> shard = checkpoint::load_shard(path);
    if (!shard.ok())
      return annotate(blame(path, shard.status()), "a shard of '" + index_path.string() + "'");

    std::set<std::string> missing(names.begin(), names.end());
    std::vector<checkpoint::HeaderEntry> kept;
    for (checkpoint::HeaderEntry& entry : shard->entries) {
      if (missing.erase(entry.tensor.name) > 0) kept.push_back(std::move(entry));
    }
    if (!missing.empty()) {
      return blame(index_path,
                   absl::NotFoundError(absl::StrFormat(
                       "it puts tensor %s in %s, which does not hold it; download the index and "
                       "the shards from one revision of the model",
                       quote(*missing.begin()), quote(file))));
    }
    shard->entries = std::move(kept);
    shards.push_back(*std::move(shard));
  }
  return shards;
}

absl::StatusOr<std::vector<Shard>> open_shards(fs::path path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    SPILLWAY_ASSIGN_OR_RETURN(path, checkpoint::find_weights(path));
  }
  if (path.extension() == ".json") return open_indexed_shards(path);
  absl::StatusOr<Shard> shard = checkpoint::load_shard(path);
  if (!shard.ok()) return blame(path, shard.status());
  std::vector<Shard> shards;
  shards.push_back(*std::move(shard));
  return shards;
}

absl::Status read_converted(int fd, uint64_t offset_bytes, const checkpoint::Conversion& conversion,
                            size_t out_element_bytes, std::span<std::byte> out) {
  if (conversion.run == nullptr) return io::read_exactly(fd, offset_bytes, out);
  const size_t piece_elements = std::min(out.size() / out_element_bytes,
                                         kConversionBufferBytes / conversion.stored_element_bytes);
  std::vector<std::byte> buffer(piece_elements * conversion.stored_element_bytes);
  while (!out.empty()) {
    const size_t elements = std::min(piece_elements, out.size() / out_element_bytes);
    const auto stored = std::span(buffer).first(elements * conversion.stored_element_bytes);
    SPILLWAY_RETURN_IF_ERROR(io::read_exactly(fd, offset_bytes, stored));
    conversion.run(stored.data(), out.first(elements * out_element_bytes));
    offset_bytes += stored.size();
    out = out.subspan(elements * out_element_bytes);
  }
  return absl::OkStatus();
}

}  // namespace

struct SafetensorsReader::Impl {
  struct Place {
    const Shard* shard = nullptr;
    uint64_t offset_bytes = 0;  // in the file
  };

  absl::StatusOr<size_t> index_of(const SafetensorsReader& reader,
                                  const StoredTensor& tensor) const {
    // `tensor` may be a copy, so only its name is trusted.
    if (const StoredTensor* stored = reader.find(tensor.name)) return stored - tensors.data();
    return absl::NotFoundError("these weights have no tensor " + quote(tensor.name));
  }

  std::vector<Shard> shards;
  std::vector<std::shared_ptr<const SourceFile>> files;  // one for each shard
  std::vector<StoredTensor> tensors;
  std::vector<Place> places;  // one for each tensor
};

absl::StatusOr<SafetensorsReader> SafetensorsReader::open(const fs::path& path) {
  auto impl = std::make_unique<Impl>();
  SPILLWAY_ASSIGN_OR_RETURN(impl->shards, open_shards(expand_home(path)));
  std::map<std::string, std::pair<StoredTensor, Impl::Place>> by_name;
  for (Shard& shard : impl->shards) {
    SPILLWAY_ASSIGN_OR_RETURN(impl->files.emplace_back(),
                              SourceFile::reopen(shard.fd.get(), shard.path));
    for (const auto& [tensor, offset_bytes] : std::exchange(shard.entries, {})) {
      by_name[tensor.name] = {tensor, {&shard, shard.data_start_bytes + offset_bytes}};
    }
  }
  for (auto& [name, located] : by_name) {
    impl->tensors.push_back(std::move(located.first));
    impl->places.push_back(located.second);
  }
  return SafetensorsReader(std::move(impl));
}

SafetensorsReader::SafetensorsReader(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
SafetensorsReader::SafetensorsReader(SafetensorsReader&&) noexcept = default;
SafetensorsReader& SafetensorsReader::operator=(SafetensorsReader&&) noexcept = default;
SafetensorsReader::~SafetensorsReader() = default;

std::span<const StoredTensor> SafetensorsReader::tensors() const { return impl_->tensors; }

const StoredTensor* SafetensorsReader::find(const std::string& name) const {
  const auto found = std::ranges::lower_bound(impl_->tensors, name, {}, &StoredTensor::name);
  return found != impl_->tensors.end() && found->name == name ? &*found : nullptr;
}

absl::StatusOr<FileRange> SafetensorsReader::locate(const StoredTensor& tensor) const {
  SPILLWAY_ASSIGN_OR_RETURN(const size_t index, impl_->index_of(*this, tensor));
  const auto& [shard, start_bytes] = impl_->places[index];
  const StoredTensor& stored = impl_->tensors[index];
  const DType dtype = stored.dtype == "F32"    ? DType::kFloat32
                      : stored.dtype == "BF16" ? DType::kBFloat16
                      : stored.dtype == "F16"  ? DType::kFloat16
                                               : DType::kByte;
  return FileRange{impl_->files[shard - impl_->shards.data()], start_bytes,
                   stored.bytes / size_of(dtype), dtype};
}

absl::Status SafetensorsReader::read(const StoredTensor& tensor, DType dtype,
                                     uint64_t offset_elements, std::span<std::byte> out) const {
  SPILLWAY_ASSIGN_OR_RETURN(const size_t index, impl_->index_of(*this, tensor));
  const StoredTensor* const stored = &impl_->tensors[index];
  const auto& [shard, start_bytes] = impl_->places[index];
  const auto fail = [&, &path = shard->path](const absl::Status& error) {
    return blame(path, annotate(error, "tensor " + quote(tensor.name)));
  };

  const std::optional conversion = checkpoint::find_conversion(stored->dtype, dtype);
  if (!conversion) {
    return fail(absl::InvalidArgumentError(absl::StrFormat(
        "its dtype %s cannot be converted to %s; export it as F64, F32, F16 or BF16",
        quote(stored->dtype), to_string(dtype))));
  }
  if (out.size() % size_of(dtype) != 0) {
    return fail(absl::InvalidArgumentError(
        absl::StrFormat("a buffer of %d bytes is not a whole number of %s elements", out.size(),
                        to_string(dtype))));
  }
  const uint64_t wanted = out.size() / size_of(dtype);
  const uint64_t held = stored->bytes / conversion->stored_element_bytes;
  if (offset_elements > held || wanted > held - offset_elements) {
    return fail(absl::OutOfRangeError(absl::StrFormat(
        "%d elements from %d on were asked for, and it has %d", wanted, offset_elements, held)));
  }
  const absl::Status status = read_converted(
      shard->fd.get(), start_bytes + offset_elements * conversion->stored_element_bytes,
      *conversion, size_of(dtype), out);
  return status.ok() ? status : fail(status);
}

}  // namespace spillway
