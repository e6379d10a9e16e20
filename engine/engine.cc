#include "spillway/engine.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <cmath>

#include "core/status.h"
#include "engine/device_access.h"
#include "engine/gradients.h"
#include "engine/planner.h"
#include "engine/step.h"

namespace spillway {
namespace {

absl::StatusOr<std::shared_ptr<engine::Tensor>> find_weights(engine::Core& core, TensorId id,
                                                             uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(auto weights, core.find(id));
  if (elements > weights->elements) {
    return absl::OutOfRangeError(absl::StrCat(weights->name(), " has ", weights->elements,
                                              " elements, fewer than ", elements));
  }
  SPILLWAY_RETURN_IF_ERROR(engine::make_trainable(core, *weights));
  return weights;
}

absl::Status reset(engine::Core& core, TensorId id, bool present) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, engine::find_gradient(core, id));
  engine::Tensor& gradient = *found;
  SPILLWAY_RETURN_IF_ERROR(core.await_downloads(gradient));
  const MutexLock lock(gradient.mutex);
  SPILLWAY_RETURN_IF_ERROR(engine::check_unleased(gradient));
  engine::reset_gradient(gradient, present);
  return absl::OkStatus();
}

// A gradient to which that many bytes can be added.
absl::StatusOr<std::shared_ptr<engine::Tensor>> find_sum(const engine::Core& core, TensorId id,
                                                         size_t bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(auto found, engine::find_gradient(core, id));
  engine::Tensor& gradient = *found;
  if (bytes != gradient.bytes()) {
    return absl::InvalidArgumentError(absl::StrCat(gradient.name(), " takes ", gradient.bytes(),
                                                   " bytes of ", to_string(gradient.dtype),
                                                   ", and was given ", bytes));
  }
  const MutexLock lock(gradient.mutex);
  SPILLWAY_RETURN_IF_ERROR(engine::check_unleased(gradient));
  return found;
}

}  // namespace

absl::Status validate(const AdamOptions& options) {
  const auto check = [](const char* name, double value, double limit) {
    if (value >= 0 && value < limit) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        name, " is ", value, "; it must be at least 0 and ", limit == 1 ? "below 1" : "finite"));
  };
  SPILLWAY_RETURN_IF_ERROR(check("lr", options.lr, HUGE_VAL));
  SPILLWAY_RETURN_IF_ERROR(check("beta1", options.beta1, 1));
  SPILLWAY_RETURN_IF_ERROR(check("beta2", options.beta2, 1));
  SPILLWAY_RETURN_IF_ERROR(check("eps", options.eps, HUGE_VAL));
  return check("weight_decay", options.weight_decay, HUGE_VAL);
}

absl::StatusOr<Engine> Engine::create(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(Store store, Store::create(config));
  return Engine(std::move(store));
}

absl::StatusOr<Parameter> Engine::add_parameter(const TensorSpec& spec, bool amsgrad) {
  Parameter parameter;
  SPILLWAY_ASSIGN_OR_RETURN(parameter.weights, add(spec));
  const absl::StatusOr<TensorId> gradient = add_gradient(parameter.weights, spec.elements);
  if (!gradient.ok()) {
    remove(parameter.weights);
    return gradient.status();
  }
  parameter.gradient = *gradient;
  SPILLWAY_ASSIGN_OR_RETURN(parameter.state, add_state(parameter.weights, spec.elements, amsgrad));
  return parameter;
}

absl::StatusOr<TensorId> Engine::add_gradient(TensorId weights, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto owner, find_weights(*core_, weights, elements));
  return core_->add({owner->name() + ".grad", owner->dtype, elements, Role::kGradient}, weights);
}

absl::StatusOr<StateId> Engine::add_state(TensorId weights, uint64_t elements, bool amsgrad) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto owner, find_weights(*core_, weights, elements));
  tier::TensorStore& store = *core_->store;
  auto state = std::make_shared<engine::State>();
  *state = {.label = owner->label,
            .elements = elements,
            .moments = engine::moment_streams(core_->state_format())};
  for (engine::Stream& stream : state->moments) {
    stream.buffer =
        store.make_buffer(Role::kOptimizerState, stream.bytes_of(elements), owner->label);
  }
  if (amsgrad) engine::make_v_max(*core_, *state);
  state->announced_bytes.push_back(elements * size_of(owner->dtype));
  if (store.settings().config.accumulate_in_fp32 && owner->dtype != DType::kFloat32) {
    state->announced_bytes.push_back(elements * sizeof(float));
  }
  for (const uint64_t bytes : state->announced_bytes) store.announce(Role::kGradient, bytes, 1);
  return core_->add(std::move(state));
}

void Engine::remove(StateId state) {
  const auto removed = core_->remove(state);
  if (!removed) return;
  for (const uint64_t bytes : removed->announced_bytes) {
    core_->store->announce(Role::kGradient, bytes, -1);
  }
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, find_sum(*core_, gradient, values.size()));
  engine::Tensor& tensor = *found;
  SPILLWAY_RETURN_IF_ERROR(core_->await_downloads(tensor));
  const MutexLock lock(tensor.mutex);
  return core_->with_report(engine::accumulate(
      *core_, tensor, [&](uint64_t offset) { return values.data() + offset; }, /*is_use=*/true));
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, engine::find_gradient(*core_, gradient));
  engine::Tensor& tensor = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::range_of(tensor, offset_elements, values.size()));
  SPILLWAY_RETURN_IF_ERROR(core_->await_downloads(tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(engine::check_unleased(tensor));
  return core_->with_report(engine::accumulate_part(*core_, tensor, range, values.data()));
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, find_sum(*core_, gradient, values.size()));
  return core_->with_report(engine::hand_in(*core_, found, values.data(), stream));
}

absl::Status Engine::clear(TensorId gradient) { return reset(*core_, gradient, false); }

absl::Status Engine::zero(TensorId gradient) { return reset(*core_, gradient, true); }

absl::Status Engine::scale_gradients(std::span<const Parameter> parameters, double factor) {
  return engine::scale_gradients(*core_, parameters, factor);
}

absl::StatusOr<Clipping> Engine::clip_grad_norm(std::span<const Parameter> parameters,
                                                double max_norm) {
  return engine::clip_grad_norm(*core_, parameters, max_norm);
}

absl::StatusOr<bool> Engine::step(std::span<const ParameterGroup> groups) {
  return core_->with_report(engine::step(*core_, groups));
}

absl::StatusOr<bool> Engine::step(std::span<const Parameter> parameters,
                                  const AdamOptions& options) {
  const ParameterGroup group{parameters, options};
  return step({&group, 1});
}

absl::Status Engine::read_masters(TensorId weights, std::span<float> masters,
                                  uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::check_range(*found, offset_elements, masters.size()));
  return core_->with_report(engine::read_masters(*core_, *found, range, masters.data()));
}

engine::Core& engine::core_of(const Engine& engine) { return *engine.core_; }

absl::Status Engine::synchronize() {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  Stalls stall;
  if (engine::DeviceTier* const tier = core_->device()) tier->downloader.await_all(stall);
  absl::Status status = core_->pipeline.wait_for_all(stall);
  core_->charge("(synchronize)", Role::kParameter, stall);
  return status;
}

absl::StatusOr<Plan> Engine::plan(std::span<const std::function<absl::Status()>> steps) {
  if (steps.empty()) return absl::InvalidArgumentError("a plan needs at least one step to try");
  SPILLWAY_RETURN_IF_ERROR(synchronize());
  if (core_->rehearsing.exchange(true)) {
    return absl::FailedPreconditionError(
        "a plan is being made already; a step cannot make another");
  }
  const absl::Cleanup done = [&] { core_->rehearsing = false; };
  return engine::make_plan(*core_, steps);
}

}  // namespace spillway
