// The optimizer. Python owns the groups, and gives them anew before each call.

#include "libtorch/state_tensors.h"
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

}  // namespace

void bind_optimizer(py::module_& module) {
  using libtorch::trainer_of;
  using libtorch::translate;
  using Self = GroupedOptimizer;
  py::class_<Self>(module, "Optimizer")
      .def(py::init(unlocked([](const GroupValues& groups, const Offload& offload) {
        return std::make_unique<Self>(make_groups(groups), offload);
      })))
      .def("set_groups", unlocked([](Self& self, const GroupValues& groups) {
             self.param_groups() = make_groups(groups);
           }))
      .def("options", unlocked(&option_values))
      .def("adopt", unlocked([](Self& self) {
             trainer_of(self).states(translate(self.param_groups()), nullptr);
           }))
      .def("step", unlocked([](Self& self) { self.step(); }))
      .def("last_step_skipped", [](const Self& self) { return self.last_step_skipped(); })
      .def("unscale_grad", unlocked([](Self& self, double scale) { self.unscale_grad(scale); }))
      .def("clip_grad_norm",
           unlocked([](Self& self, double most) { return self.clip_grad_norm(most); }))
      .def("copy_state", unlocked([](Self& self) {
             return copy_state(trainer_of(self), translate(self.param_groups()));
           }))
      .def("set_state", unlocked([](Self& self, const libtorch::OptimizerTensors& state) {
             set_state(trainer_of(self), translate(self.param_groups()), state);
           }));
}

}  // namespace spillway::python
