// The optimizer. Python owns the groups, and gives them anew before each call.

#include "libtorch/train/trainer.h"
#include "python/binding.h"

namespace spillway::python {
namespace {

// The fields of AdamOptions or of SgdOptions, in their order.
using AdamValues = std::tuple<double, double, double, double, double, bool, bool>;
using SgdValues = std::tuple<double, double, double, double, bool>;
using OptionValues = std::variant<AdamValues, SgdValues>;
using GroupValues = std::vector<std::pair<std::vector<at::Tensor>, OptionValues>>;

std::vector<torch::optim::OptimizerParamGroup> make_groups(const GroupValues& given) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.reserve(given.size());
  for (const auto& [parameters, values] : given) {
    const auto make = [](const auto&... fields) -> RuleOptions {
      return std::conditional_t<sizeof...(fields) == std::tuple_size_v<AdamValues>, AdamOptions,
                                SgdOptions>{fields...};
    };
    groups.emplace_back(parameters,
                        libtorch::make_options(std::visit(
                            [&](const auto& own) { return std::apply(make, own); }, values)));
  }
  return groups;
}

// As the keys of the groups that a checkpoint restores.
std::vector<py::dict> option_values(const GroupedOptimizer& optimizer) {
  using py::literals::operator""_a;
  std::vector<py::dict> values;
  for (const auto& [parameters, options] : libtorch::translate(optimizer.param_groups())) {
    if (const auto* o = std::get_if<AdamOptions>(&options)) {
      values.emplace_back("lr"_a = o->lr, "betas"_a = py::make_tuple(o->beta1, o->beta2),
                          "eps"_a = o->eps, "weight_decay"_a = o->weight_decay,
                          "amsgrad"_a = o->amsgrad);
    } else {
      const auto& sgd = std::get<SgdOptions>(options);
      values.emplace_back("lr"_a = sgd.lr, "momentum"_a = sgd.momentum,
                          "dampening"_a = sgd.dampening, "weight_decay"_a = sgd.weight_decay,
                          "nesterov"_a = sgd.nesterov);
    }
  }
  return values;
}

using libtorch::StateTensors;
using libtorch::StoredState;
using libtorch::Trainer;
// By the parameter's place among all the groups.
using OptimizerTensors = std::map<size_t, StateTensors>;

// For the parameters that have taken a step.
OptimizerTensors copy_state(Trainer& trainer) {
  OptimizerTensors state;
  for (const auto& [index, parameter, stored] : trainer.members()) {
    if (!trainer.state_of(parameter)) continue;
    state[index] = stored->copy();
    if (parameter.scalar_type() != c10::kFloat)
      state[index]["master"] = libtorch::copy_of_masters(parameter);
  }
  return state;
}

void give(const Trainer::Member& member, const StateTensors& tensors) {
  member.state->note_layout({member.parameter.sizes(), member.parameter.strides()});
  member.state->replace(tensors, /*seed=*/member.index);
  if (tensors.contains("master")) libtorch::set_masters(member.parameter, tensors.at("master"));
}

// The other parameters start again. Names and shapes are checked before anything changes.
void set_state(Trainer& trainer, const OptimizerTensors& state) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : trainer.owner().param_groups())
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  std::set<size_t> places;
  for (const auto& [index, tensors] : state) {
    StoredState::check_whole(trainer.rule(), tensors, parameters.at(index),
                             c10::str("spillway: the state of parameter ", index));
    places.insert(index);
  }
  const std::vector<Trainer::Member> members = trainer.members_to_load(places);
  for (const Trainer::Member& member : members) give(member, state.at(member.index));
  trainer.keep_only(members);
}

std::shared_ptr<StoredState> make_state(Trainer& trainer, const at::Tensor& parameter,
                                        const StateTensors& tensors) {
  StoredState::check_whole(
      trainer.rule(), tensors, parameter,
      c10::str("spillway: the state of a parameter of the sizes ", parameter.sizes()));
  const std::shared_ptr<StoredState> stored = trainer.new_state(parameter);
  give({stored->summary().seed, parameter, stored}, tensors);
  return stored;
}

// Calls a function of the trainer's, without Python's lock and in its Offload's turn.
template <typename... Arguments, typename Function>
auto on_trainer(Function function) {
  return unlocked([function](GroupedOptimizer& self, const Arguments&... arguments) {
    Trainer& trainer = libtorch::trainer_of(self);
    const libtorch::Runtime::Turn turn = trainer.runtime()->take_turn();
    return std::invoke(function, trainer, arguments...);
  });
}

void bind_stored_state(py::module_& module) {
  py::class_<StoredState, std::shared_ptr<StoredState>>(module, "StoredState")
      .def("steps", unlocked([](const StoredState& self) { return self.summary().steps; }))
      .def("sizes",
           [](const StoredState& self) { return c10::IntArrayRef(self.layout().sizes).vec(); })
      .def("names", unlocked([](const StoredState& self) { return self.names(); }))
      .def("belongs_to",
           [](const StoredState& self, const Offload& offload) {
             return self.runtime() == libtorch::runtime_of(offload);
           })
      .def("read", unlocked([](const StoredState& self, const std::string& name,
                               c10::Device device) { return self.read(name, device); }))
      .def("change",
           unlocked([](StoredState& self, const StateTensors& tensors) { self.change(tensors); }));
}

}  // namespace

void bind_optimizer(py::module_& module) {
  using Self = GroupedOptimizer;
  bind_stored_state(module);
  module.def("clip_grad_norm",
             unlocked([](const at::Tensor& any_managed, const std::vector<at::Tensor>& parameters,
                         double max_norm) {
               libtorch::Runtime& runtime = *libtorch::ManagedStorage::of(any_managed)->runtime();
               const libtorch::Runtime::Turn turn = runtime.take_turn();
               return Trainer::clip_grad_norm(runtime, parameters, max_norm);
             }));
  py::class_<Self>(module, "Optimizer")
      .def(py::init(unlocked([](const GroupValues& groups, const Offload& offload) {
        return std::make_unique<Self>(make_groups(groups), offload);
      })))
      .def("set_groups", on_trainer<GroupValues>([](Trainer& trainer, const GroupValues& groups) {
             trainer.owner().param_groups() = make_groups(groups);
           }))
      .def("adopt_groups", on_trainer<GroupValues>([](Trainer& trainer, const GroupValues& given) {
             const auto groups = make_groups(given);
             for (const auto& group : libtorch::translate(groups)) trainer.adopt_group(group);
           }))
      .def("options", &option_values)
      .def("step", on_trainer(&Trainer::step))
      .def("last_step_skipped", [](const Self& self) { return self.last_step_skipped(); })
      .def("unscale_grad", on_trainer<double>(&Trainer::unscale_grad))
      .def("clip_grad_norm", on_trainer<double>([](Trainer& trainer, double max_norm) {
             return trainer.clip_grad_norm(max_norm);
           }))
      .def("count_entries", [](Self& self) { return self.state().size(); })
      .def("state_of", on_trainer<at::Tensor>(&Trainer::state_of))
      .def("set_state_of",
           on_trainer<at::Tensor, std::shared_ptr<StoredState>>(&Trainer::set_state))
      .def("make_state", on_trainer<at::Tensor, StateTensors>(&make_state))
      .def("copy_state", on_trainer(&copy_state))
      .def("set_state", on_trainer<OptimizerTensors>(&set_state));
}

}  // namespace spillway::python
