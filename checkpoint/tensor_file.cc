#include "checkpoint/tensor_file.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "checkpoint/durable.h"
#include "checkpoint/json_walk.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/transfer.h"

namespace spillway::checkpoint {
namespace {

constexpr const char* kMetadata = "__metadata__";

// Returns their checksum.
absl::StatusOr<uint64_t> produce(const Outgoing& outgoing, Sink sink) {
  Checksum sum;
  uint64_t produced = 0;
  SPILLWAY_RETURN_IF_ERROR(outgoing.produce([&](std::span<const std::byte> bytes) {
    sum.add(bytes);
    produced += bytes.size();
    sink(bytes);
  }));
  if (produced == outgoing.tensor.bytes) return sum.finish();
  return absl::InternalError(absl::StrFormat("tensor %s gave %d of its %d bytes",
                                             quote(outgoing.tensor.name), produced,
                                             outgoing.tensor.bytes));
}

}  // namespace

absl::Status in_pieces(uint64_t bytes, uint64_t piece_bytes, CopyAt copy) {
  std::vector<std::byte> piece;
  for (uint64_t at = 0; at < bytes; at += piece.size()) {
    piece.resize(std::min(piece_bytes, bytes - at));
    SPILLWAY_RETURN_IF_ERROR(copy(at, piece));
  }
  return absl::OkStatus();
}

Outgoing copied_out(StoredTensor tensor, uint64_t piece_bytes,
                    std::function<absl::Status(uint64_t, std::span<std::byte>)> copy) {
  const uint64_t bytes = tensor.bytes;
  return {std::move(tensor), [bytes, piece_bytes, copy = std::move(copy)](Sink sink) {
            return in_pieces(bytes, piece_bytes, [&](uint64_t at, std::span<std::byte> piece) {
              SPILLWAY_RETURN_IF_ERROR(copy(at, piece));
              sink(piece);
              return absl::OkStatus();
            });
          }};
}

absl::Status name_is_taken(const std::string& name) {
  return absl::InvalidArgumentError("the name " + quote(name) +
                                    " is taken; give each tensor its own");
}

absl::StatusOr<std::string> make_header(std::span<const Outgoing> tensors) {
  // `transformers` refuses a file that does not say this.
  nlohmann::json entries = {{kMetadata, {{"format", "pt"}}}};
  uint64_t at = 0;
  for (const Outgoing& outgoing : tensors) {
    const StoredTensor& tensor = outgoing.tensor;
    if (entries.contains(tensor.name)) return name_is_taken(tensor.name);
    entries[tensor.name] = {{"dtype", tensor.dtype},
                            {"shape", tensor.shape},
                            {"data_offsets", {at, at + tensor.bytes}}};
    at += tensor.bytes;
  }
  std::string json;
  try {
    json = entries.dump();
  } catch (const nlohmann::json::type_error& error) {
    return absl::InvalidArgumentError(std::string("a tensor's name is not UTF-8: ") + error.what());
  }
  const uint64_t length = round_up(json.size(), sizeof(uint64_t));
  if (length > kMaxJsonBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the header of %d tensors would have %d bytes, and safetensors allows %d; split them up",
        tensors.size(), length, kMaxJsonBytes));
  }
  json.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

absl::StatusOr<FileSums> write_tensor_file(const std::filesystem::path& path,
                                           std::span<const Outgoing> tensors,
                                           const io::Workspace& workspace) {
  SPILLWAY_ASSIGN_OR_RETURN(const std::string header, make_header(tensors));
  uint64_t bytes = header.size();
  for (const Outgoing& outgoing : tensors) bytes += outgoing.tensor.bytes;
  SPILLWAY_ASSIGN_OR_RETURN(const io::UniqueFd fd, create_file(path, bytes));

  FileSums sums{checksum(std::as_bytes(std::span(header)))};
  io::FileWriter writer(fd.get(), workspace);
  Progress progress("writing " + path.filename().string(), bytes);
  const auto write = [&](std::span<const std::byte> piece) {
    writer.write(piece);
    progress.advance(piece.size());
  };
  write(std::as_bytes(std::span(header)));
  for (size_t i = 0; i < tensors.size() && writer.status().ok(); ++i) {
    SPILLWAY_ASSIGN_OR_RETURN(sums.tensors[tensors[i].tensor.name], produce(tensors[i], write));
  }
  SPILLWAY_RETURN_IF_ERROR(annotate(writer.finish(), path.filename()));
  SPILLWAY_RETURN_IF_ERROR(sync(fd, path));
  return sums;
}

absl::StatusOr<bool> would_give(std::span<const Outgoing> tensors, const FileSums& sums) {
  SPILLWAY_ASSIGN_OR_RETURN(const std::string header, make_header(tensors));
  if (checksum(std::as_bytes(std::span(header))) != sums.header) return false;
  for (const Outgoing& outgoing : tensors) {
    SPILLWAY_ASSIGN_OR_RETURN(const uint64_t sum,
                              produce(outgoing, [](std::span<const std::byte> /*bytes*/) {}));
    const auto found = sums.tensors.find(outgoing.tensor.name);
    if (found == sums.tensors.end() || found->second != sum) return false;
  }
  return true;
}

absl::StatusOr<Shard> open_tensor_file(const std::filesystem::path& path, const FileSums& sums) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return absl::DataLossError("it is missing");
  SPILLWAY_ASSIGN_OR_RETURN(Shard file, load_shard(path));
  std::vector<std::byte> header(file.data_start_bytes);
  SPILLWAY_RETURN_IF_ERROR(io::read_exactly(file.fd.get(), 0, header));
  if (checksum(header) != sums.header) return absl::DataLossError("its header fails its checksum");
  return file;
}

TensorFileReader::TensorFileReader(const Shard& file, const FileSums& sums,
                                   const io::Workspace& workspace)
    : file_(file),
      sums_(sums),
      reader_(file.fd.get(), file.data_start_bytes + file.data_bytes, workspace),
      progress_("reading a checkpoint", file.data_bytes) {
  for (uint64_t left = file.data_start_bytes; left > 0;) left -= reader_.next(left).size();
}

std::span<const std::byte> TensorFileReader::take(uint64_t most) {
  const std::span<const std::byte> bytes = reader_.next(most);
  sum_.add(bytes);
  offset_bytes_ += bytes.size();
  progress_.advance(bytes.size());
  return bytes;
}

void TensorFileReader::skip_to(uint64_t offset_bytes) {
  while (offset_bytes_ < offset_bytes && reader_.status().ok()) take(offset_bytes - offset_bytes_);
}

void TensorFileReader::read(size_t entry, uint64_t offset_bytes, std::span<std::byte> out) {
  if (!finish(entry).ok()) return;
  skip_to(offset_bytes);
  while (!out.empty() && reader_.status().ok()) {
    const std::span<const std::byte> bytes = take(out.size());
    std::memcpy(out.data(), bytes.data(), bytes.size());
    out = out.subspan(bytes.size());
  }
}

absl::Status TensorFileReader::finish(size_t entry) {
  for (; entry_ < entry && status_.ok(); ++entry_, offset_bytes_ = 0) {
    const StoredTensor& tensor = file_.entries[entry_].tensor;
    skip_to(tensor.bytes);
    status_ = annotate(reader_.status(), "tensor " + quote(tensor.name));
    const auto expected = sums_.tensors.find(tensor.name);
    if (expected == sums_.tensors.end() || expected->second != sum_.finish())
      status_.Update(absl::DataLossError("tensor " + quote(tensor.name) + " fails its checksum"));
  }
  return status_;
}

absl::Status verify_tensor_file(const Shard& file, const FileSums& sums,
                                const io::Workspace& workspace) {
  return TensorFileReader(file, sums, workspace).finish(file.entries.size());
}

}  // namespace spillway::checkpoint
