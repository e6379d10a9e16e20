// Trains through spillway::spillway, and calls into each of its libraries, so that all have to
// link.

#include <spillway/config_file.h>
#include <spillway/engine.h>
#include <spillway/safetensors.h>

#include <cmath>
#include <iostream>
#include <vector>

int main() {
  spillway::Config config{.spill_dirs = {"."}};
  config.host_budget = spillway::parse_bytes("256KiB").value();
  spillway::Engine engine = spillway::Engine::create(config).value();
  const spillway::Parameter parameter = engine.add_parameter({.elements = 100'000}).value();

  // Adam's first step is as long as its learning rate.
  std::vector<float> values(100'000, 1);
  absl::Status status = engine.accumulate(parameter.gradient, std::as_bytes(std::span(values)));
  status.Update(engine.step({&parameter, 1}, {.lr = 0.25}).status());
  status.Update(engine.read(parameter.weights, std::as_writable_bytes(std::span(values))));
  std::cout << status << ", last weight: " << values.back() << '\n';

  const bool trained = status.ok() && std::abs(values.back() + 0.25) < 1e-6;
  const bool spilled = engine.stats().disk_read_bytes > 0;
  return trained && spilled && !spillway::SafetensorsReader::open("absent").ok() ? 0 : 1;
}
