// Each of the five examples in miniature, with tiling forced, beside plain LibTorch.

#include "examples/workloads/model.h"
#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

struct Miniature {
  workloads::Example (*example)();
  std::vector<int64_t> sizes;  // of its steps
};

class Workloads : public OffloadTest, public ::testing::WithParamInterface<Miniature> {};

TEST_P(Workloads, MatchPlainLibTorch) {
  const workloads::Example example = GetParam().example();
  const Run run = [&](const Side& side) {
    const auto make = [&] { return example.make(workloads::Scale::kSmall); };
    const auto model = side.offload ? side.offload->build(make, {.device = test_device()}) : make();
    if (!side.offload) model->to(test_device());
    model->load_weights(dir.path());
    // A GPU's fused attention draws other masks than the same code in parts.
    model->train(!test_device().is_cuda() || example.name == "conv_lstm");
    const auto optimizer =
        side.adamw(model->parameters(), torch::optim::AdamWOptions(1e-3).eps(1e-3));
    Tensors seen;
    for (const int64_t size : GetParam().sizes) {
      optimizer->zero_grad();
      seen.push_back(model->loss(size, test_device()));
      seen.back().backward();
      seen.back() = seen.back().detach();
      optimizer->step();
    }
    for (const torch::Tensor& tensor : state_of(*model)) seen.push_back(tensor);
    return seen;
  };
  const Tensors expected = run_on({}, run);
  config = config_with(Bytes::kib(160));
  config.tile_size = Bytes::kib(12);
  config.spill_activations = true;
  const Offload tiled(config);
  expect_close(run_on({tiled}, run), expected, 1e-4);
  EXPECT_GT(tiled.stats().disk_read_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(Small, Workloads,
                         ::testing::Values(Miniature{&workloads::conv_lstm, {4, 4, 4}},
                                           Miniature{&workloads::wide_linear, {1, 1, 2}},
                                           Miniature{&workloads::text_autoencoder, {5, 5}},
                                           Miniature{&workloads::variable_length, {48, 16, 33}},
                                           Miniature{&workloads::vgg_transfer, {3, 3, 3}}),
                         [](const auto& each) { return each.param.example().name; });

using TextAutoencoder = OffloadTest;

TEST_F(TextAutoencoder, StoresItsEmbeddingOnceWithNoGradientAndNoState) {
  config.host_budget = Bytes::mib(8);
  const Offload roomy(config);
  const auto model =
      roomy.build([] { return workloads::text_autoencoder().make(workloads::Scale::kSmall); },
                  {.device = test_device()});
  AdamW optimizer(model->parameters(), {}, roomy);
  model->loss(5, test_device()).backward();
  optimizer.step();
  roomy.synchronize();
  std::vector<Holder> table = roomy.memory_report().host.largest;
  std::erase_if(table, [](const Holder& holder) { return !holder.name.starts_with("words"); });
  ASSERT_EQ(table.size(), 1);
  EXPECT_EQ(table[0].role, Role::kParameter);
  EXPECT_EQ(table[0].bytes, 2000 * 12 * sizeof(float));
}

}  // namespace
}  // namespace spillway::testing
