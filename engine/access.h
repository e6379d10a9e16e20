// Gives callers a tensor's bytes as they would be if no work had been put off.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/core.h"

namespace spillway::engine {

// What a Lease holds.
class Borrowing {
 public:
  explicit Borrowing(std::shared_ptr<Core> core) : core_(std::move(core)) {}
  virtual ~Borrowing() {
    if (traced_.first) core_->trace()->span("compute", traced_.first->get(), traced_.second);
  }

  bool forked() const { return core_->forked(); }
  virtual std::span<std::byte> bytes(size_t range) const = 0;

 protected:
  // The trace shows the time for which a lease is held as the caller's computing.
  void trace_from_now(const Tensor& tensor) {
    if (core_->trace() != nullptr) traced_ = {tensor.label, TraceLog::Clock::now()};
  }

  const std::shared_ptr<Core> core_;

 private:
  std::pair<NamePtr, TraceLog::Clock::time_point> traced_;
};

class HostBorrowing final : public Borrowing {
 public:
  static absl::StatusOr<std::unique_ptr<Borrowing>> begin(std::shared_ptr<Core> core,
                                                          std::span<const Range> ranges);
  using Borrowing::Borrowing;
  ~HostBorrowing() override;

  std::span<std::byte> bytes(size_t range) const override { return pin_->bytes(range); }

 private:
  struct Loan {
    std::shared_ptr<Tensor> tensor;
    Segment range;
    Access access;
  };

  absl::StatusOr<tier::Extent> open(const Range& range);
  void close(const Loan& loan);
  void note_use(const Tensor& tensor, const tier::Extent& extent) const;

  absl::InlinedVector<Loan, 2> loans_;
  std::optional<tier::Pin> pin_;
};

// Makes the tensors of a failed lease the subject of its message.
absl::Status with_names(const absl::Status& status,
                        std::span<const std::shared_ptr<Tensor>> tensors);

// Does the work on a tensor that was put off, as far as that access would notice it. A reader of
// the elements before `end_elements` does not wait for the update of the others.
absl::Status make_current(Core& core, Tensor& tensor, Access access,
                          uint64_t end_elements = Range::kToEnd)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
// Two tiers hold two copies, and a write to one would not show in the other.
absl::Status check_one_tier(Tensor& tensor, Tier tier, Access access)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
// Changes the host's copy alone.
absl::Status store_values(Core& core, Tensor& tensor, Segment range, const std::byte* bytes)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

void prefetch(Core& core, const Range& range, Tier tier);
absl::Status write(Core& core, Tensor& tensor, Segment range, const std::byte* bytes);
absl::Status read(Core& core, Tensor& tensor, Segment range, std::byte* bytes);

}  // namespace spillway::engine
