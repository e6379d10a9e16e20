// Engines on a drive that can be made to misbehave, and plain vectors in and out of them.
#pragma once

#include <random>
#include <vector>

#include "core/status.h"
#include "engine/components.h"
#include "spillway/engine.h"
#include "tests/support/budgets.h"
#include "tests/support/eventually.h"
#include "tests/support/faulty_queue.h"
#include "tests/support/status.h"

namespace spillway::testing {

inline tier::Seams seams_with(const std::shared_ptr<Faults>& faults) {
  return {[faults](std::unique_ptr<io::Queue> queue) {
    return make_faulty_queue(std::move(queue), faults);
  }};
}

inline Engine faulty_engine(const Settings& settings, const std::shared_ptr<Faults>& faults) {
  return Engine(must(engine::Components::create(settings, seams_with(faults))));
}

inline Engine faulty_engine(const Config& config, const std::shared_ptr<Faults>& faults,
                            const std::shared_ptr<Collectives>& collectives = {}) {
  if (!collectives) return faulty_engine(must(Settings::resolve(config)), faults);
  return Engine(must(engine::Components::create(config, collectives, seams_with(faults))));
}

using ByteVector = std::vector<uint8_t>;

inline ByteVector random_bytes(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  ByteVector bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return bytes;
}

template <typename T>
absl::Status write_all(Store& store, TensorId id, const std::vector<T>& values) {
  return store.write(id, std::as_bytes(std::span(values)));
}

template <typename T = uint8_t>
absl::StatusOr<std::vector<T>> read_all(Store& store, TensorId id, size_t count) {
  std::vector<T> values(count);
  SPILLWAY_RETURN_IF_ERROR(store.read(id, std::as_writable_bytes(std::span(values))));
  return values;
}

// Its bytes are random_bytes(bytes, seed), and its name is "t<seed>".
inline TensorId add_random(Store& store, size_t bytes, uint64_t seed,
                           Role role = Role::kParameter) {
  const TensorId id = must(store.add({"t" + std::to_string(seed), DType::kByte, bytes, role}));
  must(write_all(store, id, random_bytes(bytes, seed)));
  return id;
}

inline std::vector<TensorId> add_several(Store& store, size_t count, size_t bytes) {
  std::vector<TensorId> ids;
  ids.reserve(count);
  for (size_t i = 0; i < count; ++i) ids.push_back(add_random(store, bytes, i));
  return ids;
}

inline ByteVector copy_of(const Lease& lease, size_t range = 0) {
  const auto bytes = lease.as<const uint8_t>(range);
  return {bytes.begin(), bytes.end()};
}

}  // namespace spillway::testing
