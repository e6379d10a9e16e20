// The scalar Adam and the gradient kernels, against LibTorch's own arithmetic.
#include <gtest/gtest.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include "optim/adam_reference.h"
#include "optim/gradient.h"

namespace spillway::optim {
namespace {

constexpr int64_t kElements = 4099;

DType dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return DType::kFloat32;
  return tensor.scalar_type() == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

template <class Optimizer, class Options>
void expect_same_training(const AdamOptions& options) {
  constexpr int kSteps = 30;
  at::manual_seed(1);
  const at::Tensor ours = at::rand(kElements) - 0.5;
  at::Tensor theirs = ours.clone().requires_grad_();
  Optimizer optimizer({theirs}, Options(options.lr)
                                    .betas({options.beta1, options.beta2})
                                    .eps(options.eps)
                                    .weight_decay(options.weight_decay)
                                    .amsgrad(options.amsgrad));
  std::vector<float> m(kElements), v(kElements), v_max(kElements);
  for (int step = 1; step <= kSteps; ++step) {
    // The gradients shrink, or amsgrad would make no difference.
    const at::Tensor gradient = at::randn(kElements) / step;
    reference::adam_update(AdamCoefficients::make(options, step, 1),
                           {.elements = kElements,
                            .weight = ours.data_ptr(),
                            .gradient = gradient.data_ptr(),
                            .m = m.data(),
                            .v = v.data(),
                            .v_max = options.amsgrad ? v_max.data() : nullptr});
    theirs.mutable_grad() = gradient;
    optimizer.step();
  }
  // The weights are below 1, and each step may cost them one last place.
  EXPECT_LE((ours - theirs).abs().max().item<double>(), kSteps * 0x1p-24)
      << "weight_decay " << options.weight_decay << ", amsgrad " << options.amsgrad;
}

template <class Optimizer, class Options>
void expect_same_training_in_every_variant(bool decoupled) {
  for (const bool amsgrad : {false, true}) {
    for (const double weight_decay : {0.0, 0.1}) {
      // An eps this large shows on which side of the bias correction it is added.
      expect_same_training<Optimizer, Options>({.lr = 0.01,
                                                .beta2 = 0.95,
                                                .eps = 1e-3,
                                                .weight_decay = weight_decay,
                                                .decoupled_weight_decay = decoupled,
                                                .amsgrad = amsgrad});
    }
  }
}

TEST(LibTorchAgreement, ReferenceTrainsLikeAdam) {
  expect_same_training_in_every_variant<torch::optim::Adam, torch::optim::AdamOptions>(false);
}

TEST(LibTorchAgreement, ReferenceTrainsLikeAdamW) {
  expect_same_training_in_every_variant<torch::optim::AdamW, torch::optim::AdamWOptions>(true);
}

// From fp16's subnormals to near its largest values.
at::Tensor wide_ranging(at::ScalarType type) {
  return (at::randn(kElements) * at::exp2(at::rand(kElements) * 36 - 24)).to(type);
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.view(at::kByte).equal(b.view(at::kByte));
}

TEST(LibTorchAgreement, GradientKernelsGiveTheSameBits) {
  at::manual_seed(1);
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    SCOPED_TRACE(type);
    const at::Tensor source = wide_ranging(type);
    const DType dtype = dtype_of(source);

    for (const at::ScalarType target_type : {type, at::kFloat}) {
      const at::Tensor ours = wide_ranging(target_type);
      const at::Tensor theirs = ours.clone().add_(source);
      accumulate({dtype_of(ours), ours.data_ptr()}, {dtype, source.data_ptr()}, kElements);
      EXPECT_TRUE(same_bits(ours, theirs));
    }

    const at::Tensor wide = wide_ranging(at::kFloat);
    const at::Tensor ours = at::empty_like(source);
    convert({dtype, ours.data_ptr()}, {DType::kFloat32, wide.data_ptr()}, kElements);
    EXPECT_TRUE(same_bits(ours, wide.to(type)));

    scale({dtype, ours.data_ptr()}, 0.37f, kElements);
    EXPECT_TRUE(same_bits(ours, wide.to(type).mul(0.37f)));
  }
}

}  // namespace
}  // namespace spillway::optim
