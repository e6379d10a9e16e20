// Checkpoints and weights files.

#include <deque>

#include "libtorch/runtime.h"
#include "python/binding.h"
#include "spillway/config_file.h"

namespace spillway::python {
namespace {

using libtorch::check;

// Owns the bytes that a Checkpoint only refers to.
struct OwningCheckpoint {
  Checkpoint parts;
  std::deque<std::string> bytes;
};

template <typename Item>
auto adding() {
  return [](OwningCheckpoint& self, const std::string& name, Item item) {
    self.parts.add(name, item);
  };
}

void bind_checkpoints(py::module_& module) {
  using Self = OwningCheckpoint;
  py::class_<Self>(module, "Checkpoint")
      .def(py::init<>())
      .def("add_module", adding<ModuleView&>(), py::keep_alive<1, 3>())
      .def("add_optimizer", adding<GroupedOptimizer&>(), py::keep_alive<1, 3>())
      .def("add_tensor", adding<const at::Tensor&>())
      .def("add_bytes",
           [](Self& self, const std::string& name, const py::bytes& bytes) {
             self.parts.add(name, self.bytes.emplace_back(bytes));
           })
      .def("add_random_state", [](Self& self) { self.parts.add_random_state(); })
      .def("rank", unlocked([](const Self& self) { return libtorch::rank_in(self.parts); }))
      .def("save",
           unlocked([](Self& self, const std::string& path) { save_checkpoint(path, self.parts); }))
      .def("load", unlocked([](Self& self, const std::string& path) {
             load_checkpoint(path, self.parts);
           }));

  py::class_<CheckpointReader>(module, "CheckpointReader")
      .def(py::init(
          unlocked([](const std::string& path) { return check(CheckpointReader::open(path)); })))
      .def("parts", &CheckpointReader::parts)
      .def("ranks", &CheckpointReader::ranks)
      .def("read",
           [read = unlocked([](const CheckpointReader& self, const std::string& part, int rank) {
              return check(self.bytes(part, rank));
            })](const CheckpointReader& self, const std::string& part, int rank) {
             return py::bytes(read(self, part, rank));
           });

  module.def("newest_checkpoint", unlocked([](const std::string& folder) {
               const auto found = newest_checkpoint(folder);
               return found ? std::optional(found->string()) : std::nullopt;
             }));
  module.def("keep_last_checkpoints", unlocked([](const std::string& folder, int count) {
               check(keep_last_checkpoints(folder, count));
             }));
}

}  // namespace

void bind_files(py::module_& module) {
  bind_checkpoints(module);
  module.def("load_safetensors",
             unlocked([](const std::string& path, ModuleView& view,
                         const std::map<std::string, std::string>& file_names, bool allow_missing) {
               const auto [missing, unused] = load_safetensors(
                   path, view,
                   {[&](const std::string& name) { return file_names.at(name); }, allow_missing});
               return std::pair(missing, unused);
             }));
  module.def("save_safetensors",
             unlocked([](const std::string& path, const ModuleView& view,
                         std::optional<c10::ScalarType> dtype, const std::string& shard_size) {
               save_safetensors(path, view, {dtype, check(parse_bytes(shard_size))});
             }));
}

}  // namespace spillway::python
