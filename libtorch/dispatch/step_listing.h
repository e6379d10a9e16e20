// Lets a thread find the steps that optimizers are taking on other threads.
#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <mutex>

namespace spillway::libtorch {

class StreamedStep;

// A step is listed for as long as this exists. Make and destroy it on the step's thread.
class StepListing {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  explicit StepListing(StreamedStep& step);
  ~StepListing();
  StepListing(const StepListing&) = delete;
  StepListing& operator=(const StepListing&) = delete;

  // No other thread visits the step while this is held.
  Lock lock() const;

  static bool any_on_other_threads();
  static void visit_all(bool also_own, absl::FunctionRef<void(StreamedStep&)> visit);

 private:
  // It outlasts the step for threads that have found it.
  struct Entry;
  struct List;
  static List& list();

  const std::shared_ptr<Entry> entry_;
};

}  // namespace spillway::libtorch
