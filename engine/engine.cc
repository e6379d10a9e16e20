#include "spillway/engine.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <cmath>

#include "core/status.h"
#include "engine/clipping.h"
#include "engine/device_access.h"
#include "engine/gradients.h"
#include "engine/planner.h"
#include "engine/ranks.h"
#include "engine/state.h"

namespace spillway {
namespace {

absl::Status reset(engine::Core& core, TensorId id, bool present) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, engine::find_gradient(core, id));
  engine::Tensor& gradient = *found;
  const engine::GradientLock lock(core, gradient);
  SPILLWAY_RETURN_IF_ERROR(lock.status());
  engine::reset_gradient(gradient, present);
  return absl::OkStatus();
}

// A gradient to which that many bytes can be added.
absl::StatusOr<std::shared_ptr<engine::Tensor>> find_sum(const engine::Core& core, TensorId id,
                                                         size_t bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(auto found, engine::find_gradient(core, id));
  SPILLWAY_RETURN_IF_ERROR(engine::check_whole(*found, found->elements, bytes));
  return found;
}

absl::Status shared_gradient() {
  return absl::FailedPreconditionError(
      "ranks share this gradient; use clip_grad_norm and unscale_grad, which they call together");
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

absl::StatusOr<Engine> Engine::create(const Config& config,
                                      const std::shared_ptr<Collectives>& collectives) {
  if (!collectives) return absl::InvalidArgumentError("the collectives are null");
  if (collectives->ranks() == 1) return create(config);
  SPILLWAY_ASSIGN_OR_RETURN(const auto ranks, engine::Ranks::join(config, collectives));
  return Engine(ranks->core(), ranks);
}

int Engine::rank() const { return ranks_ ? ranks_->rank() : 0; }

int Engine::ranks() const { return ranks_ ? ranks_->ranks() : 1; }

absl::StatusOr<std::vector<std::string>> Engine::all_gather(const std::string& own) {
  return ranks_ ? ranks_->agree("call all_gather", own) : std::vector{own};
}

void Engine::leave() {
  if (ranks_) ranks_->leave();
}

absl::StatusOr<Parameter> Engine::add_parameter(const TensorSpec& spec, bool amsgrad) {
  Parameter parameter;
  absl::Cleanup undo = [&] {
    remove(parameter.gradient);
    remove(parameter.weights);
  };
  SPILLWAY_ASSIGN_OR_RETURN(
      parameter.weights, add({spec.name, spec.dtype, spec.elements, spec.role, /*shared=*/true}));
  SPILLWAY_ASSIGN_OR_RETURN(parameter.gradient, add_gradient(parameter.weights, spec.elements));
  SPILLWAY_ASSIGN_OR_RETURN(parameter.state, add_state(parameter.weights, spec.elements, amsgrad));
  std::move(undo).Cancel();
  return parameter;
}

absl::StatusOr<TensorId> Engine::add_gradient(TensorId weights, uint64_t elements) {
  if (is_shared(weights)) return ranks_->add_gradient(weights, elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto owner, engine::find_trainable(*core_, weights, elements));
  return core_->add({owner->name() + ".grad", owner->dtype, elements, Role::kGradient}, weights);
}

absl::StatusOr<TensorId> Engine::add_fp32_gradient(TensorId weights, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto owner, core_->find(weights));
  if (owner->dtype == DType::kFloat32) return add_gradient(weights, elements);
  if (is_shared(weights)) {
    return absl::FailedPreconditionError(
        "ranks exchange the gradient of " + owner->name() +
        " in its weights' dtype; set accumulate_in_fp32 to have it summed in fp32");
  }
  SPILLWAY_RETURN_IF_ERROR(engine::find_trainable(*core_, weights, elements).status());
  return core_->add({owner->name() + ".grad", DType::kFloat32, elements, Role::kGradient}, weights);
}

absl::StatusOr<StateId> Engine::add_state(TensorId weights, uint64_t elements, bool amsgrad) {
  if (ranks_) return ranks_->add_state(weights, elements, amsgrad);
  return engine::add_state(*core_, weights, elements, amsgrad);
}

void Engine::remove(StateId state) {
  ranks_ ? ranks_->remove(state) : engine::remove_state(*core_, state);
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values) {
  if (is_shared(gradient)) return ranks_->accumulate(gradient, values, std::nullopt);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, find_sum(*core_, gradient, values.size()));
  engine::Tensor& tensor = *found;
  const engine::GradientLock lock(*core_, tensor);
  SPILLWAY_RETURN_IF_ERROR(lock.status());
  return core_->with_report(engine::accumulate(*core_, tensor, values.data()));
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                uint64_t offset_elements) {
  if (is_shared(gradient)) return ranks_->accumulate(gradient, values, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, engine::find_gradient(*core_, gradient));
  engine::Tensor& tensor = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::range_of(tensor, offset_elements, values.size()));
  const engine::GradientLock lock(*core_, tensor);
  SPILLWAY_RETURN_IF_ERROR(lock.status());
  return core_->with_report(engine::accumulate_part(*core_, tensor, range, values.data()));
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                DeviceStream stream) {
  if (is_shared(gradient)) return ranks_->accumulate(gradient, values, std::nullopt, stream);
  SPILLWAY_RETURN_IF_ERROR(find_sum(*core_, gradient, values.size()).status());
  return accumulate(gradient, values, 0, stream);
}

absl::Status Engine::accumulate(TensorId gradient, std::span<const std::byte> values,
                                uint64_t offset_elements, DeviceStream stream,
                                std::shared_ptr<const void> owner) {
  if (is_shared(gradient)) return ranks_->accumulate(gradient, values, offset_elements, stream);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, engine::find_gradient(*core_, gradient));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::range_of(*found, offset_elements, values.size()));
  SPILLWAY_RETURN_IF_ERROR(engine::lock_and_check_unleased(*found));
  return core_->with_report(
      engine::hand_in(*core_, {found, range}, values.data(), stream, std::move(owner)));
}

absl::Status Engine::end_backward() { return ranks_ ? ranks_->end_backward() : absl::OkStatus(); }

absl::Status Engine::clear(TensorId gradient) {
  return is_shared(gradient) ? ranks_->reset(gradient, false) : reset(*core_, gradient, false);
}

absl::Status Engine::zero(TensorId gradient) {
  return is_shared(gradient) ? ranks_->reset(gradient, true) : reset(*core_, gradient, true);
}

absl::Status Engine::unscale_grad(std::span<const Parameter> parameters, double loss_scale) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  return core_->with_report(ranks_ ? ranks_->unscale_grad(parameters, loss_scale)
                                   : engine::unscale_grad(*core_, parameters, loss_scale));
}

absl::StatusOr<Clipping> Engine::clip_grad_norm(std::span<const Parameter> parameters,
                                                double max_norm) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  return core_->with_report(
      ranks_ ? ranks_->clip_grad_norm(parameters, max_norm)
             : engine::clip_grad_norm(*core_, parameters, max_norm, engine::alone));
}

absl::StatusOr<double> Engine::gradient_norm(TensorId gradient) {
  if (is_shared(gradient)) return shared_gradient();
  return core_->with_report(engine::gradient_norm(*core_, gradient));
}

absl::Status Engine::scale_gradient(TensorId gradient, float factor) {
  if (is_shared(gradient)) return shared_gradient();
  return core_->with_report(engine::scale_gradient(*core_, gradient, factor));
}

absl::StatusOr<bool> Engine::step(std::span<const ParameterGroup> groups) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  return core_->with_report(ranks_ ? ranks_->step(groups)
                                   : engine::step(*core_, groups, engine::alone));
}

absl::StatusOr<bool> Engine::step(std::span<const Parameter> parameters,
                                  const AdamOptions& options) {
  const ParameterGroup group{parameters, options};
  return step({&group, 1});
}

absl::Status Engine::synchronize() {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  Stalls stall;
  if (engine::DeviceTier* const tier = core_->device()) tier->await_transfers(stall);
  absl::Status status = core_->pipeline.wait_for_all(stall);
  core_->charge("(synchronize)", Role::kParameter, stall);
  return status;
}

absl::StatusOr<Plan> Engine::plan(std::span<const std::function<absl::Status()>> steps) {
  if (steps.empty()) return absl::InvalidArgumentError("a plan needs at least one step to try");
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  SPILLWAY_RETURN_IF_ERROR(synchronize());
  core_->rehearsing_thread = std::this_thread::get_id();
  if (core_->rehearsing.exchange(true)) {
    return absl::FailedPreconditionError(
        "a plan is being made already; a step cannot make another");
  }
  const absl::Cleanup done = [&] { core_->rehearsing = false; };
  return engine::make_plan(*core_, steps, [this](const absl::StatusOr<double>& own) {
    return ranks_ ? ranks_->add_up("go on with a plan", own) : own;
  });
}

}  // namespace spillway
