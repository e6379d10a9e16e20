// Random work, budgets and faults, beside plain arrays. Every call gives their bytes or a drive's
// error. SPILLWAY_SEEDS sets how many runs there are, and SPILLWAY_FIRST_SEED where they start.
#pragma once

#include <absl/cleanup/cleanup.h>

#include <bit>

#include "engine/checkpoint/background_save.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/engine/plain_parameter.h"
#include "tests/support/safetensors_file.h"

namespace spillway::testing {

// Of all the runs that came to their end.
inline std::atomic<uint64_t> simulated_ahead_elements = 0;

// One run on the host. A subclass gives some of its work to a device.
class Simulation {
 public:
  // Ranks pass the same seed and folder, and so make the same calls.
  Simulation(uint64_t seed, const ScratchDir& dir, const std::shared_ptr<Collectives>& ranks = {})
      : random_(seed), dir_(dir), engine_(make_engine(seed, ranks)) {}
  virtual ~Simulation() = default;
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  // False if a fault ended it.
  bool run(int operations) {
    add_parameters();
    for (size_t p = 0; p < plain_.size(); ++p) {
      if (below(3) == 0) must(load_in_place(p));
    }
    for (int i = 0; i < operations; ++i) {
      const size_t chosen = below(plain_.size());
      const absl::Status status = operate(chosen);
      const TierStats host = engine_.stats().host;
      EXPECT_LE(host.used_bytes, config_.host_budget->count());
      EXPECT_LE(host.peak_bytes, largest_budget_.count());
      if (status.ok()) continue;
      expect_fault(status);
      // Ranks stop at different calls, and have no rescue.
      if (engine_.ranks() > 1) return false;
      if (below(2) == 0) expect_fault(save_checkpoint(dir_.path() / "rescued", {&part_, 1}));
      // The call may have changed part of its own tensor, and no other.
      for (size_t other = 0; other < plain_.size(); ++other) {
        if (other != chosen) expect_fault(read(other));
      }
      return false;
    }
    for (size_t each = 0; each < plain_.size(); ++each) expect_fault(read(each));
    expect_fault(saving_.wait());
    simulated_ahead_elements += engine_.stats().ahead_elements;
    return true;
  }

 protected:
  uint64_t below(uint64_t limit) { return random_() % limit; }
  Engine& engine() { return engine_; }

  // These take a range that fits a lease.
  virtual absl::Status write_in_lease(const Range& range, const ByteVector& values) {
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine_.lease({&range, 1}));
    std::ranges::copy(values, lease.as<uint8_t>().begin());
    return absl::OkStatus();
  }
  virtual absl::StatusOr<ByteVector> read_in_lease(const Range& range) {
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine_.lease({&range, 1}));
    return copy_of(lease);
  }
  virtual absl::Status hand_in(TensorId gradient, const ByteVector& values, uint64_t first) {
    return engine_.accumulate(gradient, std::as_bytes(std::span(values)), first);
  }
  virtual absl::Status replace(TensorId gradient, const ByteVector& sum) {
    return write_all(engine_, gradient, sum);
  }

 private:
  Bytes any_budget(Bytes chunk) {
    const Bytes budget(chunk.count() * (least_chunks_ + below(below(2) ? 8 : 100)));
    largest_budget_ = std::max(largest_budget_, budget);
    return budget;
  }

  Engine make_engine(uint64_t seed, const std::shared_ptr<Collectives>& ranks) {
    const Bytes chunk = Bytes::kib(4 << below(2));
    // A device and ranks keep buffers for their copies.
    least_chunks_ = 21 + (ranks ? 8 * ranks->ranks() : 0);
    config_ = config_in(dir_, any_budget(chunk));
    config_.chunk_size = chunk;
    config_.device_budget = Bytes::kib(128);
    // Compact state's rounding follows an element's place in its rank's share.
    config_.state = below(2) || ranks ? StateFormat::kExact : StateFormat::kCompact;
    config_.io_backend = below(2) ? IoBackend::kAuto : IoBackend::kThreads;
    config_.threads = 1 + below(3);
    config_.queue_depth = 1 + below(16);
    if (below(4) > 0) config_.log_length = 1 + below(8);
    if (below(4) > 0) config_.update_ahead = below(8) > 0;
    faults_->seed = seed + (ranks ? ranks->rank() : 0);
    for (auto* rate :
         {&faults_->read_error_rate, &faults_->write_error_rate, &faults_->corrupt_read_rate}) {
      if (below(4) == 0) *rate = below(2) ? 0.01 : 0.2;
      faulty_ |= *rate > 0;
    }
    for (auto* rate : {&faults_->lost_write_rate, &faults_->misdirected_write_rate}) {
      if (below(6) == 0) *rate = 0.01;
      faulty_ |= *rate > 0;
    }
    return faulty_engine(config_, faults_, ranks);
  }

  // They differ from step to step, and now and then take up or drop the rule's optional array.
  RuleOptions vary(RuleOptions& options) {
    const double lr = 1e-3 * static_cast<double>(1 + below(4));
    const bool flips = below(12) == 0;
    if (const auto* adam = std::get_if<AdamOptions>(&options))
      return options = AdamOptions{.lr = lr, .amsgrad = adam->amsgrad != flips};
    const bool has_momentum = (std::get<SgdOptions>(options).momentum > 0) != flips;
    return options = SgdOptions{.lr = lr, .momentum = has_momentum ? 0.9 : 0, .dampening = 0.25};
  }

  void add_parameters() {
    part_ = {"all", &engine_};
    for (uint64_t count = 1 + below(5); count > 0; --count) {
      const DType dtype = SmallRun::kDTypes[below(3)];
      const bool wide = below(4) == 0 && engine_.ranks() == 1;
      const size_t elements = 2 + below(below(2) ? 300 : 14'000 * engine_.ranks());
      plain_.emplace_back(dtype, wide ? DType::kFloat32 : dtype, elements, config_.state);
      const std::string name = "p" + std::to_string(count);
      options_.push_back(below(3) == 0 ? RuleOptions(SgdOptions{.momentum = 0.9}) : AdamOptions{});
      Parameter& made = parameters_.emplace_back(
          must(engine_.add_parameter({name, dtype, elements}, vary(options_.back()))));
      if (wide) made.gradient = must(engine_.add_fp32_gradient(made.weights, elements));
      part_.tensors.push_back({name, made.weights});
      part_.states.push_back({name, made.state});
    }
    gradients_.resize(plain_.size());
  }

  void expect_fault(const absl::Status& status) const {
    if (status.ok()) return;
    EXPECT_TRUE(faulty_) << status;
    // A rank ends its run at its first error, which the others may not have had.
    EXPECT_THAT(error_of(status), ::testing::AnyOf(::testing::HasSubstr(dir_.path().string()),
                                                   ::testing::HasSubstr("/source: injected"),
                                                   ::testing::HasSubstr("a rank has ended")));
  }

  // Ranks sum in another order and precision, which changes no sum of quarters.
  ByteVector values(DType dtype, size_t count) {
    const uint32_t steps = engine_.ranks() > 1 ? 4 : 1000;
    // One draw serves four values, since a draw for each would take a good part of a run's time.
    std::vector<std::array<uint16_t, 4>> draws(count / 4 + 1);
    for (auto& four : draws) four = std::bit_cast<std::array<uint16_t, 4>>(random_());
    std::vector<float> exact(count);
    for (size_t i = 0; i < count; ++i) {
      const uint32_t drawn = draws[i / 4][i % 4] * (2 * steps + 1) >> 16;
      exact[i] = static_cast<float>(drawn) / static_cast<float>(steps) - 1;
    }
    ByteVector bytes(count * size_of(dtype));
    optim::convert({dtype, bytes.data()}, {DType::kFloat32, exact.data()}, count);
    return bytes;
  }

  // Some elements of that parameter's weights.
  Range any_range(size_t p, Access access) {
    const size_t first = below(plain_[p].elements);
    return {parameters_[p].weights, access, first, 1 + below(plain_[p].elements - first)};
  }
  bool fits_a_lease(size_t p, const Range& range) const {
    return range.elements * size_of(plain_[p].dtype) <= config_.chunk_size->count();
  }

  absl::Status operate(size_t chosen) {
    const uint64_t kind = below(34);
    if (kind >= 32) return take_own_step(chosen);
    if (kind == 31) return load_in_place(chosen);
    if (kind == 30) return read_chosen_parts(chosen);
    if (kind >= 28) return interleave();
    if (kind >= 26) return fine_tune(chosen);
    if (kind < 6) return accumulate(chosen);
    if (kind < 9) return step();
    if (kind < 11) return train();
    if (kind < 14) return write(chosen);
    if (kind < 16) return write_the_last_steps_weights_back(chosen);
    if (kind < 20) return read(chosen);
    if (kind == 20) return read_masters(chosen);
    if (kind == 21) return retune();
    return kind == 22 ? squeeze_the_disk() : save_or_load();
  }

  // Logs grow only while nothing else touches their parameters.
  absl::Status train() {
    for (uint64_t steps = 2 + below(4); steps > 0; --steps) {
      for (size_t p = 0; p < plain_.size(); ++p) {
        SPILLWAY_RETURN_IF_ERROR(accumulate(p));
        if (engine_.ranks() > 1 || below(2) == 0) continue;
        SPILLWAY_RETURN_IF_ERROR(scale(p, static_cast<float>(1 + below(99)) / 100));
      }
      SPILLWAY_RETURN_IF_ERROR(step());
    }
    return absl::OkStatus();
  }

  // Steps that are alike, so that they are worked out ahead. Anything may come before the last one.
  absl::Status fine_tune(size_t chosen) {
    for (uint64_t steps = 3 + below(4); steps > 0; --steps) {
      for (size_t p = 0; p < plain_.size(); ++p) {
        gradients_[p].clear();
        SPILLWAY_RETURN_IF_ERROR(engine_.clear(parameters_[p].gradient));
        SPILLWAY_RETURN_IF_ERROR(accumulate(p, /*whole=*/true));
      }
      if (below(2) == 0) SPILLWAY_RETURN_IF_ERROR(engine_.synchronize());
      if (steps == 1 && below(2) == 0) SPILLWAY_RETURN_IF_ERROR(operate(chosen));
      for (size_t p = 0; p < plain_.size() && engine_.ranks() == 1; ++p) {
        if (plain_[p].dtype != DType::kFloat32 && !gradients_[p].empty())
          SPILLWAY_RETURN_IF_ERROR(scale(p, static_cast<float>(50 + below(30)) / 100));
      }
      SPILLWAY_RETURN_IF_ERROR(step(/*steady=*/true));
    }
    return absl::OkStatus();
  }

  // As an optimizer does that the engine does not know: it looks at the gradients, and writes.
  absl::Status take_own_step(size_t chosen) {
    if (engine_.ranks() > 1) return absl::OkStatus();
    SPILLWAY_RETURN_IF_ERROR(accumulate(chosen, /*whole=*/true));
    SPILLWAY_RETURN_IF_ERROR(scale(chosen, static_cast<float>(1 + below(99)) / 100));
    SPILLWAY_RETURN_IF_ERROR(
        engine_.begin_own_step(below(2) ? parameters_[0].weights : TensorId::kNone));
    const absl::Cleanup end = [this] { engine_.end_own_step(); };
    for (uint64_t looks = 1 + below(3); looks > 0; --looks)
      SPILLWAY_RETURN_IF_ERROR(read_gradient(chosen));
    return write(chosen);
  }

  absl::Status read_gradient(size_t p) {
    const DType dtype = plain_[p].gradient_dtype;
    Range range = any_range(p, Access::kRead);
    range.tensor = parameters_[p].gradient;
    range.elements = std::min(range.elements, config_.chunk_size->count() / size_of(dtype));
    range.unscaled = below(2) == 0;
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine_.lease({&range, 1}));
    ByteVector bytes = copy_of(lease);
    optim::scale({dtype, bytes.data()}, lease.scale(), range.elements);
    EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(),
                           &gradients_[p][range.offset_elements * size_of(dtype)]))
        << "the gradient of parameter " << p;
    return absl::OkStatus();
  }

  // Micro-batches take turns, in blocks of one parameter. The last block may stay open.
  absl::Status interleave() {
    MicroBatchProfile profile{.saved_bytes = below(1 << 16)};
    for (size_t p = 0; p < plain_.size(); ++p) {
      const uint64_t bytes = plain_[p].weights.size();
      profile.points.push_back({p, below(1 << 10), false, {{p, bytes}, {p, bytes, true}}});
    }
    const uint64_t count = 2 + below(2);
    SPILLWAY_ASSIGN_OR_RETURN(const Interleaving plan, engine_.plan_interleaving(profile, count));
    EXPECT_THAT(plan.group_size, ::testing::AllOf(::testing::Ge(1), ::testing::Le(count)));
    for (size_t p = 0; p < plain_.size(); ++p) {
      engine_.begin_block();
      for (uint64_t turn = 0; turn < count; ++turn) {
        SPILLWAY_RETURN_IF_ERROR(read(p));
        SPILLWAY_RETURN_IF_ERROR(accumulate(p, /*whole=*/true));
      }
      if (engine_.ranks() > 1) continue;
      gradients_[p] = values(plain_[p].gradient_dtype, plain_[p].elements);
      SPILLWAY_RETURN_IF_ERROR(replace(parameters_[p].gradient, gradients_[p]));
    }
    if (below(4) > 0) engine_.end_block();
    return absl::OkStatus();
  }

  absl::Status scale(size_t p, float factor) {
    optim::scale({plain_[p].gradient_dtype, gradients_[p].data()}, factor, plain_[p].elements);
    return engine_.scale_gradient(parameters_[p].gradient, factor);
  }

  // Logs and snapshots give way, whether or not the rest then fits.
  absl::Status squeeze_the_disk() {
    const Bytes budget(engine_.stats().disk.used_bytes / 16 * (8 + below(8)));
    if (engine_.ranks() == 1 && engine_.set_budgets({.disk = budget}).ok()) {
      EXPECT_LE(engine_.stats().disk.used_bytes, budget.count());
    }
    return engine_.set_budgets({.disk = Bytes::gib(1)});
  }

  absl::Status accumulate(size_t p, bool whole = false) {
    const DType dtype = plain_[p].gradient_dtype;
    const Range part = !whole && below(3) == 0 && engine_.ranks() == 1
                           ? any_range(p, Access::kWrite)
                           : Range{.elements = plain_[p].elements};
    const ByteVector more = values(dtype, part.elements);
    gradients_[p].resize(plain_[p].elements * size_of(dtype));
    optim::accumulate({dtype, &gradients_[p][part.offset_elements * size_of(dtype)]},
                      {dtype, more.data()}, part.elements);
    return hand_in(parameters_[p].gradient, more, part.offset_elements);
  }

  absl::Status step(bool steady = false) {
    std::vector<RuleGroup> groups;
    groups.reserve(plain_.size());
    for (size_t p = 0; p < plain_.size(); ++p) {
      groups.push_back({{&parameters_[p], 1},
                        steady ? optim::with_learning_rate(options_[p], 1e-4) : vary(options_[p])});
    }
    SPILLWAY_RETURN_IF_ERROR(engine_.step(groups).status());
    for (size_t p = 0; p < plain_.size(); ++p) {
      if (!gradients_[p].empty()) plain_[p].update(gradients_[p], p, groups[p].options);
    }
    for (size_t p = 0; p < plain_.size(); ++p) {
      if (below(4) == 0) continue;
      gradients_[p].clear();
      SPILLWAY_RETURN_IF_ERROR(engine_.clear(parameters_[p].gradient));
    }
    return absl::OkStatus();
  }

  absl::Status write(size_t p) {
    const Range range = any_range(p, below(2) ? Access::kWrite : Access::kOverwrite);
    const ByteVector fresh = values(plain_[p].dtype, range.elements);
    std::ranges::copy(fresh, &plain_[p].weights[range.offset_elements * size_of(plain_[p].dtype)]);
    if (fits_a_lease(p, range)) return write_in_lease(range, fresh);
    return engine_.write(range.tensor, std::as_bytes(std::span(fresh)), range.offset_elements);
  }

  // It gets two ranges of a file that has other bytes too, unless it has been trained or is shared.
  absl::Status load_in_place(size_t p) {
    const DType dtype = plain_[p].dtype;
    const uint64_t cut = below(plain_[p].elements);
    const uint64_t start = below(2 * io::kAlignment);
    // Each run of all seeds reads the same file, since a new one has to age before it is used.
    static const ByteVector contents = source_values();
    static const std::shared_ptr<const SourceFile> file = [] {
      const ScratchDir own;
      write_file(own.path() / "source", bytes_of(contents));
      return must(SourceFile::open(own.path() / "source"));
    }();
    const uint64_t width = size_of(dtype);
    const std::array ranges = {FileRange{file, start + 3 * width, cut, dtype},
                               FileRange{file, start, plain_[p].elements - cut, dtype}};
    SPILLWAY_ASSIGN_OR_RETURN(const bool backed,
                              engine_.back_with_files(parameters_[p].weights, ranges));
    if (!backed) return absl::OkStatus();
    auto place = plain_[p].weights.begin();
    for (const FileRange& range : ranges)
      place = std::copy_n(&contents[range.offset_bytes], range.elements * width, place);
    return absl::OkStatus();
  }

  // Whichever of these bytes holds an exponent, the value is finite and below 2.
  static ByteVector source_values() {
    ByteVector bytes = random_bytes(Bytes::kib(512).count(), 0);
    for (uint8_t& byte : bytes) byte = 0x38 | (byte & 0x87);
    return bytes;
  }

  // As a router chooses experts.
  absl::Status read_chosen_parts(size_t p) {
    uint64_t parts = 8;
    while (plain_[p].elements % parts != 0) --parts;
    const uint64_t each = plain_[p].elements / parts;
    engine_.set_routed(parameters_[p].weights, each);
    for (uint64_t part = 0; part < parts; ++part) {
      const Range range{parameters_[p].weights, Access::kRead, part * each, each, /*tile=*/true};
      if (below(2) == 0 || !fits_a_lease(p, range)) continue;
      SPILLWAY_ASSIGN_OR_RETURN(const ByteVector bytes, read_in_lease(range));
      EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), &plain_[p].weights[part * bytes.size()]))
          << "part " << part << " of parameter " << p;
    }
    return absl::OkStatus();
  }

  absl::Status write_the_last_steps_weights_back(size_t p) {
    plain_[p].weights = plain_[p].stepped;
    return write_all(engine_, parameters_[p].weights, plain_[p].weights);
  }

  absl::Status read(size_t p) {
    engine_.prefetch(parameters_[below(plain_.size())].weights);
    Range tile = any_range(p, Access::kRead);
    tile.tile = true;
    if (fits_a_lease(p, tile)) {
      SPILLWAY_ASSIGN_OR_RETURN(const ByteVector bytes, read_in_lease(tile));
      const uint8_t* const expected =
          &plain_[p].weights[tile.offset_elements * size_of(plain_[p].dtype)];
      EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), expected)) << "a tile of parameter " << p;
    }
    SPILLWAY_ASSIGN_OR_RETURN(const ByteVector bytes,
                              read_all(engine_, parameters_[p].weights, plain_[p].weights.size()));
    EXPECT_TRUE(bytes == plain_[p].weights) << "parameter " << p;
    return absl::OkStatus();
  }

  absl::Status read_masters(size_t p) {
    std::vector<float> masters(plain_[p].elements);
    SPILLWAY_RETURN_IF_ERROR(engine_.read_masters(parameters_[p].weights, masters));
    EXPECT_TRUE(masters == plain_[p].settled().masters()) << "the masters of parameter " << p;
    return absl::OkStatus();
  }

  absl::Status retune() {
    Thresholds thresholds = config_.thresholds;
    thresholds.host.low = static_cast<double>(below(96)) / 100;
    thresholds.prefetch_depth = Bytes::kib(below(200));
    thresholds.min_spill_size = Bytes::kib(below(8));
    SPILLWAY_RETURN_IF_ERROR(engine_.set_thresholds(thresholds));
    if (below(2) == 0) return absl::OkStatus();
    const Bytes budget = any_budget(*config_.chunk_size);
    SPILLWAY_RETURN_IF_ERROR(engine_.set_budgets({.host = budget}));
    config_.host_budget = budget;
    return absl::OkStatus();
  }

  absl::Status save_or_load() {
    if (saved_.empty() || below(3) == 0) {
      saved_.clear();
      for (const PlainParameter& each : plain_) saved_.push_back(each.settled());
      if (below(3) == 0) return save_checkpoint(dir_.path() / "saved", {&part_, 1});
      SPILLWAY_ASSIGN_OR_RETURN(saving_, save_checkpoint_async(dir_.path() / "saved", {&part_, 1}));
      return absl::OkStatus();
    }
    SPILLWAY_RETURN_IF_ERROR(saving_.wait());
    SPILLWAY_RETURN_IF_ERROR(load_checkpoint(dir_.path() / "saved", {&part_, 1}));
    plain_ = saved_;
    return absl::OkStatus();
  }

  std::mt19937_64 random_;
  const ScratchDir& dir_;
  const std::shared_ptr<Faults> faults_ = std::make_shared<Faults>();
  bool faulty_ = false;
  uint64_t least_chunks_ = 0;
  Bytes largest_budget_;
  Config config_;
  Engine engine_;
  std::vector<Parameter> parameters_;
  std::vector<RuleOptions> options_;
  CheckpointPart part_;
  PendingSave saving_;
  std::vector<PlainParameter> plain_, saved_;
  std::vector<ByteVector> gradients_;
};

// `simulate` says whether the run of a seed came to its end. This kind of run gets one in `share`
// of the seeds.
inline void simulate_seeds(uint64_t share,
                           const std::function<bool(uint64_t seed, const ScratchDir&)>& simulate) {
  const uint64_t seeds = number_from_environment("SPILLWAY_SEEDS", 200) / share;
  const uint64_t first = number_from_environment("SPILLWAY_FIRST_SEED", 0);
  uint64_t finished = 0;
  for (uint64_t seed = first; seed < first + seeds && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    finished += simulate(seed, ScratchDir()) ? 1 : 0;
    // A fault may end a run before it has waited for its save.
    engine::BackgroundSave::take_any_error().IgnoreError();
  }
  EXPECT_GT(finished, seeds / 2);
  EXPECT_GT(simulated_ahead_elements.exchange(0), 0);
  EXPECT_LT(finished, seeds) << "no fault was ever final";
}

}  // namespace spillway::testing
