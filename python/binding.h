// What the parts of the extension module share. python/spillway/_C.pyi declares all that they
// define.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <map>

#include "spillway/libtorch.h"

namespace spillway::python {

namespace py = pybind11;

// It runs without the GIL, and LibTorch's errors and warnings become Python's.
template <typename Function>
auto unlocked(Function function) {
  return torch::wrap_pybind_function_no_gil(std::move(function));
}

void bind_offload(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_files(py::module_& module);
void bind_interleave(py::module_& module);
void bind_tensors(py::module_& module);

// Instances of the classes of python/spillway/reports.py.
py::object to_python(const Stats& stats);
py::object to_python(const MemoryReport& report);
py::object to_python(const Plan& plan);
// As `set_thresholds` takes them.
py::object to_python(const Thresholds& thresholds);

// A path and a value, as `set_setting` takes them.
using SettingTexts = std::vector<std::pair<std::string, std::string>>;

// Stands for a module of Python's. It shares the tensors, and has them under the same names.
class ModuleView final : public torch::nn::Module {
 public:
  void add(const std::string& name, const at::Tensor& tensor, bool is_parameter);

 private:
  std::map<std::string, std::shared_ptr<ModuleView>> children_by_name_;
};

// AdamW, Adam or SGD, whichever its groups say.
class GroupedOptimizer final : public Optimizer {
 public:
  GroupedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const Offload& offload)
      : Optimizer(groups, groups.at(0).options().clone(), offload) {}
};

}  // namespace spillway::python
