// Training through the engine, with leases and gradients on the host and on the linked device.

#include <cmath>

#include "core/float16.h"
#include "optim/compact_reference.h"
#include "tests/engine/fixture.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;

// Moves a weight by exactly lr against the sign of a steady gradient.
constexpr AdamOptions kSignStep{.lr = 0.25, .eps = 0, .weight_decay = 0};

ByteVector encode(DType dtype, const std::vector<float>& values) {
  ByteVector bytes(values.size() * size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i)
    optim::store_element(dtype, bytes.data(), i, values[i]);
  return bytes;
}

ByteVector random_values(DType dtype, size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return encode(dtype, values);
}

// Reaches an engine's tensors as a trainer does, in host memory or on a stream of the device.
class Route {
 public:
  explicit Route(bool on_device) {
    if (on_device) gradient_ = bench_.emplace().allocate(1 << 20);
  }

  Engine ready(Engine engine) const {
    if (bench_) must(engine.use_device(back_end::device_index()));
    return engine;
  }
  Lease lease(Engine& engine, TensorId id, Access access = Access::kRead) const {
    return must(bench_ ? engine.lease(id, access, bench_->stream()) : engine.lease(id, access));
  }
  ByteVector read(Engine& engine, TensorId id) {
    if (!bench_) return copy_of(lease(engine, id));
    return bench_->finished(bench_->read(bench_->stream(), lease(engine, id).bytes()));
  }
  // Sets some bytes under a lease of the whole tensor.
  void poke(Engine& engine, TensorId id, size_t offset_bytes, const ByteVector& bytes) {
    const Lease held = lease(engine, id, Access::kWrite);
    if (bench_) return bench_->write(bench_->stream(), held.bytes().subspan(offset_bytes), bytes);
    std::ranges::copy(bytes, &held.as<uint8_t>()[offset_bytes]);
  }
  void accumulate(Engine& engine, TensorId id, const ByteVector& bytes) {
    if (!bench_) return must(engine.accumulate(id, std::as_bytes(std::span(bytes))));
    bench_->write(bench_->stream(), gradient_, bytes);
    must(engine.accumulate(id, gradient_.first(bytes.size()), bench_->stream()));
  }

 private:
  std::optional<Workbench> bench_;
  std::span<std::byte> gradient_;
};

class TrainingTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      SKIP_WITHOUT_DEVICE();
      // Downloads take two chunks for each four threads.
      config.threads = 2;
      config.host_budget = Bytes::kib(264);
      config.device_budget = Bytes::kib(640);
    }
    route.emplace(GetParam());
    engine = open(config);
  }

  Engine open(const Config& with) const { return route->ready(must(Engine::create(with))); }
  Parameter add(DType dtype, const std::vector<float>& values) {
    const Parameter parameter = must(engine.add_parameter({"w", dtype, values.size()}));
    must(write_all(engine, parameter.weights, encode(dtype, values)));
    return parameter;
  }
  void accumulate(const Parameter& parameter, DType dtype, const std::vector<float>& values) {
    route->accumulate(engine, parameter.gradient, encode(dtype, values));
  }
  std::vector<float> values_of(TensorId id, DType dtype) {
    const ByteVector bytes = route->read(engine, id);
    std::vector<float> values(bytes.size() / size_of(dtype));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = optim::load_element(dtype, bytes.data(), i);
    }
    return values;
  }

  const ScratchDir dir;
  Config config = config_in(dir, Bytes::kib(256));
  std::optional<Route> route;
  Engine engine = must(Engine::create(config));
};
INSTANTIATE_TEST_SUITE_P(On, TrainingTest, ::testing::Bool(),
                         [](const auto& each) { return each.param ? "Device" : "Host"; });

struct Shape {
  DType dtype;
  size_t elements;
};
constexpr std::array<Shape, 8> kShapes = {{{DType::kBFloat16, 70'001},
                                           {DType::kFloat32, 3},
                                           {DType::kFloat16, 20'480},
                                           {DType::kBFloat16, 513},
                                           {DType::kFloat32, 40'000},
                                           {DType::kFloat32, 0},
                                           {DType::kFloat16, 1},
                                           {DType::kBFloat16, 2'049}}};
constexpr int kSteps = 4;

ByteVector gradient_for(size_t parameter, int step, int micro_batch = 0) {
  const auto [dtype, elements] = kShapes[parameter];
  return random_values(dtype, elements,
                       100 + (step * kShapes.size() + parameter) * 4 + micro_batch);
}
bool is_used(size_t parameter, int step) { return parameter != 3 || step % 2 == 1; }

struct Recipe {
  AdamOptions options = {.lr = 0.01};
  int micro_batches = 1;
  double max_norm = HUGE_VAL;
  bool look_at_gradients = false;
};

std::vector<ByteVector> train(Route& route, Engine& engine, const Recipe& recipe) {
  std::vector<Parameter> parameters;
  for (size_t i = 0; i < kShapes.size(); ++i) {
    const auto [dtype, elements] = kShapes[i];
    parameters.push_back(must(engine.add_parameter({"p", dtype, elements})));
    must(write_all(engine, parameters[i].weights, random_values(dtype, elements, i)));
  }
  for (int step = 0; step < kSteps; ++step) {
    for (int micro_batch = 0; micro_batch < recipe.micro_batches; ++micro_batch) {
      for (const Parameter& parameter : parameters) (void)route.lease(engine, parameter.weights);
      for (size_t i = parameters.size(); i-- > 0;) {
        if (!is_used(i, step)) continue;
        route.accumulate(engine, parameters[i].gradient, gradient_for(i, step, micro_batch));
      }
    }
    must(engine.clip_grad_norm(parameters, recipe.max_norm));
    for (const Parameter& parameter : parameters) {
      if (recipe.look_at_gradients) (void)route.lease(engine, parameter.gradient);
    }
    EXPECT_TRUE(must(engine.step(parameters, recipe.options)));
    for (const Parameter& parameter : parameters) must(engine.clear(parameter.gradient));
  }
  std::vector<ByteVector> weights;
  weights.reserve(parameters.size());
  for (const Parameter& each : parameters) weights.push_back(route.read(engine, each.weights));
  return weights;
}

TEST_P(TrainingTest, GivesTheBitsOfTheScalarAdamWithAStepCountForEachParameter) {
  for (const bool amsgrad : {false, true}) {
    const AdamOptions options{.lr = 0.01, .decoupled_weight_decay = !amsgrad, .amsgrad = amsgrad};
    const std::vector<ByteVector> trained = train(*route, engine, {options});
    for (size_t i = 0; i < kShapes.size(); ++i) {
      const auto [dtype, count] = kShapes[i];
      ByteVector weights = random_values(dtype, count, i);
      std::vector<float> master(count), m(count), v(count), v_max(count);
      for (int step = 0, taken = 0; step < kSteps; ++step) {
        if (!is_used(i, step)) continue;
        const ByteVector gradient = gradient_for(i, step);
        optim::reference::adam_update(
            optim::AdamCoefficients::make(options, ++taken, 1),
            {count, dtype, dtype, weights.data(), master.data(), gradient.data(), m.data(),
             v.data(), amsgrad ? v_max.data() : nullptr});
      }
      EXPECT_TRUE(trained[i] == weights) << "parameter " << i;
    }
  }
  EXPECT_GT(engine.stats().disk.bytes_by_role.optimizer_state, 0);
}

// A parameter at an odd place in a flat tensor has groups that lie in two chunks of the weights.
TEST_P(TrainingTest, CompactStateGivesTheBitsOfItsScalarVersionWhereverAParameterStarts) {
  constexpr size_t kCount = 50'001;
  config.state = StateFormat::kCompact;
  config.accumulate_in_fp32 = true;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const size_t offset : {0, 13}) {
      const AdamOptions options{.lr = 0.01, .amsgrad = offset > 0};
      engine = open(config);
      ByteVector weights = random_values(dtype, offset + kCount, 1);
      const TensorId flat = must(engine.add({"flat", dtype, offset + kCount}));
      must(write_all(engine, flat, weights));
      const Parameter parameter{flat, must(engine.add_gradient(flat, kCount)),
                                must(engine.add_state(flat, kCount)), offset};
      std::vector<float> master(kCount), v_max(kCount);
      std::vector<uint16_t> codes(kCount);
      std::vector<optim::Scales> scales(kCount / optim::kGroupElements + 1);
      for (int step = 1; step <= kSteps; ++step) {
        const ByteVector gradient = random_values(dtype, kCount, 10 + step);
        route->accumulate(engine, parameter.gradient, gradient);
        route->accumulate(engine, parameter.gradient, ByteVector(gradient.size()));
        must(engine.step({&parameter, 1}, options));
        must(engine.clear(parameter.gradient));
        optim::reference::compact_update(
            optim::AdamCoefficients::make(options, step, 1),
            {kCount, dtype, dtype, &weights[offset * size_of(dtype)], master.data(),
             gradient.data(), codes.data(), scales.data(), options.amsgrad ? v_max.data() : nullptr,
             optim::noise_of(0, step, 0)});
      }
      EXPECT_TRUE(route->read(engine, flat) == weights) << to_string(dtype) << " from " << offset;
      EXPECT_GT(engine.stats().disk_read_bytes, 0);
    }
  }
}

TEST_P(TrainingTest, PlacementNeverChangesTheAnswer) {
  for (const auto& [format, in_fp32] : {std::pair(StateFormat::kExact, false),
                                        {StateFormat::kExact, true},
                                        {StateFormat::kCompact, true}}) {
    Recipe recipe{.micro_batches = 3, .max_norm = 1};
    Config roomy = config_in(dir, Bytes::mib(32));
    roomy.state = format;
    roomy.accumulate_in_fp32 = in_fp32;
    Engine in_memory = must(Engine::create(roomy));
    Route on_host(false);
    const std::vector<ByteVector> expected = train(on_host, in_memory, recipe);
    EXPECT_EQ(in_memory.stats().disk_written_bytes, 0);

    for (int seed = 0; seed < 6; ++seed) {
      SCOPED_TRACE(::testing::Message() << "seed " << seed);
      Config tight = roomy;
      tight.chunk_size = Bytes::kib(4 << seed % 3);
      tight.host_budget = Bytes::kib(160 + (56 << seed % 3) + seed / 3 * 300);
      tight.device_budget = Bytes::kib(160 + 70 * seed);
      tight.threads = 1 + seed;
      tight.io_backend = seed % 2 == 0 ? IoBackend::kAuto : IoBackend::kThreads;
      tight.thresholds.prefetch_depth = Bytes::kib(uint64_t{40} * seed);
      recipe.look_at_gradients = seed % 2 == 1;
      const auto faults = std::make_shared<Faults>();
      faults->seed = seed;
      Engine spilling = seed < 4 ? open(tight) : route->ready(faulty_engine(tight, faults));
      EXPECT_TRUE(train(*route, spilling, recipe) == expected);
      EXPECT_GT(spilling.stats().disk_read_bytes, 0);
      EXPECT_LE(spilling.stats().host.peak_bytes, tight.host_budget->count());
      EXPECT_LE(spilling.stats().device.peak_bytes, tight.device_budget->count());
    }
  }
}

TEST_P(TrainingTest, ClippingIsGlobalAndShowsInTheGradientsBeforeAndAfterTheStep) {
  const std::array parameters = {add(DType::kFloat32, {0}), add(DType::kBFloat16, {0, 0})};
  accumulate(parameters[0], DType::kFloat32, {3});
  accumulate(parameters[1], DType::kBFloat16, {0, -4});
  EXPECT_EQ(must(engine.clip_grad_norm(parameters, 10)).norm, 5);
  EXPECT_EQ(must(engine.clip_grad_norm(parameters, 2.5)).norm, 5);
  EXPECT_THAT(values_of(parameters[0].gradient, DType::kFloat32),
              ElementsAre(FloatNear(1.5, 1e-6)));
  must(engine.step(parameters, {}));
  EXPECT_THAT(values_of(parameters[1].gradient, DType::kBFloat16), ElementsAre(0, -2));
  EXPECT_NEAR(must(engine.clip_grad_norm(parameters, 10)).norm, 2.5, 1e-6);
}

TEST_P(TrainingTest, AGradientWrittenByHandIsMeasuredAgain) {
  const Parameter parameter = add(DType::kFloat32, {0, 0});
  accumulate(parameter, DType::kFloat32, {3, 4});
  route->poke(engine, parameter.gradient, 0, encode(DType::kFloat32, {0}));
  EXPECT_EQ(must(engine.clip_grad_norm({&parameter, 1}, 10)).norm, 4);
}

TEST_P(TrainingTest, ANonFiniteGradientSkipsTheWholeStepAndItsCount) {
  const std::array parameters = {add(DType::kFloat32, {1}), add(DType::kFloat16, {1})};
  for (const float bad : {NAN, INFINITY}) {
    accumulate(parameters[0], DType::kFloat32, {100});
    accumulate(parameters[1], DType::kFloat16, {bad});
    if (std::isinf(bad)) must(engine.clip_grad_norm(parameters, 1));
    EXPECT_FALSE(must(engine.step(parameters, kSignStep)));
    for (const Parameter& parameter : parameters) must(engine.clear(parameter.gradient));
  }
  accumulate(parameters[0], DType::kFloat32, {-2});
  EXPECT_TRUE(must(engine.step(parameters, kSignStep)));
  EXPECT_THAT(values_of(parameters[0].weights, DType::kFloat32), Each(FloatNear(1.25, 1e-6)));
  EXPECT_THAT(values_of(parameters[1].weights, DType::kFloat16), Each(1));
  EXPECT_EQ(engine.stats().skipped_steps, 2);
  EXPECT_EQ(engine.stats().steps, 1);
}

TEST_P(TrainingTest, AccumulatingInFp32KeepsWhatBf16WouldRoundAway) {
  for (const bool in_fp32 : {false, true}) {
    config.accumulate_in_fp32 = in_fp32;
    engine = open(config);
    const Parameter parameter = add(DType::kBFloat16, {0});
    accumulate(parameter, DType::kBFloat16, {256});
    for (int i = 0; i < 8; ++i) {
      accumulate(parameter, DType::kBFloat16, {0.5});
      values_of(parameter.gradient, DType::kBFloat16);  // looking must not round the sum
    }
    EXPECT_THAT(values_of(parameter.gradient, DType::kBFloat16), Each(in_fp32 ? 260 : 256));
  }
}

TEST_P(TrainingTest, AZeroGradientUpdatesAndAClearedOneDoesNot) {
  const std::array parameters = {add(DType::kFloat32, {1}), add(DType::kFloat32, {1})};
  must(engine.zero(parameters[0].gradient));
  must(engine.clear(parameters[1].gradient));
  must(engine.step(parameters, {.lr = 1, .weight_decay = 0.5}));
  EXPECT_THAT(values_of(parameters[0].weights, DType::kFloat32), Each(0.5));
  EXPECT_THAT(values_of(parameters[1].weights, DType::kFloat32), Each(1));
}

TEST_P(TrainingTest, WritingAWeightForgetsTheMasterOfJustThatElement) {
  // Each step moves the master by 0.4 of the gap between bf16 values just below 1.
  AdamOptions options = kSignStep;
  options.lr = 0.4 / 256;
  for (const int variant : {0, 1, 2, 3}) {
    const bool through_lease = variant % 2 == 1;
    config.state = variant < 2 ? StateFormat::kExact : StateFormat::kCompact;
    engine = open(config);
    const Parameter parameter = add(DType::kBFloat16, {1, 1});
    accumulate(parameter, DType::kBFloat16, {1, 1});
    must(engine.step({&parameter, 1}, options));
    ASSERT_THAT(values_of(parameter.weights, DType::kBFloat16), Each(1));
    if (through_lease) {
      route->poke(engine, parameter.weights, 2, encode(DType::kBFloat16, {0}));
    } else {
      must(write_all(engine, parameter.weights, encode(DType::kBFloat16, {1, 0})));
    }
    must(engine.step({&parameter, 1}, options));
    EXPECT_THAT(values_of(parameter.weights, DType::kBFloat16),
                ElementsAre(1 - 1.0F / 256, FloatNear(-0.4F / 256, 1e-5F)));
  }
}

TEST_P(TrainingTest, AWeightThatIsWrittenBackBeforeTheNextStepKeepsItsMaster) {
  AdamOptions options = kSignStep;
  options.lr = 0.4 / 256;
  const Parameter parameter = add(DType::kBFloat16, {1, 1});
  accumulate(parameter, DType::kBFloat16, {1, 1});
  must(engine.step({&parameter, 1}, options));
  route->poke(engine, parameter.weights, 0, encode(DType::kBFloat16, {5, 5}));
  must(write_all(engine, parameter.weights, encode(DType::kBFloat16, {1, 1})));
  must(engine.step({&parameter, 1}, options));
  EXPECT_THAT(values_of(parameter.weights, DType::kBFloat16), Each(1 - 1.0F / 256));
}

TEST_P(TrainingTest, ParametersMayShareAFlatTensorAndEvenOverlap) {
  const TensorId flat = must(engine.add({"flat", DType::kBFloat16, 9000}));
  std::vector<Parameter> parameters;
  for (const uint64_t offset : {1, 3001, 5000}) {
    parameters.push_back(
        {flat, must(engine.add_gradient(flat, 3000)), must(engine.add_state(flat, 3000)), offset});
    accumulate(parameters.back(), DType::kBFloat16, std::vector<float>(3000, -1));
  }
  must(engine.step(parameters, kSignStep));
  const std::vector<float> values = values_of(flat, DType::kBFloat16);
  for (size_t i = 0; i < values.size(); ++i) {
    const int updates = (i >= 1 && i < 6001 ? 1 : 0) + (i >= 5000 && i < 8000 ? 1 : 0);
    ASSERT_EQ(values[i], 0.25 * updates) << i;
  }
}

TEST_P(TrainingTest, AnUpdateFinishesWhileLeasesHoldAllThatTheyMay) {
  const Lease hog = must(engine.lease(add_random(engine, 200 << 10, 1)));
  const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat16, 300'000}, true));
  accumulate(parameter, DType::kFloat16, std::vector<float>(300'000, 1));
  AdamOptions options = kSignStep;
  options.amsgrad = true;
  must(engine.step({&parameter, 1}, options));
  EXPECT_THAT(must(read_all<uint16_t>(engine, parameter.weights, 300'000)),
              Each(float_to_fp16(-0.25F)));
}

TEST_P(TrainingTest, MistakesAreNamedAndChangeNothing) {
  const Parameter parameter = add(DType::kFloat32, {1});
  EXPECT_THAT(error_of(engine.add_parameter({"ids", DType::kByte, 8})),
              HasSubstr("ids is a parameter of dtype byte"));
  EXPECT_THAT(error_of(engine.accumulate(parameter.gradient, {})),
              HasSubstr("w.grad takes 4 bytes"));
  EXPECT_THAT(error_of(engine.clear(parameter.weights)), HasSubstr("w is not a gradient"));
  accumulate(parameter, DType::kFloat32, {1});
  EXPECT_THAT(error_of(engine.step({&parameter, 1}, {.beta2 = 1})), HasSubstr("beta2 is 1"));
  EXPECT_THAT(error_of(engine.clip_grad_norm({&parameter, 1}, -1)), HasSubstr("max_norm is -1"));
  {
    const Lease lease = route->lease(engine, parameter.weights);
    EXPECT_THAT(error_of(engine.step({&parameter, 1}, {})), HasSubstr("w is leased"));
  }
  must(engine.step({&parameter, 1}, kSignStep));
  EXPECT_THAT(values_of(parameter.weights, DType::kFloat32), Each(FloatNear(0.75, 1e-6)));
}

TEST_P(TrainingTest, TheDiskForGradientsIsReservedBeforeTheFirstOneExists) {
  must(engine.add_parameter({"w", DType::kBFloat16, 1 << 20}));
  must(engine.reserve());
  EXPECT_EQ(engine.stats().disk.used_bytes, (14 << 20) + config.host_budget->count())
      << "14 bytes a parameter, and a copy of as many weights as one lease can write";
}

// Bytes for each parameter in a step of 48 layers of bf16, read and written together.
double disk_traffic(Route& route, Engine engine) {
  constexpr size_t kLayers = 48;
  constexpr size_t kElements = 32 << 10;
  std::vector<Parameter> parameters(kLayers);
  for (Parameter& parameter : parameters) {
    parameter = must(engine.add_parameter({"w", DType::kBFloat16, kElements}));
    must(write_all(engine, parameter.weights, std::vector<uint16_t>(kElements)));
  }
  const ByteVector gradient = random_values(DType::kBFloat16, kElements, 0);
  const auto steps = [&](int count) {
    for (int step = 0; step < count; ++step) {
      for (const Parameter& parameter : parameters) (void)route.lease(engine, parameter.weights);
      for (size_t i = kLayers; i-- > 0;) {
        (void)route.lease(engine, parameters[i].weights);
        route.accumulate(engine, parameters[i].gradient, gradient);
      }
      must(engine.step(parameters, {}));
      for (const Parameter& parameter : parameters) must(engine.clear(parameter.gradient));
    }
    must(engine.synchronize());
    return engine.stats().disk_read_bytes + engine.stats().disk_written_bytes;
  };
  const uint64_t before = steps(2);
  return static_cast<double>(steps(4) - before) / (4 * kLayers * kElements);
}

TEST_P(TrainingTest, DiskTrafficStaysAtItsFloorWhenGradientsFitInMemory) {
  // The reference workload's proportions: the budget is 2.66 bytes for each parameter.
  config.host_budget = Bytes::mib(4);
  for (const int length : {8, 4, 1}) {
    config.log_length = length;
    EXPECT_LE(disk_traffic(*route, open(config)), 27) << length;
  }
  config.state = StateFormat::kCompact;
  EXPECT_LE(disk_traffic(*route, open(config)), 13.5);
}

TEST_P(TrainingTest, EachSpareByteOfBudgetSavesAReadAndAWriteUntilThereAreNone) {
  config.log_length = 1;
  for (const int bytes_per_parameter : {6, 8, 10, 12}) {
    config.host_budget = Bytes::kib(uint64_t{1536} * bytes_per_parameter);
    // Weights, gradients and state are 14 bytes. Whatever the timing, the watermarks keep 5% of the
    // budget free, and reading weights and state ahead takes at most an eighth each.
    EXPECT_LE(disk_traffic(*route, open(config)), 2 * (14 - 0.7 * bytes_per_parameter))
        << bytes_per_parameter;
  }
  config.host_budget = Bytes::mib(23);
  EXPECT_EQ(disk_traffic(*route, open(config)), 0);
}

}  // namespace
}  // namespace spillway::testing
