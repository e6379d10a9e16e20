// Offload.interleave. python/spillway/_interleaving.py has what Python's own state needs.

#include "libtorch/interleave/interleave.h"

#include "libtorch/storage/micro_batch.h"
#include "python/binding.h"

namespace spillway::python {
namespace {

class PythonFrontend final : public libtorch::Frontend {
 public:
  explicit PythonFrontend(const py::object& batches) : batches_(batches) {}

  void check_interrupts() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  void enter(size_t index) override { call("enter", index); }
  void leave(size_t index) override { call("leave", index); }
  void fork(size_t index) override { call("fork", index); }
  void end(size_t index) override { call("end", index); }

  void call(const char* method, size_t index) const {
    const py::gil_scoped_acquire gil;
    batches_.attr(method)(index);
  }

 private:
  const py::object& batches_;
};

void interleave(const Offload& offload, size_t count, uint64_t kind, const py::object& batches) {
  PythonFrontend frontend(batches);
  const auto run = [&](size_t index) { frontend.call("run", index); };
  libtorch::interleave(*libtorch::runtime_of(offload), count, {run, kind}, frontend);
}

void before_change(uint64_t key, const std::optional<at::Tensor>& replaces) {
  if (libtorch::MicroBatch* const batch = libtorch::MicroBatch::current())
    batch->before_change(key, replaces.value_or(at::Tensor()));
}

void go_on_alone() {
  if (libtorch::MicroBatch* const batch = libtorch::MicroBatch::current()) batch->go_on_alone();
}

}  // namespace

void bind_interleave(py::module_& module) {
  module.def("interleave", unlocked(&interleave));
  module.def("before_change", unlocked(&before_change));
  module.def("go_on_alone", unlocked(&go_on_alone));
}

}  // namespace spillway::python
