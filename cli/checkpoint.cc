// spillway checkpoint

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <cstring>
#include <deque>
#include <numeric>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "core/status.h"
#include "engine/checkpoint/load.h"
#include "engine/checkpoint/saved_masters.h"

namespace spillway::cli {
namespace {

using checkpoint::Folder;
using checkpoint::HeaderEntry;

absl::StatusOr<Folder> open_checkpoint(const std::filesystem::path& path) {
  absl::StatusOr<Folder> folder = Folder::open(path);
  if (folder.ok()) return folder;
  const std::string message = "cannot open the checkpoint '" + path.string() +
                              "': " + std::string(folder.status().message());
  if (absl::IsDataLoss(folder.status()) || absl::IsUnimplemented(folder.status()))
    return absl::Status(folder.status().code(), message);
  if (absl::IsNotFound(folder.status())) {
    const auto inside = checkpoint::list_checkpoints(path);
    return absl::NotFoundError(
        message + (inside.empty() ? "" : "; the newest one in it is " + inside[0].first.string()));
  }
  return absl::DataLossError(message);
}

absl::Status verify_file(const Folder& folder, const std::string& file, Progress& progress) {
  const engine::CheckpointBuffer buffer;
  progress.set_label(file);
  return folder.read(
      file, buffer.workspace(), [&](const StoredTensor& tensor, checkpoint::Tap tap) {
        return checkpoint::in_pieces(tensor.bytes, engine::kCopyBytes,
                                     [&](uint64_t /*at*/, std::span<std::byte> piece) {
                                       tap(piece);
                                       return progress.advance(static_cast<double>(piece.size()));
                                     });
      });
}

using Place = engine::SavedPlace;

// A tensor that was saved in the order of its memory, such as a channels-last one, is read whole.
absl::Status put_in_order(ExportedTensor& tensor, const std::vector<uint64_t>& strides,
                          uint64_t elements) {
  std::vector<size_t> dims(strides.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, std::greater{}, [&](size_t dim) { return strides[dim]; });
  std::vector<uint64_t> shape(dims.size());
  bool dense = dims.size() == tensor.shape.size();
  for (uint64_t rank = dims.size(), stride = 1; dense && rank-- > 0; stride *= tensor.shape[rank]) {
    shape[dims[rank]] = tensor.shape[rank];
    dense = tensor.shape[rank] == 1 || strides[dims[rank]] == stride;
  }
  const size_t width = checkpoint::bits_of(tensor.dtype).value_or(0) / 8;
  if (!dense || width == 0)
    return absl::DataLossError("the strides of " + tensor.name + " do not fit its shape");
  tensor.shape = shape;
  tensor.read = [=, read = tensor.read, whole = std::vector<std::byte>()](
                    uint64_t offset_bytes, std::span<std::byte> out) mutable {
    if (whole.empty()) {
      whole.resize(elements * width);
      SPILLWAY_RETURN_IF_ERROR(read(0, whole));
    }
    for (size_t at = 0; at < out.size(); at += width) {
      uint64_t source = 0;
      for (uint64_t dim = shape.size(), rest = (offset_bytes + at) / width; dim-- > 0;
           rest /= shape[dim]) {
        source += rest % shape[dim] * strides[dim];
      }
      std::memcpy(&out[at], &whole[source * width], width);
    }
    if (offset_bytes + out.size() == whole.size()) whole = std::vector<std::byte>();
    return absl::OkStatus();
  };
  return absl::OkStatus();
}

// From the lines "strides S,S,... NAME" that the LibTorch layer puts in a module's bytes.
std::map<std::string, std::vector<uint64_t>> strides_in(const std::string& bytes) {
  std::map<std::string, std::vector<uint64_t>> strides;
  if (!bytes.starts_with("tiles ")) return strides;
  for (const auto line : absl::StrSplit(bytes, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    if (words.size() != 3 || words[0] != "strides") continue;
    for (const auto number : absl::StrSplit(words[1], ',')) {
      if (!absl::SimpleAtoi(number, &strides[words[2]].emplace_back()))
        strides[words[2]].back() = 0;
    }
  }
  return strides;
}

absl::StatusOr<ExportedTensor> exported_form(Place values, Place masters,
                                             std::optional<DType> wanted, Progress& progress) {
  const StoredTensor& stored = values.tensor();
  const std::optional<DType> own = engine::trainable_dtype(stored.dtype);
  const bool converts = own && wanted && own != wanted;
  if (converts && masters.file != nullptr)
    SPILLWAY_RETURN_IF_ERROR(engine::check_masters_fit(stored, masters.tensor()));
  const double scale =
      converts ? static_cast<double>(size_of(*own)) / static_cast<double>(size_of(*wanted)) : 1;
  return ExportedTensor{
      stored.name, converts ? engine::spelling_of(*wanted) : stored.dtype, stored.shape,
      [=, &progress](uint64_t offset_bytes, std::span<std::byte> out) {
        SPILLWAY_RETURN_IF_ERROR(progress.advance(scale * static_cast<double>(out.size())));
        return converts ? engine::read_converted(values, masters, *wanted, offset_bytes, out)
                        : values.read(offset_bytes, out);
      }};
}

}  // namespace

absl::StatusOr<Result> inspect_checkpoint(const std::filesystem::path& path, bool lists_tensors) {
  SPILLWAY_ASSIGN_OR_RETURN(const Folder folder, open_checkpoint(path));
  const auto seconds = static_cast<time_t>(folder.manifest.saved_at_ns / 1'000'000'000);
  std::array<char, 32> saved_at{};
  tm parts{};
  strftime(saved_at.data(), saved_at.size(), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &parts));
  Result result{.json = {{"saved_at", saved_at.data()},
                         {"parts", folder.manifest.parts},
                         {"ranks", folder.manifest.ranks},
                         {"files", Json::array()}}};
  Rows files = {{"File", "Tensors", "Size"}};
  Rows tensors = {{"File", "Tensor", "Dtype", "Shape"}};
  uint64_t total_bytes = 0;
  for (const auto& [name, file] : folder.files) {
    total_bytes += file.data_bytes;
    files.push_back({name, std::to_string(file.entries.size()), format_bytes(file.data_bytes)});
    Json described = {{"name", name}, {"count", file.entries.size()}, {"bytes", file.data_bytes}};
    for (const auto& [tensor, offset_bytes] :
         lists_tensors ? file.entries : std::vector<HeaderEntry>()) {
      tensors.push_back(
          {name, tensor.name, tensor.dtype, "[" + absl::StrJoin(tensor.shape, ", ") + "]"});
      described["tensors"].push_back(
          {{"name", tensor.name}, {"dtype", tensor.dtype}, {"shape", tensor.shape}});
    }
    result.json["files"].push_back(std::move(described));
  }
  result.json["bytes"] = total_bytes;
  result.text = absl::StrFormat("Saved at %s, with %s in the parts: %s\n\n%s", saved_at.data(),
                                format_bytes(total_bytes),
                                printable(absl::StrJoin(folder.manifest.parts, ", ")),
                                table(lists_tensors ? tensors : files));
  return result;
}

absl::StatusOr<Result> verify_checkpoint(const std::filesystem::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const Folder folder, open_checkpoint(path));
  uint64_t total_bytes = 0;
  for (const auto& [name, file] : folder.files) total_bytes += file.data_bytes;
  catch_interrupts();
  Progress progress(static_cast<double>(total_bytes));
  std::vector<std::string> faults;
  for (const auto& [name, file] : folder.files) {
    if (const absl::Status status = verify_file(folder, name, progress); !status.ok()) {
      faults.push_back(printable(std::string(status.message())));
    }
    SPILLWAY_RETURN_IF_ERROR(check_interrupt());
  }
  return Result{
      faults.empty()
          ? "It is whole: " + format_bytes(total_bytes) + " match their checksums.\n"
          : "It is damaged; use an earlier one, or a copy.\n" + absl::StrJoin(faults, "\n") + "\n",
      {{"whole", faults.empty()}, {"bytes", total_bytes}, {"faults", faults}},
      faults.empty()};
}

absl::StatusOr<Result> export_checkpoint(const std::filesystem::path& path,
                                         const ExportOptions& options) {
  SPILLWAY_ASSIGN_OR_RETURN(const Folder folder, open_checkpoint(path));
  SPILLWAY_RETURN_IF_ERROR(
      annotate(engine::check_has_part(folder, options.part), "choose another --part"));
  std::error_code ignored;
  const std::filesystem::path output = std::filesystem::weakly_canonical(options.output, ignored);
  if (std::filesystem::equivalent(
          path, output.extension() == ".safetensors" ? output.parent_path() : output, ignored)) {
    return absl::InvalidArgumentError(
        "the output is within the checkpoint, whose files it could replace");
  }
  std::vector<Place> values;
  std::map<std::string, Place> masters;
  std::deque<checkpoint::JoinedFile> joined;
  std::vector<std::string> files;
  uint64_t work_bytes = 0;
  for (const char* suffix : {engine::kTensorsFile, engine::kFrozenFile, engine::kMastersFile}) {
    const bool of_masters = std::string_view(suffix) == engine::kMastersFile;
    if (of_masters && !options.dtype) continue;
    SPILLWAY_ASSIGN_OR_RETURN(auto opened,
                              checkpoint::JoinedFile::open(folder, options.part + suffix));
    const checkpoint::JoinedFile& file = joined.emplace_back(std::move(opened));
    for (const std::string& name : file.files_to_verify())
      work_bytes += folder.files.at(files.emplace_back(name)).data_bytes;
    for (size_t i = 0; i < file.tensors().size(); ++i) {
      (of_masters ? masters[file.tensors()[i].name] : values.emplace_back()) = {&file, i};
      work_bytes += of_masters ? 0 : file.tensors()[i].bytes;
    }
  }
  if (values.empty())
    return absl::InvalidArgumentError("the part '" + options.part +
                                      "' has no weights; choose another --part");
  SPILLWAY_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::open(path));
  SPILLWAY_ASSIGN_OR_RETURN(const std::string bytes, reader.bytes(options.part));
  const auto strides = strides_in(bytes);

  catch_interrupts();
  Progress progress(static_cast<double>(work_bytes));
  for (const std::string& file : files)
    SPILLWAY_RETURN_IF_ERROR(verify_file(folder, file, progress));
  std::vector<ExportedTensor> tensors;
  for (const Place& place : values) {
    const StoredTensor& stored = place.tensor();
    SPILLWAY_ASSIGN_OR_RETURN(tensors.emplace_back(),
                              exported_form(place, masters[stored.name], options.dtype, progress));
    if (const auto found = strides.find(stored.name); found != strides.end()) {
      SPILLWAY_RETURN_IF_ERROR(put_in_order(tensors.back(), found->second, stored.elements));
    }
  }
  progress.set_label("writing");
  SPILLWAY_RETURN_IF_ERROR(save_safetensors(options.output, tensors, options.shard_size));
  return Result{
      absl::StrFormat("Wrote %d tensors to %s.\n", tensors.size(), options.output.string()),
      {{"tensors", tensors.size()}, {"output", options.output.string()}}};
}

}  // namespace spillway::cli
