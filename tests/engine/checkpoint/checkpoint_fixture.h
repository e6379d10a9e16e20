// A small run of training that can be saved, loaded and compared.
#pragma once

#include <fstream>
#include <sstream>

#include "optim/element.h"
#include "spillway/checkpoint.h"
#include "tests/engine/fixture.h"

namespace spillway::testing {

inline std::string file_text(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// A parameter of each dtype, and frozen weights. All values follow from the step's number.
struct SmallRun {
  static constexpr std::array kDTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

  SmallRun(Engine made, size_t count) : engine(std::move(made)), elements(count) {
    for (const DType dtype : kDTypes) {
      parameters.push_back(must(engine.add_parameter({to_string(dtype), dtype, elements})));
      must(write_all(engine, parameters.back().weights, values(dtype, 0)));
    }
    frozen = add_random(engine, elements, 1);
  }
  SmallRun(const Config& config, size_t count) : SmallRun(must(Engine::create(config)), count) {}

  ByteVector values(DType dtype, uint64_t seed) const {
    ByteVector bytes(elements * size_of(dtype));
    std::mt19937 random(seed);
    for (size_t i = 0; i < elements; ++i) {
      optim::store_element(dtype, bytes.data(), i, static_cast<float>(random() % 2001) / 1000 - 1);
    }
    return bytes;
  }

  // The gradients of the next step.
  void accumulate() {
    ++step;
    for (size_t p = 0; p < parameters.size(); ++p) {
      const ByteVector gradient = values(kDTypes[p], step);
      must(engine.clear(parameters[p].gradient));
      must(engine.accumulate(parameters[p].gradient, std::as_bytes(std::span(gradient))));
    }
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      accumulate();
      must(engine.step(parameters, options));
    }
  }

  std::vector<CheckpointPart> parts() {
    CheckpointPart model{"model", &engine, {{.name = "frozen", .tensor = frozen, .frozen = true}}};
    CheckpointPart optimizer{.name = "optimizer", .engine = &engine, .bytes = std::to_string(step)};
    for (size_t p = 0; p < parameters.size(); ++p) {
      model.tensors.push_back({"w" + std::to_string(p), parameters[p].weights});
      optimizer.states.push_back({"w" + std::to_string(p), parameters[p].state});
    }
    return {model, optimizer};
  }
  absl::Status save(const std::filesystem::path& path) { return save_checkpoint(path, parts()); }
  absl::Status load(const std::filesystem::path& path) {
    SPILLWAY_ASSIGN_OR_RETURN(const auto reader, CheckpointReader::open(path));
    SPILLWAY_ASSIGN_OR_RETURN(const std::string saved_step, reader.bytes("optimizer"));
    SPILLWAY_RETURN_IF_ERROR(reader.load(parts()));
    step = std::stoi(saved_step);
    return absl::OkStatus();
  }

  std::vector<float> masters() {
    std::vector<float> all(parameters.size() * elements);
    for (size_t p = 0; p < parameters.size(); ++p) {
      must(engine.read_masters(parameters[p].weights,
                               std::span(all).subspan(p * elements, elements)));
    }
    return all;
  }

  Engine engine;
  size_t elements;
  std::vector<Parameter> parameters;
  TensorId frozen = TensorId::kNone;
  AdamOptions options;
  int step = 0;
};

class CheckpointTest : public ::testing::Test {
 protected:
  // More than the budget, and no multiple of anything.
  static constexpr size_t kElements = 20'011;

  Config config_of(StateFormat state, Bytes budget = Bytes::kib(256)) const {
    Config made = config_in(dir, budget);
    made.state = state;
    return made;
  }

  const ScratchDir dir;
  const Config config = config_of(StateFormat::kExact);
  const std::filesystem::path folder = dir.path() / "run";
  const std::filesystem::path path = folder / "last";
};

}  // namespace spillway::testing
