#include "python/binding.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "Spillway's LibTorch layer. It is private: use the package's own names.";
  spillway::python::bind_tensors(module);
  spillway::python::bind_offload(module);
  spillway::python::bind_optimizer(module);
  spillway::python::bind_files(module);
  spillway::python::bind_interleave(module);
}
