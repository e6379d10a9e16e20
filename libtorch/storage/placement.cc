#include "libtorch/storage/placement.h"

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/in_place.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {
namespace {

void move(const std::shared_ptr<Runtime>& runtime, const at::Tensor& tensor,
          const std::string& name, Purpose purpose, const Destination& destination) {
  const c10::Device device = destination.device.value_or(tensor.device());
  const c10::ScalarType own = tensor.scalar_type();
  const c10::ScalarType type = c10::isFloatingType(own) ? destination.dtype.value_or(own) : own;
  if ((device == tensor.device() && type == own) ||
      (is_subclass(tensor) && !tensor.requires_grad()))
    return;
  check_dense(tensor, name);
  if (tensor.numel() == 0) return tensor.set_data(tensor.to(device, type));

  // The engine's tensor belongs to no device, so it keeps its bytes, its masters and its place.
  ManagedStorage* const storage = stored(tensor);
  if (storage != nullptr && type == own && storage->runtime() == runtime &&
      storage->has_one_user()) {
    storage->move_to(device);
    const at::Tensor moved = tensor_on(tensor.storage(), type, tensor);
    tag(moved);
    return tensor.set_data(moved);
  }
  const at::Tensor copy =
      ManagedStorage::zeros(runtime, dense_like(tensor), type, device, name, purpose);
  ManagedStorage& target = *ManagedStorage::of(copy);
  // Others that have the old storage may still need its fill.
  const bool carries_fill = storage != nullptr && covers_storage(tensor) && !target.shared() &&
                            target.dtype() != DType::kByte && storage->has_one_user();
  if (auto fill = carries_fill ? storage->take_fill() : nullptr) {
    target.defer(std::move(fill));
  } else if (!copy_in_place(copy, tensor)) {
    copy_by_tiles(split(copy), copy, tensor);
  }
  tensor.set_data(copy);
  target.settle_masters();
}

Destination resolve(const std::shared_ptr<Runtime>& runtime, Destination destination) {
  TORCH_CHECK(!destination.dtype || c10::isFloatingType(*destination.dtype),
              "spillway: cannot convert a model to ", *destination.dtype,
              "; choose a floating-point dtype");
  if (!destination.device) return destination;
  c10::Device& device = *destination.device;
  TORCH_CHECK(is_supported(device), "spillway: cannot offload a model on ", device,
              "; use the CPU or a CUDA device");
  device = resolve_device(device);
  check(use_device(runtime, device));
  return destination;
}

}  // namespace

void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 Destination destination) {
  const Runtime::Turn turn = runtime->take_turn();
  destination = resolve(runtime, destination);
  const c10::NoGradGuard no_grad;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      if (!item->defined()) continue;
      move(runtime, *item, item.key(), {Role::kParameter, is_shared_with_module(*item, parameters)},
           destination);
      if (item->is_leaf() && item->grad().defined()) move_if_managed(item->grad(), destination);
    }
  }
}

void move_if_managed(const at::Tensor& tensor, Destination destination) {
  const ManagedStorage* const storage = ManagedStorage::of(tensor);
  if (storage == nullptr) return;
  const std::shared_ptr<Runtime> runtime = storage->runtime();
  const Runtime::Turn turn = runtime->take_turn();
  const c10::NoGradGuard no_grad;
  // A gradient that is copied has this rank's mean, and is no longer one that the ranks share.
  const Purpose purpose{storage->role(), storage->shared() && storage->role() != Role::kGradient};
  move(runtime, tensor, std::string(storage->name()), purpose, resolve(runtime, destination));
  if (tensor.is_leaf() && tensor.grad().defined()) move_if_managed(tensor.grad(), destination);
}

}  // namespace spillway::libtorch
