// An extension of PyTorch that works through raw pointers, as users' own do.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

namespace {

at::Tensor product(const at::Tensor& rows, const at::Tensor& weight) {
  at::Tensor result = rows.detach().clone();
  float* const values = result.data_ptr<float>();
  const float* const factors = weight.data_ptr<float>();
  for (int64_t i = 0; i < result.numel(); ++i) values[i] *= factors[i % weight.numel()];
  return result;
}

struct Scale : torch::autograd::Function<Scale> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight) {
    context->save_for_backward({rows, weight});
    return product(rows, weight);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    const auto saved = context->get_saved_variables();
    return {product(given[0].contiguous(), saved[1]), given[0].mul(saved[0]).sum(0)};
  }
};

}  // namespace

PYBIND11_MODULE(extension, module) {
  module.def("scale", [](const at::Tensor& rows, const at::Tensor& weight) {
    return Scale::apply(rows, weight);
  });
  module.def("set_first", [](const std::vector<at::Tensor>& tensors, float value) {
    for (const at::Tensor& each : tensors) *each.data_ptr<float>() = value;
  });
}
