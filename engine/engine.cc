// The functions of spillway/engine.h that make parameters and take their gradients.

#include "spillway/engine.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "engine/components.h"

namespace spillway {
namespace {

using engine::TensorAccessPtr;

// Without an offset, the values have to be the whole gradient.
absl::Status add_values(engine::Components& components, TensorId id,
                        std::span<const std::byte> bytes, std::optional<uint64_t> offset_elements,
                        std::optional<DeviceStream> stream = {},
                        std::shared_ptr<const void> owner = nullptr) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr gradient, components.registry.find_gradient(id));
  const DType dtype = gradient->tensor->dtype;
  if (const uint64_t whole_bytes = gradient->elements * size_of(dtype);
      !offset_elements && bytes.size() != whole_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(gradient->tensor->name(), " takes ", whole_bytes,
                                                   " bytes of ", to_string(dtype),
                                                   ", and was given ", bytes.size()));
  }
  SPILLWAY_ASSIGN_OR_RETURN(
      const engine::Segment range,
      engine::range_of_bytes(*gradient, offset_elements.value_or(0), bytes.size()));
  return components.with_report(
      gradient->accumulate({bytes.data(), range, !offset_elements, stream, std::move(owner)}));
}

absl::StatusOr<TensorAccessPtr> find_own_gradient(engine::Components& components, TensorId id) {
  SPILLWAY_ASSIGN_OR_RETURN(TensorAccessPtr gradient, components.registry.find_gradient(id));
  if (!gradient->tensor->sharding) return gradient;
  return absl::FailedPreconditionError("ranks share " + gradient->tensor->name() +
                                       "; accumulate each micro-batch by itself");
}

}  // namespace

absl::StatusOr<Engine> Engine::create(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(auto components, engine::Components::create(config, nullptr));
  return Engine(std::move(components));
}

absl::StatusOr<Engine> Engine::create(const Config& config,
                                      const std::shared_ptr<Collectives>& collectives) {
  if (!collectives) return absl::InvalidArgumentError("the collectives are null");
  SPILLWAY_ASSIGN_OR_RETURN(auto components, engine::Components::create(config, collectives));
  return Engine(std::move(components));
}

int Engine::rank() const { return components_->group->rank(); }

int Engine::ranks() const { return components_->group->ranks(); }

absl::StatusOr<std::vector<std::string>> Engine::all_gather(const std::string& own) {
  return components_->group->all_gather("call all_gather", own);
}

void Engine::leave() {
  if (components_->health.forked()) return;
  components_->latest_save.finish();
  components_->group->leave();
}

absl::StatusOr<Parameter> Engine::add_parameter(const TensorSpec& spec, bool amsgrad) {
  return add_parameter(spec, AdamOptions{.amsgrad = amsgrad});
}

absl::StatusOr<Parameter> Engine::add_parameter(const TensorSpec& spec, const RuleOptions& rule) {
  Parameter parameter;
  absl::Cleanup undo = [&] {
    remove(parameter.gradient);
    remove(parameter.weights);
  };
  SPILLWAY_ASSIGN_OR_RETURN(
      parameter.weights, add({spec.name, spec.dtype, spec.elements, spec.role, /*shared=*/true}));
  SPILLWAY_ASSIGN_OR_RETURN(parameter.gradient, add_gradient(parameter.weights, spec.elements));
  SPILLWAY_ASSIGN_OR_RETURN(parameter.state, add_state(parameter.weights, spec.elements, rule));
  std::move(undo).Cancel();
  return parameter;
}

absl::StatusOr<TensorId> Engine::add_gradient(TensorId weights, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(weights));
  SPILLWAY_ASSIGN_OR_RETURN(TensorAccessPtr made,
                            found->make_gradient(found->tensor->dtype, elements));
  return components_->registry.add(std::move(made));
}

absl::StatusOr<TensorId> Engine::add_fp32_gradient(TensorId weights, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(weights));
  SPILLWAY_ASSIGN_OR_RETURN(TensorAccessPtr made, found->make_gradient(DType::kFloat32, elements));
  return components_->registry.add(std::move(made));
}

absl::StatusOr<StateId> Engine::add_state(TensorId weights, uint64_t elements, bool amsgrad) {
  return add_state(weights, elements, AdamOptions{.amsgrad = amsgrad});
}

absl::StatusOr<StateId> Engine::add_state(TensorId weights, uint64_t elements,
                                          const RuleOptions& rule) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(weights));
  SPILLWAY_ASSIGN_OR_RETURN(engine::StateAccessPtr made,
                            components_->group->add_state(found, elements, rule));
  return components_->registry.add(std::move(made));
}

void Engine::remove(StateId state) { components_->registry.remove(state); }

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values) {
  return add_values(*components_, gradient, values, std::nullopt);
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                uint64_t offset_elements) {
  return add_values(*components_, gradient, values, offset_elements);
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                DeviceStream stream) {
  return add_values(*components_, gradient, values, std::nullopt, stream);
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                uint64_t offset_elements, DeviceStream stream,
                                std::shared_ptr<const void> owner) {
  return add_values(*components_, gradient, values, offset_elements, stream, std::move(owner));
}

absl::Status Engine::replace(TensorId gradient, std::span<const std::byte> sum, DeviceStream stream,
                             std::shared_ptr<const void> owner) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, find_own_gradient(*components_, gradient));
  const engine::Tensor& tensor = *found->tensor;
  const bool widens = components_->store->settings().config.accumulate_in_fp32 &&
                      sum.size() == tensor.elements * sizeof(float);
  if (!widens && sum.size() != tensor.bytes()) {
    return absl::InvalidArgumentError(absl::StrCat(tensor.name(), " takes ", tensor.bytes(),
                                                   " bytes of ", to_string(tensor.dtype),
                                                   ", and was given ", sum.size()));
  }
  if (!owner) return absl::InvalidArgumentError("the sum for " + tensor.name() + " has no owner");
  return components_->with_report(
      found->accumulate({.data = sum.data(),
                         .range = {0, tensor.elements},
                         .stream = stream,
                         .owner = std::move(owner),
                         .replacing_in = widens ? DType::kFloat32 : tensor.dtype}));
}

absl::StatusOr<bool> Engine::has_values(TensorId gradient) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, find_own_gradient(*components_, gradient));
  const engine::Tensor& tensor = *found->tensor;
  SPILLWAY_RETURN_IF_ERROR(components_->copies.await_downloads(tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(tensor.gradient.damage);
  return tensor.gradient.written_elements > 0;
}

absl::Status Engine::end_backward() { return components_->group->end_backward(); }

absl::Status Engine::clear(TensorId gradient) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found,
                            components_->registry.find_gradient(gradient));
  return found->reset(/*present=*/false);
}

absl::Status Engine::zero(TensorId gradient) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found,
                            components_->registry.find_gradient(gradient));
  return found->reset(/*present=*/true);
}

absl::Status Engine::synchronize() {
  SPILLWAY_RETURN_IF_ERROR(components_->synchronize());
  SPILLWAY_RETURN_IF_ERROR(components_->await_prefetches());
  return components_->latest_save.take_error();
}

}  // namespace spillway
