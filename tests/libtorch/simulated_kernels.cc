// LibTorch's operations on the simulated card: the CPU's kernels, run over its memory. Those whose
// results exist beforehand, which is most, run late on the current stream as a GPU's do.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "libtorch/devices.h"
#include "tests/device/simulated_device.h"

namespace spillway::testing {
namespace {

using at::Tensor;

const c10::Device card(c10::kPrivateUse1, 0);
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

SimulatedGpu::Stream* stream() { return simulated(libtorch::current_stream(card)); }

// It does not keep the tensor's memory alive, just as a kernel would not.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  const size_t bytes = tensor.storage().nbytes();
  return libtorch::tensor_on(
      libtorch::bytes_at(simulated_gpu()->view(tensor.storage().data(), bytes), bytes, c10::kCPU)
          .storage(),
      tensor.scalar_type(), tensor);
}

void launch(std::function<void()> kernel) {
  simulated_gpu()->launch(stream(), {}, [kernel = std::move(kernel)](auto /*start*/) {
    try {
      kernel();
    } catch (const std::exception& error) {
      simulated_gpu()->violate(error.what());
    }
  });
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  const bool staged = from.is_cpu() && !non_blocking;
  launch([target = host_view(to), source = staged ? from.detach().clone() : host_view(from)] {
    const c10::InferenceMode any_tensor_may_change;
    target.copy_(source);
  });
  if (to.is_cpu() && !non_blocking) simulated_gpu()->finish(stream());
  return to;
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> type,
             std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> /*device*/,
             std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(card.type()), kKeys,
                                   c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> type, std::optional<c10::Layout> /*layout*/,
                     std::optional<c10::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(card.type()), kKeys,
                                           c10::dtype_or_default(type));
}

// Only results that have no values yet are ever made larger.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is that of resize_.
const Tensor& enlarge(const Tensor& self, c10::IntArrayRef sizes,
                      std::optional<c10::MemoryFormat> format) {
  if (self.sizes() == sizes) return self;
  if (c10::multiply_integers(sizes) <= self.numel()) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    return self;
  }
  TORCH_CHECK(self.numel() == 0, "the simulated card cannot enlarge a tensor that has values");
  const Tensor larger = empty(sizes, self.scalar_type(), {}, {}, {}, format);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(larger.storage());
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, larger.strides(), 0);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

Tensor& set(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
            c10::IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    list.push_back(map_tensors(element, convert));
  return list;
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack given = torch::jit::pop(*stack, schema.arguments().size());
  torch::jit::Stack on_host;
  std::vector<size_t> written;
  bool sized = true;
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    const bool is_result = alias != nullptr && alias->isWrite() && given[i].isTensor();
    if (is_result) written.push_back(i);
    if (is_result && given[i].toTensor().numel() == 0 && given[i].toTensor().dim() == 1) {
      sized = false;
      on_host.emplace_back(at::empty({0}, given[i].toTensor().scalar_type()));
    } else {
      on_host.push_back(map_tensors(given[i], [](const Tensor& tensor) {
        return tensor.is_cpu() && tensor.dim() > 0 ? tensor.clone() : host_view(tensor);
      }));
    }
  }
  const auto run = [op](torch::jit::Stack& arguments) {
    const c10::InferenceMode any_tensor_may_change;
    // LibTorch 2.11 drops the arguments before it copies results that refer to them.
    torch::jit::Stack kept(arguments.begin(), arguments.end());
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  };

  const bool in_place = !written.empty() && written.size() == schema.returns().size();
  if (in_place && sized && !op.hasTag(at::Tag::nondeterministic_seeded)) {
    launch([run, on_host]() mutable { run(on_host); });
  } else {
    simulated_gpu()->finish(stream());
    run(on_host);
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (!in_place) {
      stack->push_back(map_tensors(on_host[i], [](const Tensor& result) {
        return at::empty_like(result, card).copy_(result);
      }));
      continue;
    }
    const Tensor& result = given[written[i]].toTensor();
    if (!sized && result.numel() == 0) {
      copy_from(on_host[i].toTensor(), enlarge(result, on_host[i].toTensor().sizes(), {}), false);
    }
    stack->push_back(result);
  }
}

// For operations that LibTorch leaves to the maker of a device.
void convolve(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool backward = op.schema().name().find("backward") != std::string::npos;
  if (backward) {
    const int64_t channels = (stack->end() - 8)->toTensor().size(0);
    stack->insert(stack->end() - 7, std::vector<int64_t>{channels});
  }
  const char* name = backward ? "aten::convolution_backward" : "aten::convolution";
  fallback(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), stack);
}

Tensor biased(const Tensor& gates, const std::optional<Tensor>& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, const std::optional<Tensor>& bias,
                                             const std::optional<Tensor>& hidden_bias) {
  const auto gates = (biased(input, bias) + biased(hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, {}};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    const std::optional<Tensor>& bias,
                                    const std::optional<Tensor>& hidden_bias) {
  const auto from_input = biased(input, bias).chunk(3, 1);
  const auto from_state = biased(hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (from_input[0] + from_state[0]).sigmoid();
  const Tensor fresh = (from_input[2] + reset * from_state[2]).tanh();
  return {fresh + (from_input[1] + from_state[1]).sigmoid() * (state - fresh), {}};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &enlarge);
  library.impl("set_.source_Storage_storage_offset", &set);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("_copy_from", &copy_from);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type",
               [](const Tensor& /*self*/, const Tensor& /*from*/) { return true; });
  for (const char* name : {"convolution_overrideable", "convolution_backward_overrideable"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&convolve>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

}  // namespace spillway::testing
