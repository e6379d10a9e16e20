// Optimizer state goes to the caller's memory and back.

#include "tests/engine/checkpoint/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

class StateAccessTest : public CheckpointTest {
 protected:
  using Arrays = std::vector<std::vector<std::byte>>;

  static Arrays arrays_of(SmallRun& run, StateId state) {
    const bool compact = must(run.engine.summarize(state)).format == StateFormat::kCompact;
    Arrays arrays(2);
    arrays[0].resize(kElements * (compact ? 2 : 4));
    arrays[1].resize(compact ? (kElements + 31) / 32 * 8 : kElements * 4);
    for (size_t i = 0; i < arrays.size(); ++i) {
      const std::span whole(arrays[i]);
      must(run.engine.read_state(state, i, whole.first(100)));
      must(run.engine.read_state(state, i, whole.subspan(100), 100));
    }
    return arrays;
  }

  static absl::Status write(SmallRun& run, StateId state, const StateSummary& summary,
                            const Arrays& arrays) {
    const std::vector<std::span<const std::byte>> spans(arrays.begin(), arrays.end());
    return run.engine.write_state(state, summary, spans);
  }

  static void copy(SmallRun& from, SmallRun& to) {
    const std::vector<float> masters = from.masters();
    for (size_t p = 0; p < from.parameters.size(); ++p) {
      const Parameter& source = from.parameters[p];
      const Parameter& target = to.parameters[p];
      const size_t bytes = kElements * size_of(SmallRun::kDTypes[p]);
      must(
          write_all(to.engine, target.weights, must(read_all(from.engine, source.weights, bytes))));
      must(to.engine.write_masters(target.weights,
                                   std::span(masters).subspan(p * kElements, kElements)));
      must(write(to, target.state, must(from.engine.summarize(source.state)),
                 arrays_of(from, source.state)));
    }
    to.step = from.step;
  }
};

TEST_F(StateAccessTest, ACopiedRunGoesOnBitIdentically) {
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    SmallRun original(config_of(format), kElements);
    SmallRun copied(config_of(format, Bytes::mib(4)), kElements);
    original.train(3);
    copy(original, copied);
    original.train(2);
    copied.train(2);
    EXPECT_TRUE(copied.masters() == original.masters());
  }
}

TEST_F(StateAccessTest, AnotherFormatIsConvertedAsByACheckpoint) {
  SmallRun original(config_of(StateFormat::kCompact), kElements);
  SmallRun copied(config, kElements);
  SmallRun loaded(config, kElements);
  original.train(3);
  copy(original, copied);
  must(original.save(path));
  must(loaded.load(path));
  copied.train(2);
  loaded.train(2);
  EXPECT_TRUE(copied.masters() == loaded.masters());
}

TEST_F(StateAccessTest, MastersOfOtherWeightsChangeNoWeight) {
  SmallRun run(config, kElements);
  const std::vector<float> before = run.masters();
  for (const Parameter& parameter : run.parameters) {
    must(run.engine.write_masters(parameter.weights, std::vector(kElements, 7.001F)));
  }
  EXPECT_TRUE(run.masters() == before);
}

TEST_F(StateAccessTest, AWeightThatNoStepHasReachedIsItsOwnLastMaster) {
  for (const DType dtype : SmallRun::kDTypes) {
    Engine engine = must(Engine::create(config));
    const Parameter parameter = must(engine.add_parameter({"weights", dtype, 1}));
    ByteVector value(size_of(dtype));
    optim::store_element(dtype, value.data(), 0, 1.5F);
    must(write_all(engine, parameter.weights, value));
    const std::function<absl::Status()> step = [&] {
      SPILLWAY_RETURN_IF_ERROR(
          engine.accumulate(parameter.gradient, std::as_bytes(std::span(value))));
      return engine.step({&parameter, 1}, {}).status();
    };
    must(engine.plan({&step, 1}));
    float master = 0;
    must(engine.read_last_masters(parameter.weights, {&master, 1}));
    EXPECT_EQ(master, 1.5F) << to_string(dtype);
  }
}

TEST_F(StateAccessTest, APartIsWrittenAndTheRestStays) {
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    SmallRun run(config_of(format), kElements);
    run.train(1);
    const StateId state = run.parameters[0].state;
    std::vector<float> expected(kElements), found(kElements);
    must(run.engine.read_moments(state, 0, expected));
    const std::vector<float> zeros(64);
    const std::array arrays = {std::as_bytes(std::span(zeros)), std::as_bytes(std::span(zeros))};
    EXPECT_TRUE(absl::IsOutOfRange(run.engine.write_state(state, {.steps = 1}, arrays, 33)));
    must(run.engine.write_state(state, {.steps = 1}, arrays, 32));
    std::ranges::copy(zeros, &expected[32]);
    must(run.engine.read_moments(state, 0, found));
    EXPECT_TRUE(found == expected);
    EXPECT_NE(found[96], 0);
  }
}

TEST_F(StateAccessTest, WrongSizesAreRefusedAndChangeNothing) {
  SmallRun run(config, kElements);
  run.train(1);
  const StateId state = run.parameters[0].state;
  Arrays arrays = arrays_of(run, state);
  EXPECT_TRUE(absl::IsOutOfRange(run.engine.read_state(state, 0, arrays[0], 1)));
  EXPECT_TRUE(absl::IsOutOfRange(run.engine.read_state(state, 2, arrays[0])));
  arrays[1].pop_back();
  EXPECT_THAT(error_of(write(run, state, {.steps = 9}, arrays)),
              ::testing::HasSubstr("arrays of 80044, 80044 bytes"));
  EXPECT_EQ(must(run.engine.summarize(state)).steps, 1);
}

}  // namespace
}  // namespace spillway::testing
