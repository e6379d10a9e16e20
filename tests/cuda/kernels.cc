// Gives LibTorch's CUDA operations their values over the stand-in, by running the CPU's kernels on
// the card's memory. All else is LibTorch's own CUDA code: the allocators, streams, copies,
// autocast and autograd. An operation whose results can be made beforehand, which is most, runs
// late on the current stream as on a GPU.

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Copy.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "tests/cuda/host_view.h"
#include "tests/cuda/stand_in.h"

namespace spillway::testing {
namespace {

using at::Tensor;

// A kernel's work is no operation of the program, so no mode or hook may see it.
struct BelowEverything {
  const c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

void launch(std::function<void()> kernel) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  cuda_stand_in()->launch(stream, [kernel = std::move(kernel), device = stream.device_index()] {
    try {
      const BelowEverything below;
      const Quiet a_loss_resizes_its_result;
      kernel();
    } catch (const std::exception& error) {
      cuda_stand_in()->cards.at(device).violate(error.what());
    }
  });
}

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    list.push_back(map_tensors(element, convert));
  return list;
}

std::optional<c10::Device> card_among(c10::ArrayRef<c10::IValue> values) {
  std::optional<c10::Device> found;
  for (const c10::IValue& value : values) {
    if (value.isDevice() && value.toDevice().is_cuda()) found = value.toDevice();
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) found = tensor.device();
      return tensor;
    });
  }
  return found;
}

// As on a GPU, a kernel takes a CPU tensor only as a number, whose value it gets at once.
Tensor argument_on_host(const Tensor& tensor) {
  if (!tensor.is_cpu()) return host_view(tensor);
  TORCH_CHECK(tensor.dim() == 0 || tensor.numel() == 0 || !tensor.is_floating_point(),
              "Expected all tensors to be on the same device, but found cuda and cpu");
  Tensor copy = at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

// The CPU's softmax cannot give or take fp32 beside fp16, as autocast asks of it.
void widen_softmax(const c10::FunctionSchema& schema, torch::jit::Stack& arguments) {
  if (const auto flag = schema.argumentIndexWithName("half_to_float");
      flag && arguments[*flag].toBool()) {
    arguments[0] = arguments[0].toTensor().to(c10::kFloat);
    arguments[*flag] = false;
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& arguments) {
  widen_softmax(op.schema(), arguments);
  // LibTorch 2.11 drops the arguments before it copies results that refer to them.
  const torch::jit::Stack kept(arguments.begin(), arguments.end());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::OptionalDeviceGuard guard(
      card_among(torch::jit::last(*stack, schema.arguments().size())));
  // This makes the results, and calls the form of the operation that writes into them.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional)) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), stack);
  }

  const BelowEverything below;
  const torch::jit::Stack given = torch::jit::pop(*stack, schema.arguments().size());
  torch::jit::Stack on_host;
  std::vector<size_t> written;
  std::optional<at::Generator> generator;
  bool sized = true;
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    const bool is_result = alias != nullptr && alias->isWrite() && given[i].isTensor();
    if (is_result) written.push_back(i);
    if (is_result && given[i].toTensor().numel() == 0 && given[i].toTensor().dim() == 1) {
      sized = false;
      on_host.emplace_back(at::empty({0}, given[i].toTensor().scalar_type()));
    } else if (given[i].isGenerator()) {
      generator = given[i].toGenerator();
      on_host.emplace_back();
    } else {
      on_host.push_back(given[i].isDevice() ? c10::Device(c10::kCPU)
                                            : map_tensors(given[i], &argument_on_host));
    }
  }

  const bool in_place = !written.empty() && written.size() == schema.returns().size();
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (in_place && sized && !draws) {
    launch([op, on_host] {
      torch::jit::Stack arguments = on_host;
      run_on_cpu(op, arguments);
    });
  } else {
    finish_stream();
    std::optional<SeededDraws> seeded;
    if (draws) seeded.emplace(SeededDraws::next_seed(generator));
    run_on_cpu(op, on_host);
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (!in_place) {
      stack->push_back(map_tensors(on_host[i], &result_on_card));
      continue;
    }
    const Tensor& result = given[written[i]].toTensor();
    if (!sized && result.numel() == 0) {
      host_view(result.resize_(on_host[i].toTensor().sizes())).copy_(on_host[i].toTensor());
    }
    stack->push_back(result);
  }
}

// LibTorch's own copy serves wherever it calls cudaMemcpyAsync. Between the host and the card it
// converts by calling this again.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  const bool plain = target.dtype() == source.dtype() && target.sizes() == source.sizes() &&
                     target.strides() == source.strides() &&
                     target.is_non_overlapping_and_dense() && target.is_neg() == source.is_neg() &&
                     target.is_conj() == source.is_conj();
  if (plain || target.device() != source.device() || source._is_zerotensor()) {
    return at::native::copy_(target, source, non_blocking);
  }
  const c10::DeviceGuard guard(target.device());
  at::assert_no_internal_overlap(target);
  launch([to = host_view(target), from = host_view(source.expand(target.sizes()))] {
    to.copy_(from);
  });
  return target;
}

// These launch no kernel, and the first few are how LibTorch's allocator comes to be used.
bool stays_as_it_is(const c10::OperatorHandle& op) {
  static const std::set<std::string> names = {"aten::empty",
                                              "aten::empty_strided",
                                              "aten::resize_",
                                              "aten::set_",
                                              "aten::is_set_to",
                                              "aten::is_pinned",
                                              "aten::record_stream",
                                              "aten::_local_scalar_dense",
                                              "aten::_efficientzerotensor",
                                              "aten::_fused_sdp_choice"};
  const c10::FunctionSchema& schema = op.schema();
  const bool view = !schema.is_mutable() && !schema.returns().empty() &&
                    schema.returns()[0].alias_info() != nullptr;
  return view || names.contains(schema.name()) || schema.name().find("cudnn") != std::string::npos;
}

}  // namespace

Tensor host_view(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  const size_t bytes = tensor.storage().nbytes();
  void* const data =
      cuda_stand_in()->cards.at(tensor.get_device()).view(tensor.storage().data(), bytes);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(data, c10::kCPU)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_neg(tensor.is_neg());
  view._set_conj(tensor.is_conj());
  return view;
}

void finish_stream() { cuda_stand_in()->finish(c10::cuda::getCurrentCUDAStream()); }

Tensor result_on_card(const Tensor& values) {
  Tensor result = at::empty_like(values, c10::kCUDA);
  launch([to = host_view(result), values] { to.copy_(values); });
  return result;
}

SeededDraws::SeededDraws(uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  state_ = generator.get_state();
  generator.set_current_seed(seed);
}

SeededDraws::~SeededDraws() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_state(state_);
}

uint64_t SeededDraws::next_seed(std::optional<at::Generator> generator) {
  if (!generator) generator = at::globalContext().defaultGenerator(c10::kCUDA);
  const std::lock_guard lock(generator->mutex());
  generator->set_offset(generator->get_offset() + 4);
  return c10::get_hash(generator->current_seed(), generator->get_offset());
}

void replace_cudnn(torch::Library& library);

namespace {

// It runs after LibTorch's CUDA library has registered its kernels, since this library links that.
[[maybe_unused]] const bool replaced = [] {
  const Quiet about_overriding_kernels;
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    const bool convolves =
        name.overload_name.empty() &&
        (name.name == "aten::convolution" || name.name == "aten::convolution_backward");
    if (op && name.name.starts_with("aten::") && !stays_as_it_is(*op) &&
        (convolves || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&fallback>());
    }
  }
  library->impl("copy_", &copy);
  replace_cudnn(*library);

  // Attention is then made of plain operations, as the fused ones have no CPU kernels.
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  at::globalContext().setSDPUseCuDNN(false);
  // Work that is still on a stream at exit would run LibTorch's kernels while it unloads.
  return std::atexit([] {
           for (SimulatedGpu& gpu : cuda_stand_in()->cards) gpu.finish_all();
         }) == 0;
}();

}  // namespace
}  // namespace spillway::testing
