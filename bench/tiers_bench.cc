// The tiers through the public store, with checksums on. It spills to $TMPDIR, or to /var/tmp.
//
// For the disk, bytes_per_second counts the bytes that the drive read plus those that it wrote.
#include <benchmark/benchmark.h>
#include <spillway/checkpoint.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

#include "bench/must.h"
#include "examples/common/process.h"
#include "io/spill_file.h"

namespace spillway::bench {
namespace {

constexpr Bytes kBudget = Bytes::mib(768);
constexpr Bytes kSpilledTensor = Bytes::mib(8);
constexpr size_t kSpilledTensors = 384;

// The bytes are random, because some drives and file systems compress.
std::vector<TensorId> add_tensors(Store& store, size_t count, Bytes size) {
  std::vector<uint64_t> values(size.count() / sizeof(uint64_t));
  std::ranges::generate(values, std::mt19937_64());
  std::vector<TensorId> ids(count);
  for (TensorId& id : ids) id = must(store.add({"tensor", DType::kByte, size.count()}));
  for (const TensorId id : ids) must(store.write(id, std::as_bytes(std::span(values))));
  return ids;
}

void lease_each(Store& store, std::span<const TensorId> ids, Access access) {
  for (const TensorId id : ids) benchmark::DoNotOptimize(must(store.lease(id, access)).bytes());
}

uint64_t disk_bytes(const Store& store) {
  const Stats stats = store.stats();
  return stats.disk_read_bytes + stats.disk_written_bytes;
}

// What a lease costs when its tensor is in memory. items_per_second counts leases.
void host_lease(benchmark::State& state) {
  Store store = must(Store::create({.host_budget = kBudget}));
  const auto ids = add_tensors(store, 16, Bytes::kib(state.range(0)));
  for ([[maybe_unused]] auto iteration : state) lease_each(store, ids, Access::kRead);
  state.SetItemsProcessed(state.iterations() * std::ssize(ids));
}
BENCHMARK(host_lease)->ArgName("tensor_kib")->Arg(4)->Arg(8 << 10);

// Copying into tensors that are in memory, as gradients are.
void host_write(benchmark::State& state) {
  Store store = must(Store::create({.host_budget = kBudget}));
  const auto ids = add_tensors(store, 24, kSpilledTensor);
  const std::vector<std::byte> values(kSpilledTensor.count(), std::byte{1});
  for ([[maybe_unused]] auto iteration : state) {
    for (const TensorId id : ids) must(store.write(id, values));
  }
  state.SetBytesProcessed(state.iterations() * std::ssize(ids) * std::ssize(values));
}
BENCHMARK(host_write)->Unit(benchmark::kMillisecond);

// Leases, in a cycle, four times as much as the budget holds.
void disk(benchmark::State& state, Access access) {
  Store store = must(
      Store::create({.host_budget = kBudget,
                     .chunk_size = Bytes::kib(state.range(0)),
                     .io_backend = state.range(1) != 0 ? IoBackend::kIoUring : IoBackend::kThreads,
                     .queue_depth = state.range(2)}));
  const auto ids = add_tensors(store, kSpilledTensors, kSpilledTensor);
  lease_each(store, ids, access);  // shows the store the order

  const uint64_t before = disk_bytes(store);
  for ([[maybe_unused]] auto iteration : state) lease_each(store, ids, access);
  state.SetBytesProcessed(static_cast<int64_t>(disk_bytes(store) - before));
}

void long_cases(benchmark::internal::Benchmark* cases) {
  cases->Iterations(3)->UseRealTime()->MeasureProcessCPUTime()->Unit(benchmark::kMillisecond);
}

void disk_cases(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"chunk_kib", "io_uring", "depth"})->Args({256, 1, 16})->Args({2048, 0, 16});
  cases->Args({2048, 1, 16})->Args({4096, 1, 32})->Args({1024, 1, 64});
  long_cases(cases);
}
BENCHMARK_CAPTURE(disk, read, Access::kRead)->Apply(disk_cases);
BENCHMARK_CAPTURE(disk, write, Access::kOverwrite)->Apply(disk_cases);
BENCHMARK_CAPTURE(disk, read_and_write, Access::kWrite)->Apply(disk_cases);

// Of four times as much as the budget holds, on the spill folder's drive. A load reads it twice.
// A save replaces none, since what the file system takes to free a file moves no bytes.
void checkpoint(benchmark::State& state, bool loads) {
  Engine engine = must(Engine::create({.host_budget = kBudget}));
  CheckpointPart part{"model", &engine};
  for (const TensorId id : add_tensors(engine, kSpilledTensors, kSpilledTensor)) {
    part.tensors.push_back({std::to_string(part.tensors.size()), id});
  }
  const auto folder = io::default_spill_folder() / ("tiers_bench-" + std::to_string(getpid()));
  must(save_checkpoint(folder / "last", {&part, 1}));
  const uint64_t before = process::disk_bytes();
  for ([[maybe_unused]] auto iteration : state) {
    state.PauseTiming();
    if (!loads) std::filesystem::remove_all(folder / "last");
    state.ResumeTiming();
    must((loads ? load_checkpoint : save_checkpoint)(folder / "last", {&part, 1}));
  }
  state.SetBytesProcessed(static_cast<int64_t>(process::disk_bytes() - before));
  std::filesystem::remove_all(folder);
}
BENCHMARK_CAPTURE(checkpoint, save, false)->Apply(long_cases);
BENCHMARK_CAPTURE(checkpoint, load, true)->Apply(long_cases);

// Updates of bf16 parameters whose gradients just fit the budget, with nothing else to compute.
// items_per_second counts parameters.
void update(benchmark::State& state, StateFormat format) {
  constexpr size_t kTensors = 64;
  constexpr size_t kElements = size_t{4} << 20;
  Engine engine = must(Engine::create({.host_budget = kBudget, .state = format}));
  std::vector<uint16_t> values(kElements);
  std::ranges::generate(values, [random = std::mt19937()]() mutable {
    return static_cast<uint16_t>(0x3c00 | (random() & 0x81ff));
  });
  std::vector<Parameter> parameters(kTensors);
  for (Parameter& parameter : parameters) {
    parameter = must(engine.add_parameter({"weights", DType::kBFloat16, kElements}));
  }
  const auto backward = [&] {
    for (size_t i = kTensors; i-- > 0;) {
      const Parameter& parameter = parameters[i];
      must(engine.clear(parameter.gradient));
      benchmark::DoNotOptimize(must(engine.lease(parameter.weights)).bytes());
      must(engine.accumulate(parameter.gradient, std::as_bytes(std::span(values))));
    }
  };
  const auto step_and_forward = [&] {
    must(engine.step(parameters, {}));
    for (const Parameter& parameter : parameters) {
      benchmark::DoNotOptimize(must(engine.lease(parameter.weights)).bytes());
    }
  };
  for (int i = 0; i < 3; ++i) backward(), step_and_forward();
  for ([[maybe_unused]] auto iteration : state) {
    state.PauseTiming();
    backward();
    state.ResumeTiming();
    step_and_forward();
  }
  state.SetItemsProcessed(state.iterations() * static_cast<int64_t>(kTensors * kElements));
}

BENCHMARK_CAPTURE(update, exact, StateFormat::kExact)->Apply(long_cases);
BENCHMARK_CAPTURE(update, compact, StateFormat::kCompact)->Apply(long_cases);

}  // namespace
}  // namespace spillway::bench
