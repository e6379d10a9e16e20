#include "libtorch/placement.h"

#include "libtorch/adoption.h"
#include "libtorch/catcher.h"
#include "libtorch/devices.h"
#include "libtorch/gradients.h"
#include "libtorch/tiles.h"

namespace spillway::libtorch {
namespace {

void adopt(const std::shared_ptr<Runtime>& runtime, const at::Tensor& tensor,
           const std::string& name, bool shared) {
  Adoption adoption(runtime);
  adoption.add(tensor, name, shared);
  adoption.commit();
}

void move(const std::shared_ptr<Runtime>& runtime, const at::Tensor& tensor,
          const std::string& name, Purpose purpose, const Destination& destination) {
  const c10::Device device = destination.device.value_or(tensor.device());
  const c10::ScalarType own = tensor.scalar_type();
  const c10::ScalarType type = c10::isFloatingType(own) ? destination.dtype.value_or(own) : own;
  if (device == tensor.device() && type == own) return;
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
  copy_by_tiles(split(copy), copy, tensor);
  copy_masters(copy, tensor);
  tensor.set_data(copy);
}

Destination resolve(const std::shared_ptr<Runtime>& runtime, Destination destination) {
  TORCH_CHECK(!destination.dtype || c10::isFloatingType(*destination.dtype),
              "spillway: cannot convert a model to ", *destination.dtype,
              "; choose a floating-point dtype");
  if (!destination.device) return destination;
  c10::Device& device = *destination.device;
  TORCH_CHECK(is_supported(device), "spillway: cannot offload a model on ", device,
              "; use the CPU or a CUDA device");
  if (device.is_cpu()) {
    device = c10::kCPU;
  } else if (!device.has_index()) {
    // The engine says best why there is no GPU at all.
    const bool present = c10::impl::hasDeviceGuardImpl(device.type()) &&
                         c10::impl::VirtualGuardImpl(device.type()).deviceCount() > 0;
    device = present ? c10::impl::VirtualGuardImpl(device.type()).getDevice()
                     : c10::Device(device.type(), 0);
  }
  check(use_device(runtime, device));
  return destination;
}

}  // namespace

void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 Destination destination) {
  destination = resolve(runtime, destination);
  const c10::NoGradGuard no_grad;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      if (!item->defined()) continue;
      move(runtime, *item, item.key(), {Role::kParameter, /*shared=*/parameters}, destination);
      if (item->is_leaf() && item->grad().defined()) move_if_managed(item->grad(), destination);
    }
  }
}

void move_if_managed(const at::Tensor& tensor, Destination destination) {
  const ManagedStorage* const storage = ManagedStorage::of(tensor);
  if (storage == nullptr) return;
  const std::shared_ptr<Runtime> runtime = storage->runtime();
  const c10::NoGradGuard no_grad;
  // A gradient that is copied has this rank's mean, and is no longer one that the ranks share.
  const Purpose purpose{storage->role(), storage->shared() && storage->role() != Role::kGradient};
  move(runtime, tensor, std::string(storage->name()), purpose, resolve(runtime, destination));
  if (tensor.is_leaf() && tensor.grad().defined()) move_if_managed(tensor.grad(), destination);
}

void keep_managed(const at::Tensor& tensor, const at::Tensor& values) {
  const ManagedStorage* const storage = stored(tensor);
  if (storage == nullptr || storage->role() != Role::kParameter ||
      values.layout() != c10::kStrided || !is_supported(values.device()) ||
      values.sizes() != tensor.sizes() || values.numel() == 0 ||
      values.key_set().has(c10::DispatchKey::Python) ||
      (values.device() == tensor.device() && values.dtype() == tensor.dtype() &&
       same_layout(tensor.sizes(), tensor.strides(), values))) {
    return;
  }
  ManagedStorage* const given = ManagedStorage::of(values);
  const bool is_result = given != nullptr
                             ? given->is_result_from(*storage)
                             : values.storage().unique() && values.storage().resizable();
  if (!is_result) return;
  given == nullptr ? adopt(storage->runtime(), values, storage->name(), storage->shared())
                   : given->rename(storage->name());
  copy_masters(values, tensor);
}

void copy_masters(const at::Tensor& target, const at::Tensor& source) {
  const ManagedStorage* const from = stored(source);
  const ManagedStorage* const to = stored(target);
  if (from == nullptr || to == nullptr || !from->has_masters() ||
      target.dtype() != source.dtype() || !source.is_non_overlapping_and_dense()) {
    return;
  }
  // Elements that change their places are few, as in a convolution, and are reordered in memory.
  const bool in_order = same_layout(source.sizes(), source.strides(), target);
  const int64_t length = in_order
                             ? static_cast<int64_t>(from->runtime()->chunk_bytes / sizeof(float))
                             : source.numel();
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  for (int64_t at = 0; at < source.numel(); at += length) {
    at::Tensor masters =
        at::detail::empty_cpu({std::min(length, source.numel() - at)}, c10::kFloat);
    const auto values = [&] {
      return std::span(masters.mutable_data_ptr<float>(), masters.numel());
    };
    check(from->engine().read_masters(from->id(), values(), source.storage_offset() + at));
    if (!in_order) {
      masters =
          at::Tensor(at::detail::empty_strided_cpu(target.sizes(), target.strides(), c10::kFloat))
              .copy_(masters.as_strided(source.sizes(), source.strides()));
    }
    check(to->engine().write_masters(to->id(), values(), target.storage_offset() + at));
  }
  to->note_masters();
}

}  // namespace spillway::libtorch
