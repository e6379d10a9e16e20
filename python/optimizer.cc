// The optimizer. Python owns the groups, and gives them anew before each call.

#include "libtorch/trainer.h"
#include "python/binding.h"

namespace spillway::python {
namespace {

// lr, beta1, beta2, eps, weight_decay, decoupled_weight_decay, amsgrad
using OptionValues = std::tuple<double, double, double, double, double, bool, bool>;
using GroupValues = std::vector<std::pair<std::vector<at::Tensor>, OptionValues>>;

template <typename Options>
std::unique_ptr<torch::optim::OptimizerOptions> make_options(const OptionValues& values) {
  const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, amsgrad] = values;
  auto options = std::make_unique<Options>(lr);
  options->betas({beta1, beta2}).eps(eps).weight_decay(weight_decay).amsgrad(amsgrad);
  return options;
}

std::vector<torch::optim::OptimizerParamGroup> make_groups(const GroupValues& given) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.reserve(given.size());
  for (const auto& [parameters, values] : given) {
    groups.emplace_back(parameters, std::get<5>(values)
                                        ? make_options<torch::optim::AdamWOptions>(values)
                                        : make_options<torch::optim::AdamOptions>(values));
  }
  return groups;
}

std::vector<OptionValues> option_values(const GroupedOptimizer& optimizer) {
  std::vector<OptionValues> values;
  for (const auto& [parameters, o] : libtorch::translate(optimizer.param_groups())) {
    values.emplace_back(o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, o.decoupled_weight_decay,
                        o.amsgrad);
  }
  return values;
}

using libtorch::Moments;
using libtorch::StateTensors;
using libtorch::Trainer;
// By the parameter's place among all the groups.
using OptimizerTensors = std::map<size_t, StateTensors>;

// For the parameters that have taken a step.
OptimizerTensors copy_state(Trainer& trainer) {
  OptimizerTensors state;
  for (const auto& [index, parameter, moments] : trainer.members()) {
    if (!trainer.moments_of(parameter)) continue;
    state[index] = moments->copy();
    if (parameter.scalar_type() != c10::kFloat)
      state[index]["master"] = libtorch::copy_of_masters(parameter);
  }
  return state;
}

void give(const Trainer::Member& member, const StateTensors& tensors) {
  member.moments->note_layout({member.parameter.sizes(), member.parameter.strides()});
  member.moments->replace(tensors, /*seed=*/member.index);
  if (tensors.contains("master")) libtorch::set_masters(member.parameter, tensors.at("master"));
}

// The other parameters start again. Names and shapes are checked before anything changes.
void set_state(Trainer& trainer, const OptimizerTensors& state) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : trainer.owner().param_groups())
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  std::set<size_t> places;
  for (const auto& [index, tensors] : state) {
    Moments::check_whole(tensors, parameters.at(index),
                         c10::str("spillway: the state of parameter ", index));
    places.insert(index);
  }
  const std::vector<Trainer::Member> members = trainer.members_to_load(places);
  for (const Trainer::Member& member : members) give(member, state.at(member.index));
  trainer.keep_only(members);
}

std::shared_ptr<Moments> make_moments(Trainer& trainer, const at::Tensor& parameter,
                                      const StateTensors& tensors) {
  Moments::check_whole(
      tensors, parameter,
      c10::str("spillway: the state of a parameter of the sizes ", parameter.sizes()));
  const std::shared_ptr<Moments> moments = trainer.new_moments(parameter);
  give({moments->summary().seed, parameter, moments}, tensors);
  return moments;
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

void bind_moments(py::module_& module) {
  py::class_<Moments, std::shared_ptr<Moments>>(module, "Moments")
      .def("steps", unlocked([](const Moments& self) { return self.summary().steps; }))
      .def("sizes", [](const Moments& self) { return c10::IntArrayRef(self.layout().sizes).vec(); })
      .def("names", unlocked([](const Moments& self) { return self.names(); }))
      .def("belongs_to",
           [](const Moments& self, const Offload& offload) {
             return self.runtime() == libtorch::runtime_of(offload);
           })
      .def("read", unlocked([](const Moments& self, const std::string& name, c10::Device device) {
             return self.read(name, device);
           }))
      .def("change",
           unlocked([](Moments& self, const StateTensors& tensors) { self.change(tensors); }));
}

}  // namespace

void bind_optimizer(py::module_& module) {
  using Self = GroupedOptimizer;
  bind_moments(module);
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
      .def("options", unlocked(&option_values))
      .def("step", on_trainer(&Trainer::step))
      .def("last_step_skipped", [](const Self& self) { return self.last_step_skipped(); })
      .def("unscale_grad", on_trainer<double>(&Trainer::unscale_grad))
      .def("clip_grad_norm", on_trainer<double>(&Trainer::clip_grad_norm))
      .def("count_entries", [](Self& self) { return self.state().size(); })
      .def("moments_of", on_trainer<at::Tensor>(&Trainer::moments_of))
      .def("set_moments", on_trainer<at::Tensor, std::shared_ptr<Moments>>(&Trainer::set_moments))
      .def("make_moments", on_trainer<at::Tensor, StateTensors>(&make_moments))
      .def("copy_state", on_trainer(&copy_state))
      .def("set_state", on_trainer<OptimizerTensors>(&set_state));
}

}  // namespace spillway::python
