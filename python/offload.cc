// The Offload, its settings, and the scopes that Python enters and leaves.

#include "libtorch/autograd/journal.h"
#include "libtorch/autograd/saved_tensors.h"
#include "libtorch/dispatch/streamed_step.h"
#include "libtorch/kernel_lease.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/modules.h"
#include "libtorch/storage/placement.h"
#include "libtorch/storage/rank_buffers.h"
#include "python/binding.h"
#include "spillway/config_file.h"
#include "spillway/process_group.h"

namespace spillway::python {
namespace {

using libtorch::check;
using Tensors = std::vector<at::Tensor>;

Config with_settings(Config config, const SettingTexts& settings) {
  for (const auto& [name, value] : settings) check(set_setting(config, name, value));
  return config;
}

Offload make_offload(const std::optional<std::string>& file,
                     const std::optional<std::vector<std::string>>& spill_dirs,
                     const SettingTexts& settings, c10d::ProcessGroup* group) {
  Config config = file ? check(load_config(*file)) : Config();
  // As text they would be split at colons.
  if (spill_dirs) config.spill_dirs.assign(spill_dirs->begin(), spill_dirs->end());
  config = with_settings(std::move(config), settings);
  return group != nullptr ? Offload(config, *group) : Offload(config);
}

void change_budgets(const Offload& offload, const SettingTexts& settings) {
  const Config given = with_settings({.spill_dirs = offload.config().spill_dirs}, settings);
  offload.set_budgets({given.device_budget, given.host_budget, given.disk_budget});
}

// Python has turned the error of a budget into its own, and the plan has to recognise it.
void run_step(const py::function& step) {
  const py::gil_scoped_acquire gil;
  try {
    step();
  } catch (const py::error_already_set& error) {
    if (!error.matches(py::module_::import("torch").attr("OutOfMemoryError"))) throw;
    TORCH_CHECK_WITH(OutOfMemoryError, false, py::str(error.value()).cast<std::string>());
  }
}

Plan make_plan(const Offload& offload, const std::vector<py::function>& steps) {
  std::vector<std::function<void()>> calls;
  calls.reserve(steps.size());
  for (const py::function& step : steps) calls.emplace_back([&step] { run_step(step); });
  return offload.plan(calls);
}

void undoing_on_error(const py::function& body) {
  libtorch::Journal journal({}, libtorch::Journal::Scope::kTensors);
  try {
    journal.record([&] {
      const py::gil_scoped_acquire gil;
      body();
    });
  } catch (...) {
    journal.undo();
    throw;
  }
}

// Asks without the GIL, and converts the answer with it.
template <typename... Arguments, typename Ask>
auto reporting(Ask ask) {
  return [waiting = unlocked([ask](const Offload& offload, const Arguments&... arguments) {
            return std::invoke(ask, offload, arguments...);
          })](const Offload& offload, const Arguments&... arguments) {
    return to_python(waiting(offload, arguments...));
  };
}

// What a `with` block holds, since Python does not say when an object is destroyed.
// Each kind of block has one or two of these.
struct Scope {
  void end() {
    saving.reset();
    if (const auto own = std::move(scratch)) own->finish();
    if (const auto own = std::move(step)) own->finish();
    lease.reset();
    pause.reset();
    turns.reset();
  }

  std::optional<libtorch::Turns> turns;
  std::optional<libtorch::StepScope::Pause> pause;
  std::unique_ptr<libtorch::KernelLease> lease;
  std::unique_ptr<libtorch::StreamedStep> step;  // null if no parameter is managed
  std::unique_ptr<libtorch::ScratchLease> scratch;
  std::unique_ptr<libtorch::SavingCopies> saving;
};
struct BuildScope {
  std::unique_ptr<libtorch::Building> building;
};

Scope streamed_step(const std::string& optimizer, const Tensors& parameters, const Tensors& state,
                    bool counts_as_step) {
  Scope scope{.step = libtorch::StreamedStep::begin(optimizer, parameters, counts_as_step)};
  if (scope.step) scope.step->adopt(state);
  return scope;
}

Scope take_turns(const std::vector<Offload>& offloads, const Tensors& tensors) {
  std::set<std::shared_ptr<libtorch::Runtime>> runtimes;
  for (const Offload& offload : offloads) runtimes.insert(libtorch::runtime_of(offload));
  for (const at::Tensor& tensor : tensors) {
    if (const auto* const storage = libtorch::ManagedStorage::of(tensor))
      runtimes.insert(storage->runtime());
  }
  return {.turns = libtorch::Turns(std::move(runtimes))};
}

void bind_scopes(py::module_& module) {
  py::class_<Scope>(module, "Scope")
      .def("__enter__", [](const Scope& /*begun*/) {})
      .def("__exit__", unlocked([](Scope& scope, const py::args& /*error*/) { scope.end(); }));
  module.def("streamed_step", unlocked(&streamed_step));
  module.def("turns", unlocked(&take_turns));
  module.def("pause", unlocked([] { return Scope{.pause = libtorch::StepScope::Pause()}; }));
  module.def("lease", unlocked([](const Tensors& read, const Tensors& written) {
               return Scope{.pause = libtorch::StepScope::Pause(),
                            .lease = std::make_unique<libtorch::KernelLease>(read, written)};
             }));
  module.def("scratch_lease", unlocked([](const Tensors& tensors) {
               return Scope{.scratch = std::make_unique<libtorch::ScratchLease>(tensors),
                            .saving = std::make_unique<libtorch::SavingCopies>()};
             }));

  py::class_<BuildScope>(module, "Building")
      .def(py::init([](const Offload& offload, bool initializes) {
        return BuildScope{std::make_unique<libtorch::Building>(
            libtorch::runtime_of(offload), initializes, /*finds_parameters=*/false)};
      }))
      .def("note_parameter", unlocked([](BuildScope& scope, const at::Tensor& parameter) {
             scope.building->note_parameter(parameter);
           }))
      .def("end", unlocked([](BuildScope& scope, bool succeeded) {
             const auto building = std::move(scope.building);
             if (succeeded) building->finish();
           }));
}

}  // namespace

void bind_offload(py::module_& module) {
  py::class_<Offload>(module, "Offload")
      .def(py::init(unlocked(&make_offload)))
      .def_static("process_default", unlocked(&Offload::process_default))
      .def("is_same",
           [](const Offload& self, const Offload& other) {
             return libtorch::runtime_of(self) == libtorch::runtime_of(other);
           })
      .def("has_had_optimizer",
           [](const Offload& self) { return libtorch::runtime_of(self)->has_had_trainer.load(); })
      .def("manages",
           [](const Offload& self, const at::Tensor& tensor) {
             const auto* const storage = libtorch::ManagedStorage::of(tensor);
             return storage != nullptr && storage->runtime() == libtorch::runtime_of(self);
           })
      .def("rank", &Offload::rank)
      .def("ranks", &Offload::ranks)
      .def("is_planning",
           [](const Offload& self) { return libtorch::runtime_of(self)->planning.load(); })
      .def("device", unlocked([](const Offload& self, int index) { return self.device(index); }))
      .def("manage", unlocked([](const Offload& self, const Tensors& all) { self.manage(all); }))
      .def("move_module",
           unlocked([](const Offload& self, ModuleView& view, std::optional<c10::Device> device,
                       std::optional<c10::ScalarType> dtype) {
             libtorch::move_module(libtorch::runtime_of(self), view, {device, dtype});
           }))
      .def("manage_module",
           unlocked([](const Offload& self, ModuleView& view) { self.manage(view); }))
      .def("name_parameters", unlocked([](const Offload& self, ModuleView& view) {
             libtorch::adopt_module(libtorch::runtime_of(self), view);
           }))
      .def("broadcast_buffers", unlocked([](const Offload& self, ModuleView& view) {
             libtorch::broadcast_buffers(*libtorch::runtime_of(self), view.named_buffers());
           }))
      .def("synchronize", unlocked([](const Offload& self) { self.synchronize(); }))
      .def("plan", reporting<std::vector<py::function>>(&make_plan))
      .def("stats", reporting(&Offload::stats))
      .def("memory_report", reporting(&Offload::memory_report))
      .def("thresholds", reporting(&Offload::thresholds))
      .def("set_thresholds", unlocked([](const Offload& self, const SettingTexts& settings) {
             self.set_thresholds(with_settings(self.config(), settings).thresholds);
           }))
      .def("set_budgets", unlocked(&change_budgets))
      .def("set_lowest_tier", unlocked([](const Offload& self, const at::Tensor& tensor, int tier) {
             self.set_lowest_tier(tensor, static_cast<Tier>(tier));
           }))
      .def("config", unlocked([](const Offload& self) { return to_json(self.config()); }));
  bind_scopes(module);
  module.def("is_building", [] { return libtorch::Building::current() != nullptr; });
  module.def("undoing_on_error", unlocked(&undoing_on_error));
}

}  // namespace spillway::python
