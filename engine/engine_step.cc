// The functions of spillway/engine.h that scale gradients, step and plan.

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <cmath>

#include "core/status.h"
#include "engine/components.h"
#include "engine/plan/forecast.h"
#include "engine/plan/planner.h"
#include "engine/train/clipping.h"

namespace spillway {
namespace {

using engine::Components, engine::ScalableGradients, engine::TensorPtr;

absl::StatusOr<ScalableGradients> one_gradient(Components& components, TensorId id) {
  SPILLWAY_ASSIGN_OR_RETURN(const engine::TensorAccessPtr found,
                            components.registry.find_gradient(id));
  if (!found->tensor->sharding)
    return ScalableGradients::prepare(components.gradients, {&found->tensor, 1});
  return absl::FailedPreconditionError(
      "ranks share this gradient; use clip_grad_norm and unscale_grad, which they call together");
}

absl::Status unscale(Components& components, std::span<const TensorPtr> tensors,
                     double loss_scale) {
  const auto factor = static_cast<float>(1 / loss_scale);
  if (!std::isnormal(factor) || factor < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the loss scale is ", loss_scale, "; it must be above 0, and within the range of fp32"));
  }
  SPILLWAY_ASSIGN_OR_RETURN(auto gradients,
                            ScalableGradients::prepare(components.gradients, tensors));
  gradients.remove_duplicates();  // a tied weight may be listed twice
  gradients.scale(factor);
  return absl::OkStatus();
}

absl::StatusOr<Clipping> clip(Components& components, std::span<const Parameter> parameters,
                              double max_norm) {
  const std::string what = absl::StrFormat("clip gradients to %.17g", max_norm);
  SPILLWAY_ASSIGN_OR_RETURN(const auto tensors, components.group->gradients_of(parameters, what));
  if (!(max_norm >= 0))
    return absl::InvalidArgumentError(
        absl::StrCat("max_norm is ", max_norm, "; it must be at least 0"));
  const auto gradients = ScalableGradients::prepare(components.gradients, tensors);
  engine::Barrier until_scaled;
  SPILLWAY_ASSIGN_OR_RETURN(
      const double squares,
      components.group->add_up(
          what, gradients.ok() ? gradients->sum_of_squares() : gradients.status(), &until_scaled));
  // This is LibTorch's formula.
  const double norm = std::sqrt(squares);
  const double scale = max_norm / (norm + 1e-6);
  const Clipping clipping{norm, scale >= 1 ? 1.0F : static_cast<float>(scale)};
  gradients->scale(clipping.scale);
  return clipping;
}

// `gradients` has one entry for each parameter of the groups. Returns as Step::prepare.
absl::StatusOr<double> take_all(Components& components, std::span<const RuleGroup> groups,
                                std::span<const TensorPtr> gradients, engine::Step& step) {
  SPILLWAY_RETURN_IF_ERROR(components.latest_save.take_error());
  for (size_t next = 0; const auto& [parameters, options] : groups) {
    SPILLWAY_RETURN_IF_ERROR(validate(options));
    for (const Parameter& parameter : parameters) {
      const TensorPtr& gradient = gradients[next++];
      if (!gradient) continue;
      SPILLWAY_ASSIGN_OR_RETURN(const bool present, components.gradients.is_present(*gradient));
      if (!present) continue;
      SPILLWAY_ASSIGN_OR_RETURN(const auto weights, components.registry.find(parameter.weights));
      SPILLWAY_ASSIGN_OR_RETURN(const auto state, components.registry.find(parameter.state));
      SPILLWAY_RETURN_IF_ERROR(
          step.take(weights->tensor, parameter.offset_elements, gradient, state->state, options));
    }
  }
  return step.prepare();
}

void end_step(Components& components) {
  components.schedule.adapt_depth(components.stalls.total().disk_seconds);
  if (!components.trace_file) return;
  Stats stats;
  components.stepper.report(stats);
  components.store->trace()->end_step(
      stats.steps + stats.skipped_steps,
      {components.store->read_ahead_bytes(), stats.log_length, stats.updated_elements,
       stats.ahead_elements, stats.guessed_steps, stats.wrong_guesses});
  components.trace_file->refresh();
}

absl::StatusOr<bool> run_step(Components& components, std::span<const RuleGroup> groups) {
  SPILLWAY_RETURN_IF_ERROR(components.health.status());
  std::string what = "step";
  std::vector<Parameter> all;
  for (const auto& [parameters, options] : groups) {
    absl::StrAppend(&what, " (", parameters.size(), " parameters, ", optim::describe(options), ")");
    all.insert(all.end(), parameters.begin(), parameters.end());
  }
  SPILLWAY_ASSIGN_OR_RETURN(const auto gradients, components.group->gradients_of(all, what));

  // Every refusal comes here, while nothing has changed. The barrier then keeps other ranks from
  // reading this one's old weights after they have themselves stepped.
  engine::Turns::Rehearsal* const rehearsal = components.turns.rehearsal();
  engine::Step step(components.stepper, rehearsal != nullptr);
  engine::Barrier until_committed;
  const absl::StatusOr<double> taken = components.group->add_up(
      what, take_all(components, groups, gradients, step), &until_committed);
  // Another rank has told of a failed save, which is about to end on this one too.
  if (absl::IsAborted(taken.status())) {
    components.latest_save.finish();
    components.latest_save.take_error().IgnoreError();
  }
  SPILLWAY_ASSIGN_OR_RETURN(const double non_finite, taken);
  if (rehearsal != nullptr && !rehearsal->stats_before_update) {
    components.store->await_transfers();
    rehearsal->stats_before_update = components.store->stats();
  }

  // A caller who repeated the step after an exception from here on would take it twice.
  const absl::Cleanup all_or_nothing = [exceptions = std::uncaught_exceptions()] {
    if (std::uncaught_exceptions() > exceptions) stop_process("a step failed half way");
  };
  components.store->limit().end_step();
  components.schedule.end_phase(all.empty() ? TensorId::kNone : all[0].weights);
  std::vector<tier::Extent> first_reads;
  if (non_finite > 0) {
    step.skip();
  } else {
    SPILLWAY_ASSIGN_OR_RETURN(first_reads, step.commit());
  }
  components.group->note_step(all);
  if (rehearsal == nullptr) end_step(components);
  components.schedule.begin_phase(first_reads);
  return non_finite == 0;
}

}  // namespace

absl::Status validate(const AdamOptions& options) { return optim::check_options(options); }

absl::Status validate(const RuleOptions& options) { return optim::check_options(options); }

absl::Status Engine::unscale_grad(std::span<const Parameter> parameters, double loss_scale) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  const std::string what = absl::StrFormat("divide gradients by %.17g", loss_scale);
  SPILLWAY_ASSIGN_OR_RETURN(const auto tensors, components_->group->gradients_of(parameters, what));
  return components_->with_report(
      components_->group->agree(what, unscale(*components_, tensors, loss_scale)));
}

absl::StatusOr<Clipping> Engine::clip_grad_norm(std::span<const Parameter> parameters,
                                                double max_norm) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  return components_->with_report(clip(*components_, parameters, max_norm));
}

absl::StatusOr<double> Engine::gradient_norm(TensorId gradient) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found,
                            components_->with_report(one_gradient(*components_, gradient)));
  SPILLWAY_ASSIGN_OR_RETURN(const double squares, components_->with_report(found.sum_of_squares()));
  return std::sqrt(squares);
}

absl::Status Engine::scale_gradient(TensorId gradient, float factor) {
  if (!(factor >= 0 && factor <= 1))
    return absl::InvalidArgumentError(
        absl::StrCat("the factor is ", factor, "; it must be from 0 to 1"));
  SPILLWAY_ASSIGN_OR_RETURN(const auto found,
                            components_->with_report(one_gradient(*components_, gradient)));
  found.scale(factor);
  return absl::OkStatus();
}

absl::StatusOr<bool> Engine::step(std::span<const RuleGroup> groups) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  return components_->with_report(run_step(*components_, groups));
}

absl::StatusOr<bool> Engine::step(std::span<const ParameterGroup> groups) {
  std::vector<RuleGroup> general;
  for (const auto& [parameters, options] : groups) general.push_back({parameters, options});
  return step(general);
}

absl::StatusOr<bool> Engine::step(std::span<const Parameter> parameters,
                                  const AdamOptions& options) {
  const RuleGroup group{parameters, options};
  return step({&group, 1});
}

absl::StatusOr<Bytes> Engine::forecast_writes(std::span<const RuleGroup> groups) const {
  engine::Workload workload;
  for (const auto& [parameters, options] : groups) {
    workload.rule = options;
    for (const Parameter& parameter : parameters) {
      if (parameter.state == StateId::kNone) continue;
      SPILLWAY_ASSIGN_OR_RETURN(const auto weights, components_->registry.find(parameter.weights));
      SPILLWAY_ASSIGN_OR_RETURN(const auto state, components_->registry.find(parameter.state));
      workload.trained.push_back({weights->tensor->dtype, state->state->elements});
    }
  }
  Settings now = components_->store->settings();
  now.host_budget_bytes = components_->store->limit().budget_bytes();
  return Bytes(engine::forecast(now, workload).written_bytes);
}

absl::Status Engine::begin_own_step(TensorId first_weights) {
  Components& components = *components_;
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components.turns.take());
  SPILLWAY_RETURN_IF_ERROR(components.health.status());
  SPILLWAY_RETURN_IF_ERROR(components.latest_save.take_error());
  components.schedule.begin_own_step();
  if (first_weights == TensorId::kNone) return absl::OkStatus();
  components.store->limit().end_step();
  components.schedule.end_phase(first_weights);
  if (components.turns.rehearsal() == nullptr) {
    ++components.stepper.steps;
    end_step(components);
  }
  components.schedule.begin_phase({});
  return absl::OkStatus();
}

void Engine::end_own_step() { components_->schedule.end_own_step(); }

absl::StatusOr<Interleaving> Engine::plan_interleaving(const MicroBatchProfile& profile,
                                                       uint64_t micro_batches) {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  return components_->interleaver.plan(profile, std::max<uint64_t>(micro_batches, 1),
                                       *components_->group);
}

absl::StatusOr<Plan> Engine::plan(std::span<const std::function<absl::Status()>> steps) {
  if (steps.empty()) return absl::InvalidArgumentError("a plan needs at least one step to try");
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  components_->latest_save.finish();
  components_->lookahead.give_way();
  SPILLWAY_RETURN_IF_ERROR(synchronize());
  return engine::make_plan(*components_->store, components_->device, components_->logs,
                           components_->pipeline, *components_->group, components_->turns, steps);
}

}  // namespace spillway
