// The real engine and Adam between a MODELLED drive and a SIMULATED GPU, at a fraction of the size
// of a 7B model in bf16 on a 24 GiB card with 32 GiB of RAM.
#pragma once

#include <map>
#include <random>

#include "bench/modelled_drive.h"
#include "bench/must.h"
#include "bench/timeline.h"
#include "core/checksum.h"
#include "core/float16.h"
#include "engine/components.h"
#include "engine/plan/forecast.h"
#include "tests/tier/device/simulated_device.h"

namespace spillway::bench {

using testing::SimulatedGpu;
using Clock = Timeline::Clock;

inline constexpr uint64_t kScale = 128;
inline constexpr uint64_t kCardBytes = Bytes::gib(24).count() / kScale;
inline constexpr uint64_t kActivationBytes = Bytes::gib(6).count() / kScale;
inline constexpr uint64_t kHostBytes = Bytes::gib(28).count() / kScale;  // the rest is the system's
inline constexpr double kLinkOverDrive = 4;  // PCIe 4.0 x16 over one fast NVMe drive
inline constexpr int kLayers = 32;
inline constexpr uint64_t kAttentionElements = (uint64_t{64} << 20) / kScale;
inline constexpr uint64_t kMlpElements = 2 * kAttentionElements;  // the embedding and the head too
inline constexpr uint64_t kParameters =
    kLayers * (kAttentionElements + kMlpElements) + 2 * kMlpElements;
// By then the store knows the order of use and the drive's rates, and the logs have their length.
inline constexpr int kWarmUpSteps = 12;

// The gradient norms of a fine-tune of GPT-2 in bf16, with 256 tokens a step at a rate of 2e-5.
// They are repeated as needed.
inline constexpr std::array kNorms = {
    30.98, 25.13, 23.52, 29.0,  17.87, 18.49, 30.95, 18.12, 11.35, 14.93, 17.37, 14.52,
    13.92, 13.28, 9.74,  15.15, 14.43, 12.88, 7.34,  19.15, 15.44, 18.38, 16.36, 16.54,
    12.56, 16.38, 15.68, 12.84, 9.78,  13.54, 12.7,  15.94, 14.79, 14.97, 12.84, 5.55,
    7.1,   13.05, 13.23, 14.57, 13.53, 14.28, 12.27, 14.12, 18.18, 14.57, 7.0,   13.49,
    10.55, 15.97, 12.63, 13.89, 13.22, 15.05, 14.72, 15.82, 15.19, 14.86, 14.32, 13.0,
    13.65, 12.72, 13.85, 12.52, 13.65, 14.82, 14.98, 15.92};

// The drive's time for a step's least traffic. The whole budget holds the weights, the gradients
// and as much state as they leave room for, and the log has its best length.
inline double least_drive_seconds(const tier::DriveRates& drive) {
  const engine::LogLoad load{2.0 * kParameters, 2.0 * kParameters, 10.0 * kParameters};
  const double spilled = 1 - (kHostBytes - 4.0 * kParameters) / load.state_bytes;
  double least = HUGE_VAL;
  for (int length = 1; length <= engine::kMaxLogLength; ++length) {
    const auto [read, written] = load.traffic(length);
    least = std::min(least, spilled * drive.seconds_for(read, written));
  }
  return least;
}

struct Figures {
  double seconds = 0;
  double read_bytes = 0;  // for each parameter
  double written_bytes = 0;
  double ahead_share = 0;
  uint64_t wrong_guesses = 0;
  uint64_t group_size = 1;
  // How often the weights have gone up the link in a step, and the gradients down.
  double trips_up = 0;
  double trips_down = 0;
};

struct MicroBatches {
  uint64_t count = 1;
  bool interleaved = false;
  // What each saves for backward. The plain loop keeps that in the others' part of the card.
  uint64_t saved_bytes = 0;
};

class Trainer {
 public:
  Trainer(const Config& config, tier::DriveRates drive)
      : engine_(must(engine::Components::create(config, nullptr, {[drive](auto real) {
                                                  return std::make_unique<ModelledDrive>(
                                                      std::move(real), drive);
                                                }}))) {
    testing::replace_simulated_gpu(
        {.memory_bytes = kCardBytes,
         .link_bytes_per_second = kLinkOverDrive * drive.read_bytes_per_second,
         .latency = std::chrono::microseconds(10),
         .jitter = {},
         .poison = false});
    gpu_ = testing::simulated_gpu();
    stream_ = {gpu_->create_stream()};
    gradients_ = gpu_->allocate(kActivationBytes);
    must(engine_.use_device());
    std::mt19937 random;
    std::ranges::generate(noise_, [&] { return std::normal_distribution<float>()(random); });
    add("0.embedding", kMlpElements);
    for (int layer = 1; layer <= kLayers; ++layer) {
      add(std::to_string(layer) + ".attention", kAttentionElements);
      add(std::to_string(layer) + ".mlp", kMlpElements);
    }
    add(std::to_string(kLayers + 1) + ".head", kMlpElements);
    // Each gradient is another part of these values, which have a norm of 1 over the model.
    auto* const values = reinterpret_cast<uint16_t*>(gpu_->view(gradients_, 2 * noise_.size()));
    for (size_t i = 0; i < noise_.size(); ++i)
      values[i] = float_to_bf16(noise_[i] / std::sqrt(static_cast<float>(kParameters)));
  }
  ~Trainer() { gpu_->finish(testing::simulated(stream_)); }

  // Forward takes a third of the compute time. Returns when step() has.
  void step(double compute_seconds, Timeline* timeline = nullptr) {
    const double each_seconds = compute_seconds / static_cast<double>(micro_batches.count);
    const Interleaving plan =
        micro_batches.interleaved
            ? must(engine_.plan_interleaving(profile(each_seconds), micro_batches.count))
            : Interleaving();
    for (uint64_t first = 0; first < micro_batches.count; first += plan.group_size) {
      run_group(plan, std::min(plan.group_size, micro_batches.count - first), each_seconds,
                timeline);
    }
    // The scale is that of a gradient with the fine-tune's norm, clipped to 1.
    surprise_ = surprises ? surprise_ * 8 : 1;
    must(engine_.clip_grad_norm(parameters_, 1 / (kNorms[steps_ % kNorms.size()] * surprise_)));
    must(engine_.step(parameters_, {.lr = 2e-5 * std::cos(++steps_ / 1000.0)}));
    for (const Parameter& parameter : parameters_) must(engine_.clear(parameter.gradient));
  }

  // The first step is not timed, since the one before it may have had another compute time.
  Figures measure(double compute_seconds, int steps) {
    step(compute_seconds);
    const Stats before = engine_.stats();
    const Stopwatch watch;
    for (int i = 0; i < steps; ++i) step(compute_seconds);
    const double seconds = watch.seconds() / steps;
    const Stats after = engine_.stats();
    const auto each = [&](uint64_t Stats::* count) {
      return static_cast<double>(after.*count - before.*count) / steps / kParameters;
    };
    const auto trips = [&](Role role, uint64_t Traffic::* way) {
      return static_cast<double>(after.device.traffic_by_role[role].*way -
                                 before.device.traffic_by_role[role].*way) /
             steps / (2.0 * kParameters);
    };
    return {seconds,
            each(&Stats::disk_read_bytes),
            each(&Stats::disk_written_bytes),
            each(&Stats::ahead_elements),
            after.wrong_guesses - before.wrong_guesses,
            micro_batches.interleaved ? after.group_size : 1,
            trips(Role::kParameter, &Traffic::bytes_in),
            trips(Role::kGradient, &Traffic::bytes_out)};
  }

  // Of some weights from each kernel so far.
  uint64_t checksum_of_seen() {
    gpu_->finish(testing::simulated(stream_));
    return seen_;
  }

  // While this is set, the scale falls further at each step than any guess allows.
  bool surprises = false;
  MicroBatches micro_batches;

 private:
  // One micro-batch's work on one tensor. The points count through both passes.
  struct Task {
    size_t point = 0;
    uint64_t member = 0;
    bool begins_block = false;
  };

  bool is_backward(size_t point) const { return point >= parameters_.size(); }
  size_t tensor_at(size_t point) const {
    return is_backward(point) ? 2 * parameters_.size() - 1 - point : point;
  }
  // Each layer saves its input.
  bool begins_layer(size_t point) const {
    return specs_[tensor_at(point)].elements == kAttentionElements;
  }

  MicroBatchProfile profile(double seconds) const {
    MicroBatchProfile made{
        .tier = Tier::kDevice, .saved_bytes = micro_batches.saved_bytes, .seconds = seconds};
    for (size_t point = 0; point < 2 * parameters_.size(); ++point) {
      const size_t tensor = tensor_at(point);
      auto& uses = made.points.emplace_back(MicroBatchProfile::Point{point}).uses;
      uses.push_back({tensor, 2 * specs_[tensor].elements});
      if (is_backward(point)) uses.push_back({tensor, uses[0].bytes, /*gradient=*/true});
    }
    return made;
  }

  std::vector<Task> tasks_of(const Interleaving& plan, uint64_t size) const {
    std::vector<Task> tasks;
    std::vector<uint64_t> edges;
    for (const Interleaving::Stop& stop : plan.stops) {
      if (stop.block > edges.size()) edges.push_back(stop.point);
    }
    edges.push_back(2 * parameters_.size());
    for (size_t begin = 0; const size_t end : edges) {
      for (uint64_t member = 0; member < size; ++member) {
        for (size_t point = begin; point < end; ++point)
          tasks.push_back({point, member, size > 1 && member == 0 && point == begin});
      }
      begin = end;
    }
    return tasks;
  }

  // It does what the LibTorch layer does. The newest activations stay outside the store, the others
  // are fetched ahead, and the last of a group hands in the sum of its gradients.
  void run_group(const Interleaving& plan, uint64_t size, double seconds, Timeline* timeline) {
    const std::vector<Task> tasks = tasks_of(plan, size);
    const uint64_t layer_bytes = micro_batches.saved_bytes / kLayers;
    uint64_t to_store_bytes =
        size > 1 ? minus_or_zero(size * kLayers * layer_bytes, plan.outside_bytes) : 0;
    std::map<std::pair<size_t, uint64_t>, TensorId> stored;
    const auto saved_for = [&](const Task& task) {
      return is_backward(task.point) ? stored.find({tensor_at(task.point), task.member})
                                     : stored.end();
    };
    uint64_t ahead_bytes = 0;
    for (size_t at = 0, ahead = 0; at < tasks.size(); ++at) {
      const auto [point, member, begins_block] = tasks[at];
      if (begins_block) engine_.begin_block();
      for (ahead = std::max(ahead, at); is_backward(point) && ahead < tasks.size() &&
                                        ahead_bytes < engine_.prefetch_depth().count();
           ++ahead) {
        const auto saved = saved_for(tasks[ahead]);
        if (saved == stored.end()) continue;
        engine_.prefetch(saved->second, Tier::kDevice);
        ahead_bytes += layer_bytes;
      }
      if (const auto saved = saved_for(tasks[at]); saved != stored.end()) {
        std::ignore = must(engine_.lease(saved->second, Access::kRead, stream_));
        engine_.remove(saved->second);
        ahead_bytes = minus_or_zero(ahead_bytes, layer_bytes);
      }
      compute(tensor_at(point), seconds * (is_backward(point) ? 2 : 1) / 3, timeline);
      if (is_backward(point) && member + 1 == size) hand_in(tensor_at(point), size > 1);
      if (is_backward(point) || !begins_layer(point) || to_store_bytes == 0) continue;
      const TensorId id = stored[{point, member}] =
          must(engine_.add({"activations", DType::kByte, layer_bytes, Role::kActivation}));
      std::ignore = must(engine_.lease(id, Access::kOverwrite, stream_));
      to_store_bytes = minus_or_zero(to_store_bytes, layer_bytes);
    }
    engine_.end_block();
  }

  void hand_in(size_t tensor, bool is_sum) {
    const TensorId gradient = parameters_[tensor].gradient;
    const std::span values(gradients_ + 2 * (offsets_() % kMlpElements),
                           2 * specs_[tensor].elements);
    if (!is_sum) return must(engine_.accumulate(gradient, values, stream_));
    if (must(engine_.has_values(gradient)))
      std::ignore = must(engine_.lease(gradient, Access::kRead, stream_));
    must(engine_.replace(gradient, values, stream_, gpu_));
  }

  void add(const std::string& name, uint64_t elements) {
    parameters_.push_back(must(
        engine_.add_parameter(specs_.emplace_back(TensorSpec{name, DType::kBFloat16, elements}))));
    const Lease lease = must(engine_.lease(parameters_.back().weights, Access::kOverwrite));
    const size_t first = offsets_() % kMlpElements;
    for (size_t i = 0; i < elements; ++i)
      lease.as<uint16_t>()[i] = float_to_bf16(0.02F * noise_[first + i]);
  }

  void compute(size_t index, double pass_seconds, Timeline* timeline) {
    constexpr size_t kSeenBytes = 4096;
    const TensorSpec& spec = specs_[index];
    const SimulatedGpu::Seconds duration(pass_seconds * static_cast<double>(spec.elements) /
                                         kParameters);
    const Lease lease = must(engine_.lease(parameters_[index].weights, Access::kRead, stream_));
    const size_t first = offsets_() % (lease.bytes().size() - kSeenBytes);
    const std::byte* const some = gpu_->view(&lease.bytes()[first], kSeenBytes);
    gpu_->launch(testing::simulated(stream_), duration, [=, this, &spec](Clock::time_point start) {
      seen_ += checksum({some, kSeenBytes});
      if (timeline == nullptr) return;
      timeline->add("compute", spec.name, start,
                    start + std::chrono::duration_cast<Clock::duration>(duration));
    });
  }

  Engine engine_;
  std::shared_ptr<SimulatedGpu> gpu_;
  DeviceStream stream_;
  std::vector<float> noise_ = std::vector<float>(2 * kMlpElements);
  std::mt19937 offsets_;
  std::byte* gradients_ = nullptr;
  std::vector<TensorSpec> specs_;
  std::vector<Parameter> parameters_;
  int steps_ = 0;
  double surprise_ = 1;
  std::atomic<uint64_t> seen_ = 0;
};

}  // namespace spillway::bench
