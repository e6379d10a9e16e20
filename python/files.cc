// Checkpoints and weights files.

#include <deque>

#include "libtorch/files/named_tensors.h"
#include "libtorch/files/saved_form.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/in_place.h"
#include "libtorch/storage/late_masters.h"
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

using ReaderPtr = std::shared_ptr<CheckpointReader>;
using NamedTensors = std::map<std::string, at::Tensor>;

// Tensors for a file to fill, each managed as its namesake among `likes` is, or else as `any` is.
NamedTensors make_stand_ins(std::span<const StoredTensor> tensors,
                            const libtorch::SavedOrders& orders, const NamedTensors& likes,
                            const std::optional<at::Tensor>& any, Role role) {
  NamedTensors made;
  for (const StoredTensor& stored : tensors) {
    const auto type = libtorch::scalar_type_of(stored.dtype);
    const auto layout = orders.layout_of(stored);
    if (!type || !layout) continue;
    const auto like = likes.find(stored.name);
    const bool replaces = like != likes.end() && libtorch::stored(like->second) != nullptr;
    made[stored.name] = libtorch::make_stand_in(
        *layout, *type, stored.name + " from a file",
        replaces ? like->second : any.value_or(at::Tensor()), replaces, role);
  }
  return made;
}

void give_masters(const ReaderPtr& reader, const std::string& part, int rank,
                  const NamedTensors& tensors) {
  const libtorch::SavedOrders orders(check(reader->bytes(part, rank)));
  const std::vector<std::string> with_masters = reader->tensors_with_masters(part);
  std::vector<std::pair<at::Tensor, libtorch::SavedMasters>> all;
  for (const StoredTensor& stored : check(reader->tensors(part, rank))) {
    const auto tensor = tensors.find(stored.name);
    const auto layout = orders.layout_of(stored);
    if (tensor == tensors.end() || !layout ||
        tensor->second.sizes() != c10::IntArrayRef(layout->sizes) ||
        tensor->second.scalar_type() != libtorch::scalar_type_of(stored.dtype) ||
        !std::ranges::binary_search(with_masters, stored.name)) {
      continue;
    }
    all.emplace_back(tensor->second,
                     libtorch::SavedMasters{reader, part, rank, stored.name,
                                            c10::IntArrayRef(layout->strides).vec()});
  }
  libtorch::give_masters(all);
}

// Nothing outside a build, and for a tensor that is not worth managing.
std::optional<at::Tensor> load_in_place(const SafetensorsReader& reader, const std::string& name,
                                        c10::Device device) {
  const libtorch::Building* const building = libtorch::Building::current();
  const StoredTensor* const stored = reader.find(name);
  if (building == nullptr || stored == nullptr || stored->bytes < libtorch::kMinMovedBytes)
    return std::nullopt;
  const std::optional<c10::ScalarType> type = libtorch::scalar_type_of(stored->dtype);
  if (!type || !libtorch::is_supported(device)) return std::nullopt;
  return libtorch::tensor_in_place(building->runtime(), libtorch::sizes_of(*stored), *type,
                                   libtorch::resolve_device(device), name,
                                   {check(reader.locate(*stored))});
}

void bind_checkpoints(py::module_& module) {
  py::class_<PendingSave>(module, "PendingSave")
      .def(py::init<>())
      .def("done", &PendingSave::done)
      .def("finish", unlocked([](const PendingSave& self) { self.finish(); }))
      .def("wait", unlocked([](const PendingSave& self) { check(self.wait()); }));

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
      .def("save",
           unlocked([](Self& self, const std::string& path) { save_checkpoint(path, self.parts); }))
      .def("save_async", unlocked([](Self& self, const std::string& path) {
             return save_checkpoint_async(path, self.parts);
           }))
      .def("load", unlocked([](Self& self, const ReaderPtr& reader) {
             libtorch::load_from(reader, self.parts);
           }));

  py::class_<CheckpointReader, ReaderPtr>(module, "CheckpointReader")
      .def(py::init(
          unlocked([](const std::string& path) { return check(CheckpointReader::open(path)); })))
      .def("names", unlocked([](const CheckpointReader& self, const std::string& part, int rank) {
             std::vector<std::string> names;
             for (const StoredTensor& stored : check(self.tensors(part, rank)))
               names.push_back(stored.name);
             return names;
           }))
      .def("stand_ins", unlocked([](const CheckpointReader& self, const std::string& part, int rank,
                                    const NamedTensors& likes, const std::optional<at::Tensor>& any,
                                    bool is_state) {
             return make_stand_ins(check(self.tensors(part, rank)),
                                   libtorch::SavedOrders(check(self.bytes(part, rank))), likes, any,
                                   is_state ? Role::kOptimizerState : Role::kParameter);
           }))
      .def("give_masters", unlocked(&give_masters))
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
  py::class_<SafetensorsReader>(module, "WeightsFile")
      .def(py::init(
          unlocked([](const std::string& path) { return check(SafetensorsReader::open(path)); })))
      .def("load_in_place", unlocked(&load_in_place));
  module.def("is_source_file", [](const std::string& path) { return SourceFile::is_in_use(path); });
  module.def("load_safetensors",
             unlocked([](const std::string& path, ModuleView& view,
                         const std::map<std::string, std::string>& file_names, bool allow_missing) {
               const auto [missing, unused] = load_safetensors(
                   path, view,
                   {[&](const std::string& name) { return file_names.at(name); }, allow_missing});
               return std::pair(missing, unused);
             }));
  module.def("stand_ins_for_safetensors",
             unlocked([](const std::string& path, const NamedTensors& likes,
                         const std::optional<at::Tensor>& any) {
               return make_stand_ins(check(SafetensorsReader::open(path)).tensors(), {}, likes, any,
                                     Role::kParameter);
             }));
  module.def("save_safetensors",
             unlocked([](const std::string& path, const ModuleView& view,
                         std::optional<c10::ScalarType> dtype, const std::string& shard_size) {
               save_safetensors(path, view, {dtype, check(parse_bytes(shard_size))});
             }));
}

}  // namespace spillway::python
