// One allocation fails, on any thread. The run then ends with a message, or gives the right bits.

#include <csignal>

#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/io/sandbox.h"

namespace {

// Until one fails. Below zero, none does.
std::atomic<int64_t> allocations_left = -1;

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  void* const block = allocations_left-- == 0 ? nullptr : std::malloc(std::max<size_t>(bytes, 1));
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace spillway::testing {
namespace {

using AllocationTest = CheckpointTest;

void until_it_works(const auto& call) {
  try {
    call();
  } catch (const std::bad_alloc&) {
    call();
  }
}

// Returns the masters, and the number of allocations on the way.
std::pair<std::vector<float>, int64_t> train(const Config& config, int64_t failing) {
  SmallRun run(config, 20'011);
  run.train(1);
  allocations_left = failing;
  for (int step = 0; step < 2; ++step) {
    for (size_t p = 0; p < run.parameters.size(); ++p) {
      const Parameter& parameter = run.parameters[p];
      until_it_works([&] { must(run.engine.lease(parameter.weights, Access::kWrite).status()); });
      until_it_works([&] {
        const ByteVector gradient = run.values(SmallRun::kDTypes[p], step);
        must(run.engine.clear(parameter.gradient));
        must(run.engine.accumulate(parameter.gradient, std::as_bytes(std::span(gradient))));
      });
    }
    until_it_works([&] { must(run.engine.step(run.parameters, {})); });
  }
  until_it_works([&] { must(run.engine.synchronize()); });
  const int64_t made = failing - allocations_left.exchange(-1);
  return {run.masters(), made};
}

TEST_F(AllocationTest, AFailureNeverGivesAWrongWeightOrAHang) {
  const auto [expected, allocations] = train(config, -1);
  const std::filesystem::path errors = dir.path() / "stderr";
  int finished = 0;
  int stopped = 0;
  const auto density = static_cast<int64_t>(number_from_environment("SPILLWAY_SEEDS", 24));
  for (int64_t failing = 0; failing < allocations; failing += 1 + failing / density) {
    const pid_t child = fork();
    if (child == 0) {
      set_limit(RLIMIT_CORE, 0);
      need(std::freopen(errors.c_str(), "w", stderr) != nullptr, "redirect stderr");
      std::setvbuf(stderr, nullptr, _IONBF, 0);
      alarm(60);
      _exit(train(config, failing).first == expected ? 0 : 1);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT) {
      EXPECT_THAT(file_text(errors), ::testing::ContainsRegex("run out of memory|bad_alloc"));
      ++stopped;
    } else {
      EXPECT_EQ(status, 0) << "allocation " << failing;
      ++finished;
    }
  }
  EXPECT_GT(finished, 0);
  EXPECT_GT(stopped, 0);
}

}  // namespace
}  // namespace spillway::testing
