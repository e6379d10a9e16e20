// A run for the tests of the command, with a stall planted in it.
//
//   planted_run FOLDER unannounced|no_prefetch|none

#include <spillway/engine.h>

#include <iostream>
#include <thread>

#include "core/status.h"

namespace spillway {
namespace {

// A page that took it for markup would show that.
constexpr const char* kTableName =
    "</script><img src=x onerror=\"document.title='run'\">\x1b[2J\xff table";

absl::Status run(const std::filesystem::path& folder, const std::string& stall) {
  Config config{.host_budget = Bytes::mib(stall == "none" ? 256 : 24),
                .spill_dirs = {folder},
                .chunk_size = Bytes::kib(64)};
  if (stall == "no_prefetch") config.thresholds.prefetch_depth = Bytes(0);
  SPILLWAY_ASSIGN_OR_RETURN(Engine engine, Engine::create(config));
  const std::vector<uint16_t> values(24 << 10, 0x3c00);
  std::vector<Parameter> layers(8);
  for (size_t i = 0; i < layers.size(); ++i) {
    SPILLWAY_ASSIGN_OR_RETURN(layers[i], engine.add_parameter({"layer" + std::to_string(i),
                                                               DType::kBFloat16, values.size()}));
  }
  std::vector<std::byte> rows(Bytes::mib(64).count(), std::byte{1});
  SPILLWAY_ASSIGN_OR_RETURN(const TensorId table,
                            engine.add({kTableName, DType::kByte, rows.size()}));
  SPILLWAY_RETURN_IF_ERROR(engine.write(table, rows));

  for (int step = 0; step < 6; ++step) {
    for (const Parameter& layer : layers) {
      SPILLWAY_RETURN_IF_ERROR(engine.clear(layer.gradient));
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine.lease(layer.weights));
      SPILLWAY_RETURN_IF_ERROR(engine.accumulate(layer.gradient, std::as_bytes(std::span(values))));
    }
    // Nothing announces this read, and the budget cannot hold the table.
    SPILLWAY_RETURN_IF_ERROR(engine.read(table, rows));
    SPILLWAY_RETURN_IF_ERROR(engine.step(layers, {}).status());
  }
  return engine.synchronize();
}

}  // namespace
}  // namespace spillway

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 3 ? spillway::run(argv[1], argv[2]) : absl::InvalidArgumentError("two arguments");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
