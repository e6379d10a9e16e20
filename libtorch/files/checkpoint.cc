// Turns what a Checkpoint names into the engine's parts, and back.

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/util/strides.h>

#include <cstring>
#include <sstream>

#include "libtorch/autograd/journal.h"
#include "libtorch/files/named_tensors.h"
#include "libtorch/files/saved_form.h"
#include "libtorch/files/saved_state.h"
#include "libtorch/storage/late_masters.h"
#include "libtorch/train/trainer.h"
#include "spillway/libtorch.h"

namespace spillway {
namespace libtorch {

// What a checkpoint keeps of a parameter group. All are doubles, so that it has no padding.
struct GroupRecord {
  // The kinds, by their numbers. SGD has its momentum and dampening in place of the betas, and
  // Nesterov in place of amsgrad.
  static constexpr std::array kKinds = {"Adam", "AdamW", "SGD"};

  static GroupRecord of(const TensorGroup& group) {
    const auto count = static_cast<double>(group.parameters.size());
    if (const auto* o = std::get_if<SgdOptions>(&group.options))
      return {count,        2, o->lr,           o->momentum,
              o->dampening, 0, o->weight_decay, o->nesterov ? 1.0 : 0.0};
    const auto& o = std::get<AdamOptions>(group.options);
    return {count,          o.decoupled_weight_decay ? 1.0 : 0.0,
            o.lr,           o.beta1,
            o.beta2,        o.eps,
            o.weight_decay, o.amsgrad ? 1.0 : 0.0};
  }
  RuleOptions options() const {
    if (kind == 2) return SgdOptions{lr, beta1, beta2, weight_decay, amsgrad != 0};
    return AdamOptions{lr, beta1, beta2, eps, weight_decay, kind == 1, amsgrad != 0};
  }
  const char* name() const {
    return kind >= 0 && kind < kKinds.size() ? kKinds[static_cast<size_t>(kind)] : "another rule";
  }

  double parameters, kind, lr, beta1, beta2, eps, weight_decay, amsgrad;
};

namespace {

// Beside an optimizer's part, if any of its states are not contiguous.
constexpr const char* kOrdersPart = "-strides";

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
  Collection(const Checkpoint& checkpoint, std::shared_ptr<const CheckpointReader> reader)
      : reader_(std::move(reader)), turns_(runtimes_in(checkpoint)), rank_(rank_in(checkpoint)) {
    forget_outdated_masters();
    // An optimizer may move its parameters into the store as it looks at them.
    for (const bool optimizers : {true, false}) {
      for (const auto& [name, item] : checkpoint.items_) {
        if (std::holds_alternative<Optimizer*>(item) != optimizers) continue;
        CheckpointPart part{name};
        if (reader_ != nullptr) part.bytes = check(reader_->bytes(name, rank_));
        std::visit([&](const auto& each) { add(part, each); }, item);
        parts_.push_back(std::move(part));
      }
    }
  }

  static std::set<std::shared_ptr<Runtime>> runtimes_in(const Checkpoint& checkpoint) {
    std::set<std::shared_ptr<Runtime>> runtimes;
    const auto look_at = [&](const at::Tensor& tensor) {
      if (const ManagedStorage* const managed = ManagedStorage::of(tensor))
        runtimes.insert(managed->runtime());
    };
    for (const auto& [name, item] : checkpoint.items_) {
      if (const auto* const optimizer = std::get_if<Optimizer*>(&item)) {
        runtimes.insert(trainer_of(**optimizer).runtime());
      } else if (const auto* const other = std::get_if<torch::optim::Optimizer*>(&item)) {
        for (const auto& group : (*other)->param_groups())
          std::ranges::for_each(group.params(), look_at);
      } else if (const auto* const module = std::get_if<torch::nn::Module*>(&item)) {
        for (const NamedTensor& named : named_tensors(**module)) look_at(named.tensor);
      } else if (const auto* const tensor = std::get_if<at::Tensor>(&item)) {
        look_at(*tensor);
      }
    }
    return runtimes;
  }

  static int rank_in(const Checkpoint& checkpoint) {
    int rank = 0;
    for (const auto& runtime : runtimes_in(checkpoint))
      rank = std::max(rank, runtime->engine.rank());
    return rank;
  }

  std::span<const CheckpointPart> parts() const { return parts_; }
  void finish() const {
    for (const auto& action : afterwards_) action();
    give_masters(masters_of_copies_);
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
    c10::Device device = c10::kCPU;
    for (const auto& runtime : Runtime::all()) {
      if (device.is_cpu()) device = runtime->device();
    }
    const RandomState random({device});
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
    for (const TensorGroup& group : groups) own.push_back(GroupRecord::of(group));
    part.engine = &trainer.runtime()->engine;
    if (reader_ == nullptr) {
      part.bytes = packed(own);
      SavedOrders orders;
      for (const auto& [index, parameter, state] : trainer.members()) {
        part.states.push_back({std::to_string(index), state->id()});
        orders.add(std::to_string(index), state->layout());
      }
      // Without this part, even an empty one, a load takes each state to be in its weight's order.
      parts_.push_back({.name = part.name + kOrdersPart, .bytes = orders.text()});
      return;
    }
    const auto saved = unpacked<GroupRecord>(part.bytes);
    const auto describe = [](const std::vector<GroupRecord>& records) {
      return absl::StrJoin(records, ", ", [](std::string* out, const GroupRecord& group) {
        absl::StrAppend(out, static_cast<uint64_t>(group.parameters), " for ", group.name());
      });
    };
    require(describe(saved) == describe(own), part,
            "its groups of parameters are [" + describe(saved) + "] in the checkpoint and [" +
                describe(own) + "] here");
    std::set<size_t> places;
    for (const std::string& name : reader_->states(part.name)) {
      if (size_t index = 0; absl::SimpleAtoi(name, &index)) places.insert(index);
    }
    const std::vector<Trainer::Member> members = trainer.members_to_load(places);
    for (const auto& [index, parameter, state] : members)
      part.states.push_back({std::to_string(index), state->id()});
    std::optional<SavedOrders> orders;
    if (std::ranges::binary_search(reader_->parts(), part.name + kOrdersPart))
      orders.emplace(check(reader_->bytes(part.name + kOrdersPart, rank_)));
    afterwards_.emplace_back([this, optimizer, &trainer, saved, members, orders] {
      for (const Trainer::Member& member : members)
        member.state->note_layout(layout_of_state(member, orders));
      trainer.keep_only(members);
      for (size_t i = 0; i < saved.size(); ++i)
        set_options(optimizer->param_groups()[i].options(), *make_options(saved[i].options()));
    });
  }

  void add(CheckpointPart& part, torch::optim::Optimizer* optimizer) {
    const auto state = reader_ == nullptr
                           ? std::make_shared<SavedState>(*optimizer)
                           : std::make_shared<SavedState>(*optimizer, part.name,
                                                          check(reader_->tensors(part.name, rank_)),
                                                          SavedOrders(part.bytes));
    add(part, &state->tensors());
    afterwards_.emplace_back([state] { state->give_back(); });
  }

  // Release 0.1.0 recorded only the order of the weights, which is that of their state too.
  Layout layout_of_state(const Trainer::Member& member,
                         const std::optional<SavedOrders>& orders) const {
    const at::Tensor& parameter = member.parameter;
    const Layout own(parameter.sizes(), parameter.strides());
    if (orders)
      return orders->layout_of(std::to_string(member.index), parameter.sizes()).value_or(own);
    if (const auto found = saved_layouts_.find(parameter.unsafeGetTensorImpl());
        found != saved_layouts_.end())
      return found->second;
    const auto has_orders = [&](const std::string& part) {
      const std::string bytes = check(reader_->bytes(part, rank_));
      return bytes.starts_with("tiles ") && bytes.find("\nstrides ") != std::string::npos;
    };
    if (!any_part_has_orders_ && !parameter.is_contiguous())
      any_part_has_orders_ = std::ranges::any_of(reader_->parts(), has_orders);
    return parameter.is_contiguous() || *any_part_has_orders_
               ? own
               : Layout(parameter.sizes(), c10::contiguous_strides(parameter.sizes()));
  }

  void add(CheckpointPart& part, const at::Tensor& tensor) {
    TORCH_CHECK(tensor.defined(), "spillway: the tensor '", part.name, "' is undefined");
    torch::nn::Module holder;
    holder.register_buffer(part.name, tensor);
    add(part, &holder);
  }

  // Returns the storage, if the checkpoint streams from it.
  ManagedStorage* add_to_save(CheckpointPart& part, const NamedTensor& named, SavedOrders& orders) {
    const auto& [tensor, is_parameter, names] = named;
    ManagedStorage* const managed = saved_in_place(tensor);
    if (managed != nullptr) orders.add(names[0], tensor);
    // An engine whose drive has failed takes nothing, and a save is what rescues it.
    if (managed != nullptr && managed->engine().reserve().ok()) managed->settle_masters();
    part.tensors.push_back(
        managed != nullptr
            ? form_in_place(names[0], tensor, /*loading=*/false)
            : form_of_copy(names[0], tensor, *SavedOrders().layout_of("", tensor.sizes())));
    part.tensors.back().frozen = is_parameter && !tensor.requires_grad();
    return managed;
  }

  // The same for a load. `with_masters` is sorted.
  ManagedStorage* add_to_load(CheckpointPart& part, const NamedTensor& named,
                              const SavedOrders& orders,
                              std::span<const std::string> with_masters) {
    const at::Tensor& tensor = named.tensor;
    const std::string& name = named.names[0];
    const std::optional<Layout> saved = orders.layout_of(name, tensor.sizes());
    require(saved.has_value(), part,
            c10::str(name, " does not have the sizes ", tensor.sizes(), " in the checkpoint"));
    saved_layouts_.insert_or_assign(tensor.unsafeGetTensorImpl(), *saved);
    const bool has_masters = std::ranges::binary_search(with_masters, name);
    ManagedStorage* const managed =
        same_layout(saved->sizes, saved->strides, tensor) ? saved_in_place(tensor) : nullptr;
    afterwards_.emplace_back(
        [managed, tensor, storage = tensor.storage(), moment = moment_, has_masters] {
          if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
          if (managed == nullptr) return;
          if (covers_storage(tensor)) managed->take_fill();
          if (has_masters || managed->has_masters()) managed->note_masters(moment);
          if (managed->mirrored()) managed->copy_from_engine();
        });
    if (managed != nullptr) {
      managed->settle_masters();
      managed->before_write();
      part.tensors.push_back(form_in_place(name, tensor, /*loading=*/true));
      return managed;
    }
    part.tensors.push_back(form_of_copy(name, tensor, *saved));
    if (has_masters) {
      masters_of_copies_.emplace_back(
          tensor,
          SavedMasters{
              reader_, part.name, rank_, name, {saved->strides.begin(), saved->strides.end()}});
    }
    return nullptr;
  }

  // Its bytes are a line of tile sizes, and one for each tensor that is saved in another order.
  void add(CheckpointPart& part, torch::nn::Module* module) {
    require(part.bytes.starts_with("tiles "), part, "it is not a module or a tensor");
    std::shared_ptr<Runtime> runtime;
    SavedOrders orders(part.bytes);
    const auto with_masters =
        reader_ != nullptr ? reader_->tensors_with_masters(part.name) : std::vector<std::string>();
    for (const NamedTensor& named : named_tensors(*module)) {
      const ManagedStorage* const managed = reader_ == nullptr
                                                ? add_to_save(part, named, orders)
                                                : add_to_load(part, named, orders, with_masters);
      if (managed == nullptr) continue;
      TORCH_CHECK(!runtime || runtime == managed->runtime(), "spillway: ", named.names[0],
                  " belongs to another Offload than the rest of '", part.name,
                  "'; add the modules of each to the checkpoint by themselves");
      runtime = managed->runtime();
      if (managed->mirrored()) managed->copy_to_engine();
    }
    if (runtime) part.engine = &runtime->engine;
    if (reader_ == nullptr) {
      part.bytes =
          absl::StrCat("tiles", text_of(runtime ? runtime->host_tiles : TileSizes{}),
                       text_of(runtime ? runtime->device_tiles : TileSizes{}), "\n", orders.text());
      return;
    }
    if (!runtime || runtime->config.tile_size) return;
    afterwards_.emplace_back([runtime, line = part.bytes.substr(std::strlen("tiles"))] {
      std::istringstream text(line);
      restore_tiles(text, runtime->host_tiles);
      restore_tiles(text, runtime->device_tiles);
    });
  }

  const std::shared_ptr<const CheckpointReader> reader_;
  const Turns turns_;
  const int rank_;
  const uint64_t moment_ = ManagedStorage::next_moment();
  std::vector<CheckpointPart> parts_;
  std::vector<std::function<void()>> afterwards_;
  std::vector<std::pair<at::Tensor, SavedMasters>> masters_of_copies_;
  absl::flat_hash_map<const c10::TensorImpl*, Layout> saved_layouts_;
  mutable std::optional<bool> any_part_has_orders_;
};

void load_from(const std::shared_ptr<const CheckpointReader>& reader,
               const Checkpoint& checkpoint) {
  const c10::NoGradGuard no_grad;
  const Collection collection(checkpoint, reader);
  check(reader->load(collection.parts()));
  collection.finish();
}

}  // namespace libtorch

void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  const c10::NoGradGuard no_grad;
  libtorch::check(save_checkpoint(path, libtorch::Collection(checkpoint, nullptr).parts()));
}

PendingSave save_checkpoint_async(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  const c10::NoGradGuard no_grad;
  return libtorch::check(
      save_checkpoint_async(path, libtorch::Collection(checkpoint, nullptr).parts()));
}

void load_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  libtorch::load_from(
      std::make_shared<CheckpointReader>(libtorch::check(CheckpointReader::open(path))),
      checkpoint);
}

void save_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer) {
  save_checkpoint(path,
                  Checkpoint().add("model", model).add("optimizer", optimizer).add_random_state());
}

PendingSave save_checkpoint_async(const std::filesystem::path& path, torch::nn::Module& model,
                                  torch::optim::Optimizer& optimizer) {
  return save_checkpoint_async(
      path, Checkpoint().add("model", model).add("optimizer", optimizer).add_random_state());
}

void load_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer) {
  const auto reader =
      std::make_shared<CheckpointReader>(libtorch::check(CheckpointReader::open(path)));
  Checkpoint checkpoint;
  checkpoint.add("model", model).add("optimizer", optimizer);
  if (std::ranges::binary_search(reader->parts(), "random")) checkpoint.add_random_state();
  libtorch::load_from(reader, checkpoint);
}

}  // namespace spillway
