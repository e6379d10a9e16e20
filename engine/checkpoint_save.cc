// Streams the parts of a checkpoint out of the store.

#include "checkpoint/durable.h"
#include "core/status.h"
#include "engine/access.h"
#include "engine/checkpoint_parts.h"
#include "engine/masters.h"

namespace spillway {
namespace engine {
namespace {

using checkpoint::Outgoing;
using checkpoint::OutgoingFile;
using checkpoint::Sink;

// The arrays of a checkpoint in the order in which they are written, so that reading ahead can go
// from one into the next.
class Arrays {
 public:
  Outgoing add(Core& core, StoredTensor stored, const tier::Extent& extent, Tick next_use,
               uint64_t block_bytes) {
    arrays_.push_back({&core, extent, next_use, stored.name});
    return {std::move(stored),
            [this, index = arrays_.size() - 1](Sink sink) { return produce(index, sink); },
            block_bytes};
  }

 private:
  struct Array {
    Core* core;
    tier::Extent extent;
    Tick next_use;
    std::string name;
    bool fetched = false;
  };

  absl::Status produce(size_t index, Sink sink) {
    const auto& [core, extent, next_use, name, fetched] = arrays_[index];
    const uint64_t end = extent.offset_bytes + extent.bytes;
    Stalls stall;
    const absl::Status status =
        sweep(*core->store, core->prefetcher, {Stream{extent.buffer, 1, Access::kRead, next_use}},
              {extent.offset_bytes, end}, stall, [&](const Piece& piece) {
                fetch_after(index, end - piece.first);
                sink({piece.data[0], piece.elements});
              });
    core->charge(kCheckpointName, Role::kOptimizerState, stall);
    return annotate(status, name);
  }

  // `ahead_bytes` of that array are left.
  void fetch_after(size_t index, uint64_t ahead_bytes) {
    constexpr size_t kMostArrays = 64;
    const uint64_t depth_bytes = arrays_[index].core->prefetcher.depth_bytes();
    const size_t end = std::min(arrays_.size(), index + kMostArrays);
    for (size_t i = index + 1; i < end && ahead_bytes < depth_bytes; ++i) {
      auto& [core, extent, next_use, name, fetched] = arrays_[i];
      ahead_bytes += extent.bytes;
      if (std::exchange(fetched, true)) continue;
      core->store->prefetch(
          {extent.buffer, extent.offset_bytes, std::min(extent.bytes, depth_bytes / 2)},
          core->prefetcher.now());
    }
  }

  std::vector<Array> arrays_;
};

Outgoing from_memory(StoredTensor stored, std::span<const std::byte> bytes) {
  return {std::move(stored), [bytes](Sink sink) {
            sink(bytes);
            return absl::OkStatus();
          }};
}

Outgoing from_callback(const PartTensor& each) {
  return checkpoint::copied_out(each.stored, kCopyBytes,
                                std::bind_front(each.saved->copy, Access::kRead));
}

absl::Status written_meanwhile(const Tensor& tensor) {
  return absl::AbortedError("another thread keeps writing " + tensor.name() +
                            "; save between two steps, on the thread that trains");
}

// Fails if the tensor has changed between now and the end of its writing.
Outgoing as_of_now(Outgoing outgoing, Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  outgoing.produce = [produce = std::move(outgoing.produce), &tensor,
                      changes = tensor.changes](Sink sink) {
    SPILLWAY_RETURN_IF_ERROR(produce(sink));
    const MutexLock lock(tensor.mutex);
    return tensor.changes == changes ? absl::OkStatus() : written_meanwhile(tensor);
  };
  return outgoing;
}

absl::StatusOr<OutgoingFile> tensors_file(const Part& part, bool frozen, Arrays& arrays) {
  OutgoingFile file{part.given->name + (frozen ? kFrozenFile : kTensorsFile), {}, frozen};
  for (const PartTensor& each : part.tensors) {
    if (each.saved->frozen != frozen) continue;
    if (!each.tensor) {
      file.tensors.push_back(from_callback(each));
      continue;
    }
    Tensor& tensor = *each.tensor;
    const MutexLock lock(tensor.mutex);
    if (tensor.leases.host_writers + tensor.leases.device_writers > 0 &&
        tensor.last_writer != std::this_thread::get_id()) {
      return written_meanwhile(tensor);
    }
    SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, Access::kRead));
    const Stream values = part.core->stream_of(tensor, Access::kRead);
    file.tensors.push_back(
        as_of_now(arrays.add(*part.core, each.stored, extent_of(values, each.range),
                             values.next_use, block_bytes_of(tensor.spread, values)),
                  tensor));
  }
  return file;
}

OutgoingFile masters_file(const Part& part, Arrays& arrays) {
  OutgoingFile file{part.given->name + kMastersFile};
  for (const PartTensor& each : part.tensors) {
    if (!each.tensor) continue;
    Tensor& tensor = *each.tensor;
    const MutexLock lock(tensor.mutex);
    if (!tensor.trained || !tensor.master) continue;
    const StateFormat format = part.core->state_format();
    const Stream masters{tensor.master, optim::master_bytes(tensor.dtype, format)};
    Outgoing outgoing =
        arrays.add(*part.core, describe_masters(each, format), extent_of(masters, each.range),
                   part.core->prefetcher.next_step(), block_bytes_of(tensor.spread, masters));
    if (!tensor.replaced.empty()) {
      outgoing.produce = [&core = *part.core, &tensor, range = each.range](Sink sink) {
        const MutexLock streaming(tensor.mutex);
        return stream_masters(core, tensor, range, sink);
      };
    }
    file.tensors.push_back(as_of_now(std::move(outgoing), tensor));
  }
  return file;
}

OutgoingFile states_file(const Part& part, Arrays& arrays) {
  OutgoingFile file{part.given->name + kStatesFile};
  for (const auto& [name, state] : part.states) {
    const auto add = [&, &spread = state->spread](StoredTensor stored, const Stream& stream) {
      file.tensors.push_back(arrays.add(*part.core, std::move(stored), tier::whole(stream.buffer),
                                        part.core->prefetcher.next_step(),
                                        block_bytes_of(spread, stream)));
    };
    const std::array counters = {state->steps, state->seed};
    file.tensors.push_back({describe_counters(name), [counters](Sink sink) {
                              sink(std::as_bytes(std::span(counters)));
                              return absl::OkStatus();
                            }});
    const auto moments = describe_moments(name, whole_elements(*state), part.core->state_format());
    for (size_t i = 0; i < moments.size(); ++i) add(moments[i], state->moments[i]);
    if (state->v_max)
      add(describe_v_max(name, whole_elements(*state)), {state->v_max, sizeof(float)});
  }
  return file;
}

absl::StatusOr<std::vector<OutgoingFile>> files_of(std::span<const Part> parts, Arrays& arrays) {
  std::vector<OutgoingFile> files;
  for (const Part& part : parts) {
    for (const bool frozen : {false, true}) {
      SPILLWAY_ASSIGN_OR_RETURN(files.emplace_back(), tensors_file(part, frozen, arrays));
    }
    files.push_back(masters_file(part, arrays));
    files.push_back(states_file(part, arrays));
    if (const auto bytes = std::as_bytes(std::span(part.given->bytes)); !bytes.empty()) {
      const StoredTensor stored{"bytes", "U8", {bytes.size()}, bytes.size(), bytes.size()};
      files.push_back({part.given->name + kBytesFile, {from_memory(stored, bytes)}});
    }
  }
  std::erase_if(files, [](const OutgoingFile& file) { return file.tensors.empty(); });
  return files;
}

absl::Status save(const std::filesystem::path& path, std::span<const CheckpointPart> given,
                  const checkpoint::Team& team) {
  const auto parts = resolve_parts(given);
  Arrays arrays;
  auto files = parts.ok() ? files_of(*parts, arrays) : parts.status();
  SPILLWAY_RETURN_IF_ERROR(team.check("save a checkpoint", files.status()));
  std::set<std::string> names;
  for (const CheckpointPart& part : given) names.insert(part.name);
  const CheckpointBuffer buffer(*parts);
  return checkpoint::save_folder(path, std::move(names), *std::move(files), buffer.workspace(),
                                 team);
}

// A spill drive may take its last write before the save, or during it.
absl::Status rescue_and_save(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  const auto needs_rescue = [](const CheckpointPart& part) {
    if (part.engine == nullptr) return false;
    const Core& core = Inside::core(*part.engine);
    return !core.health().ok() || core.store->cannot_write();
  };
  SPILLWAY_ASSIGN_OR_RETURN(const checkpoint::Team team, team_of(parts));
  SPILLWAY_ASSIGN_OR_RETURN(const auto turns, take_turns(parts));
  // One rank's failure has stopped the others for good.
  if (team.ranks > 1) return save(path, parts, team);
  SPILLWAY_ASSIGN_OR_RETURN(const std::filesystem::path target, checkpoint::resolve(path));
  for (int attempt = 1;; ++attempt) {
    for (const CheckpointPart& part : parts) {
      if (part.engine == nullptr) continue;
      SPILLWAY_RETURN_IF_ERROR(Inside::core(*part.engine).rescue(target.parent_path()));
    }
    absl::Status status = save(path, parts, team);
    // A thread that trains soon comes to its step, and waits there.
    const bool again = absl::IsAborted(status)
                           ? attempt < 3
                           : attempt < 2 && std::ranges::any_of(parts, needs_rescue);
    if (status.ok() || !again) return status;
  }
}

}  // namespace
}  // namespace engine

absl::Status save_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  return annotate(engine::rescue_and_save(path, parts),
                  "cannot save the checkpoint '" + path.string() + "'");
}

}  // namespace spillway
