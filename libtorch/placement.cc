#include "libtorch/placement.h"

#include <torch/nn/modules/rnn.h>

#include "libtorch/adoption.h"
#include "libtorch/devices.h"

namespace spillway::libtorch {
namespace {

using Named = std::vector<std::pair<std::string, at::Tensor>>;

bool is_recurrent(const torch::nn::Module& module) {
  return module.as<torch::nn::LSTM>() != nullptr || module.as<torch::nn::GRU>() != nullptr ||
         module.as<torch::nn::RNN>() != nullptr;
}

void adopt(const std::shared_ptr<Runtime>& runtime, const Named& tensors) {
  Adoption adoption(runtime);
  for (const auto& [name, tensor] : tensors) adoption.add(tensor, name);
  adoption.commit();
}

void move(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
          const std::string& prefix, c10::Device device) {
  for (const auto& child : module.named_children()) {
    move(runtime, *child.value(), prefix + child.key() + ".", device);
  }
  Named moving;
  for (const auto& tensors : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& item : tensors) {
      if (item->defined() && item->device() != device)
        moving.emplace_back(prefix + item.key(), *item);
    }
  }
  // Its own `to` lays all its weights out in one block, as cuDNN wants them.
  if (is_recurrent(module) && !moving.empty()) {
    module.to(device);
    return adopt(runtime, moving);
  }
  for (const auto& [name, tensor] : moving) {
    tensor.set_data(tensor.to(device));
    adopt(runtime, {{name, tensor}});
  }
}

}  // namespace

void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 c10::Device device) {
  TORCH_CHECK(is_supported(device), "spillway: cannot offload a model on ", device,
              "; use the CPU or a CUDA device");
  if (!device.is_cpu() && !device.has_index()) {
    // The engine says best why there is no GPU at all.
    const bool present = c10::impl::hasDeviceGuardImpl(device.type()) &&
                         c10::impl::VirtualGuardImpl(device.type()).deviceCount() > 0;
    device = present ? c10::impl::VirtualGuardImpl(device.type()).getDevice()
                     : c10::Device(device.type(), 0);
  }
  check(use_device(runtime, device));
  const c10::NoGradGuard no_grad;
  move(runtime, module, "", device.is_cpu() ? c10::Device(c10::kCPU) : device);
}

}  // namespace spillway::libtorch
