#include "examples/common/wide_matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <gtest/gtest.h>

namespace {

class WideMatmul : public testing::Test {
 protected:
  static void SetUpTestSuite() { wide_matmul::enable(); }
};

// Whole numbers from -8 to 8 in no simple pattern. Their products sum exactly in fp32, so a result
// must equal the fp64 one rounded once.
at::Tensor integers(int64_t rows, int64_t columns) {
  return (at::arange(rows * columns, at::kDouble).square().sin() * 8)
      .round()
      .view({rows, columns})
      .to(at::kBFloat16);
}

at::Tensor fp64(const at::Tensor& tensor) { return tensor.detach().to(at::kDouble); }

TEST_F(WideMatmul, RoundsOnceAcrossTilesInEveryLayout) {
  const at::Tensor a = integers(1027, 1030);
  const at::Tensor b = integers(1030, 1025);
  const at::Tensor expected = at::mm(fp64(a), fp64(b)).to(at::kBFloat16);
  for (const at::Tensor& left : {a, a.t().contiguous().t()}) {
    for (const at::Tensor& right : {b, b.t().contiguous().t()}) {
      EXPECT_TRUE(at::mm(left, right).equal(expected)) << left.strides() << right.strides();
    }
  }
}

TEST_F(WideMatmul, ScalesAndAddsABroadcastBiasOnce) {
  const at::Tensor a = integers(3, 2050);
  const at::Tensor b = integers(2050, 1025);
  const at::Tensor bias = integers(1, 1025).squeeze(0);
  const at::Tensor expected = at::addmm(fp64(bias), fp64(a), fp64(b), 16, 0.5).to(at::kBFloat16);
  EXPECT_TRUE(at::addmm(bias, a, b, 16, 0.5).equal(expected));
}

TEST_F(WideMatmul, LeavesEmptyAndWrongShapesToLibTorch) {
  EXPECT_TRUE(at::mm(integers(2, 0), integers(0, 3)).equal(integers(2, 3).zero_()));
  EXPECT_THROW(at::mm(integers(2, 3), integers(4, 5)), c10::Error);
  EXPECT_THROW(at::addmm(integers(2, 4), integers(2, 3), integers(3, 5)), c10::Error);
}

TEST_F(WideMatmul, AttentionAndItsGradientsMatchFp64ToRounding) {
  const at::Tensor narrow = (integers(240, 16) / 8).view({3, 1, 2, 40, 16}).requires_grad_();
  const at::Tensor wide = fp64(narrow).requires_grad_();
  const auto attend = [](const at::Tensor& qkv) {
    const at::Tensor out = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
    out.backward(integers(80, 16).view_as(out).to(out.dtype()));
    return out;
  };
  const auto relative_error = [](const at::Tensor& actual, const at::Tensor& expected) {
    return ((fp64(actual) - fp64(expected)).norm() / fp64(expected).norm()).item<double>();
  };
  constexpr double kBFloat16Rounding = 1.0 / 256;

  const at::Tensor out = attend(narrow);
  EXPECT_EQ(out.scalar_type(), at::kBFloat16);
  EXPECT_LT(relative_error(out, attend(wide)), kBFloat16Rounding);
  for (int64_t input = 0; input < 3; ++input) {
    EXPECT_LT(relative_error(narrow.grad()[input], wide.grad()[input]), kBFloat16Rounding) << input;
  }
}

}  // namespace
