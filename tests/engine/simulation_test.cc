// Random work, budgets and faults, beside plain arrays. Every call gives their bytes or a drive's
// error. SPILLWAY_SEEDS sets how many runs there are, and SPILLWAY_FIRST_SEED where they start.

#include "optim/compact.h"
#include "optim/gradient.h"
#include "tests/engine/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

struct PlainParameter {
  PlainParameter(DType type, size_t count)
      : dtype(type),
        elements(count),
        weights(count * size_of(type)),
        master(count),
        m(count),
        v(count) {}

  void write(size_t first, const ByteVector& values, StateFormat format) {
    const size_t width = size_of(dtype);
    const size_t low_bytes = dtype == DType::kBFloat16 ? optim::master_bytes(dtype, format) : 0;
    for (size_t i = first, at = 0; at < values.size(); ++i, at += width) {
      if (std::memcmp(&weights[i * width], &values[at], width) == 0) continue;
      std::memcpy(&weights[i * width], &values[at], width);
      std::memset(reinterpret_cast<uint8_t*>(master.data()) + i * low_bytes, 0, low_bytes);
    }
  }

  // The compact arrays are smaller, so they borrow the exact ones.
  void update(const ByteVector& gradient, StateFormat format, uint64_t seed) {
    const auto c = optim::AdamCoefficients::make({}, ++steps, 1);
    if (format == StateFormat::kExact) {
      return optim::adam_update(c, {elements, dtype, dtype, weights.data(), master.data(),
                                    gradient.data(), m.data(), v.data()});
    }
    optim::compact_update(
        c, {elements, dtype, dtype, weights.data(), master.data(), gradient.data(),
            reinterpret_cast<uint16_t*>(m.data()), reinterpret_cast<optim::Scales*>(v.data()),
            nullptr, optim::noise_of(seed, steps, 0)});
  }

  DType dtype;
  size_t elements;
  ByteVector weights;
  std::vector<float> master, m, v;
  uint64_t steps = 0;
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed), engine_(make_engine(seed)) {
    part_ = {"all", &engine_};
    for (uint64_t count = 1 + below(5); count > 0; --count) {
      const DType dtype = SmallRun::kDTypes[below(3)];
      const PlainParameter& plain = plain_.emplace_back(dtype, 2 + below(below(2) ? 300 : 12'000));
      const std::string name = "p" + std::to_string(count);
      const Parameter& made =
          parameters_.emplace_back(must(engine_.add_parameter({name, dtype, plain.elements})));
      part_.tensors.push_back({name, made.weights});
      part_.states.push_back({name, made.state});
    }
    gradients_.resize(plain_.size());
  }

  // False if a fault ended it.
  bool run(int operations) {
    for (int i = 0; i < operations; ++i) {
      const size_t chosen = below(plain_.size());
      const absl::Status status = operate(chosen);
      const TierStats host = engine_.stats().host;
      EXPECT_LE(host.used_bytes, config_.host_budget->count());
      EXPECT_LE(host.peak_bytes, largest_budget_.count());
      if (status.ok()) continue;
      expect_fault(status);
      if (below(2) == 0) expect_fault(save_checkpoint(dir_.path() / "rescued", {&part_, 1}));
      // The call may have changed part of its own tensor, and no other.
      for (size_t other = 0; other < plain_.size(); ++other) {
        if (other != chosen) expect_fault(read(other));
      }
      return false;
    }
    for (size_t each = 0; each < plain_.size(); ++each) expect_fault(read(each));
    return true;
  }

 private:
  uint64_t below(uint64_t limit) { return random_() % limit; }

  Bytes any_budget(Bytes chunk) {
    const Bytes budget(chunk.count() * (17 + below(below(2) ? 8 : 100)));
    largest_budget_ = std::max(largest_budget_, budget);
    return budget;
  }

  Engine make_engine(uint64_t seed) {
    const Bytes chunk = Bytes::kib(4 << below(2));
    config_ = config_in(dir_, any_budget(chunk));
    config_.chunk_size = chunk;
    config_.state = below(2) ? StateFormat::kExact : StateFormat::kCompact;
    config_.io_backend = below(2) ? IoBackend::kAuto : IoBackend::kThreads;
    config_.threads = 1 + below(3);
    config_.queue_depth = 1 + below(16);
    faults_->seed = seed;
    for (auto* rate :
         {&faults_->read_error_rate, &faults_->write_error_rate, &faults_->corrupt_read_rate}) {
      if (below(4) == 0) *rate = below(2) ? 0.01 : 0.2;
      faulty_ |= *rate > 0;
    }
    for (auto* rate : {&faults_->lost_write_rate, &faults_->misdirected_write_rate}) {
      if (below(6) == 0) *rate = 0.01;
      faulty_ |= *rate > 0;
    }
    return faulty_engine(config_, faults_);
  }

  void expect_fault(const absl::Status& status) const {
    if (status.ok()) return;
    EXPECT_TRUE(faulty_) << status;
    EXPECT_THAT(error_of(status), ::testing::HasSubstr(dir_.path().string()));
  }

  ByteVector values(DType dtype, size_t count) {
    ByteVector bytes(count * size_of(dtype));
    for (size_t i = 0; i < count; ++i) {
      optim::store_element(dtype, bytes.data(), i, static_cast<float>(below(2001)) / 1000 - 1);
    }
    return bytes;
  }

  absl::Status operate(size_t chosen) {
    const uint64_t kind = below(20);
    if (kind < 7) return accumulate(chosen);
    if (kind < 11) return step();
    if (kind < 14) return write(chosen);
    if (kind < 18) return read(chosen);
    return kind == 18 ? retune() : save_or_load();
  }

  absl::Status accumulate(size_t p) {
    const DType dtype = plain_[p].dtype;
    const ByteVector more = values(dtype, plain_[p].elements);
    if (gradients_[p].empty()) {
      gradients_[p] = more;
    } else {
      optim::accumulate({dtype, gradients_[p].data()}, {dtype, more.data()}, plain_[p].elements);
    }
    return engine_.accumulate(parameters_[p].gradient, std::as_bytes(std::span(more)));
  }

  absl::Status step() {
    SPILLWAY_RETURN_IF_ERROR(engine_.step(parameters_, {}).status());
    for (size_t p = 0; p < plain_.size(); ++p) {
      if (!gradients_[p].empty()) plain_[p].update(gradients_[p], config_.state, p);
    }
    for (size_t p = 0; p < plain_.size(); ++p) {
      if (below(4) == 0) continue;
      gradients_[p].clear();
      SPILLWAY_RETURN_IF_ERROR(engine_.clear(parameters_[p].gradient));
    }
    return absl::OkStatus();
  }

  absl::Status write(size_t p) {
    const size_t first = below(plain_[p].elements);
    const size_t count = 1 + below(plain_[p].elements - first);
    const ByteVector fresh = values(plain_[p].dtype, count);
    plain_[p].write(first, fresh, config_.state);
    if (fresh.size() > config_.chunk_size->count()) {
      return engine_.write(parameters_[p].weights, std::as_bytes(std::span(fresh)), first);
    }
    const Range range{parameters_[p].weights, Access::kWrite, first, count};
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease, engine_.lease({&range, 1}));
    std::ranges::copy(fresh, lease.as<uint8_t>().begin());
    return absl::OkStatus();
  }

  absl::Status read(size_t p) {
    engine_.prefetch(parameters_[below(plain_.size())].weights);
    SPILLWAY_ASSIGN_OR_RETURN(const ByteVector bytes,
                              read_all(engine_, parameters_[p].weights, plain_[p].weights.size()));
    EXPECT_TRUE(bytes == plain_[p].weights) << "parameter " << p;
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
    if (saved_.empty()) {
      saved_ = plain_;
      return save_checkpoint(dir_.path() / "saved", {&part_, 1});
    }
    SPILLWAY_RETURN_IF_ERROR(load_checkpoint(dir_.path() / "saved", {&part_, 1}));
    plain_ = saved_;
    return absl::OkStatus();
  }

  const ScratchDir dir_;
  std::mt19937_64 random_;
  const std::shared_ptr<Faults> faults_ = std::make_shared<Faults>();
  bool faulty_ = false;
  Bytes largest_budget_;
  Config config_;
  Engine engine_;
  std::vector<Parameter> parameters_;
  CheckpointPart part_;
  std::vector<PlainParameter> plain_, saved_;
  std::vector<ByteVector> gradients_;
};

TEST(RandomRuns, NoSeedGivesAWrongByteAnOverrunOrAHang) {
  const uint64_t seeds = number_from_environment("SPILLWAY_SEEDS", 200);
  const uint64_t first = number_from_environment("SPILLWAY_FIRST_SEED", 0);
  uint64_t finished = 0;
  for (uint64_t seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    finished += Simulation(seed).run(30) ? 1 : 0;
  }
  EXPECT_GT(finished, seeds / 2);
  EXPECT_LT(finished, seeds) << "no fault was ever final";
}

}  // namespace
}  // namespace spillway::testing
