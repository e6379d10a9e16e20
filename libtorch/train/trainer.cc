#include "libtorch/train/trainer.h"

#include <c10/core/GradMode.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "libtorch/dispatch/collective_ops.h"
#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/storage/announcements.h"

namespace spillway::libtorch {
namespace {

// What `state()` has for a parameter. It is of LibTorch's own class too, with undefined tensors.
struct Entry {
  virtual ~Entry() = default;
  virtual void show(const StateSummary& summary) = 0;
  // False if a user has set a field.
  virtual bool is_as_shown() const = 0;

  at::Tensor parameter;  // so that no other gets its address
  Trainer::StatePtr state;
};

struct AdamEntry final : torch::optim::AdamWParamState, Entry {
  void show(const StateSummary& summary) override {
    step(shown_steps = static_cast<int64_t>(summary.steps));
  }
  bool is_as_shown() const override {
    return step() == shown_steps && !exp_avg().defined() && !exp_avg_sq().defined() &&
           !max_exp_avg_sq().defined();
  }

  int64_t shown_steps = 0;
};

struct SgdEntry final : torch::optim::SGDParamState, Entry {
  void show(const StateSummary& /*summary*/) override {}
  bool is_as_shown() const override { return !momentum_buffer().defined(); }
};

// The update walks a parameter's memory from end to end, so it may have no gaps.
void make_dense(const at::Tensor& parameter, const std::string& name) {
  if (!is_dense(parameter) || parameter.is_non_overlapping_and_dense()) return;
  TORCH_CHECK(parameter.storage().use_count() == 1, "spillway: ", name,
              " is a view with gaps or overlaps in a tensor that something else shares; make it "
              "a contiguous() copy");
  parameter.set_data(parameter.detach().contiguous());
}

}  // namespace

Trainer::Trainer(std::shared_ptr<Runtime> runtime, torch::optim::Optimizer& owner)
    : runtime_(std::move(runtime)), owner_(&owner) {
  const Runtime::Turn turn = runtime_->take_turn();
  adopt(translate(owner.param_groups()));
  runtime_->has_had_trainer = true;
  const UnwindableLock lock(runtime_->mutex);
  runtime_->trainers.insert(this);
}

Trainer::~Trainer() {
  trim_cpu_allocator();
  const UnwindableLock lock(runtime_->mutex);
  runtime_->trainers.erase(this);
}

RuleKind Trainer::rule() const {
  const auto& groups = owner_->param_groups();
  const bool is_sgd = dynamic_cast<const torch::optim::SGDOptions*>(
                          groups.empty() ? &owner_->defaults() : &groups[0].options()) != nullptr;
  return is_sgd ? RuleKind::kSgd : RuleKind::kAdam;
}

std::vector<at::Tensor> Trainer::parameters() const {
  std::vector<at::Tensor> all;
  all.reserve(slots_.size());
  for (const auto& [impl, slot] : slots_) all.push_back(slot.parameter);
  return all;
}

std::vector<ManagedStorage*> Trainer::adopt(std::span<const TensorGroup> groups, Misfits misfits) {
  release_finished_collectives();
  ++round_;
  Adoption adoption(runtime_);
  size_t index = 0;
  for (const auto& [parameters, options] : groups) {
    for (const at::Tensor& parameter : parameters)
      enlist(adoption, parameter, index++, options, misfits);
  }
  absl::erase_if(slots_, [&](const auto& entry) { return entry.second.seen_in != round_; });
  return adoption.commit();
}

void Trainer::adopt_group(const TensorGroup& group) {
  std::vector<const c10::TensorImpl*> added;
  for (const at::Tensor& parameter : group.parameters) {
    if (!slots_.contains(parameter.unsafeGetTensorImpl()))
      added.push_back(parameter.unsafeGetTensorImpl());
  }
  try {
    Adoption adoption(runtime_);
    for (size_t index = slots_.size(); const at::Tensor& parameter : group.parameters)
      enlist(adoption, parameter, index++, group.options, Misfits::kKept);
    adoption.commit();
  } catch (...) {
    for (const c10::TensorImpl* each : added) slots_.erase(each);
    throw;
  }
}

void Trainer::enlist(Adoption& adoption, const at::Tensor& parameter, size_t index,
                     const RuleOptions& options, Misfits misfits) {
  ManagedStorage* weights = ManagedStorage::of(parameter);
  const std::string name = weights ? weights->name() : describe("parameter", index, parameter);
  const bool trainable = dtype_of(parameter.scalar_type()) != DType::kByte;
  const bool wanted = parameter.requires_grad() || parameter.grad().defined();
  TORCH_CHECK(trainable || !wanted, "spillway: ", name, " has the dtype ", parameter.scalar_type(),
              "; convert it to Float, BFloat16 or Half, or train it with another optimizer");
  if (wanted) make_dense(parameter, name);
  weights = adoption.add(parameter, name, /*shared=*/true);
  if (weights == nullptr || !trainable) return;

  Slot& slot = slots_.try_emplace(parameter.unsafeGetTensorImpl(), Slot{parameter}).first->second;
  slot.seen_in = round_;
  slot.node = GradientHook::keep(parameter);
  weights->settle_masters();
  follow_entry(slot);
  const bool misfit =
      slot.has_entry && parameter.sizes() != c10::IntArrayRef(slot.state->layout().sizes);
  if (wanted && !(misfit && misfits == Misfits::kKept)) prepare(slot, options);
}

void Trainer::follow_entry(Slot& slot) const {
  StatePtr kept = state_of(slot.parameter);
  const bool has_entry = kept != nullptr;
  if (has_entry || slot.has_entry) slot.state = std::move(kept);
  slot.has_entry = has_entry;
}

void Trainer::prepare(Slot& slot, const RuleOptions& options) {
  const at::Tensor& parameter = slot.parameter;
  const ManagedStorage& weights = *ManagedStorage::of(parameter);
  TORCH_CHECK(weights.dtype() == dtype_of(parameter.scalar_type()), "spillway: ", weights.name(),
              " shares its memory with a tensor of another dtype; make it a clone()");
  TORCH_CHECK(weights.shared() || runtime_->engine.ranks() == 1, "spillway: ", weights.name(),
              " belongs to this rank alone, as an activation does; make it a clone()");
  const Layout* const layout = slot.state ? &slot.state->layout() : nullptr;
  if (layout != nullptr && same_layout(layout->sizes, layout->strides, parameter)) return;
  if (!slot.has_entry) {
    slot.state.reset();
    slot.state = std::make_shared<StoredState>(parameter, options);
    return;
  }
  TORCH_CHECK(parameter.sizes() == c10::IntArrayRef(layout->sizes), "spillway: ", weights.name(),
              " was trained with the sizes ", c10::IntArrayRef(layout->sizes), ", and now has ",
              parameter.sizes(), "; its state no longer fits, so erase its entry from the ",
              "optimizer's state, or make a new optimizer");
  slot.state->reorder_for(parameter);
}

Trainer::StatePtr Trainer::state_of(const at::Tensor& parameter) const {
  const auto found = owner_->state().find(parameter.unsafeGetTensorImpl());
  if (found == owner_->state().end() || !found->second) return nullptr;
  const auto* const entry = dynamic_cast<const Entry*>(found->second.get());
  TORCH_CHECK(
      entry != nullptr && entry->is_as_shown(),
      "spillway: the optimizer's state is offloaded, so an entry of state() can be erased but ",
      "not set; use spillway::load_checkpoint");
  return entry->state;
}

void Trainer::set_state(const at::Tensor& parameter, StatePtr state) {
  auto& entries = owner_->state();
  if (!state) {
    entries.erase(parameter.unsafeGetTensorImpl());
  } else {
    TORCH_CHECK(state->runtime() == runtime_, "spillway: that state belongs to another Offload");
    const StateSummary summary = state->summary();
    auto& kept = entries[parameter.unsafeGetTensorImpl()];
    if (dynamic_cast<Entry*>(kept.get()) == nullptr) {
      using Made = std::unique_ptr<torch::optim::OptimizerParamState>;
      kept = summary.rule == RuleKind::kAdam ? Made(std::make_unique<AdamEntry>())
                                             : std::make_unique<SgdEntry>();
    }
    auto& entry = dynamic_cast<Entry&>(*kept);
    entry.show(summary);
    entry.parameter = parameter;
    entry.state = std::move(state);
  }
  if (const auto slot = slots_.find(parameter.unsafeGetTensorImpl()); slot != slots_.end())
    follow_entry(slot->second);
}

Trainer::StatePtr Trainer::new_state(const at::Tensor& parameter) {
  set_state(parameter, nullptr);
  const RuleOptions options = rule() == RuleKind::kAdam ? RuleOptions(AdamOptions{}) : SgdOptions{};
  adopt_group({{&parameter, 1}, options});
  const auto slot = slots_.find(parameter.unsafeGetTensorImpl());
  TORCH_CHECK_VALUE(slot != slots_.end(),
                    "spillway: a parameter that cannot be trained has no state");
  prepare(slot->second, options);
  return std::exchange(slot->second.state, nullptr);
}

Trainer::Arguments Trainer::arguments_for(std::span<const TensorGroup> groups) {
  Arguments arguments;
  for (const TensorGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      const auto found = slots_.find(parameter.unsafeGetTensorImpl());
      if (found == slots_.end()) continue;
      const ManagedStorage& weights = *ManagedStorage::of(parameter);
      Parameter& entry = arguments.parameters.emplace_back(
          Parameter{.weights = weights.id(),
                    .state = found->second.state ? found->second.state->id() : StateId::kNone,
                    .offset_elements = static_cast<uint64_t>(parameter.storage_offset())});
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the parameter's may change.
      const at::Tensor gradient = parameter.grad();
      if (!gradient.defined()) continue;

      TORCH_CHECK(
          gradient.layout() == c10::kStrided, "spillway: ", weights.name(),
          " has a sparse gradient, and the fused update needs dense ones; construct the embedding ",
          "with sparse(false), or train it with another optimizer");
      TORCH_CHECK(gradient.sizes() == parameter.sizes(), "spillway: ", weights.name(),
                  " has the sizes ", parameter.sizes(), " and a gradient of ", gradient.sizes(),
                  "; call zero_grad() after changing a parameter's shape");
      arguments.with_gradient.emplace_back(&found->second, gradient);
      entry.gradient = gradient_id(gradient, parameter, weights);
      if (entry.gradient != TensorId::kNone) continue;
      arguments.copied.emplace_back(gradient, managed_gradient(gradient, parameter, weights));
      entry.gradient = gradient_id(arguments.copied.back().second, parameter, weights);
    }
    arguments.group_ends.push_back(arguments.parameters.size());
  }
  return arguments;
}

void Trainer::unscale_grad(double loss_scale) {
  const std::vector<TensorGroup> groups = translate(owner_->param_groups());
  const c10::NoGradGuard no_grad;
  adopt(groups);
  const Arguments arguments = arguments_for(groups);
  check(runtime_->engine.unscale_grad(arguments.parameters, loss_scale));
  absl::flat_hash_set<const c10::TensorImpl*> seen;
  for (const auto& [gradient, copy] : arguments.copied) {
    if (seen.insert(gradient.unsafeGetTensorImpl()).second) gradient.data().mul_(1 / loss_scale);
  }
}

double Trainer::clip_grad_norm(double max_norm) {
  const std::vector<TensorGroup> groups = translate(owner_->param_groups());
  const c10::NoGradGuard no_grad;
  adopt(groups);
  return clip(runtime_->engine, arguments_for(groups), max_norm);
}

std::optional<double> Trainer::clip_grad_norm(Runtime& runtime, at::TensorList parameters,
                                              double max_norm) {
  const c10::NoGradGuard no_grad;
  std::vector<Trainer*> trainers;
  {
    const UnwindableLock lock(runtime.mutex);
    trainers.assign(runtime.trainers.begin(), runtime.trainers.end());
  }
  Arguments all;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.requires_grad() && !parameter.grad().defined()) continue;
    const auto owner = std::ranges::find_if(trainers, [&](const Trainer* trainer) {
      const auto slot = trainer->slots_.find(parameter.unsafeGetTensorImpl());
      return slot != trainer->slots_.end() && slot->second.state;
    });
    if (owner == trainers.end()) return std::nullopt;
    const TensorGroup alone{{&parameter, 1}};
    const Arguments own = (*owner)->arguments_for({&alone, 1});
    std::ranges::copy(own.parameters, std::back_inserter(all.parameters));
    std::ranges::copy(own.copied, std::back_inserter(all.copied));
  }
  return clip(runtime.engine, all, max_norm);
}

double Trainer::clip(Engine& engine, const Arguments& arguments, double max_norm) {
  const Clipping clipping = check(engine.clip_grad_norm(arguments.parameters, max_norm));
  if (clipping.scale != 1) {
    for (const auto& [gradient, copy] : arguments.copied) gradient.data().mul_(clipping.scale);
  }
  return clipping.norm;
}

void Trainer::step() {
  const std::vector<TensorGroup> groups = translate(owner_->param_groups());
  const c10::NoGradGuard no_grad;
  const std::vector<ManagedStorage*> mirrored = adopt(groups);
  const Arguments arguments = arguments_for(groups);
  std::vector<RuleGroup> engine_groups;
  size_t begin = 0;
  for (size_t i = 0; i < groups.size(); begin = arguments.group_ends[i++]) {
    engine_groups.push_back(
        {std::span(arguments.parameters).subspan(begin, arguments.group_ends[i] - begin),
         groups[i].options});
  }

  for (ManagedStorage* storage : mirrored) {
    storage->warn_still_mirrored();
    storage->copy_to_engine();
  }
  // Other ranks may have a gradient that this one lacks.
  for (const auto& [impl, slot] : slots_) {
    if (slot.state && !runtime_->planning) ManagedStorage::of(slot.parameter)->before_write();
  }
  // The step measures the card, and must not wake another that happens to be current.
  const c10::DeviceGuard guard(runtime_->device());
  if (!std::exchange(announced_, true)) announce_step(*runtime_, engine_groups);
  const bool taken = check(runtime_->engine.step(engine_groups));
  if (runtime_->planning) return;
  expect_another_step();
  skipped_ = !taken;
  warn_of_old_graphs();
  if (skipped_) return;
  // Backward through a graph from before this step must fail, as it does in LibTorch.
  for (const auto& [slot, gradient] : arguments.with_gradient)
    slot->parameter.unsafeGetTensorImpl()->bump_version();
  const uint64_t moment = ManagedStorage::next_moment();
  for (auto& [impl, slot] : slots_) {
    if (!slot.state || (!slot.has_entry && slot.state->summary().steps == 0)) continue;
    set_state(slot.parameter, slot.state);
    ManagedStorage::of(slot.parameter)->note_masters(moment);
  }
  for (const ManagedStorage* storage : mirrored) storage->copy_from_engine();
}

std::vector<Trainer::Member> Trainer::members() {
  const c10::NoGradGuard no_grad;
  const std::vector<TensorGroup> groups = translate(owner_->param_groups());
  // An engine whose drive has failed adopts nothing, and a save is what rescues it.
  if (runtime_->engine.reserve().ok()) adopt(groups);
  std::vector<Member> found;
  size_t index = 0;
  for (const TensorGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      const auto slot = slots_.find(parameter.unsafeGetTensorImpl());
      if (slot != slots_.end() && slot->second.state)
        found.push_back({index, parameter, slot->second.state});
      ++index;
    }
  }
  return found;
}

std::vector<Trainer::Member> Trainer::members_to_load(const std::set<size_t>& places) {
  const c10::NoGradGuard no_grad;
  TORCH_CHECK(!runtime_->planning, "spillway: a plan is being made; leave loading out of its step");
  const std::vector<TensorGroup> groups = translate(owner_->param_groups());
  adopt(groups, Misfits::kKept);
  std::vector<Member> found;
  size_t index = 0;
  for (const auto& [parameters, options] : groups) {
    for (const at::Tensor& parameter : parameters) {
      const auto slot = slots_.find(parameter.unsafeGetTensorImpl());
      if (!places.contains(index++) || slot == slots_.end()) continue;
      if (!slot->second.has_entry) prepare(slot->second, options);
      const StatePtr& own = slot->second.state;
      const bool fits = parameter.sizes() == c10::IntArrayRef(own->layout().sizes);
      found.push_back(
          {index - 1, parameter, fits ? own : std::make_shared<StoredState>(parameter, options)});
    }
  }
  return found;
}

void Trainer::keep_only(std::span<const Member> loaded) {
  owner_->state().clear();
  for (const auto& [index, parameter, state] : loaded) {
    if (state->summary().steps > 0) {
      set_state(parameter, state);
    } else {
      Slot& slot = slots_.at(parameter.unsafeGetTensorImpl());
      slot.state = state;
      slot.has_entry = false;
    }
  }
  // One that is still new keeps its disk and its seed.
  for (auto& [impl, slot] : slots_) follow_entry(slot);
}

// Before the step ends, so that its own graph does not count.
void Trainer::warn_of_old_graphs() {
  std::optional<std::string> warning;
  if (!warned_) {
    const UnwindableLock lock(runtime_->mutex);
    warning = runtime_->graphs.warning(runtime_->trainers.size());
  }
  runtime_->graphs.end_step();
  if (!warning) return;
  warned_ = true;
  TORCH_WARN("spillway: ", *warning);
}

}  // namespace spillway::libtorch
