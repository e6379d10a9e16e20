// Turns what a Checkpoint names into the engine's parts, and back.

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <cstring>
#include <sstream>

#include "libtorch/journal.h"
#include "libtorch/named_tensors.h"
#include "libtorch/saved_form.h"
#include "libtorch/trainer.h"
#include "spillway/libtorch.h"

namespace spillway {
namespace libtorch {

// What a checkpoint keeps of a parameter group. All are doubles, so that it has no padding.
struct GroupRecord {
  double parameters, decoupled, lr, beta1, beta2, eps, weight_decay, amsgrad;
};

namespace {

template <typename T>
std::string packed(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <typename T>
std::vector<T> unpacked(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return values;
}

template <typename Options>
void restore_options(torch::optim::OptimizerOptions& options, const GroupRecord& saved) {
  dynamic_cast<Options&>(options)
      .lr(saved.lr)
      .betas({saved.beta1, saved.beta2})
      .eps(saved.eps)
      .weight_decay(saved.weight_decay)
      .amsgrad(saved.amsgrad != 0);
}

struct SchedulerCount : torch::optim::LRScheduler {
  static auto& of(LRScheduler& scheduler) { return scheduler.*(&SchedulerCount::step_count_); }
};

std::string text_of(const TileSizes& tiles) {
  return absl::StrCat(" ", tiles.tile_bytes, " ", tiles.tiled_above_bytes, " ",
                      tiles.stored_above_bytes);
}

// The saved sizes, as far as this budget has room for them. Zeros are those of no device.
void restore_tiles(std::istream& text, TileSizes& tiles) {
  TileSizes saved;
  text >> saved.tile_bytes >> saved.tiled_above_bytes >> saved.stored_above_bytes;
  if (!text || saved.tile_bytes == 0) return;
  tiles = {std::min(tiles.tile_bytes, saved.tile_bytes),
           std::min(tiles.tiled_above_bytes, saved.tiled_above_bytes),
           std::min(tiles.stored_above_bytes, saved.stored_above_bytes)};
}

}  // namespace

// For a load, making it changes no value, and `finish` does what the engine cannot.
class Collection {
 public:
  // `reader` is null for a save.
  Collection(const Checkpoint& checkpoint, const CheckpointReader* reader)
      : reader_(reader), rank_(rank_in(checkpoint)) {
    // An optimizer may move its parameters into the store as it looks at them.
    for (const bool optimizers : {true, false}) {
      for (const auto& [name, item] : checkpoint.items_) {
        if (std::holds_alternative<Optimizer*>(item) != optimizers) continue;
        CheckpointPart& part = parts_.emplace_back(CheckpointPart{name});
        if (reader != nullptr) part.bytes = check(reader->bytes(name, rank_));
        std::visit([&](const auto& each) { add(part, each); }, item);
      }
    }
  }

  static int rank_in(const Checkpoint& checkpoint) {
    int rank = 0;
    const auto look_at = [&](const at::Tensor& tensor) {
      if (const ManagedStorage* const managed = ManagedStorage::of(tensor))
        rank = std::max(rank, managed->engine().rank());
    };
    for (const auto& [name, item] : checkpoint.items_) {
      if (const auto* const optimizer = std::get_if<Optimizer*>(&item)) {
        rank = std::max(rank, trainer_of(**optimizer).engine().rank());
      } else if (const auto* const module = std::get_if<torch::nn::Module*>(&item)) {
        for (const NamedTensor& named : named_tensors(**module)) look_at(named.tensor);
      } else if (const auto* const tensor = std::get_if<at::Tensor>(&item)) {
        look_at(*tensor);
      }
    }
    return rank;
  }

  std::span<const CheckpointPart> parts() const { return parts_; }
  void finish() const {
    for (const auto& action : afterwards_) action();
  }

 private:
  void require(bool matches, const CheckpointPart& part, const std::string& difference) const {
    TORCH_CHECK(reader_ == nullptr || matches, "spillway: cannot load the checkpoint: part '",
                part.name, "' differs: ", difference);
  }

  void add(CheckpointPart& part, std::string* bytes) {
    if (reader_ == nullptr) part.bytes = *bytes;
    afterwards_.emplace_back([bytes, saved = part.bytes] { *bytes = saved; });
  }

  void add(CheckpointPart& part, torch::optim::LRScheduler* scheduler) {
    auto& count = SchedulerCount::of(*scheduler);
    if (reader_ == nullptr) part.bytes = packed<uint64_t>({count});
    require(part.bytes.size() == sizeof(uint64_t), part, "it is not a scheduler");
    afterwards_.emplace_back(
        [&count, saved = unpacked<uint64_t>(part.bytes)[0]] { count = saved; });
  }

  // Each state follows its length, the CPU's first. A GPU's is left out or ignored without one.
  void add(CheckpointPart& part, std::monostate /*random*/) {
    std::vector<c10::Device> devices;
    for (const auto& runtime : Runtime::all()) {
      if (runtime->device_index < 0 || !devices.empty()) continue;
      devices.emplace_back(c10::kCUDA, runtime->device_index);
    }
    const RandomState random(devices);
    size_t at = 0;
    for (const auto& [generator, state] : random.states()) {
      const std::string length = packed<uint64_t>({state.nbytes()});
      if (reader_ == nullptr) {
        part.bytes += length;
        part.bytes.append(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
      } else if (at == 0 || at < part.bytes.size()) {
        const std::string saved = part.bytes.substr(at, length.size() + state.nbytes());
        require(saved.starts_with(length) && saved.size() == length.size() + state.nbytes(), part,
                "it is not the state of this LibTorch's generator for " + generator.device().str());
        std::memcpy(state.mutable_data_ptr(), &saved[length.size()], state.nbytes());
        at += saved.size();
      }
    }
    // A rank that is new would repeat another's numbers.
    if (reader_ != nullptr && rank_ < reader_->ranks())
      afterwards_.emplace_back([random] { random.restore(); });
  }

  void add(CheckpointPart& part, Optimizer* optimizer) {
    Trainer& trainer = trainer_of(*optimizer);
    const std::vector<TensorGroup> groups = translate(optimizer->param_groups());
    std::vector<GroupRecord> own;
    own.reserve(groups.size());
    for (const auto& [parameters, o] : groups) {
      own.push_back({static_cast<double>(parameters.size()), o.decoupled_weight_decay ? 1.0 : 0.0,
                     o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, o.amsgrad ? 1.0 : 0.0});
    }
    part.engine = &trainer.engine();
    if (reader_ == nullptr) {
      part.bytes = packed(own);
      part.states = trainer.states(groups, nullptr);
      return;
    }
    const auto saved = unpacked<GroupRecord>(part.bytes);
    const auto describe = [](const std::vector<GroupRecord>& records) {
      return absl::StrJoin(records, ", ", [](std::string* out, const GroupRecord& group) {
        absl::StrAppend(out, static_cast<uint64_t>(group.parameters), " for ",
                        group.decoupled != 0 ? "AdamW" : "Adam");
      });
    };
    require(describe(saved) == describe(own), part,
            "its groups of parameters are [" + describe(saved) + "] in the checkpoint and [" +
                describe(own) + "] here");
    const std::vector<std::string> names = reader_->states(part.name);
    part.states = trainer.states(groups, &names);
    afterwards_.emplace_back([optimizer, &trainer, saved, states = part.states] {
      trainer.keep_only(states);
      for (size_t i = 0; i < saved.size(); ++i) {
        (saved[i].decoupled != 0
             ? restore_options<torch::optim::AdamWOptions>
             : restore_options<torch::optim::AdamOptions>)(optimizer->param_groups()[i].options(),
                                                           saved[i]);
      }
    });
  }

  void add(CheckpointPart& part, const at::Tensor& tensor) {
    TORCH_CHECK(tensor.defined(), "spillway: the tensor '", part.name, "' is undefined");
    add(part, std::vector<NamedTensor>{{tensor, false, {part.name}}});
  }
  void add(CheckpointPart& part, torch::nn::Module* module) { add(part, named_tensors(*module)); }

  // Its bytes are a line of tile sizes, and one for each tensor that is saved in another order.
  void add(CheckpointPart& part, const std::vector<NamedTensor>& tensors) {
    std::shared_ptr<Runtime> runtime;
    std::string orders;
    for (const auto& [tensor, is_parameter, names] : tensors) {
      part.tensors.push_back(saved_form(names[0], tensor));
      part.tensors.back().frozen = is_parameter && !tensor.requires_grad();
      const ManagedStorage* const managed = saved_in_place(tensor);
      afterwards_.emplace_back([managed, written = tensor] {
        if (managed != nullptr && managed->mirrored()) managed->copy_from_engine();
        if (!written.is_inference()) written.unsafeGetTensorImpl()->bump_version();
      });
      if (managed == nullptr) continue;
      TORCH_CHECK(!runtime || runtime == managed->runtime(), "spillway: ", names[0],
                  " belongs to another Offload than the rest of '", part.name,
                  "'; add the modules of each to the checkpoint by themselves");
      runtime = managed->runtime();
      if (managed->mirrored()) managed->copy_to_engine();
      if (reader_ != nullptr) managed->before_write();
      if (reader_ != nullptr && tensor.requires_grad()) managed->note_masters();
      if (!tensor.is_contiguous()) {
        absl::StrAppend(&orders, "strides ", absl::StrJoin(tensor.strides(), ","), " ", names[0],
                        "\n");
      }
    }
    if (runtime) part.engine = &runtime->engine;
    if (reader_ == nullptr) {
      part.bytes =
          absl::StrCat("tiles", text_of(runtime ? runtime->host_tiles : TileSizes{}),
                       text_of(runtime ? runtime->device_tiles : TileSizes{}), "\n", orders);
      return;
    }
    const std::string saved_orders = part.bytes.substr(part.bytes.find('\n') + 1);
    require(part.bytes.starts_with("tiles "), part, "it is not a module or a tensor");
    require(saved_orders == orders, part,
            "the managed tensors that are not contiguous are\n" + saved_orders +
                "in the checkpoint, and\n" + orders +
                "here. Give them the same memory format, and manage them before loading");
    if (!runtime || runtime->config.tile_size) return;
    afterwards_.emplace_back([runtime, line = part.bytes.substr(std::strlen("tiles"))] {
      std::istringstream text(line);
      restore_tiles(text, runtime->host_tiles);
      restore_tiles(text, runtime->device_tiles);
    });
  }

  const CheckpointReader* const reader_;
  const int rank_;
  std::vector<CheckpointPart> parts_;
  std::vector<std::function<void()>> afterwards_;
};

int rank_in(const Checkpoint& checkpoint) { return Collection::rank_in(checkpoint); }

namespace {

void load_from(const CheckpointReader& reader, const Checkpoint& checkpoint) {
  const c10::NoGradGuard no_grad;
  const Collection collection(checkpoint, &reader);
  check(reader.load(collection.parts()));
  collection.finish();
}

}  // namespace
}  // namespace libtorch

void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  const c10::NoGradGuard no_grad;
  libtorch::check(save_checkpoint(path, libtorch::Collection(checkpoint, nullptr).parts()));
}

void load_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  libtorch::load_from(libtorch::check(CheckpointReader::open(path)), checkpoint);
}

void save_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     Optimizer& optimizer) {
  save_checkpoint(path,
                  Checkpoint().add("model", model).add("optimizer", optimizer).add_random_state());
}

void load_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     Optimizer& optimizer) {
  const CheckpointReader reader = libtorch::check(CheckpointReader::open(path));
  Checkpoint checkpoint;
  checkpoint.add("model", model).add("optimizer", optimizer);
  if (std::ranges::binary_search(reader.parts(), "random")) checkpoint.add_random_state();
  libtorch::load_from(reader, checkpoint);
}

}  // namespace spillway
