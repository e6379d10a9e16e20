#include "libtorch/placement.h"

#include <torch/nn/modules/rnn.h>

#include "libtorch/adoption.h"
#include "libtorch/devices.h"
#include "libtorch/tiles.h"

namespace spillway::libtorch {
namespace {

struct Moving {
  std::string name;
  at::Tensor tensor;
  bool is_parameter;
};
using Named = std::vector<Moving>;

bool is_recurrent(const torch::nn::Module& module) {
  return module.as<torch::nn::LSTM>() != nullptr || module.as<torch::nn::GRU>() != nullptr ||
         module.as<torch::nn::RNN>() != nullptr;
}

void adopt(const std::shared_ptr<Runtime>& runtime, const Named& tensors) {
  Adoption adoption(runtime);
  for (const auto& [name, tensor, is_parameter] : tensors) adoption.add(tensor, name, is_parameter);
  adoption.commit();
}

struct Destination {
  at::TensorOptions of(const at::Tensor& tensor) const {
    const c10::ScalarType own = tensor.scalar_type();
    return at::device(device.value_or(tensor.device()))
        .dtype(c10::isFloatingType(own) ? dtype.value_or(own) : own);
  }
  bool is_too_large(const Runtime& runtime, const at::Tensor& tensor) const {
    const at::TensorOptions options = of(tensor);
    return is_supported(options.device()) && tensor.layout() == c10::kStrided &&
           tensor.numel() * options.dtype().itemsize() >
               runtime.tiles(options.device()).tiled_above_bytes;
  }

  std::optional<c10::Device> device;
  std::optional<c10::ScalarType> dtype;
};

void move(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
          const std::string& prefix, const Destination& destination) {
  for (const auto& child : module.named_children()) {
    move(runtime, *child.value(), prefix + child.key() + ".", destination);
  }
  Named moving;
  bool any_too_large = false;
  for (const bool parameters : {true, false}) {
    for (const auto& item :
         parameters ? module.named_parameters(false) : module.named_buffers(false)) {
      if (!item->defined()) continue;
      const at::TensorOptions options = destination.of(*item);
      if (item->device() == options.device() && item->dtype() == options.dtype()) continue;
      moving.push_back({prefix + item.key(), *item, parameters});
      any_too_large |= destination.is_too_large(*runtime, *item);
    }
  }
  // Its own `to` lays all its weights out in one block, as cuDNN wants them. Ranks share only
  // whole tensors.
  if (is_recurrent(module) && !moving.empty() && !any_too_large && runtime->engine.ranks() == 1) {
    const at::TensorOptions options = destination.of(moving.front().tensor);
    module.to(options.device(), options.dtype().toScalarType());
    return adopt(runtime, moving);
  }
  for (const auto& [name, tensor, is_parameter] : moving) {
    const at::TensorOptions options = destination.of(tensor);
    tensor.set_data(destination.is_too_large(*runtime, tensor)
                        ? ManagedStorage::zeros(runtime, dense_like(tensor),
                                                options.dtype().toScalarType(), options.device(),
                                                name, {Role::kParameter, is_parameter})
                              .copy_(tensor)
                        : tensor.to(options));
    adopt(runtime, {{name, tensor, is_parameter}});
  }
}

c10::Device resolve(const std::shared_ptr<Runtime>& runtime, c10::Device device) {
  TORCH_CHECK(is_supported(device), "spillway: cannot offload a model on ", device,
              "; use the CPU or a CUDA device");
  if (device.is_cpu()) return c10::kCPU;
  if (!device.has_index()) {
    // The engine says best why there is no GPU at all.
    const bool present = c10::impl::hasDeviceGuardImpl(device.type()) &&
                         c10::impl::VirtualGuardImpl(device.type()).deviceCount() > 0;
    device = present ? c10::impl::VirtualGuardImpl(device.type()).getDevice()
                     : c10::Device(device.type(), 0);
  }
  check(use_device(runtime, device));
  return device;
}

}  // namespace

void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 std::optional<c10::Device> device, std::optional<c10::ScalarType> dtype) {
  TORCH_CHECK(!dtype || c10::isFloatingType(*dtype), "spillway: cannot convert a model to ", *dtype,
              "; choose a floating-point dtype");
  if (device) device = resolve(runtime, *device);
  const c10::NoGradGuard no_grad;
  move(runtime, module, "", {device, dtype});
}

}  // namespace spillway::libtorch
