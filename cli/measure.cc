#include "cli/measure.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <random>
#include <thread>

#include "cli/computing.h"
#include "core/config/settings.h"
#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/spill_space.h"

namespace spillway::cli {
namespace {

constexpr int kSamples = 41;
constexpr uint64_t kDiskPassesThatWrite = 6;
constexpr uint64_t kLargestTensorBytes = Bytes::mib(8).count();
constexpr uint64_t kLeastTensors = 64;

using Work = absl::FunctionRef<absl::Status()>;

// Small bf16 numbers at random, because some drives and file systems compress.
std::vector<uint16_t> random_values(uint64_t bytes) {
  std::vector<uint16_t> values(bytes / sizeof(uint16_t));
  std::ranges::generate(values, [random = std::mt19937()]() mutable {
    return static_cast<uint16_t>(0x3800 | (random() & 0x87ff));
  });
  return values;
}

uint64_t tensor_bytes_for(uint64_t total_bytes) {
  return std::min(kLargestTensorBytes, std::bit_floor(total_bytes / kLeastTensors));
}

absl::StatusOr<std::vector<TensorId>> add_tensors(Store& store, uint64_t total_bytes,
                                                  uint64_t each_bytes) {
  std::vector<TensorId> ids(total_bytes / each_bytes);
  for (TensorId& id : ids) {
    SPILLWAY_ASSIGN_OR_RETURN(id, store.add({"a test tensor", DType::kByte, each_bytes}));
  }
  const std::vector<uint16_t> values = random_values(each_bytes);
  for (const TensorId id : ids) {
    SPILLWAY_RETURN_IF_ERROR(check_interrupt());
    SPILLWAY_RETURN_IF_ERROR(store.write(id, std::as_bytes(std::span(values))));
  }
  return ids;
}

absl::StatusOr<double> seconds_of(Work work) {
  const Stopwatch timed;
  SPILLWAY_RETURN_IF_ERROR(work());
  return timed.seconds();
}

// Of the median of some rounds, after one that warms up.
absl::StatusOr<double> rate_of(uint64_t amount, Work work) {
  std::array<double, 4> seconds{};
  for (double& each : seconds) {
    SPILLWAY_RETURN_IF_ERROR(check_interrupt());
    SPILLWAY_ASSIGN_OR_RETURN(each, seconds_of(work));
  }
  std::sort(seconds.begin() + 1, seconds.end());
  return static_cast<double>(amount) / seconds[2];
}

absl::Status sample_latency(Speed& speed, Work prepare, Work work) {
  std::array<double, kSamples> seconds{};
  for (double& each : seconds) {
    SPILLWAY_RETURN_IF_ERROR(prepare());
    SPILLWAY_ASSIGN_OR_RETURN(each, seconds_of(work));
  }
  std::ranges::sort(seconds);
  speed.median_seconds = seconds[kSamples / 2];
  speed.slowest_seconds = seconds.back();
  return absl::OkStatus();
}

// Only the settings that say how the work is done are the caller's.
Config with_budget(const Config& given, uint64_t budget_bytes) {
  return {.host_budget = Bytes(budget_bytes),
          .disk_budget = given.disk_budget,
          .spill_dirs = given.spill_dirs,
          .state = given.state,
          .chunk_size = given.chunk_size,
          .io_backend = given.io_backend,
          .queue_depth = given.queue_depth,
          .threads = given.threads,
          .io_timeout = given.io_timeout,
          .log_length = given.log_length};
}

absl::StatusOr<DiskSpeeds> measure_disk_rates(const Config& config, Bytes size,
                                              Progress& progress) {
  SPILLWAY_ASSIGN_OR_RETURN(const double rounds_alone, compute_beside([] {
                              std::this_thread::sleep_for(std::chrono::milliseconds(300));
                              return check_interrupt();
                            }));
  SPILLWAY_ASSIGN_OR_RETURN(Engine engine, Engine::create(config));
  DiskSpeeds speeds{.chunk_bytes = engine.stats().chunk_bytes};
  const uint64_t each_bytes =
      std::max(speeds.chunk_bytes, tensor_bytes_for(config.host_budget->count()));
  SPILLWAY_ASSIGN_OR_RETURN(const auto ids, add_tensors(engine, size.count(), each_bytes));
  const auto moved_bytes = [&] {
    const Stats stats = engine.stats();
    return static_cast<double>(stats.disk_read_bytes + stats.disk_written_bytes);
  };
  const auto pass = [&](Access access, double& rate) {
    const double before = moved_bytes();
    const Stopwatch timed;
    for (const TensorId id : ids) {
      SPILLWAY_RETURN_IF_ERROR(engine.lease(id, access).status());
      SPILLWAY_RETURN_IF_ERROR(progress.advance(1.0 / 7 / static_cast<double>(ids.size())));
    }
    rate = (moved_bytes() - before) / timed.seconds();
    return absl::OkStatus();
  };
  // Writing comes first, since a tensor that has ever been read is read ahead.
  for (const auto& [access, speed] : {std::pair(Access::kOverwrite, &speeds.write),
                                      {Access::kRead, &speeds.read},
                                      {Access::kWrite, &speeds.both}}) {
    // The first pass shows the store the order.
    for (int i = 0; i < 2; ++i) SPILLWAY_RETURN_IF_ERROR(pass(access, speed->per_second));
  }
  double rate_beside = 0;
  SPILLWAY_ASSIGN_OR_RETURN(const double rounds_beside,
                            compute_beside([&] { return pass(Access::kWrite, rate_beside); }));
  const auto share = [](double beside, double alone) {
    return beside < alone ? beside / alone : 1;
  };
  speeds.sharing = {.computing = share(rounds_beside, rounds_alone),
                    .drive = share(rate_beside, speeds.both.per_second)};
  return speeds;
}

// With watermarks of zero, a chunk is written and dropped as soon as its lease ends. They apply
// because the tensor, of which only one chunk is ever touched, exceeds the budget.
absl::Status sample_disk_latencies(Config config, DiskSpeeds& speeds) {
  const uint64_t bytes = speeds.chunk_bytes;
  config.chunk_size = Bytes(bytes);
  config.host_budget = Bytes(2 * kWorkingChunks * bytes);
  config.thresholds = {.host = {0, 0}, .min_spill_size = Bytes(0), .prefetch_depth = Bytes(0)};
  SPILLWAY_ASSIGN_OR_RETURN(Engine engine, Engine::create(config));
  SPILLWAY_ASSIGN_OR_RETURN(
      const TensorId id, engine.add({"a test tensor", DType::kByte, 3 * kWorkingChunks * bytes}));
  const std::vector<uint16_t> values = random_values(bytes);
  SPILLWAY_RETURN_IF_ERROR(engine.write(id, std::as_bytes(std::span(values))));
  const auto await_empty = [&] {
    for (Stats now; (now = engine.stats()).host.used_bytes > 0 && check_interrupt().ok();) {
      if (now.disk_refuses_writes) return absl::DataLossError("the drive takes no more writes");
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    return check_interrupt();
  };
  for (const auto& [access, speed] : {std::pair(Access::kRead, &speeds.read),
                                      {Access::kOverwrite, &speeds.write},
                                      {Access::kWrite, &speeds.both}}) {
    const Range range{id, access, 0, bytes};
    const auto use = [&] {
      SPILLWAY_RETURN_IF_ERROR(engine.lease({&range, 1}).status());
      return await_empty();
    };
    SPILLWAY_RETURN_IF_ERROR(sample_latency(*speed, await_empty, use));
  }
  return absl::OkStatus();
}

// Parameters of bf16 whose gradients are there.
struct Model {
  static absl::StatusOr<Model> make(const Config& config, uint64_t weight_bytes) {
    SPILLWAY_ASSIGN_OR_RETURN(Engine engine, Engine::create(config));
    const uint64_t each_bytes = tensor_bytes_for(weight_bytes);
    Model model{std::move(engine), random_values(each_bytes),
                std::vector<Parameter>(weight_bytes / each_bytes)};
    for (Parameter& layer : model.layers) {
      SPILLWAY_ASSIGN_OR_RETURN(layer, model.engine.add_parameter({"a test layer", DType::kBFloat16,
                                                                   model.values.size()}));
    }
    SPILLWAY_RETURN_IF_ERROR(model.backward());
    return model;
  }

  uint64_t parameters() const { return layers.size() * values.size(); }
  absl::Status backward() {
    for (size_t i = layers.size(); i-- > 0;) {
      SPILLWAY_RETURN_IF_ERROR(engine.clear(layers[i].gradient));
      SPILLWAY_RETURN_IF_ERROR(engine.lease(layers[i].weights).status());
      SPILLWAY_RETURN_IF_ERROR(
          engine.accumulate(layers[i].gradient, std::as_bytes(std::span(values))));
    }
    return check_interrupt();
  }
  absl::Status step_and_forward() {
    SPILLWAY_RETURN_IF_ERROR(engine.step(layers, {}).status());
    for (const Parameter& layer : layers)
      SPILLWAY_RETURN_IF_ERROR(engine.lease(layer.weights).status());
    return absl::OkStatus();
  }

  Engine engine;
  std::vector<uint16_t> values;
  std::vector<Parameter> layers;
};

}  // namespace

// A quarter of the data, but enough for the chunks that were asked for.
uint64_t budget_for(const Config& config, Bytes size) {
  const uint64_t most = config.host_budget.value_or(Bytes(available_memory_bytes() / 2)).count();
  return std::max(std::min({size.count() / 4, most, Bytes::gib(1).count()}),
                  4 * kWorkingChunks * config.chunk_size.value_or(Bytes()).count());
}

// The latencies take two chunks for each sample, and a chunk is at most 1/200 of the data.
uint64_t most_bytes_written(Bytes size) { return (kDiskPassesThatWrite + 1) * size.count(); }

absl::StatusOr<DiskSpeeds> measure_disk(Config config, Bytes size, Progress& progress) {
  config = with_budget(config, budget_for(config, size));
  if (config.host_budget->count() > size.count() / 4) {
    return absl::InvalidArgumentError("with chunks that large, set --size to " +
                                      format_at_least(4 * config.host_budget->count()) +
                                      " or more");
  }
  SPILLWAY_ASSIGN_OR_RETURN(DiskSpeeds speeds, measure_disk_rates(config, size, progress));
  SPILLWAY_RETURN_IF_ERROR(sample_disk_latencies(config, speeds));
  return speeds;
}

absl::StatusOr<WriteSpeeds> measure_writes(const Config& config, Bytes size, Bytes most,
                                           double seconds, Progress& progress) {
  const uint64_t budget_bytes = budget_for(config, size);
  SPILLWAY_ASSIGN_OR_RETURN(const auto disk,
                            io::SpillSpace::open(config.spill_dirs, io::kAlignment, 0));
  const uint64_t room = std::min(disk->free_bytes() / 2, config.disk_budget.value_or(most).count());
  SPILLWAY_ASSIGN_OR_RETURN(Store store, Store::create(with_budget(config, budget_bytes)));
  const uint64_t chunk_bytes = store.stats().chunk_bytes;
  const uint64_t total_bytes =
      std::max(std::min(most.count(), room), size.count()) / chunk_bytes * chunk_bytes;
  SPILLWAY_ASSIGN_OR_RETURN(const TensorId id,
                            store.add({"a test tensor", DType::kByte, total_bytes}));
  const std::vector<uint16_t> values = random_values(chunk_bytes);

  WriteCurve curve;
  const Stopwatch running;
  Stopwatch window;
  uint64_t counted_bytes = 0;
  for (uint64_t at = 0; at < total_bytes && !curve.has_levelled(); at += chunk_bytes) {
    SPILLWAY_RETURN_IF_ERROR(store.write(id, std::as_bytes(std::span(values)), at));
    SPILLWAY_RETURN_IF_ERROR(
        progress.advance(static_cast<double>(chunk_bytes) / static_cast<double>(total_bytes)));
    const uint64_t written_bytes = store.stats().disk_written_bytes;
    if (written_bytes == 0) window = {};
    if (written_bytes - counted_bytes < size.count() / 4) continue;
    curve.add(written_bytes - std::exchange(counted_bytes, written_bytes),
              std::exchange(window, {}).seconds());
    if (running.seconds() > seconds) break;
  }
  return curve.speeds();
}

absl::StatusOr<Speed> measure_memory(const Config& config, Bytes size, Progress& progress) {
  const uint64_t budget_bytes = budget_for(config, size);
  SPILLWAY_ASSIGN_OR_RETURN(Store store, Store::create(with_budget(config, budget_bytes)));
  const std::vector<uint16_t> values = random_values(tensor_bytes_for(budget_bytes));
  const auto bytes = std::as_bytes(std::span(values));
  SPILLWAY_ASSIGN_OR_RETURN(const auto ids, add_tensors(store, budget_bytes / 4 * 3, bytes.size()));
  Speed speed;
  SPILLWAY_ASSIGN_OR_RETURN(speed.per_second, rate_of(ids.size() * bytes.size(), [&] {
                              for (const TensorId id : ids)
                                SPILLWAY_RETURN_IF_ERROR(store.write(id, bytes));
                              return absl::OkStatus();
                            }));
  SPILLWAY_RETURN_IF_ERROR(
      sample_latency(speed, check_interrupt, [&] { return store.lease(ids[0]).status(); }));
  SPILLWAY_RETURN_IF_ERROR(progress.advance(1));
  return speed;
}

absl::StatusOr<Speed> measure_adam(Config config, StateFormat format, Bytes size,
                                   Progress& progress) {
  // The state and its gradients are 7 times the weights, and small tensors round up.
  const uint64_t weight_bytes = budget_for(config, size) / 16;
  config.state = format;
  config.chunk_size = Bytes(std::max<uint64_t>(tensor_bytes_for(weight_bytes), 4096));
  SPILLWAY_ASSIGN_OR_RETURN(Model model,
                            Model::make(with_budget(config, 16 * weight_bytes), weight_bytes));
  const auto update = [&](std::span<const Parameter> layers) {
    SPILLWAY_RETURN_IF_ERROR(model.engine.step(layers, {}).status());
    return model.engine.synchronize();
  };
  Speed speed;
  SPILLWAY_ASSIGN_OR_RETURN(speed.per_second,
                            rate_of(model.parameters(), [&] { return update(model.layers); }));
  SPILLWAY_ASSIGN_OR_RETURN(const Parameter tiny,
                            model.engine.add_parameter({"a bias", DType::kBFloat16, 1024}));
  SPILLWAY_RETURN_IF_ERROR(sample_latency(
      speed, [&] { return model.engine.zero(tiny.gradient); }, [&] { return update({&tiny, 1}); }));
  SPILLWAY_RETURN_IF_ERROR(progress.advance(1));
  return speed;
}

absl::StatusOr<std::optional<LinkSpeeds>> measure_link(const Config& config, Bytes size,
                                                       Progress& progress) {
  SPILLWAY_RETURN_IF_ERROR(progress.advance(1));
  const uint64_t budget_bytes = budget_for(config, size);
  const uint64_t each_bytes = tensor_bytes_for(budget_bytes);
  Config sized = with_budget(config, budget_bytes);
  sized.device_budget = Bytes(8 * each_bytes);
  SPILLWAY_ASSIGN_OR_RETURN(Engine engine, Engine::create(sized));
  const absl::Status opened = engine.use_device();
  if (absl::IsUnavailable(opened)) return std::nullopt;
  SPILLWAY_RETURN_IF_ERROR(opened);
  const DeviceStream stream;
  SPILLWAY_ASSIGN_OR_RETURN(const auto ids, add_tensors(engine, budget_bytes / 2, each_bytes));
  SPILLWAY_ASSIGN_OR_RETURN(const TensorId tiny, engine.add({"a bias", DType::kByte, 4096}));

  LinkSpeeds speeds{engine.stats().device_name};
  for (const auto& [access, speed] :
       {std::pair(Access::kOverwrite, &speeds.down), {Access::kRead, &speeds.up}}) {
    const auto lease_each = [&, how = access](std::span<const TensorId> tensors) {
      for (const TensorId id : tensors)
        SPILLWAY_RETURN_IF_ERROR(engine.lease(id, how, stream).status());
      return engine.synchronize();
    };
    const auto moved_bytes = [&] {
      const Stats stats = engine.stats();
      return static_cast<double>(stats.uploaded_bytes + stats.downloaded_bytes);
    };
    for (int pass = 0; pass < 4; ++pass) {
      const double before = moved_bytes();
      SPILLWAY_ASSIGN_OR_RETURN(const double seconds, seconds_of([&] { return lease_each(ids); }));
      speed->per_second = (moved_bytes() - before) / seconds;
    }
    SPILLWAY_RETURN_IF_ERROR(sample_latency(
        *speed, [&] { return engine.lease(tiny, Access::kWrite).status(); },
        [&] { return lease_each({&tiny, 1}); }));
  }
  return speeds;
}

void describe(const WriteSpeeds& writes, Result& result) {
  result.text +=
      writes.cache_bytes > 0
          ? absl::StrFormat("Writes burst at %s, and after %s they sustain %s.\n",
                            format_rate(writes.burst_per_second), format_bytes(writes.cache_bytes),
                            format_rate(writes.sustained_per_second))
          : absl::StrFormat(
                "Writes began at %s and kept %s over %s. A larger write cache would not have "
                "shown.\n",
                format_rate(writes.burst_per_second), format_rate(writes.sustained_per_second),
                format_bytes(writes.written_bytes));
  result.json["writes"] = {
      {"burst_bytes_per_second", writes.burst_per_second},
      {"sustained_bytes_per_second", writes.sustained_per_second},
      {"cache_bytes", writes.cache_bytes > 0 ? Json(writes.cache_bytes) : Json()},
      {"written_bytes", writes.written_bytes}};
}

std::pair<engine::LogLoad, int> usual_log(const Config& config, StateFormat format,
                                          const tier::DriveRates& drive,
                                          double parameters_per_second) {
  constexpr DType kDType = DType::kBFloat16;
  const optim::UpdateRule& rule = optim::UpdateRule::of(RuleKind::kAdam, format);
  engine::LogLoad load{2, 2, static_cast<double>(optim::master_bytes(kDType, format)), 1};
  for (const optim::StateArray& array : rule.arrays.first(rule.required_arrays()))
    load.state_bytes +=
        static_cast<double>(array.group_bytes) / static_cast<double>(array.group_elements);
  const int longest = engine::longest_log_for(rule, AdamOptions{}, kDType, kDType);
  return {load, config.log_length ? std::min(*config.log_length, longest)
                                  : load.best_length(longest, drive, 1 / parameters_per_second)};
}

absl::StatusOr<double> measure_update(const Config& config, Bytes size) {
  const uint64_t weight_bytes = size.count() / (config.state == StateFormat::kExact ? 7 : 4);
  SPILLWAY_ASSIGN_OR_RETURN(
      Model model, Model::make(with_budget(config, budget_for(config, size)), weight_bytes));
  SPILLWAY_RETURN_IF_ERROR(model.step_and_forward());
  SPILLWAY_RETURN_IF_ERROR(model.backward());
  SPILLWAY_ASSIGN_OR_RETURN(const double seconds,
                            seconds_of([&] { return model.step_and_forward(); }));
  return static_cast<double>(model.parameters()) / seconds;
}

}  // namespace spillway::cli
