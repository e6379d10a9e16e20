// The real drive behind a limiter, with a rate for reads and one for writes, whose times add up.
#pragma once

#include <deque>
#include <map>
#include <thread>

#include "io/queue.h"
#include "tier/disk/drive_meter.h"

namespace spillway::bench {

// Requests take the modelled drive one after another. Each ends once it has had its time there and
// the real drive has done it too, so the rates should be well below the real ones.
class ModelledDrive final : public io::Queue {
 public:
  ModelledDrive(std::unique_ptr<io::Queue> real, tier::DriveRates rates)
      : real_(std::move(real)), rates_(rates) {}

  void submit(std::span<const io::Request> requests) override {
    for (const io::Request& request : requests) {
      const auto bytes = static_cast<double>(request.buffer.size());
      const std::chrono::duration<double> seconds(request.op == io::Op::kRead
                                                      ? rates_.seconds_for(bytes, 0)
                                                      : rates_.seconds_for(0, bytes));
      busy_until_ = std::max(busy_until_, Clock::now()) +
                    std::chrono::duration_cast<Clock::duration>(seconds);
      due_.emplace_back(request.tag, busy_until_);
    }
    real_->submit(requests);
  }

  // It may miss a `wake` while it sleeps, when the drive is busy and could start nothing anyway.
  void reap(std::vector<io::Completion>& completions) override {
    if (!first_is_done()) {
      std::vector<io::Completion> real;
      real_->reap(real);
      for (io::Completion& each : real) done_[each.tag] = std::move(each.status);
    }
    if (first_is_done()) std::this_thread::sleep_until(due_.front().second);
    for (; first_is_done() && due_.front().second <= Clock::now(); due_.pop_front())
      completions.push_back({due_.front().first, done_.extract(due_.front().first).mapped()});
  }

  void wake() override { real_->wake(); }
  void add_file(io::FileRef file) override { real_->add_file(file); }
  uint64_t register_memory(std::span<std::byte> memory) override {
    return real_->register_memory(memory);
  }
  std::string name() const override { return real_->name(); }

 private:
  using Clock = std::chrono::steady_clock;

  bool first_is_done() const { return !due_.empty() && done_.contains(due_.front().first); }

  const std::unique_ptr<io::Queue> real_;
  const tier::DriveRates rates_;
  Clock::time_point busy_until_;
  std::deque<std::pair<uint64_t, Clock::time_point>> due_;
  std::map<uint64_t, absl::Status> done_;
};

}  // namespace spillway::bench
