#include "libtorch/trainer.h"

#include <c10/core/GradMode.h>

#include "libtorch/adoption.h"
#include "libtorch/cpu_allocator.h"
#include "libtorch/devices.h"

namespace spillway::libtorch {
namespace {

// The update walks a parameter's memory from end to end, so it may have no gaps.
void make_dense(const at::Tensor& parameter, const std::string& name) {
  if (parameter.layout() != c10::kStrided || parameter.is_non_overlapping_and_dense()) return;
  TORCH_CHECK(parameter.storage().use_count() == 1, "spillway: ", name,
              " is a view with gaps or overlaps in a tensor that something else shares; make it "
              "a contiguous() copy");
  parameter.set_data(parameter.detach().contiguous());
}

}  // namespace

Trainer::Trainer(std::shared_ptr<Runtime> runtime, std::span<const TensorGroup> groups)
    : runtime_(std::move(runtime)) {
  adopt(groups);
  const UnwindableLock lock(runtime_->mutex);
  runtime_->trainers.insert(this);
}

Trainer::~Trainer() {
  trim_cpu_allocator();
  const UnwindableLock lock(runtime_->mutex);
  runtime_->trainers.erase(this);
}

std::vector<at::Tensor> Trainer::parameters() const {
  std::vector<at::Tensor> all;
  all.reserve(slots_.size());
  for (const auto& [impl, slot] : slots_) all.push_back(slot.parameter);
  return all;
}

// Returns the storages that stay mirrored.
std::vector<ManagedStorage*> Trainer::adopt(std::span<const TensorGroup> groups) {
  ++round_;
  Adoption adoption(runtime_);
  size_t index = 0;
  for (const auto& [parameters, options] : groups) {
    for (const at::Tensor& parameter : parameters) {
      const ManagedStorage* weights = ManagedStorage::of(parameter);
      const std::string name = weights ? weights->name() : describe("parameter", index, parameter);
      ++index;
      const bool trainable = dtype_of(parameter.scalar_type()) != DType::kByte;
      const bool wanted = parameter.requires_grad() || parameter.grad().defined();
      TORCH_CHECK(trainable || !wanted, "spillway: ", name, " has the dtype ",
                  parameter.scalar_type(), "; convert it to Float, BFloat16 or Half, or train it ",
                  "with another optimizer");
      if (wanted) make_dense(parameter, name);
      weights = adoption.add(parameter, name, /*shared=*/true);
      if (weights == nullptr || !trainable) continue;

      Slot& slot = slots_.try_emplace(parameter.unsafeGetTensorImpl(), runtime_->engine, parameter)
                       .first->second;
      slot.seen_in = round_;
      if (!parameter.is_inference()) {
        if (!slot.catcher) slot.catcher = GradientCatcher::of(parameter);
        slot.catcher->attach();
      }
      if (wanted) prepare(slot, *weights, options.amsgrad);
    }
  }
  absl::erase_if(slots_, [&](const auto& entry) { return entry.second.seen_in != round_; });
  return adoption.commit();
}

void Trainer::prepare(Slot& slot, const ManagedStorage& weights, bool amsgrad) {
  const at::Tensor& parameter = slot.parameter;
  TORCH_CHECK(weights.dtype() == dtype_of(parameter.scalar_type()), "spillway: ", weights.name(),
              " shares its memory with a tensor of another dtype; make it a clone()");
  TORCH_CHECK(
      weights.shared() || slot.engine.ranks() == 1, "spillway: ", weights.name(),
      " belongs to this rank alone, as a buffer or a result in tiles does; make or convert ",
      "the model within offload.build, so that the ranks share it");
  if (slot.state != StateId::kNone && same_layout(slot.sizes, slot.strides, parameter)) return;
  TORCH_CHECK(!slot.stepped, "spillway: ", weights.name(), " was trained with the sizes ",
              c10::IntArrayRef(slot.sizes), " and strides ", c10::IntArrayRef(slot.strides),
              ", and now has ", parameter.sizes(), " and ", parameter.strides(),
              "; its moments no longer fit, so make a new optimizer");
  slot.engine.remove(slot.state);
  slot.state = check(slot.engine.add_state(weights.id(), parameter.numel(), amsgrad));
  slot.sizes = parameter.sizes().vec();
  slot.strides = parameter.strides().vec();
}

Trainer::Roll Trainer::call_roll(std::span<const TensorGroup> groups) {
  Roll roll;
  for (const TensorGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      const auto found = slots_.find(parameter.unsafeGetTensorImpl());
      if (found == slots_.end()) continue;
      const ManagedStorage& weights = *ManagedStorage::of(parameter);
      Parameter& entry = roll.parameters.emplace_back(
          Parameter{.weights = weights.id(),
                    .state = found->second.state,
                    .offset_elements = static_cast<uint64_t>(parameter.storage_offset())});
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;

      TORCH_CHECK(gradient.layout() == c10::kStrided, "spillway: ", weights.name(),
                  " has a sparse gradient, and Adam needs dense ones; construct the embedding ",
                  "with sparse(false), or train it with another optimizer");
      TORCH_CHECK(gradient.sizes() == parameter.sizes(), "spillway: ", weights.name(),
                  " has the sizes ", parameter.sizes(), " and a gradient of ", gradient.sizes(),
                  "; call zero_grad() after changing a parameter's shape");
      roll.with_gradient.push_back(&found->second);
      entry.gradient = gradient_id(gradient, parameter, weights);
      if (entry.gradient != TensorId::kNone) continue;
      roll.copied.emplace_back(gradient, managed_gradient(gradient, parameter, weights));
      entry.gradient = gradient_id(roll.copied.back().second, parameter, weights);
    }
    roll.group_ends.push_back(roll.parameters.size());
  }
  return roll;
}

void Trainer::unscale_grad(std::span<const TensorGroup> groups, double loss_scale) {
  const c10::NoGradGuard no_grad;
  adopt(groups);
  const Roll roll = call_roll(groups);
  check(runtime_->engine.unscale_grad(roll.parameters, loss_scale));
  absl::flat_hash_set<const c10::TensorImpl*> seen;
  for (const auto& [gradient, copy] : roll.copied) {
    if (seen.insert(gradient.unsafeGetTensorImpl()).second) gradient.data().mul_(1 / loss_scale);
  }
}

double Trainer::clip_grad_norm(std::span<const TensorGroup> groups, double max_norm) {
  const c10::NoGradGuard no_grad;
  adopt(groups);
  const Roll roll = call_roll(groups);
  const Clipping clipping = check(runtime_->engine.clip_grad_norm(roll.parameters, max_norm));
  if (clipping.scale != 1) {
    for (const auto& [gradient, copy] : roll.copied) gradient.data().mul_(clipping.scale);
  }
  return clipping.norm;
}

void Trainer::step(std::span<const TensorGroup> groups) {
  const c10::NoGradGuard no_grad;
  const std::vector<ManagedStorage*> mirrored = adopt(groups);
  const Roll roll = call_roll(groups);
  std::vector<ParameterGroup> engine_groups;
  size_t begin = 0;
  for (size_t i = 0; i < groups.size(); begin = roll.group_ends[i++]) {
    engine_groups.push_back(
        {std::span(roll.parameters).subspan(begin, roll.group_ends[i] - begin), groups[i].options});
  }

  for (ManagedStorage* storage : mirrored) {
    storage->warn_still_mirrored();
    storage->copy_to_engine();
  }
  // Other ranks may have a gradient that this one lacks.
  for (const auto& [impl, slot] : slots_) {
    if (slot.state == StateId::kNone || runtime_->planning) continue;
    const ManagedStorage& weights = *ManagedStorage::of(slot.parameter);
    weights.before_write();
    weights.note_masters();
  }
  // The step measures the card, and must not wake another that happens to be current.
  const c10::DeviceIndex index = runtime_->device_index;
  const c10::DeviceGuard guard(index < 0 ? c10::kCPU : c10::Device(c10::kCUDA, index));
  const bool taken = check(runtime_->engine.step(engine_groups));
  if (runtime_->planning) return;
  expect_another_step();
  skipped_ = !taken;
  warn_of_old_graphs();
  if (skipped_) return;
  for (Slot* slot : roll.with_gradient) {
    slot->stepped = true;
    // Backward through a graph from before this step must fail, as it does in LibTorch.
    slot->parameter.unsafeGetTensorImpl()->bump_version();
  }
  for (const ManagedStorage* storage : mirrored) storage->copy_from_engine();
}

std::vector<SavedState> Trainer::states(std::span<const TensorGroup> groups,
                                        const std::vector<std::string>* saved) {
  const c10::NoGradGuard no_grad;
  // An engine whose drive has failed adopts nothing, and a save is what rescues it.
  if (saved != nullptr || runtime_->engine.reserve().ok()) adopt(groups);
  std::vector<SavedState> found;
  size_t index = 0;
  for (const auto& [parameters, options] : groups) {
    for (const at::Tensor& parameter : parameters) {
      std::string name = std::to_string(index++);
      const auto slot = slots_.find(parameter.unsafeGetTensorImpl());
      if (slot == slots_.end() || (saved && !std::ranges::binary_search(*saved, name))) continue;
      if (saved) prepare(slot->second, *ManagedStorage::of(parameter), options.amsgrad);
      if (slot->second.state != StateId::kNone)
        found.push_back({std::move(name), slot->second.state});
    }
  }
  return found;
}

void Trainer::keep_only(std::span<const SavedState> loaded) {
  absl::flat_hash_set<StateId> kept;
  for (const SavedState& each : loaded) kept.insert(each.state);
  for (auto& [impl, slot] : slots_) {
    slot.stepped = kept.contains(slot.state);
    // One that is still new keeps its disk and its seed.
    if (slot.stepped || slot.state == StateId::kNone ||
        check(slot.engine.summarize(slot.state)).steps == 0) {
      continue;
    }
    slot.engine.remove(std::exchange(slot.state, StateId::kNone));
  }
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
