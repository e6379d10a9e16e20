// A trainer without LibTorch, written against version 0.1. It works in the current folder.

#include <spillway/checkpoint.h>
#include <spillway/config_file.h>
#include <spillway/engine.h>
#include <spillway/safetensors.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <vector>

namespace {

using spillway::Access;
using spillway::Bytes;
using spillway::DType;
using spillway::Engine;
using spillway::Parameter;
using spillway::Tier;

constexpr uint64_t kElements = 100'000;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::cerr << "it is not so that " << what << '\n';
  std::exit(1);
}

void must(const absl::Status& status) { expect(status.ok(), status.ToString().c_str()); }

class Alone final : public spillway::Collectives {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  std::chrono::milliseconds timeout() const override { return std::chrono::seconds(9); }
  absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    std::ranges::copy(own, all.begin());
    return absl::OkStatus();
  }
  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> /*sent_bytes*/,
                          std::span<std::byte> received,
                          std::span<const uint64_t> /*received_bytes*/) override {
    return all_gather(sent, received);
  }
};

spillway::Config configure() {
  spillway::Config config{.host_budget = spillway::parse_bytes("256KiB").value(),
                          .disk_budget = Bytes::gib(1),
                          .spill_dirs = {"."},
                          .state = spillway::StateFormat::kExact,
                          .thresholds = {.host = {.low = 0.8, .high = 0.9}},
                          .io_backend = spillway::IoBackend::kAuto};
  must(spillway::set_setting(config, "queue_depth", "4"));
  std::ofstream("config.json") << to_json(config);
  return spillway::with_environment(spillway::load_config("config.json").value()).value();
}

void use_store() {
  spillway::Store store = spillway::Store::create(configure()).value();
  const spillway::TensorId table = store.add({.name = "table", .elements = kElements}).value();
  store.rename(table, "rows");
  must(store.reserve());
  expect(absl::IsResourceExhausted(store.check_fits(table)), "the table exceeds the budget");

  const std::vector<float> values(kElements, 3);
  must(store.write(table, std::as_bytes(std::span(values))));
  const spillway::Range row{table, Access::kRead, /*offset_elements=*/7, /*elements=*/9};
  store.prefetch(row, Tier::kHost);
  expect(store.lease({&row, 1}).value().as<const float>()[8] == 3, "a lease has the values");

  spillway::Thresholds thresholds = store.thresholds();
  thresholds.prefetch_depth = Bytes::kib(8);
  must(store.set_thresholds(thresholds));
  must(store.set_budgets({.host = Bytes::mib(4)}));
  must(store.set_lowest_tier(table, Tier::kHost));
  must(store.release_host_memory(Bytes::mib(1)));
  store.release_device_memory();
  expect(store.prefetch_depth() == Bytes::kib(8) && store.config().queue_depth == 4,
         "the settings hold");
  expect(store.stats().host.bytes_by_role[spillway::Role::kParameter] >= 4 * kElements &&
             to_string(store.memory_report()).find("rows") != std::string::npos,
         "the table is in host memory");
  expect(!store.lease(table, Access::kRead, spillway::DeviceStream{}).ok(), "it has no device");
  store.remove(table);
  expect(absl::IsNotFound(store.lease(table).status()), "the table is gone");
}

// With a constant gradient, each of Adam's steps is as long as its learning rate.
absl::Status train(Engine& engine, const Parameter& parameter) {
  const std::vector<float> gradient(kElements, 8);
  absl::Status status = engine.clear(parameter.gradient);
  status.Update(engine.accumulate(parameter.gradient, std::as_bytes(std::span(gradient))));
  status.Update(engine.end_backward());
  status.Update(engine.unscale_grad({&parameter, 1}, 8));
  const spillway::Clipping clipping = engine.clip_grad_norm({&parameter, 1}, 1e9).value();
  expect(std::abs(clipping.norm - std::sqrt(kElements)) < 0.01, "the norm is that of ones");
  const spillway::ParameterGroup group{{&parameter, 1}, {.lr = 0.25, .weight_decay = 0}};
  status.Update(validate(group.options));
  status.Update(engine.step({&group, 1}).status());
  return status;
}

float last_weight(Engine& engine, const Parameter& parameter) {
  float master = 0;
  must(engine.read_masters(parameter.weights, {&master, 1}, kElements - 1));
  return master;
}

void use_engine() {
  Engine engine = Engine::create(configure(), std::make_shared<Alone>()).value();
  expect(engine.all_gather("own").value().at(engine.rank()) == "own" && engine.ranks() == 1,
         "it is alone");
  const Parameter parameter = engine.add_parameter({"w", DType::kFloat32, kElements}).value();
  const std::function<absl::Status()> step = [&] { return train(engine, parameter); };
  const spillway::Plan plan = engine.plan({&step, 1}).value();
  expect(plan.fits && plan.disk_written_bytes > 0, to_string(plan).c_str());
  must(step());

  const spillway::CheckpointPart part{.name = "run",
                                      .engine = &engine,
                                      .tensors = {{.name = "w", .tensor = parameter.weights}},
                                      .states = {{"w", parameter.state}},
                                      .bytes = "epoch 1"};
  must(spillway::save_checkpoint("run/first", {&part, 1}));
  must(step());
  expect(std::abs(last_weight(engine, parameter) + 0.5) < 1e-5, "two steps were taken");
  must(spillway::keep_last_checkpoints("run", 1));
  must(spillway::load_checkpoint(spillway::newest_checkpoint("run").value(), {&part, 1}));
  expect(std::abs(last_weight(engine, parameter) + 0.25) < 1e-5 &&
             engine.summarize(parameter.state).value().steps == 1,
         "the first step is back");
  float m = 0;
  must(engine.read_state(parameter.state, 0, std::as_writable_bytes(std::span(&m, 1))));
  expect(std::abs(m - 0.1) < 1e-6, "m is a tenth of the gradient");

  const auto reader = spillway::CheckpointReader::open("run/first").value();
  must(reader.verify());
  expect(reader.parts().at(0) == "run" && reader.states("run").at(0) == "w" &&
             reader.ranks() == 1 && reader.bytes("run").value() == "epoch 1",
         "the checkpoint has its part");
  must(engine.synchronize());
  expect(engine.stats().disk_read_bytes > 0 && engine.stats().steps == 2, "it has spilled");
  engine.leave();
}

void use_weights_files() {
  const float saved = 1.5;
  const spillway::ExportedTensor tensor{"x", "F32", {1}, [&](uint64_t, std::span<std::byte> out) {
                                          std::memcpy(out.data(), &saved, out.size());
                                          return absl::OkStatus();
                                        }};
  must(spillway::save_safetensors("weights", {&tensor, 1}, Bytes::mib(1)));
  const auto reader = spillway::SafetensorsReader::open("weights").value();
  uint16_t bits = 0;
  must(reader.read(*reader.find("x"), DType::kBFloat16, 0,
                   std::as_writable_bytes(std::span(&bits, 1))));
  expect(bits == 0x3fc0 && reader.tensors().size() == 1, "1.5 comes back as bf16");
}

}  // namespace

int main() {
  use_store();
  use_engine();
  use_weights_files();
}
