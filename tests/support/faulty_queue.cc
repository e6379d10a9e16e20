#include "tests/support/faulty_queue.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <map>
#include <optional>
#include <random>
#include <thread>
#include <utility>

namespace spillway::testing {
namespace {

class FaultyQueue final : public io::Queue {
 public:
  FaultyQueue(std::unique_ptr<io::Queue> inner, std::shared_ptr<Faults> faults)
      : inner_(std::move(inner)),
        faults_(std::move(faults)),
        fault_random_(faults_->seed),
        order_random_(~faults_->seed) {}

  void submit(std::span<const io::Request> requests) override {
    std::vector<io::Request> batch(requests.begin(), requests.end());
    for (io::Request& request : batch) {
      files_seen_ = std::max(files_seen_, request.file + 1);
      const Fate fate = request.file >= faulty_files_ ? Fate{request.tag}
                        : request.op == io::Op::kRead ? decide_read(request)
                                                      : decide_write(request);
      // The caller's tags need not be distinct.
      request.tag = next_tag_++;
      in_flight_.emplace(request.tag, fate);
    }
    std::ranges::shuffle(batch, order_random_);
    inner_->submit(batch);
  }

  void reap(std::vector<io::Completion>& completions) override {
    while (!woken_.exchange(false)) {
      // Nothing signals the end of a hold, so it is polled.
      if (faults_->hold) {
        if (!in_flight_.empty() || !ready_.empty()) faults_->held = true;
        pause();
      } else if (order_random_() % 8 == 0) {
        pause();
      } else if (ready_.empty() || (!in_flight_.empty() && order_random_() % 2 == 0)) {
        collect();
      } else {
        return deliver_some(completions);
      }
    }
  }

  void wake() override {
    woken_ = true;
    inner_->wake();
  }

  void add_file(io::FileRef file) override {
    faulty_files_ = std::min(faulty_files_, files_seen_);
    inner_->add_file(file);
  }
  uint64_t register_memory(std::span<std::byte> memory) override {
    return inner_->register_memory(memory);
  }
  std::string name() const override { return inner_->name(); }

 private:
  // What happens to a request once the real I/O is done.
  struct Fate {
    uint64_t tag = 0;
    absl::Status error;
    std::span<std::byte> damaged;
    std::byte flipped_bits{};
  };

  static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

  bool happens(double rate) { return std::uniform_real_distribution<>()(fault_random_) < rate; }

  Fate decide_read(const io::Request& request) {
    if (happens(faults_->read_error_rate)) {
      return {request.tag, absl::DataLossError("injected read fault: Input/output error"),
              request.buffer, std::byte{0x5a}};
    }
    // Nothing could tell that the first read of a source file is wrong.
    if (happens(faults_->corrupt_read_rate) && !request.buffer.empty() && request.source.fd < 0) {
      const uint64_t bit = fault_random_() % (request.buffer.size() * 8);
      return {request.tag, absl::OkStatus(), request.buffer.subspan(bit / 8, 1),
              std::byte{1} << (bit % 8)};
    }
    return {request.tag};
  }

  // Cuts `request` down to the part that reaches the file.
  Fate decide_write(io::Request& request) {
    if (happens(faults_->write_error_rate)) {
      const size_t blocks = std::max<size_t>(request.buffer.size() / io::kAlignment, 1);
      request.buffer = request.buffer.first(fault_random_() % blocks * io::kAlignment);
      return {request.tag, happens(0.5)
                               ? absl::ErrnoToStatus(ENOSPC, "injected write fault")
                               : absl::DataLossError("injected write fault: Input/output error")};
    }
    if (happens(faults_->lost_write_rate)) request.buffer = {};
    if (faults_->misdirected_write_rate > 0) {
      const std::optional<uint64_t> earlier =
          std::exchange(last_offset_bytes_, request.offset_bytes);
      if (earlier && happens(faults_->misdirected_write_rate)) request.offset_bytes = *earlier;
    }
    return {request.tag};
  }

  void collect() {
    std::vector<io::Completion> real;
    inner_->reap(real);
    for (const io::Completion& completion : real) {
      const Fate fate = std::move(in_flight_.extract(completion.tag).mapped());
      for (std::byte& byte : fate.damaged) byte ^= fate.flipped_bits;
      ready_.push_back({fate.tag, fate.error.ok() ? completion.status : fate.error});
    }
  }

  void deliver_some(std::vector<io::Completion>& completions) {
    std::ranges::shuffle(ready_, order_random_);
    for (size_t count = 1 + order_random_() % ready_.size(); count > 0; --count) {
      completions.push_back(std::move(ready_.back()));
      ready_.pop_back();
    }
  }

  const std::unique_ptr<io::Queue> inner_;
  const std::shared_ptr<Faults> faults_;
  // How often the second is drawn from depends on timing, which must not change the faults.
  std::mt19937_64 fault_random_;
  std::mt19937_64 order_random_;
  uint64_t next_tag_ = 0;
  size_t files_seen_ = 0;
  size_t faulty_files_ = SIZE_MAX;
  std::optional<uint64_t> last_offset_bytes_;
  std::map<uint64_t, Fate> in_flight_;
  std::vector<io::Completion> ready_;
  std::atomic<bool> woken_{false};
};

}  // namespace

std::unique_ptr<io::Queue> make_faulty_queue(std::unique_ptr<io::Queue> inner,
                                             std::shared_ptr<Faults> faults) {
  return std::make_unique<FaultyQueue>(std::move(inner), std::move(faults));
}

}  // namespace spillway::testing
