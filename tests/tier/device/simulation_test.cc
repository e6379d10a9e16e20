// The seeded simulation, with about half of its leases and gradients on the device.

#include "tests/engine/simulation.h"

#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

// It comes first among the bases, so that the engine ends before the memory that it was lent.
struct WithWorkbench {
  Workbench bench;
};

class DeviceSimulation final : WithWorkbench, public Simulation {
 public:
  DeviceSimulation(uint64_t seed, const ScratchDir& dir) : Simulation(seed, dir) {
    must(engine().use_device(back_end::device_index()));
  }

 private:
  DeviceStream any_stream() { return below(2) ? bench.stream() : bench.other_stream(); }

  absl::Status write_in_lease(const Range& range, const ByteVector& values) override {
    if (below(2) == 0) return Simulation::write_in_lease(range, values);
    const DeviceStream stream = any_stream();
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine().lease({&range, 1}, stream));
    bench.write(stream, lease.bytes(), values);
    return absl::OkStatus();
  }

  absl::StatusOr<ByteVector> read_in_lease(const Range& range) override {
    if (below(2) == 0) return Simulation::read_in_lease(range);
    const DeviceStream stream = any_stream();
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine().lease({&range, 1}, stream));
    return bench.finished(bench.read(stream, lease.bytes()));
  }

  absl::Status hand_in(TensorId gradient, const ByteVector& values, uint64_t first) override {
    if (below(3) == 0) return Simulation::hand_in(gradient, values, first);
    const DeviceStream stream = any_stream();
    const std::span<std::byte> made = bench.allocate(values.size());
    bench.write(stream, made, values);
    const auto owner = below(2) ? std::make_shared<int>() : nullptr;
    return engine().accumulate(gradient, made, first, stream, owner);
  }

  absl::Status replace(TensorId gradient, const ByteVector& sum) override {
    const DeviceStream stream = any_stream();
    const std::span<std::byte> made = bench.allocate(sum.size());
    bench.write(stream, made, sum);
    return engine().replace(gradient, made, stream, std::make_shared<int>());
  }
};

TEST(RandomRuns, NoSeedGivesAWrongByteOnADevice) {
  simulate_seeds(
      2, [](uint64_t seed, const ScratchDir& dir) { return DeviceSimulation(seed, dir).run(30); });
}

}  // namespace
}  // namespace spillway::testing
