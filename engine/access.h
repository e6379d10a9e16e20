// Gives callers a tensor's bytes as they would be if no work had been put off.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/core.h"

namespace spillway::engine {

// What a Lease holds.
class Borrowing {
 public:
  static absl::StatusOr<std::unique_ptr<Borrowing>> begin(std::shared_ptr<Core> core,
                                                          std::span<const Range> ranges);
  explicit Borrowing(std::shared_ptr<Core> core) : core_(std::move(core)) {}
  ~Borrowing();

  bool forked() const { return core_->forked(); }
  std::span<std::byte> bytes(size_t range) const { return pin_->bytes(range); }

 private:
  struct Loan {
    std::shared_ptr<Tensor> tensor;
    Segment range;
    Access access;
    // bf16 weights as they were, to find which elements the holder changes. It comes and goes as
    // a gradient does, and is counted as one.
    BufferPtr before;
  };

  absl::StatusOr<tier::Extent> open(const Range& range);
  void close(const Loan& loan);
  absl::Status explain(const absl::Status& status) const;

  const std::shared_ptr<Core> core_;
  absl::InlinedVector<Loan, 2> loans_;
  std::optional<tier::Pin> pin_;
};

// Makes the tensors of a failed lease the subject of its message.
absl::Status with_names(const absl::Status& status, std::span<const std::string> names);

absl::Status write(Core& core, Tensor& tensor, Segment range, const std::byte* bytes);
absl::Status read(Core& core, Tensor& tensor, Segment range, std::byte* bytes);

}  // namespace spillway::engine
