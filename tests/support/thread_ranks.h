// Ranks as threads of one process, with collectives of their own.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <functional>
#include <mutex>
#include <numeric>
#include <thread>

#include "spillway/collectives.h"

namespace spillway::testing {

class ThreadRanks {
 public:
  explicit ThreadRanks(int count, std::chrono::milliseconds timeout = std::chrono::minutes(1))
      : count_(count), timeout_(timeout), posts_(count) {}

  // Returns when each rank's `body` has.
  void run(const std::function<void(int, const std::shared_ptr<Collectives>&)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(count_);
    for (int rank = 0; rank < count_; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          body(rank, std::make_shared<Member>(*this, rank));
        } catch (const std::exception& error) {
          ADD_FAILURE() << "rank " << rank << ": " << error.what();
          cut();  // or the others would wait for it until their timeout
        }
      });
    }
  }

  // As if the network had gone.
  void cut() {
    const std::lock_guard lock(mutex_);
    is_cut_ = true;
    changed_.notify_all();
  }

 private:
  using Parts = std::vector<std::vector<std::byte>>;

  class Member final : public Collectives {
   public:
    Member(ThreadRanks& group, int rank) : group_(group), rank_(rank) {}

    int rank() const override { return rank_; }
    int ranks() const override { return group_.count_; }
    std::chrono::milliseconds timeout() const override { return group_.timeout_; }

    absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
      return group_.swap(rank_, Parts(ranks(), {own.begin(), own.end()}), all,
                         std::vector<uint64_t>(ranks(), own.size()));
    }
    absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                            std::span<std::byte> received,
                            std::span<const uint64_t> received_bytes) override {
      Parts parts;
      for (const uint64_t bytes : sent_bytes) {
        const auto part = std::exchange(sent, sent.subspan(bytes)).first(bytes);
        parts.emplace_back(part.begin(), part.end());
      }
      return group_.swap(rank_, std::move(parts), received, received_bytes);
    }

   private:
    ThreadRanks& group_;
    const int rank_;
  };

  absl::Status swap(int rank, Parts parts, std::span<std::byte> received,
                    std::span<const uint64_t> received_bytes) {
    std::unique_lock lock(mutex_);
    posts_[rank] = std::move(parts);
    const uint64_t turn = turns_;
    if (++posted_ == posts_.size()) {
      delivered_ = std::exchange(posts_, std::vector<Parts>(posts_.size()));
      posted_ = 0;
      ++turns_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return is_cut_ || turns_ > turn; });
    if (turns_ == turn) return absl::UnavailableError("the network is gone");
    for (size_t from = 0; from < delivered_.size(); ++from) {
      const std::vector<std::byte>& part = delivered_[from][rank];
      if (part.size() != received_bytes[from]) return absl::InternalError("the sizes differ");
      std::ranges::copy(part, std::exchange(received, received.subspan(part.size())).begin());
    }
    return absl::OkStatus();
  }

  const int count_;
  const std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Parts> posts_;
  std::vector<Parts> delivered_;
  size_t posted_ = 0;
  uint64_t turns_ = 0;
  bool is_cut_ = false;
};

}  // namespace spillway::testing
