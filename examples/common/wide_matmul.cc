#include "examples/common/wide_matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm_ops.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

namespace wide_matmul {
namespace {

// This key lies below autograd and just above the CPU's, and these operations have no kernel there,
// so none is overridden.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

constexpr int64_t kTileEdge = 1024;

// Room for one fp32 tile. It is reused because fresh pages cost more than the conversion does.
class Scratch {
 public:
  at::Tensor tile(int64_t rows, int64_t columns) {
    return at::from_blob(memory_.get(), {rows, columns}, at::kFloat);
  }

  // Keeps a transposed layout, so that the copy streams and BLAS does the transposing.
  at::Tensor widen(const at::Tensor& source) {
    const bool transposed = source.stride(0) < source.stride(1);
    const at::Tensor wide = transposed ? tile(source.size(1), source.size(0)).t()
                                       : tile(source.size(0), source.size(1));
    return wide.copy_(source);
  }

 private:
  c10::DataPtr memory_ = c10::GetCPUAllocator()->allocate(sizeof(float) * kTileEdge * kTileEdge);
};

at::Tensor tile_at(const at::Tensor& matrix, int64_t row, int64_t column) {
  return matrix.slice(0, row, row + kTileEdge).slice(1, column, column + kTileEdge);
}

bool is_cpu_bf16(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && tensor.scalar_type() == at::kBFloat16;
}

// Anything else, a wrong shape included, is left for LibTorch to compute or refuse.
bool is_bf16_product(const at::Tensor& a, const at::Tensor& b) {
  return is_cpu_bf16(a) && is_cpu_bf16(b) && a.dim() == 2 && b.dim() == 2 &&
         a.size(1) == b.size(0) && a.size(1) > 0;
}

// beta * addend + alpha * a * b. `addend` has the result's shape, or is undefined with a zero beta.
at::Tensor tiled_product(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                         const at::Scalar& beta, const at::Scalar& alpha) {
  thread_local Scratch a_scratch, b_scratch, sum_scratch;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor result = at::empty({a.size(0), b.size(1)}, a.options());
  for (int64_t row = 0; row < a.size(0); row += kTileEdge) {
    for (int64_t column = 0; column < b.size(1); column += kTileEdge) {
      const at::Tensor out = tile_at(result, row, column);
      const at::Tensor sum = sum_scratch.tile(out.size(0), out.size(1));
      if (addend.defined()) sum.copy_(tile_at(addend, row, column));
      for (int64_t inner = 0; inner < a.size(1); inner += kTileEdge) {
        sum.addmm_(a_scratch.widen(tile_at(a, row, inner)),
                   b_scratch.widen(tile_at(b, inner, column)), inner == 0 ? beta : 1, alpha);
      }
      out.copy_(sum);
    }
  }
  return result;
}

at::Tensor mm(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  if (is_bf16_product(a, b)) return tiled_product({}, a, b, 0, 1);
  return at::_ops::mm::redispatch(keys & kKeysBelow, a, b);
}

at::Tensor addmm(c10::DispatchKeySet keys, const at::Tensor& addend, const at::Tensor& a,
                 const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  if (is_bf16_product(a, b) && is_cpu_bf16(addend) &&
      at::is_expandable_to(addend.sizes(), {a.size(0), b.size(1)})) {
    return tiled_product(addend.expand({a.size(0), b.size(1)}), a, b, beta, alpha);
  }
  return at::_ops::addmm::redispatch(keys & kKeysBelow, addend, a, b, beta, alpha);
}

// Runs an operation on fp32 copies of its bf16 arguments, and rounds its first `Rounded` results.
template <size_t Rounded>
void run_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const size_t first = stack->size() - op.schema().arguments().size();
  bool widened = false;
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& argument = (*stack)[i];
    if (!argument.isTensor() || !is_cpu_bf16(argument.toTensor())) continue;
    argument = argument.toTensor().to(at::kFloat);
    widened = true;
  }
  op.redispatchBoxed(keys & kKeysBelow, stack);
  if (!widened) return;
  for (size_t i = first; i < first + Rounded; ++i) {
    (*stack)[i] = (*stack)[i].toTensor().to(at::kBFloat16);
  }
}

torch::Library register_kernels() {
  torch::Library library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library.impl("mm", TORCH_FN(mm));
  library.impl("addmm", TORCH_FN(addmm));
  // The forward's second result is the log-sum-exp, which is fp32 for bf16 inputs too.
  library.impl("_scaled_dot_product_flash_attention_for_cpu",
               torch::CppFunction::makeFromBoxedFunction<run_in_fp32<1>>());
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward",
               torch::CppFunction::makeFromBoxedFunction<run_in_fp32<3>>());
  return library;
}

// LibTorch's fast bf16 products are oneDNN's, and a build without oneDNN lacks this operation.
bool libtorch_has_fast_bf16() {
#ifdef __x86_64__
  // With plain AVX-512 oneDNN emulates them, at a third of the tiles' speed.
  if (!__builtin_cpu_supports("avx512bf16")) return false;
#endif
  const auto op =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_is_mkldnn_bf16_supported", ""});
  if (!op) return false;
  c10::Stack stack;
  op->callBoxed(stack);
  return stack.front().toBool();
}

}  // namespace

void enable() { static const torch::Library registration = register_kernels(); }

bool enable_if_faster() {
  if (libtorch_has_fast_bf16()) return false;
  enable();
  return true;
}

TORCH_LIBRARY(wide_matmul, library) { library.def("enable_if_faster", enable_if_faster); }

}  // namespace wide_matmul
