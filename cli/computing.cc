#include "cli/computing.h"

#include <atomic>
#include <barrier>
#include <vector>

#include "core/machine.h"
#include "core/status.h"
#include "core/stopwatch.h"
#include "core/threads.h"

namespace spillway::cli {
namespace {

// A round then takes about a millisecond, as a product of a layer does.
constexpr size_t kValues = 64 << 10;
constexpr int kSweeps = 32;

void compute_round(std::vector<float>& values) {
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (float& value : values) value = value * 0.5F + 1;
    // Keeps the compiler from dropping or joining the sweeps.
    asm volatile("" : : "r"(values.data()) : "memory");
  }
}

}  // namespace

absl::StatusOr<double> compute_beside(absl::FunctionRef<absl::Status()> work) {
  const int cpus = available_cpus();
  std::atomic<bool> stopping = false;
  std::atomic<uint64_t> rounds = 0;
  std::barrier round_end(cpus, [&]() noexcept { ++rounds; });
  const auto compute = [&] {
    for (std::vector<float> values(kValues); !stopping; round_end.arrive_and_wait()) {
      compute_round(values);
    }
    round_end.arrive_and_drop();
  };

  const Stopwatch timed;
  absl::Status status;
  std::vector<std::thread> threads;
  for (int i = 0; i < cpus; ++i) {
    absl::StatusOr<std::thread> thread = try_start_thread("spillway-pass", compute);
    status.Update(thread.status());
    if (thread.ok()) {
      threads.push_back(*std::move(thread));
    } else {
      round_end.arrive_and_drop();
    }
  }
  if (status.ok()) status = work();
  const double rate = static_cast<double>(rounds) / timed.seconds();
  stopping = true;
  for (std::thread& thread : threads) thread.join();
  SPILLWAY_RETURN_IF_ERROR(status);
  return rate;
}

}  // namespace spillway::cli
