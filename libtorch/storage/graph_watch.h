// Notices autograd graphs that outlive the step that made them. Safe from several threads.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/mutex.h"

namespace spillway::libtorch {

class GraphWatch {
 public:
  // For a result that was computed from a managed tensor.
  void mark(const at::Tensor& result);
  void end_step();
  // Each optimizer's last loss may well be alive. Anything more gets a warning.
  std::optional<std::string> warning(size_t optimizers) const;

 private:
  // A graph's nodes share the number of the step in which they were made.
  using Token = std::shared_ptr<const uint64_t>;

  mutable Mutex mutex_;
  Token present_ ABSL_GUARDED_BY(mutex_) = std::make_shared<uint64_t>(0);
  std::vector<std::weak_ptr<const uint64_t>> earlier_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::libtorch
