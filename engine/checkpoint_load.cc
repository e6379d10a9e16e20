#include "engine/checkpoint_load.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "checkpoint/json_walk.h"
#include "core/status.h"
#include "engine/restore.h"
#include "engine/state.h"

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

  absl::Status match(const checkpoint::Team& team) {
    for (const char* kind : {kTensorsFile, kFrozenFile, kMastersFile, kStatesFile}) {
      SPILLWAY_ASSIGN_OR_RETURN(
          auto file,
          checkpoint::JoinedFile::open(folder_, part_.given->name + kind, team.rank, team.ranks));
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
    if (part_.core == nullptr) return absl::OkStatus();
    tier::TensorStore& store = *part_.core->store;
    for (const PartTensor& each : part_.tensors) {
      if (!each.tensor) continue;
      if (masters_.contains(each.stored.name)) {
        SPILLWAY_RETURN_IF_ERROR(make_trainable(*part_.core, *each.tensor));
      }
      SPILLWAY_RETURN_IF_ERROR(lock_and_check_unleased(*each.tensor));
    }
    for (const auto& [name, state] : part_.states) {
      if (!state->v_max && states_.contains(describe_v_max(name, 0).name))
        make_v_max(*part_.core, *state);
    }
    if (most_converted_ > 0) {
      for (const Stream& stream : moment_streams(other_than(part_.core->state_format()))) {
        room_.emplace_back(store, Role::kOptimizerState, stream.bytes_of(most_converted_));
      }
    }
    return store.reserve();
  }

  absl::Status verify(const io::Workspace& workspace) const {
    for (const auto& [file, entries] : files_) {
      for (const std::string& name : file.files_to_verify())
        SPILLWAY_RETURN_IF_ERROR(folder_.verify(name, workspace));
    }
    return absl::OkStatus();
  }

  absl::Status load(const io::Workspace& workspace) const {
    for (const auto& [name, state] : part_.states) {
      if (!state->v_max || states_.contains(describe_v_max(name, 0).name)) continue;
      state->v_max = nullptr;
      make_v_max(*part_.core, *state);
    }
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
    Core& core = *part_.core;
    const auto masters = masters_.find(each.stored.name);
    const bool has_masters = masters != masters_.end();
    const size_t faults_before = faults_.size();
    expect(
        values_, each.stored,
        block_bytes_of(each.tensor->spread, {.element_bytes = size_of(each.tensor->dtype)}),
        [&core, &each, has_masters](Tap tap) { return load_values(core, each, has_masters, tap); });
    if (!has_masters || faults_.size() > faults_before) return;
    if (optim::master_bytes(each.tensor->dtype) == 0) {
      return faults_.push_back(each.stored.name + " has masters only in the checkpoint");
    }
    const StateFormat own = core.state_format();
    const bool converts = masters->second.saved->dtype != describe_masters(each, own).dtype;
    const StateFormat saved = converts ? other_than(own) : own;
    expect(masters_, describe_masters(each, saved),
           block_bytes_of(each.tensor->spread,
                          {.element_bytes = optim::master_bytes(each.tensor->dtype, saved)}),
           [&core, &each, converts](Tap tap) { return load_masters(core, each, converts, tap); });
  }

  void match_state(const std::string& name, State& state) {
    Core& core = *part_.core;
    if (!states_.contains(describe_counters(name).name)) {
      return faults_.push_back("the state " + name + " is not in the checkpoint");
    }
    expect(states_, describe_counters(name), 0, [&core, &state](Tap tap) {
      std::array<uint64_t, 2> counters{};
      tap(std::as_writable_bytes(std::span(counters)));
      state.steps = counters[0];
      core.registry.retire_seed(state.seed = counters[1]);
      return absl::OkStatus();
    });
    const StateFormat own = core.state_format();
    const bool converts = !states_.contains(describe_moments(name, 0, own)[0].name);
    const StateFormat saved = converts ? other_than(own) : own;
    const auto moments = describe_moments(name, whole_elements(state), saved);
    const auto converter = converts ? std::make_shared<Converter>(core, state) : nullptr;
    if (converts) most_converted_ = std::max(most_converted_, state.elements);
    for (size_t i = 0; i < moments.size(); ++i) {
      expect(states_, moments[i], block_bytes_of(state.spread, state_stream(saved, i)),
             [&core, &state, converter, i](Tap tap) {
               if (converter) return converter->take(i, tap);
               return load_array(core, state.moments[i].buffer, tap);
             });
    }
    if (const StoredTensor v_max = describe_v_max(name, whole_elements(state));
        states_.contains(v_max.name)) {
      expect(states_, v_max, block_bytes_of(state.spread, state_stream(saved, kVMaxArray)),
             [&core, &state](Tap tap) { return load_array(core, state.v_max, tap); });
    }
  }

  const checkpoint::Folder& folder_;
  const Part& part_;
  Entries values_, masters_, states_;
  std::deque<std::pair<checkpoint::JoinedFile, const Entries*>> files_;
  std::vector<std::string> faults_;
  uint64_t most_converted_ = 0;  // elements
  std::deque<tier::Announcement> room_;
};

}  // namespace

std::vector<std::string> saved_states(const checkpoint::Folder& folder, const std::string& part) {
  std::vector<std::string> names;
  const std::string suffix = describe_counters("").name;
  if (const checkpoint::Shard* const file =
          folder.find(folder.manifest.file_of(part + kStatesFile, 0))) {
    for (const auto& [tensor, offset_bytes] : file->entries) {
      if (!tensor.name.ends_with(suffix)) continue;
      names.push_back(tensor.name.substr(0, tensor.name.size() - suffix.size()));
    }
  }
  std::ranges::sort(names);
  return names;
}

absl::Status check_has_part(const checkpoint::Folder& folder, const std::string& part) {
  if (folder.manifest.parts.contains(part)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("it has no part ", checkpoint::quote(part), ", only [",
                                          absl::StrJoin(folder.manifest.parts, ", "), "]"));
}

absl::Status load_parts(const checkpoint::Folder& folder, std::span<const CheckpointPart> given) {
  SPILLWAY_ASSIGN_OR_RETURN(const checkpoint::Team team, team_of(given));
  std::vector<Part> parts;
  std::deque<PartLoader> loaders;
  std::optional<CheckpointBuffer> buffer;
  const auto check = [&]() -> absl::Status {
    SPILLWAY_ASSIGN_OR_RETURN(parts, resolve_parts(given));
    for (const Part& part : parts) {
      SPILLWAY_RETURN_IF_ERROR(check_has_part(folder, part.given->name));
      SPILLWAY_RETURN_IF_ERROR(loaders.emplace_back(folder, part).match(team));
    }
    for (PartLoader& loader : loaders) SPILLWAY_RETURN_IF_ERROR(loader.prepare());
    buffer.emplace(parts);
    for (const PartLoader& loader : loaders) {
      SPILLWAY_RETURN_IF_ERROR(loader.verify(buffer->workspace()));
    }
    return absl::OkStatus();
  };
  const std::string what =
      absl::StrCat("load the checkpoint of time ", folder.manifest.saved_at_ns);
  SPILLWAY_RETURN_IF_ERROR(team.check(what, check()));

  // Half of one run beside half of another must never train.
  absl::Status status = absl::AbortedError("an exception was thrown");
  const absl::Cleanup stop_engines = [&] {
    for (const Part& part : parts) {
      if (part.core == nullptr) continue;
      part.core->pipeline.fail(annotate(status, "a checkpoint was only partly loaded"));
    }
  };
  absl::Status loaded;
  for (const PartLoader& loader : loaders) {
    if (loaded.ok()) loaded = loader.load(buffer->workspace());
  }
  return status = team.check(what, loaded);
}

}  // namespace spillway::engine
