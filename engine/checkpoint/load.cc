#include "engine/checkpoint/load.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "checkpoint/json_walk.h"
#include "core/status.h"
#include "engine/checkpoint/restore.h"

namespace spillway::engine {
namespace {

using checkpoint::Tap;
using Reader = std::function<absl::Status(Tap)>;

std::string layout_of(const StoredTensor& tensor) {
  return absl::StrCat(tensor.dtype, " [", absl::StrJoin(tensor.shape, ", "), "]");
}

// What is to be done with each tensor of a part's files. Making it changes no value.
class PartLoader {
 public:
  PartLoader(const checkpoint::Folder& folder, const Part& part) : folder_(folder), part_(part) {}
  PartLoader(const PartLoader&) = delete;
  PartLoader& operator=(const PartLoader&) = delete;

  absl::Status match(const checkpoint::RankGroup& group) {
    for (const char* kind : {kTensorsFile, kFrozenFile, kMastersFile, kStatesFile}) {
      SPILLWAY_ASSIGN_OR_RETURN(
          auto file,
          checkpoint::JoinedFile::open(folder_, part_.given->name + kind, group.rank, group.ranks));
      for (const StoredTensor& saved :
           files_.emplace_back(std::move(file), &entries_of(kind)).first.tensors()) {
        entries_of(kind)[saved.name] = {&saved};
      }
    }
    for (const PartTensor& each : part_.tensors) match_tensor(each);
    for (const auto& [name, state] : part_.states) match_state(name, *state);
    for (const Entries* entries : {&values_, &states_}) {
      for (const auto& [name, entry] : *entries) {
        if (!entry.read) faults_.push_back(name + " is only in the checkpoint");
      }
    }
    if (faults_.empty()) return absl::OkStatus();
    constexpr size_t kShown = 10;
    if (const size_t count = faults_.size(); count > kShown) {
      faults_.resize(kShown);
      faults_.push_back(absl::StrCat("and ", count - kShown, " more"));
    }
    return absl::FailedPreconditionError(absl::StrCat("part ", checkpoint::quote(part_.given->name),
                                                      " differs: ", absl::StrJoin(faults_, "; ")));
  }

  // Makes every buffer that `load` will fill, and reserves the disk for them.
  absl::Status prepare() {
    if (part_.engine == nullptr) return absl::OkStatus();
    const PartEngine& engine = *part_.engine;
    for (const PartTensor& each : part_.tensors) {
      if (!each.tensor) continue;
      if (masters_.contains(each.stored.name))
        SPILLWAY_RETURN_IF_ERROR(engine.masters.make_trainable(*each.tensor));
      const MutexLock lock(each.tensor->mutex);
      SPILLWAY_RETURN_IF_ERROR(each.tensor->check_unleased());
      SPILLWAY_RETURN_IF_ERROR(engine.masters.make_current(*each.tensor, each.range));
    }
    for (const auto& [state, array_count] : array_counts_) {
      SPILLWAY_RETURN_IF_ERROR(engine.states.make_current(*state));
      engine.states.allocate(*state, array_count);
    }
    for (const uint64_t bytes : converted_bytes_) {
      if (bytes > 0) room_.emplace_back(engine.store, Role::kOptimizerState, bytes);
    }
    return engine.store.reserve();
  }

  absl::Status verify(const io::Workspace& workspace) const {
    for (const auto& [file, entries] : files_) {
      for (const std::string& name : file.files_to_verify())
        SPILLWAY_RETURN_IF_ERROR(folder_.verify(name, workspace));
    }
    return absl::OkStatus();
  }

  absl::Status load(const io::Workspace& workspace) const {
    for (const auto& [state, array_count] : array_counts_)
      part_.engine->states.reset(*state, array_count);
    for (const auto& file : files_) {
      SPILLWAY_RETURN_IF_ERROR(file.first.read(
          workspace,
          [&](const StoredTensor& tensor) { return file.second->at(tensor.name).block_bytes; },
          [&](const StoredTensor& tensor, Tap tap) {
            const Reader& read = file.second->at(tensor.name).read;
            return read ? annotate(read(tap), tensor.name) : absl::OkStatus();
          }));
    }
    return absl::OkStatus();
  }

 private:
  struct Entry {
    const StoredTensor* saved = nullptr;
    Reader read;
    uint64_t block_bytes = 0;  // of the share that is wanted
  };
  using Entries = std::map<std::string, Entry>;

  Entries& entries_of(std::string_view kind) {
    return kind == kMastersFile ? masters_ : kind == kStatesFile ? states_ : values_;
  }

  void expect(Entries& entries, const StoredTensor& wanted, uint64_t block_bytes, Reader read) {
    const auto found = entries.find(wanted.name);
    if (found == entries.end()) return faults_.push_back(wanted.name + " is not in the checkpoint");
    const StoredTensor& saved = *found->second.saved;
    found->second = {&saved, std::move(read), block_bytes};
    if (saved.dtype == wanted.dtype && saved.shape == wanted.shape) return;
    faults_.push_back(absl::StrCat(wanted.name, " is ", layout_of(saved), " in the checkpoint and ",
                                   layout_of(wanted), " here"));
  }

  void match_tensor(const PartTensor& each) {
    if (!each.tensor) {
      return expect(values_, each.stored, 0, [&each](Tap tap) {
        return checkpoint::in_pieces(each.stored.bytes, kCopyBytes,
                                     [&](uint64_t at, std::span<std::byte> piece) {
                                       tap(piece);
                                       return each.saved->copy(Access::kOverwrite, at, piece);
                                     });
      });
    }
    const PartEngine& engine = *part_.engine;
    const Tensor& tensor = *each.tensor;
    const auto masters = masters_.find(each.stored.name);
    const bool has_masters = masters != masters_.end();
    const size_t faults_before = faults_.size();
    expect(values_, each.stored, block_bytes_of(tensor.sharding, size_of(tensor.dtype)),
           [&engine, &each, has_masters](Tap tap) {
             return load_values(engine, each, has_masters, tap);
           });
    if (!has_masters || faults_.size() > faults_before) return;
    const optim::MasterFormat own = engine.masters.format_of(tensor);
    if (own.bytes() == 0)
      return faults_.push_back(each.stored.name + " has masters only in the checkpoint");
    const auto saved =
        optim::MasterFormat::of_saved(tensor.dtype, masters->second.saved->dtype).value_or(own);
    expect(masters_, describe_masters(each, saved), block_bytes_of(tensor.sharding, saved.bytes()),
           [&engine, &each, saved](Tap tap) { return load_masters(engine, each, saved, tap); });
  }

  void match_state(const std::string& name, State& state) {
    const PartEngine& engine = *part_.engine;
    if (!states_.contains(describe_counters(name).name))
      return faults_.push_back("the state " + name + " is not in the checkpoint");
    expect(states_, describe_counters(name), 0, [&engine, &state](Tap tap) {
      std::array<uint64_t, 2> counters{};
      tap(std::as_writable_bytes(std::span(counters)));
      state.steps = counters[0];
      engine.states.set_seed(state, counters[1]);
      return absl::OkStatus();
    });
    const auto is_saved = [&](const optim::StateArray& array) {
      return states_.contains(describe_array(name, 0, array).name);
    };
    const optim::UpdateRule& other = state.rule->in_other_format();
    const bool converts = !is_saved(state.rule->arrays[0]) && is_saved(other.arrays[0]);
    const optim::UpdateRule& saved = converts ? other : *state.rule;
    const auto converter = converts ? std::make_shared<Converter>(engine, state) : nullptr;
    const size_t array_count = saved.required_arrays() + (is_saved(saved.arrays.back()) ? 1 : 0);
    array_counts_.emplace_back(&state, array_count);
    for (size_t i = 0; i < array_count; ++i) {
      const optim::StateArray& array = saved.arrays[i];
      Reader read = [&engine, &state, i](Tap tap) { return load_array(engine, state, i, tap); };
      if (converts && i < saved.required_arrays()) {
        read = [converter, i](Tap tap) { return converter->take(i, tap); };
        converted_bytes_[i] = std::max(converted_bytes_[i], array.bytes_of(state.elements));
      }
      expect(states_, describe_array(name, state.whole_elements(), array),
             block_bytes_of(state.sharding, array.group_bytes, array.group_elements),
             std::move(read));
    }
  }

  const checkpoint::Folder& folder_;
  const Part& part_;
  Entries values_, masters_, states_;
  std::deque<std::pair<checkpoint::JoinedFile, const Entries*>> files_;
  std::vector<std::string> faults_;
  std::vector<std::pair<State*, size_t>> array_counts_;
  // The most that each array of the other format takes while it waits to be converted.
  std::array<uint64_t, optim::kMaxStateArrays> converted_bytes_{};
  std::deque<tier::Reservation> room_;
};

}  // namespace

absl::Status check_has_part(const checkpoint::Folder& folder, const std::string& part) {
  if (folder.manifest.parts.contains(part)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("it has no part ", checkpoint::quote(part), ", only [",
                                          absl::StrJoin(folder.manifest.parts, ", "), "]"));
}

absl::Status load_parts(const checkpoint::Folder& folder,
                        const absl::StatusOr<std::vector<Part>>& parts,
                        const checkpoint::RankGroup& group) {
  std::deque<PartLoader> loaders;
  std::optional<CheckpointBuffer> buffer;
  const auto check = [&]() -> absl::Status {
    SPILLWAY_RETURN_IF_ERROR(parts.status());
    for (const Part& part : *parts) {
      SPILLWAY_RETURN_IF_ERROR(check_has_part(folder, part.given->name));
      SPILLWAY_RETURN_IF_ERROR(loaders.emplace_back(folder, part).match(group));
    }
    for (PartLoader& loader : loaders) SPILLWAY_RETURN_IF_ERROR(loader.prepare());
    buffer.emplace(*parts);
    for (const PartLoader& loader : loaders) {
      SPILLWAY_RETURN_IF_ERROR(loader.verify(buffer->workspace()));
    }
    return absl::OkStatus();
  };
  const std::string what =
      absl::StrCat("load the checkpoint of time ", folder.manifest.saved_at_ns);
  SPILLWAY_RETURN_IF_ERROR(group.check(what, check()));

  // Half of one run beside half of another must never train.
  absl::Status status = absl::AbortedError("an exception was thrown");
  const absl::Cleanup stop_engines = [&] {
    for (const Part& part : *parts) {
      if (part.engine == nullptr) continue;
      part.engine->health.fail(annotate(status, "a checkpoint was only partly loaded"))
          .IgnoreError();
    }
  };
  absl::Status loaded;
  for (const PartLoader& loader : loaders) {
    if (loaded.ok()) loaded = loader.load(buffer->workspace());
  }
  return status = group.check(what, loaded);
}

}  // namespace spillway::engine
