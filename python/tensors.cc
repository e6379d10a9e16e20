// Modules and single tensors.

#include "libtorch/autograd/dequantized.h"
#include "libtorch/dispatch/gradient_ops.h"
#include "libtorch/dispatch/streamed_step.h"
#include "libtorch/storage/assignment.h"
#include "libtorch/storage/managed_storage.h"
#include "libtorch/storage/ordinary.h"
#include "libtorch/storage/placement.h"
#include "python/binding.h"

namespace spillway::python {
namespace {

void expose_storage(const c10::Storage& storage) {
  const at::Tensor on_it = libtorch::tensor_on(storage, c10::kByte, {0, 1});
  libtorch::tag(on_it);
  libtorch::StreamedStep::expose(on_it);
}

// All of an offloaded storage as one tensor, or nothing for any other.
std::optional<at::Tensor> contents_of(const c10::Storage& storage) {
  const libtorch::StepScope::Pause pause;
  // The caller may go on to read it by its pointer, while another thread's step would move it.
  if (libtorch::StepListing::any_on_other_threads()) expose_storage(storage);
  const auto* const managed = libtorch::ManagedStorage::of(storage.unsafeGetStorageImpl());
  if (managed == nullptr || managed->mirrored()) return std::nullopt;
  const DType dtype = managed->dtype();
  at::Tensor whole =
      libtorch::tensor_on(storage, libtorch::type_of(dtype),
                          {static_cast<int64_t>(storage.nbytes() / size_of(dtype)), 1});
  libtorch::tag(whole);
  return whole;
}

// What Python has to know of a managed tensor.
struct Managed {
  uintptr_t offload;
  int rank;
  bool shared;
  bool has_masters;
  bool has_one_user;
  // It differs once the tensor has been written, or has other memory. Nothing if that cannot be
  // told.
  std::optional<std::pair<uint64_t, uint64_t>> stamp;
};

std::optional<Managed> managed_of(const at::Tensor& tensor) {
  const auto* const storage =
      libtorch::is_tagged(tensor) ? libtorch::ManagedStorage::of(tensor) : nullptr;
  if (storage == nullptr) return std::nullopt;
  Managed managed{reinterpret_cast<uintptr_t>(storage->runtime().get()), storage->engine().rank(),
                  storage->shared(), storage->has_masters(), storage->has_one_user()};
  if (!storage->mirrored() && !storage->is_cast())
    managed.stamp = {static_cast<uint64_t>(storage->id_without_values()), storage->writes()};
  return managed;
}

bool is_offloaded(const at::Tensor& tensor) {
  const auto* const storage =
      libtorch::is_tagged(tensor) ? libtorch::ManagedStorage::of(tensor) : nullptr;
  return storage != nullptr && (!storage->mirrored() || storage->is_lent());
}

}  // namespace

void ModuleView::add(const std::string& name, const at::Tensor& tensor, bool is_parameter) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) {
    is_parameter ? register_parameter(name, tensor, tensor.requires_grad())
                 : register_buffer(name, tensor);
    return;
  }
  const std::string first = name.substr(0, dot);
  std::shared_ptr<ModuleView>& child = children_by_name_[first];
  if (!child) child = register_module(first, std::make_shared<ModuleView>());
  child->add(name.substr(dot + 1), tensor, is_parameter);
}

void bind_tensors(py::module_& module) {
  py::class_<ModuleView, std::shared_ptr<ModuleView>>(module, "ModuleView")
      .def(py::init<>())
      .def("add", unlocked([](ModuleView& view, const std::string& name, const at::Tensor& tensor,
                              bool is_parameter) { view.add(name, tensor, is_parameter); }));

  module.def("is_tagged", [](const at::Tensor& tensor) { return libtorch::is_tagged(tensor); });
  module.def("is_offloaded", &is_offloaded);
  py::class_<Managed>(module, "Managed")
      .def_readonly("offload", &Managed::offload)
      .def_readonly("rank", &Managed::rank)
      .def_readonly("shared", &Managed::shared)
      .def_readonly("has_masters", &Managed::has_masters)
      .def_readonly("has_one_user", &Managed::has_one_user)
      .def_readonly("stamp", &Managed::stamp);
  module.def("managed", &managed_of);
  module.def("lend", unlocked([](const at::Tensor& tensor) {
               return libtorch::ManagedStorage::of(tensor)->lend(tensor);
             }));
  module.def("manage_in_place_of", unlocked(&libtorch::manage_in_place_of));
  module.def("move_if_managed",
             unlocked([](const at::Tensor& tensor, std::optional<c10::Device> device,
                         std::optional<c10::ScalarType> dtype) {
               libtorch::move_if_managed(tensor, {device, dtype});
             }));
  // LibTorch turns the interception off for the code of a tensor subclass.
  module.def("call_intercepted",
             [](const py::function& function, const py::args& arguments, const py::kwargs& named) {
               c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
               keys.excluded_ = keys.excluded_.remove(libtorch::kKey);
               const c10::impl::ForceDispatchKeyGuard guard(keys);
               return function(*arguments, **named);
             });
  module.def("call_with_norms_from_sums", [](const py::function& function) {
    const libtorch::NormsFromSums from_sums;
    return function();
  });
  module.def("note_raw_access", torch::wrap_pybind_function([](const at::Tensor& tensor) {
               libtorch::StreamedStep::expose(tensor);
               libtorch::Dequantized::forget(tensor);
             }));
  module.def("note_raw_access_to_storage", unlocked(&expose_storage));
  module.def("contents_of", torch::wrap_pybind_function(&contents_of));
  module.def("ordinary_copy", unlocked(&libtorch::ordinary_copy));
}

}  // namespace spillway::python
