#include "engine/checkpoint/save.h"

#include "core/status.h"
#include "core/wire.h"

namespace spillway::engine {
namespace {

using checkpoint::Outgoing;
using checkpoint::OutgoingFile;

Outgoing from_memory(StoredTensor stored, std::string bytes) {
  return {std::move(stored), [bytes = std::move(bytes)](checkpoint::Sink sink) {
            sink(std::as_bytes(std::span(bytes)));
            return absl::OkStatus();
          }};
}

}  // namespace

Save::Save(const absl::StatusOr<std::vector<Part>>& parts, Snapshot::Scope scope)
    : snapshot_(scope), status_(parts.status()) {
  if (!status_.ok()) return;
  // A save that goes on beside the run takes less of the budget from it.
  buffer_.emplace(*parts, scope == Snapshot::Scope::kEverything ? 32 : 8);
  status_ = add_files(*parts);
}

// The masters come after the states, since the fold of a log gives both and the state is the
// larger.
absl::Status Save::add_files(std::span<const Part> parts) {
  const auto with_engine = std::ranges::find_if(parts, &Part::engine);
  const PartEngine* const any_engine = with_engine == parts.end() ? nullptr : with_engine->engine;
  for (const Part& part : parts) {
    names_.insert(part.given->name);
    for (const bool frozen : {false, true})
      SPILLWAY_RETURN_IF_ERROR(add_tensors(part, frozen, any_engine));
    if (const std::string& bytes = part.given->bytes; !bytes.empty()) {
      const StoredTensor stored{"bytes", "U8", {bytes.size()}, bytes.size(), bytes.size()};
      files_.push_back({part.given->name + kBytesFile, {from_memory(stored, bytes)}});
    }
  }
  for (const Part& part : parts) add_states(part);
  for (const Part& part : parts) SPILLWAY_RETURN_IF_ERROR(add_masters(part));
  std::erase_if(files_, [](const OutgoingFile& file) { return file.tensors.empty(); });
  for (const OutgoingFile& file : files_) {
    for (const Outgoing& each : file.tensors) bytes_ += each.tensor.bytes;
  }
  return absl::OkStatus();
}

absl::Status Save::add_tensors(const Part& part, bool frozen, const PartEngine* any_engine) {
  OutgoingFile& file = files_.emplace_back(
      OutgoingFile{part.given->name + (frozen ? kFrozenFile : kTensorsFile), {}, frozen});
  for (const PartTensor& each : part.tensors) {
    if (each.saved->frozen != frozen) continue;
    if (each.tensor) {
      SPILLWAY_ASSIGN_OR_RETURN(auto produce, snapshot_.add_values(*part.engine, each));
      file.tensors.push_back({each.stored, std::move(produce),
                              block_bytes_of(each.tensor->sharding, size_of(each.tensor->dtype))});
      continue;
    }
    const Outgoing given = checkpoint::copied_out(each.stored, kCopyBytes,
                                                  std::bind_front(each.saved->copy, Access::kRead));
    file.tensors.push_back(
        {each.stored, snapshot_.add_elsewhere(any_engine, each.stored, given.produce)});
  }
  return absl::OkStatus();
}

void Save::add_states(const Part& part) {
  OutgoingFile& file = files_.emplace_back(OutgoingFile{part.given->name + kStatesFile});
  for (const auto& [name, state] : part.states) {
    file.tensors.push_back(
        from_memory(describe_counters(name), wire::packed(state->steps, state->seed)));
    for (size_t i = 0; i < state->valid_arrays; ++i) {
      const optim::StateArray& array = state->rule->arrays[i];
      const StoredTensor stored = describe_array(name, state->whole_elements(), array);
      file.tensors.push_back(
          {stored, snapshot_.add_array(*part.engine, state, i, stored.name),
           block_bytes_of(state->sharding, array.group_bytes, array.group_elements)});
    }
  }
}

absl::Status Save::add_masters(const Part& part) {
  OutgoingFile& file = files_.emplace_back(OutgoingFile{part.given->name + kMastersFile});
  for (const PartTensor& each : part.tensors) {
    if (!each.tensor) continue;
    const Tensor& tensor = *each.tensor;
    if (const MutexLock lock(tensor.mutex); !tensor.trained || !tensor.master) continue;
    const optim::MasterFormat format = part.engine->masters.format_of(tensor);
    SPILLWAY_ASSIGN_OR_RETURN(auto produce, snapshot_.add_masters(*part.engine, each));
    file.tensors.push_back({describe_masters(each, format), std::move(produce),
                            block_bytes_of(tensor.sharding, format.bytes())});
  }
  return absl::OkStatus();
}

absl::Status Save::begin(const std::filesystem::path& path, const checkpoint::RankGroup& group) {
  const std::string what = "save a checkpoint";
  SPILLWAY_RETURN_IF_ERROR(group.check(what, status_));
  SPILLWAY_RETURN_IF_ERROR(group.check(what, snapshot_.take()));
  SPILLWAY_ASSIGN_OR_RETURN(checkpoint::FolderWriter made,
                            checkpoint::FolderWriter::begin(path, group));
  folder_.emplace(std::move(made));
  return absl::OkStatus();
}

bool Save::has_room_beside(const std::filesystem::path& target) const {
  std::error_code unknown;
  return std::filesystem::space(target.parent_path(), unknown).available >= bytes_;
}

absl::Status Save::write(const checkpoint::RankGroup& group) {
  return folder_.value().finish(std::move(names_), std::move(files_), buffer_.value().workspace(),
                                group);
}

}  // namespace spillway::engine
