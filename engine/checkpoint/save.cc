#include "engine/checkpoint/save.h"

#include "core/status.h"

namespace spillway::engine {
namespace {

using checkpoint::Outgoing;
using checkpoint::OutgoingFile;
using checkpoint::Sink;

// The arrays of a checkpoint in the order in which they are written, so that reading ahead can go
// from one into the next.
class Arrays {
 public:
  // Those elements of the operand.
  Outgoing add(const PartEngine& engine, StoredTensor stored, const Operand& operand, Segment range,
               const std::optional<BlockCyclic>& sharding) {
    arrays_.push_back({&engine, extent_of(operand, range), operand.next_use, stored.name});
    return {std::move(stored),
            [this, index = arrays_.size() - 1](Sink sink) { return produce(index, sink); },
            block_bytes_of(sharding, operand.element_bytes, operand.group_elements)};
  }

 private:
  struct Array {
    const PartEngine* engine;
    tier::Extent extent;
    Tick next_use;
    std::string name;
  };

  absl::Status produce(size_t index, Sink sink) {
    const Array& array = arrays_[index];
    std::exchange(next_, index + 1) == index ? window_.pop() : window_.clear();
    const uint64_t end = array.extent.offset_bytes + array.extent.bytes;
    const uint64_t depth_bytes = array.engine->store.read_ahead_bytes();
    const auto visit = [&](const Piece& piece) {
      window_.fill(minus_or_zero(depth_bytes, end - piece.first),
                   [&](size_t ahead) { return fetch(next_ + ahead, depth_bytes); });
      sink({piece.data[0], piece.elements});
    };
    return annotate(
        array.engine->copies.scan_state(
            kCheckpointName, {Operand{array.extent.buffer, 1, Access::kRead, array.next_use}},
            {array.extent.offset_bytes, end}, visit),
        array.name);
  }

  // Asks for the start of that array.
  std::optional<uint64_t> fetch(size_t index, uint64_t depth_bytes) const {
    if (index == arrays_.size()) return std::nullopt;
    const auto& [engine, extent, next_use, name] = arrays_[index];
    engine->store.prefetch(
        {extent.buffer, extent.offset_bytes, std::min(extent.bytes, depth_bytes / 2)},
        engine->store.now());
    return extent.bytes;
  }

  std::vector<Array> arrays_;
  size_t next_ = 0;  // the array at which the window starts
  ReadAhead window_;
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
    SPILLWAY_RETURN_IF_ERROR(tensor.check_one_tier(Tier::kHost, Access::kRead));
    const Operand values = part.engine->copies.values_of(tensor, Access::kRead);
    file.tensors.push_back(as_of_now(
        arrays.add(*part.engine, each.stored, values, each.range, tensor.sharding), tensor));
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
    Masters& masters = part.engine->masters;
    Outgoing outgoing =
        arrays.add(*part.engine, describe_masters(each, masters.format_of(tensor)),
                   masters.operand_of(tensor, Access::kRead), each.range, tensor.sharding);
    if (!tensor.replaced.empty()) {
      outgoing.produce = [&masters, &tensor, range = each.range](Sink sink) {
        const MutexLock streaming(tensor.mutex);
        return masters.read_stored(tensor, range, sink);
      };
    }
    file.tensors.push_back(as_of_now(std::move(outgoing), tensor));
  }
  return file;
}

OutgoingFile states_file(const Part& part, Arrays& arrays) {
  OutgoingFile file{part.given->name + kStatesFile};
  for (const auto& [name, state] : part.states) {
    const std::array counters = {state->steps, state->seed};
    file.tensors.push_back({describe_counters(name), [counters](Sink sink) {
                              sink(std::as_bytes(std::span(counters)));
                              return absl::OkStatus();
                            }});
    for (size_t i = 0; i < state->valid_arrays; ++i) {
      file.tensors.push_back(arrays.add(
          *part.engine, describe_array(name, state->whole_elements(), state->rule->arrays[i]),
          part.engine->states.operand_of(*state, i, Access::kRead), {0, state->elements},
          state->sharding));
    }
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

}  // namespace

absl::Status save_parts(const std::filesystem::path& path,
                        const absl::StatusOr<std::vector<Part>>& parts,
                        const checkpoint::RankGroup& group) {
  Arrays arrays;
  auto files = parts.ok() ? files_of(*parts, arrays) : parts.status();
  SPILLWAY_RETURN_IF_ERROR(group.check("save a checkpoint", files.status()));
  std::set<std::string> names;
  for (const Part& part : *parts) names.insert(part.given->name);
  const CheckpointBuffer buffer(*parts);
  return checkpoint::save_folder(path, std::move(names), *std::move(files), buffer.workspace(),
                                 group);
}

}  // namespace spillway::engine
