// Stands in for cuDNN. It answers LibTorch's questions about the layout of recurrent weights, so
// that LibTorch's own code flattens them and checks their addresses. The CPU does the computing.

#include <ATen/ATen.h>
#include <cudnn.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "tests/cuda/host_view.h"

// NOLINTBEGIN(readability-identifier-naming): the names are cuDNN's.

// The weight space has all matrices, layer by layer, and then all biases.
struct cudnnRNNStruct {
  struct Place {
    int64_t offset = 0;
    int rows = 0;
    int columns = 0;
  };

  int gates() const { return mode == CUDNN_LSTM ? 4 : mode == CUDNN_GRU ? 3 : 1; }
  int64_t width() const { return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2; }
  // The matrices of a layer are those for its input, those for its state, and the projection.
  Place matrix(int wanted_layer, int wanted) const {
    Place place;
    for (int layer = 0; layer < layers * directions; ++layer) {
      for (int i = 0; i < 2 * gates() + (output < hidden ? 1 : 0); ++i) {
        place.rows = i < 2 * gates() ? hidden : output;
        place.columns = i >= 2 * gates()     ? hidden
                        : i >= gates()       ? output
                        : layer < directions ? input
                                             : output * directions;
        if (layer == wanted_layer && i == wanted) return place;
        place.offset += int64_t{place.rows} * place.columns;
      }
    }
    return place;
  }
  int64_t bias_offset(int layer, int wanted) const {
    return matrix(-1, -1).offset + (int64_t{layer} * 2 * gates() + wanted) * hidden;
  }

  cudnnRNNMode_t mode;
  cudnnDataType_t type;
  int input, hidden, output, layers, directions;
};

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t /*handle*/, cudaStream_t /*streamId*/) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t /*dropoutDesc*/,
                                        cudnnHandle_t /*handle*/, float /*dropout*/,
                                        void* /*states*/, size_t /*stateSizeInBytes*/,
                                        unsigned long long /*seed*/) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* rnnDesc) {
  *rnnDesc = new cudnnRNNStruct{};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnnDesc) {
  delete rnnDesc;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnnDesc, cudnnRNNAlgo_t /*algo*/,
                                       cudnnRNNMode_t cellMode, cudnnRNNBiasMode_t /*biasMode*/,
                                       cudnnDirectionMode_t dirMode,
                                       cudnnRNNInputMode_t /*inputMode*/, cudnnDataType_t dataType,
                                       cudnnDataType_t /*mathPrec*/, cudnnMathType_t /*mathType*/,
                                       int32_t inputSize, int32_t hiddenSize, int32_t projSize,
                                       int32_t numLayers, cudnnDropoutDescriptor_t /*dropoutDesc*/,
                                       uint32_t /*auxFlags*/) {
  *rnnDesc = {cellMode,
              dataType,
              inputSize,
              hiddenSize,
              projSize > 0 ? projSize : hiddenSize,
              numLayers,
              dirMode == CUDNN_BIDIRECTIONAL ? 2 : 1};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t /*handle*/, cudnnRNNDescriptor_t rnnDesc,
                                         size_t* weightSpaceSize) {
  *weightSpaceSize =
      rnnDesc->bias_offset(rnnDesc->layers * rnnDesc->directions, 0) * rnnDesc->width();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t /*handle*/, cudnnRNNDescriptor_t rnnDesc,
                                      int32_t pseudoLayer, size_t /*weightSpaceSize*/,
                                      const void* weightSpace, int32_t linLayerID,
                                      cudnnTensorDescriptor_t mDesc, void** mAddr,
                                      cudnnTensorDescriptor_t bDesc, void** bAddr) {
  const auto describe = [&](cudnnRNNStruct::Place place, cudnnTensorDescriptor_t descriptor,
                            void** address) {
    if (address != nullptr) {
      *address = const_cast<char*>(static_cast<const char*>(weightSpace)) +
                 place.offset * rnnDesc->width();
    }
    const std::array sizes = {1, place.rows, place.columns};
    const std::array strides = {place.rows * place.columns, place.columns, 1};
    return descriptor == nullptr ? CUDNN_STATUS_SUCCESS
                                 : cudnnSetTensorNdDescriptor(descriptor, rnnDesc->type, 3,
                                                              sizes.data(), strides.data());
  };
  const cudnnStatus_t status = describe(rnnDesc->matrix(pseudoLayer, linLayerID), mDesc, mAddr);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  return describe({rnnDesc->bias_offset(pseudoLayer, linLayerID), rnnDesc->hidden, 1}, bDesc,
                  bAddr);
}
// NOLINTEND(readability-identifier-naming)

namespace spillway::testing {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// The arguments of `_cudnn_rnn` or of its backward, by name.
class RecurrentCall {
 public:
  RecurrentCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : schema_(op.schema()), values_(torch::jit::pop(stack, schema_.arguments().size())) {
    finish_stream();
  }

  const c10::IValue& operator[](const char* name) const {
    return values_[schema_.argumentIndexWithName(name).value()];
  }
  Tensor tensor(const char* name) const {
    return (*this)[name].isNone() ? Tensor() : (*this)[name].toTensor();
  }
  // Copies on the CPU of the input, both states and then the weights. It computes in fp32.
  Tensors operands() const {
    Tensors all = {tensor("input"), tensor("hx"), tensor("cx")};
    for (const Tensor& weight : (*this)["weight"].toTensorVector()) all.push_back(weight);
    for (Tensor& each : all)
      each = each.defined() ? host_view(each).to(c10::kFloat, false, true) : each;
    return all;
  }

  // The output and the final states.
  Tensors run(const Tensors& operands, uint64_t seed) const {
    const SeededDraws seeded(seed);
    const Quiet about_the_cpus_kernels;
    const auto mode = static_cast<size_t>((*this)["mode"].toInt());
    const std::vector<int64_t> batch_sizes = (*this)["batch_sizes"].toIntVector();
    const bool packed = !batch_sizes.empty();
    torch::jit::Stack stack = {operands[0]};
    if (packed) stack.emplace_back(at::tensor(batch_sizes));
    stack.push_back(mode == CUDNN_LSTM ? c10::IValue(Tensors{operands[1], operands[2]})
                                       : operands[1]);
    torch::jit::push(stack, Tensors(operands.begin() + 3, operands.end()),
                     (*this)["weight_stride0"].toInt() >= 4, (*this)["num_layers"],
                     (*this)["dropout"], (*this)["train"], (*this)["bidirectional"]);
    if (!packed) stack.push_back((*this)["batch_first"]);
    const std::array names = {"aten::rnn_relu", "aten::rnn_tanh", "aten::lstm", "aten::gru"};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(names.at(mode), packed ? "data" : "input")
        .callBoxed(stack);
    Tensors results;
    for (const c10::IValue& result : stack) results.push_back(result.toTensor());
    return results;
  }

  Tensor on_card(const Tensor& values) const {
    return result_on_card(values.detach().to(tensor("input").scalar_type()).contiguous());
  }

 private:
  const c10::FunctionSchema& schema_;
  const torch::jit::Stack values_;
};

// Autograd records here, whatever the caller's state is, and nothing else takes part. Forward does
// so too, since the CPU may otherwise choose other kernels than backward will.
struct Recording {
  const c10::InferenceMode not_inference{false};
  const c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
};

void recur(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RecurrentCall call(op, *stack);
  Tensor flat = call.tensor("weight_buf");
  if (!flat.defined()) {
    TORCH_WARN("RNN module weights are not part of single contiguous chunk of memory");
    int64_t elements = 0;
    for (const Tensor& weight : call["weight"].toTensorVector()) elements += weight.numel();
    flat = at::empty({elements}, call.tensor("input").options());
  }
  const auto seed = static_cast<int64_t>(SeededDraws::next_seed());
  const Recording recording;
  Tensors results = call.run(call.operands(), seed);
  results.resize(3, at::empty({0}));
  for (const Tensor& result : results) stack->emplace_back(call.on_card(result));
  // What cuDNN reserves for backward is a few times the output. Here it only holds the seed.
  torch::jit::push(*stack, result_on_card(at::full({2 * results[0].numel()}, seed, c10::kLong)),
                   flat);
}

void recur_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RecurrentCall call(op, *stack);
  host_view(call.tensor("weight_buf"));  // cuDNN would read it, so it has to be there
  const Recording recording;
  Tensors operands = call.operands();
  if (!operands[2].defined()) operands[2] = at::empty({0});
  for (Tensor& operand : operands) operand.requires_grad_();
  const Tensors results = call.run(operands, host_view(call.tensor("reserve"))[0].item<int64_t>());
  Tensors given;
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor gradient = call.tensor(std::array{"grad_output", "grad_hy", "grad_cy"}.at(i));
    given.push_back(gradient.defined() ? host_view(gradient).to(c10::kFloat)
                                       : at::zeros_like(results[i]));
  }
  Tensors gradients =
      torch::autograd::grad(results, operands, given, false, false, /*allow_unused=*/true);
  for (Tensor& gradient : gradients)
    gradient = gradient.defined() ? call.on_card(gradient) : gradient;
  torch::jit::push(*stack, gradients[0], gradients[1], gradients[2],
                   Tensors(gradients.begin() + 3, gradients.end()));
}

void make_dropout_state(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(at::empty({1}, at::device(c10::kCUDA).dtype(c10::kByte)));
}

using Optional = const std::optional<Tensor>&;

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm(const Tensor& input, const Tensor& weight,
                                                      Optional bias, Optional mean,
                                                      Optional variance, bool training,
                                                      double momentum, double eps) {
  return std::tuple_cat(
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps),
      std::tuple(at::empty({0}, input.options().dtype(c10::kByte))));
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(const Tensor& input, const Tensor& gradient,
                                                       const Tensor& weight, Optional mean,
                                                       Optional variance, Optional saved_mean,
                                                       Optional saved_variance, double eps,
                                                       const Tensor& /*reserve*/) {
  return at::native_batch_norm_backward(gradient, input, weight, mean, variance, saved_mean,
                                        saved_variance, true, eps, {true, true, true});
}

}  // namespace

void replace_cudnn(torch::Library& library) {
  using torch::CppFunction;
  library.impl("_cudnn_rnn", CppFunction::makeFromBoxedFunction<&recur>());
  library.impl("_cudnn_rnn_backward", CppFunction::makeFromBoxedFunction<&recur_backward>());
  library.impl("_cudnn_init_dropout_state",
               CppFunction::makeFromBoxedFunction<&make_dropout_state>());
  library.impl("cudnn_batch_norm", &batch_norm);
  library.impl("cudnn_batch_norm_backward", &batch_norm_backward);
}

}  // namespace spillway::testing
