// Getting a model into the store: building, loading, and what is refused on the way.

#include <fstream>

#include "tests/libtorch/fixture.h"
#include "tests/support/safetensors_file.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

FileTensor stored(const std::string& name, const torch::Tensor& tensor, const char* dtype = "F32") {
  const auto values = tensor.detach().contiguous();
  const auto* bytes = static_cast<const char*>(values.const_data_ptr());
  return {name, dtype, {tensor.sizes().begin(), tensor.sizes().end()}, {bytes, values.nbytes()}};
}

std::vector<FileTensor> stored(const nn::Module& module) {
  std::vector<FileTensor> tensors;
  for (const auto& items : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : items) {
      tensors.push_back(stored(item.key(), *item, item->is_floating_point() ? "F32" : "I64"));
    }
  }
  return tensors;
}

// 128 MiB of weights.
std::shared_ptr<nn::ModuleListImpl> large_model() {
  auto layers = std::make_shared<nn::ModuleListImpl>();
  for (int i = 0; i < 128; ++i) layers->push_back(nn::Linear(512, 512));
  return layers;
}

using Build = OffloadTest;

TEST_F(Build, GivesTheValuesOfAnOrdinaryConstruction) {
  const Offload roomy(config_in(dir, Bytes::mib(4)));
  const auto make = [] {
    auto parts = std::make_shared<nn::ModuleListImpl>();
    parts->push_back(std::make_shared<Transformer>());
    parts->push_back(std::make_shared<ConvNet>());
    parts->push_back(std::make_shared<Recurrent>());
    parts->register_parameter("table", torch::tensor(std::vector<float>(400'000, 0.5F)).cumsum(0));
    const auto last = std::make_shared<Stack>(200);
    nn::init::orthogonal_(last->layers[0]->weight);
    last->to(torch::kBFloat16);
    parts->push_back(last);
    return parts;
  };
  const Tensors expected = state_of(*make());
  torch::manual_seed(0);
  Warnings warnings;
  expect_identical(state_of(*roomy.build(make)), expected);
  EXPECT_EQ(warnings.text, "");
}

TEST_F(Build, AndLoadingNeverHaveTheModelWholeInMemory) {
  const auto path = dir.path() / "model.safetensors";
  const Offload tight(config_in(dir, Bytes::mib(8)));
  std::shared_ptr<nn::ModuleListImpl> model;
  EXPECT_LT(rss_growth([&] { model = tight.build(large_model); }), Bytes::mib(40).count());

  std::vector<FileTensor> tensors;
  for (const auto& item : model->named_parameters()) {
    tensors.push_back(stored(item.key(), torch::ones(item->sizes())));
  }
  write_safetensors(path, tensors);
  EXPECT_LT(rss_growth([&] { load_safetensors(path, *model); }), Bytes::mib(16).count());
  for (const auto& parameter : model->parameters()) EXPECT_EQ(parameter.min().item<float>(), 1);
}

// Each of its large tensors has a number of elements that is no multiple of sixteen.
std::shared_ptr<nn::ModuleListImpl> giant_parts() {
  auto parts = std::make_shared<nn::ModuleListImpl>();
  parts->push_back(nn::Linear(333, 301));
  parts->push_back(nn::Embedding(nn::EmbeddingOptions(2049, 33).padding_idx(7)));
  parts->push_back(nn::LSTM(1001, 9));
  parts->push_back(nn::BatchNorm1d(5));
  parts->register_parameter("drawn", torch::randn({70'001}) * 0.02 + torch::rand({70'001}));
  parts->register_parameter("narrow", torch::randn({70'001}, torch::kBFloat16));
  nn::init::xavier_normal_(parts->register_parameter("filled", torch::full({257, 257}, 2.0)));
  parts->register_buffer("counts", torch::ones({40'001}, torch::kLong));
  return parts;
}

TEST_F(Build, TensorsLargerThanTheBudgetGetThoseValuesTooInAnyDtype) {
  Tensors expected = state_of(*giant_parts());
  const torch::Tensor next = torch::rand({1});
  torch::manual_seed(0);
  expect_identical(state_of(*offload.build(giant_parts)), expected);
  expect_identical({torch::rand({1})}, {next});

  torch::manual_seed(0);
  const Tensors converted = state_of(*offload.build(giant_parts, {.dtype = torch::kHalf}));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (expected[i].is_floating_point()) expected[i] = expected[i].to(torch::kHalf);
    EXPECT_EQ(converted[i].dtype(), expected[i].dtype());
  }
  expect_identical(converted, expected);
  EXPECT_THAT(thrown_by([&] { offload.build(giant_parts, {.dtype = torch::kInt}); }),
              HasSubstr("floating-point dtype"));
}

TEST_F(Build, AGiantLayerAndItsGradientAreNeverWholeInMemory) {
  const Offload tight(config_in(dir, Bytes::mib(16)));
  const auto train = [&](int64_t rows) {
    nn::Linear layer =
        tight.build([&] { return nn::Linear(8192, rows); }, {.dtype = torch::kBFloat16});
    AdamW optimizer(layer->parameters(), {}, tight);
    layer(torch::ones({1, 8192}, torch::kBFloat16)).sum().backward();
    optimizer.step();
    EXPECT_EQ(layer->weight.grad().mean().item<float>(), 1);
  };
  train(1024);  // pages the kernels and the budget in
  EXPECT_LT(rss_growth([&] { train(8192); }), Bytes::mib(32).count());  // 256 MiB in fp32
}

TEST_F(Build, InitialValuesThatArePutOffCostNoTrafficUntilTheyAreUsed) {
  const auto model = offload.build(
      [] {
        return nn::Sequential(nn::Linear(500, 500), nn::Linear(100, 100),
                              nn::LayerNorm(nn::LayerNormOptions({500})));
      },
      {.initialize = false});
  EXPECT_EQ(offload.stats().disk_written_bytes, 0);
  const Tensors parameters = model->parameters();
  // A Linear draws uniformly from within one over the root of its inputs' number.
  const std::array largest = {1 / std::sqrt(500.0), 1 / std::sqrt(500.0), 0.1, 0.1, 1.0, 0.0};
  for (size_t i = 0; i < parameters.size(); ++i)
    EXPECT_NEAR(parameters[i].abs().max().item<double>(), largest.at(i), largest.at(i) / 10) << i;
}

TEST_F(Build, AModelFromBeforeGivesItsPagesBackWhenItIsManaged) {
  // Below the size from which malloc maps a block by itself.
  Tensors weights;
  for (int i = 0; i < 1024; ++i) weights.push_back(torch::ones({15'000}));
  const uint64_t before = rss_bytes();
  offload.manage(weights);
  EXPECT_LT(rss_bytes() + Bytes::mib(40).count(), before);
}

TEST_F(Build, EndsWhenTheConstructorThrows) {
  EXPECT_THROW(offload.build([]() -> nn::Linear {
    const Stack abandoned(100);
    throw std::runtime_error("no");
  }),
               std::runtime_error);
  EXPECT_EQ(offload.stats().host.used_bytes, 0);
  const Stack ordinary(100);
  EXPECT_NE(ordinary.layers[0]->weight.data_ptr(), nullptr);
}

class Loading : public OffloadTest {
 protected:
  const std::filesystem::path path = dir.path() / "model.safetensors";
};

TEST_F(Loading, ConvertsDtypesAndLayoutsAsLibTorchDoes) {
  ConvNet source;
  source.loss();  // gives batch norm its statistics
  write_safetensors(path, stored(source));
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    for (const bool managed : {false, true}) {
      ConvNet model;
      for (auto& parameter : model.parameters()) parameter.set_data(parameter.to(dtype));
      if (managed) Offload(config_in(dir, Bytes::kib(200))).manage(model);
      load_safetensors(dir.path(), model);
      Tensors expected = state_of(source);
      for (size_t i = 0; i < model.parameters().size(); ++i) expected[i] = expected[i].to(dtype);
      expect_identical(state_of(model), expected);
    }
  }
}

TEST_F(Loading, TakesShardsTiedNamesAndFilesWithOtherThingsInThem) {
  Stack model(2);
  model.layers[1]->weight.set_data(model.layers[0]->weight);
  model.register_parameter("nothing", torch::zeros({0, 3}));
  offload.manage(model);
  const auto weight = torch::randn({64, 64});
  const auto bias = torch::randn({64});
  write_safetensors(
      dir.path() / "a.safetensors",
      {stored("fc1.weight", weight), stored("fc0.bias", -bias), {"scales", "F8_E4M3", {2}, "ab"}});
  write_safetensors(
      dir.path() / "b.safetensors",
      {stored("fc0.bias", bias), stored("fc1.bias", bias), {"nothing", "F32", {0, 3}, ""}});
  write_safetensors_index(dir.path() / "model.safetensors.index.json",
                          {{"fc1.weight", "a.safetensors"},
                           {"scales", "a.safetensors"},
                           {"fc0.bias", "b.safetensors"},
                           {"fc1.bias", "b.safetensors"},
                           {"nothing", "b.safetensors"}});
  load_safetensors(dir.path(), model);
  expect_identical(state_of(model), {torch::zeros({0, 3}), weight, bias, weight, bias});
}

TEST_F(Loading, AFileThatDoesNotFitOrIsDamagedChangesNothing) {
  Stack model(3);
  offload.manage(model);
  const Tensors before = state_of(model);
  std::vector<FileTensor> tensors = stored(Stack(3));
  const std::string whole = safetensors_bytes(tensors);
  write_file(path, whole.substr(0, whole.size() - 100));
  EXPECT_THAT(thrown_by([&] { load_safetensors(path, model); }), HasSubstr(path.string()));

  tensors[2].shape = {32, 128};
  tensors[3].dtype = "I32";
  tensors.pop_back();
  write_safetensors(path, tensors);
  EXPECT_THAT(thrown_by([&] { load_safetensors(path, model); }),
              AllOf(HasSubstr("fc1.weight has the shape [32, 128] in the file and [64, 64]"),
                    HasSubstr("fc1.bias is stored as I32"), HasSubstr("fc2.bias is missing")));
  expect_identical(state_of(model), before);
}

using BadInput = OffloadTest;

TEST_F(BadInput, ABudgetTooSmallForAnOperationLeavesTheModelAsItWasAndSuggestsOneThatWorks) {
  const auto train = [](nn::Conv1d& model, const Offload& under) {
    under.manage(model);
    AdamW optimizer(model->parameters(), {}, under);
    for (int step = 0; step < 2; ++step) {
      model(torch::randn({2, 300, 1})).sum().backward();
      optimizer.step();
    }
  };
  nn::Conv1d model(300, 300, 1);
  const Tensors before = state_of(*model);
  const std::string refusal = thrown_by([&] { train(model, offload); });
  EXPECT_THAT(
      refusal,
      HasSubstr(
          "aten::convolution cannot go by tiles: weight, with bias, needs 352.7 KiB at once"));
  expect_identical(state_of(*model), before);

  config.host_budget = suggested("host_budget", refusal);
  torch::manual_seed(0);
  nn::Conv1d same(300, 300, 1);
  train(same, Offload(config));
  EXPECT_FALSE(same->weight.equal(before[0]));
}

TEST_F(BadInput, ADiskBudgetTooSmallIsRefusedAtTheStartWithOneThatLasts) {
  Stack model;
  model.to(torch::kBFloat16);
  config.disk_budget = Bytes::kib(100);
  const std::string refusal = thrown_by([&] { AdamW(model.parameters(), {}, Offload(config)); });
  config.disk_budget = suggested("disk_budget", refusal);
  const Offload enough(config);
  AdamW optimizer(model.parameters(), {}, enough);
  for (int step = 0; step < 10; ++step) {
    take_step(optimizer, model);
    for (auto& parameter : model.parameters()) parameter.data().clamp_(-0.1, 0.1);
  }
  EXPECT_LE(enough.stats().disk.peak_bytes, config.disk_budget->count());
}

TEST_F(BadInput, UnsupportedDtypesAndSparseGradientsAreNamed) {
  nn::Linear wide(4, 4);
  wide->to(torch::kDouble);
  offload.manage(wide);
  EXPECT_THAT(thrown_by([&] { AdamW(wide->parameters(), {}, offload); }),
              HasSubstr("weight has the dtype Double; convert it"));

  nn::Embedding table(nn::EmbeddingOptions(10, 4).sparse(true));
  AdamW optimizer(table->parameters(), {}, offload);
  table(torch::tensor({1})).sum().backward();
  EXPECT_THAT(
      thrown_by([&] { optimizer.step(); }),
      AllOf(HasSubstr("parameter 0 [10, 4] has a sparse gradient"), HasSubstr("sparse(false)")));
}

TEST_F(BadInput, WithoutAGpuItRunsOnTheCpuAndSaysWhy) {
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(offload.device(), torch::kCPU);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("running on the CPU, because"));
  Stack model;
  EXPECT_THAT(thrown_by([&] { offload.manage(model, torch::kMeta); }),
              HasSubstr("a model on meta"));
  offload.manage(model, offload.device());
  EXPECT_THAT(thrown_by([&] { model.layers[0]->weight.data_ptr(); }), HasSubstr("offloaded"));
}

TEST_F(BadInput, OtherMistakesAreNamed) {
  Stack model;
  offload.manage(model);
  EXPECT_THAT(thrown_by([&] { AdamW(model.parameters(), {}, Offload(config)); }),
              HasSubstr("fc0.weight belongs to another Offload"));
  EXPECT_THAT(
      thrown_by([&] { AdamW(model.parameters(), torch::optim::AdamWOptions(-1), offload); }),
      HasSubstr("lr is -1"));
  EXPECT_THAT(thrown_by([&] { (void)offload.lease(model.parameters()); }),
              HasSubstr("fc0.weight, with fc0.bias and 14 more, needs 130 KiB at once"));
  torch::serialize::OutputArchive archive;
  EXPECT_THAT(thrown_by([&] { AdamW(model.parameters(), {}, offload).save(archive); }),
              HasSubstr("state is offloaded"));
  config.spill_dirs = {dir.path() / "gone"};
  EXPECT_THAT(thrown_by([&] { const Offload missing(config); }), HasSubstr("gone"));
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

TEST_F(BadInput, ASpillFileThatWasDamagedOnDiskIsNeverTrainedOn) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  take_step(optimizer, model);
  offload.synchronize();
  for (const auto& open : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (std::filesystem::read_symlink(open, closed).parent_path() != dir.path()) continue;
    std::ofstream(open.path(), std::ios::in) << std::string(std::filesystem::file_size(open), 'x');
  }
  EXPECT_THAT(thrown_by([&] { take_step(optimizer, model); }),
              AllOf(HasSubstr("checksum"), HasSubstr(dir.path().string())));
}

}  // namespace
}  // namespace spillway::testing
