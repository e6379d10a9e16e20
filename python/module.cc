#include "libtorch/platform/waiting.h"
#include "python/binding.h"

namespace {

// Most of torch's functions have let go of the GIL already, and a few have not.
void wait_without_gil(absl::FunctionRef<void()> blocked) {
  std::optional<pybind11::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  blocked();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.doc() = "Spillway's LibTorch layer. It is private: use the package's own names.";
  spillway::libtorch::wait_for_other_thread = &wait_without_gil;
  spillway::python::bind_tensors(module);
  spillway::python::bind_offload(module);
  spillway::python::bind_optimizer(module);
  spillway::python::bind_files(module);
  spillway::python::bind_interleave(module);
}
