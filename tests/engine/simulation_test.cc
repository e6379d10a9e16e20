#include "tests/engine/simulation.h"

#include "tests/support/thread_ranks.h"

namespace spillway::testing {
namespace {

constexpr int kOperations = 30;

TEST(RandomRuns, NoSeedGivesAWrongByteAnOverrunOrAHang) {
  simulate_seeds(1, [](uint64_t seed, const ScratchDir& dir) {
    return Simulation(seed, dir).run(kOperations);
  });
}

TEST(RandomRuns, NorDoesOneOnSeveralRanks) {
  simulate_seeds(2, [](uint64_t seed, const ScratchDir& dir) {
    std::atomic<bool> finished = true;
    ThreadRanks(2 + static_cast<int>(seed % 3)).run([&](int /*rank*/, const auto& ranks) {
      if (!Simulation(seed, dir, ranks).run(kOperations)) finished = false;
    });
    return finished.load();
  });
}

}  // namespace
}  // namespace spillway::testing
