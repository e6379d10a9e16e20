#include "libtorch/train/other_optimizers.h"

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "libtorch/dispatch/streamed_step.h"
#include "spillway/libtorch.h"

namespace spillway {
namespace libtorch {
namespace {

namespace optim = torch::optim;
using LossClosure = optim::Optimizer::LossClosure;
using States = std::remove_reference_t<decltype(std::declval<optim::Optimizer>().state())>;

thread_local std::map<const optim::Optimizer*, States> rehearsed_states;

template <typename State>
StateFields adam_fields(State& state) {
  return {{{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}},
          &state.step()};
}

std::unique_ptr<StreamedStep> begin_step(optim::Optimizer& optimizer, bool counts_as_step) {
  std::vector<at::Tensor> parameters, state;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups())
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  auto step = StreamedStep::begin(name_of_class(optimizer), parameters, counts_as_step);
  if (!step) return nullptr;
  for (const auto& [parameter, entry] : optimizer.state()) {
    for (const auto& [name, tensor] : fields_of(*entry).tensors) state.push_back(*tensor);
  }
  step->adopt(state);
  return step;
}

at::Tensor stream(optim::Optimizer& optimizer, const LossClosure& closure,
                  absl::FunctionRef<at::Tensor(LossClosure)> take_step) {
  // A user's step may call that of its base class.
  static thread_local const optim::Optimizer* innermost = nullptr;
  const std::unique_ptr<StreamedStep> step =
      innermost == &optimizer ? nullptr : begin_step(optimizer, /*counts_as_step=*/true);
  if (!step) return take_step(closure);

  States* rehearsed = nullptr;
  if (step->runtime()->planning) {
    const auto [found, is_new] = rehearsed_states.try_emplace(&optimizer);
    for (const auto& [parameter, entry] : optimizer.state()) {
      if (is_new) found->second[parameter] = entry->clone();
    }
    (rehearsed = &found->second)->swap(optimizer.state());
  }
  const auto leave = c10::make_scope_exit([&, outer = std::exchange(innermost, &optimizer)] {
    innermost = outer;
    if (rehearsed != nullptr) rehearsed->swap(optimizer.state());
  });
  const LossClosure paused = [&closure] {
    const StepScope::Pause pause;
    return closure();
  };
  at::Tensor loss;
  try {
    loss = take_step(closure ? paused : nullptr);
  } catch (...) {
    step->finish();
    throw;
  }
  step->finish();
  return loss;
}

// LibTorch's own definition of `step` in the class of that name, by its mangled parameters.
template <typename Function>
Function* original_step(std::string_view name, std::string_view parameters) {
  static void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  const std::string symbol = c10::str("_ZN5torch5optim", name.size(), name, "4stepE", parameters);
  void* const found = library != nullptr ? dlsym(library, symbol.c_str()) : nullptr;
  TORCH_CHECK(found != nullptr, "spillway: this LibTorch has no torch::optim::", name,
              "::step; build Spillway against the one that the program runs with");
  return reinterpret_cast<Function*>(found);
}

bool is_planning_here() {
  return std::ranges::any_of(Runtime::all(), [](const auto& runtime) {
    return runtime->planning && runtime->planning_thread.load() == std::this_thread::get_id();
  });
}

at::Tensor stream_original(optim::Optimizer& optimizer, const LossClosure& closure,
                           std::string_view name) {
  auto* const original = original_step<at::Tensor(optim::Optimizer*, LossClosure)>(
      name, "St8functionIFN2at6TensorEvEE");
  return stream(optimizer, closure,
                [&](LossClosure given) { return original(&optimizer, std::move(given)); });
}

}  // namespace

StateFields fields_of(optim::OptimizerParamState& state) {
  if (auto* const adam = dynamic_cast<optim::AdamParamState*>(&state)) return adam_fields(*adam);
  if (auto* const adamw = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_fields(*adamw);
  if (auto* const sgd = dynamic_cast<optim::SGDParamState*>(&state))
    return {{{"momentum_buffer", &sgd->momentum_buffer()}}};
  if (auto* const adagrad = dynamic_cast<optim::AdagradParamState*>(&state))
    return {{{"sum", &adagrad->sum()}}, &adagrad->step()};
  auto* const rms = dynamic_cast<optim::RMSpropParamState*>(&state);
  if (rms == nullptr) return {};
  return {{{"square_avg", &rms->square_avg()},
           {"momentum_buffer", &rms->momentum_buffer()},
           {"grad_avg", &rms->grad_avg()}},
          &rms->step()};
}

std::vector<OptionField> fields_of(optim::OptimizerOptions& options) {
  const auto of_adam = [](auto& adam) -> std::vector<OptionField> {
    auto& [beta1, beta2] = adam.betas();
    return {&beta1, &beta2, &adam.eps(), &adam.weight_decay(), &adam.amsgrad()};
  };
  if (auto* const adam = dynamic_cast<optim::AdamOptions*>(&options)) return of_adam(*adam);
  if (auto* const adamw = dynamic_cast<optim::AdamWOptions*>(&options)) return of_adam(*adamw);
  if (auto* const sgd = dynamic_cast<optim::SGDOptions*>(&options))
    return {&sgd->momentum(), &sgd->dampening(), &sgd->weight_decay(), &sgd->nesterov()};
  if (auto* const ada = dynamic_cast<optim::AdagradOptions*>(&options))
    return {&ada->lr_decay(), &ada->weight_decay(), &ada->initial_accumulator_value(), &ada->eps()};
  auto& rms = dynamic_cast<optim::RMSpropOptions&>(options);
  return {&rms.alpha(), &rms.eps(), &rms.weight_decay(), &rms.momentum(), &rms.centered()};
}

std::unique_ptr<optim::OptimizerParamState> new_state_for(const optim::Optimizer& optimizer) {
  if (dynamic_cast<const optim::Adam*>(&optimizer))
    return std::make_unique<optim::AdamParamState>();
  if (dynamic_cast<const optim::AdamW*>(&optimizer))
    return std::make_unique<optim::AdamWParamState>();
  if (dynamic_cast<const optim::SGD*>(&optimizer)) return std::make_unique<optim::SGDParamState>();
  if (dynamic_cast<const optim::Adagrad*>(&optimizer))
    return std::make_unique<optim::AdagradParamState>();
  if (dynamic_cast<const optim::RMSprop*>(&optimizer))
    return std::make_unique<optim::RMSpropParamState>();
  return nullptr;
}

std::string name_of_class(const optim::Optimizer& optimizer) {
  return c10::demangle(typeid(optimizer).name());
}

void manage_state(optim::Optimizer& optimizer) { begin_step(optimizer, /*counts_as_step=*/false); }

void forget_rehearsed_states() { rehearsed_states.clear(); }

}  // namespace libtorch

torch::Tensor streamed_step(torch::optim::Optimizer& optimizer,
                            const torch::optim::Optimizer::LossClosure& closure) {
  if (dynamic_cast<Optimizer*>(&optimizer) != nullptr) return optimizer.step(closure);
  return libtorch::stream(optimizer, closure, [&](torch::optim::Optimizer::LossClosure given) {
    return optimizer.step(std::move(given));
  });
}

}  // namespace spillway

// LibTorch's optimizers have no hook around a step. A program's own definition of a function comes
// before that of a shared library, so these take the place of theirs, and call them.
namespace torch::optim {

using spillway::libtorch::is_planning_here;
using spillway::libtorch::original_step;
using spillway::libtorch::stream_original;

Tensor Adagrad::step(LossClosure closure) { return stream_original(*this, closure, "Adagrad"); }
Tensor Adam::step(LossClosure closure) { return stream_original(*this, closure, "Adam"); }
Tensor AdamW::step(LossClosure closure) { return stream_original(*this, closure, "AdamW"); }
Tensor LBFGS::step(LossClosure closure) { return stream_original(*this, closure, "LBFGS"); }
Tensor RMSprop::step(LossClosure closure) { return stream_original(*this, closure, "RMSprop"); }
Tensor SGD::step(LossClosure closure) { return stream_original(*this, closure, "SGD"); }

// A scheduler's state could not be put back after a plan, so it stands still during one.
void LRScheduler::step() {
  if (!is_planning_here()) original_step<void(LRScheduler*)>("LRScheduler", "v")(this);
}
void ReduceLROnPlateauScheduler::step(float metric) {
  if (is_planning_here()) return;
  original_step<void(ReduceLROnPlateauScheduler*, float)>("ReduceLROnPlateauScheduler", "f")(
      this, metric);
}

}  // namespace torch::optim
