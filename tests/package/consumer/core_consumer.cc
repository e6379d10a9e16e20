// Calls each entry point of spillway::spillway, so that all of its libraries have to link.

#include <spillway/engine.h>
#include <spillway/safetensors.h>
#include <spillway/store.h>

#include <iostream>

int main() {
  spillway::Config config;
  config.host_budget = spillway::Bytes::mib(16);
  config.spill_dirs = {"."};

  const absl::Status store = spillway::Store::create(config).status();
  const absl::Status engine = spillway::Engine::create(config).status();
  const absl::Status absent = spillway::SafetensorsReader::open("absent.safetensors").status();
  std::cout << "store: " << store << "\nengine: " << engine << "\nabsent file: " << absent << '\n';
  return store.ok() && engine.ok() && !absent.ok() ? 0 : 1;
}
