// The processes that train a model together. An engine has one kind of group from its start.
#pragma once

#include "engine/access/local_tensors.h"
#include "engine/access/registry.h"

namespace spillway::engine {

// All ranks have come to the same call, and all that they queued before it has been done. While
// this exists, no other rank reads or changes what this one stores.
struct Barrier {
  std::vector<std::string> notes;  // one from each rank
  std::shared_ptr<void> hold;
};

// As it is, this is the group of one process. Safe from several threads.
class Group {
 public:
  Group(LocalTensors& tensors, const Registry& registry) : tensors_(tensors), registry_(registry) {}
  virtual ~Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  virtual int rank() const { return 0; }
  virtual int ranks() const { return 1; }

  // All ranks call the functions down to `note_step` together. `what` says what for, and follows
  // "waits to" in messages. An error that one rank brings is the result on all of them.
  virtual absl::StatusOr<Barrier> barrier(const std::string& what,
                                          const absl::StatusOr<std::string>& own);
  absl::StatusOr<std::vector<std::string>> all_gather(const std::string& what,
                                                      const absl::StatusOr<std::string>& own);
  absl::Status agree(const std::string& what, const absl::Status& own);
  // The sum of the ranks' numbers. It leaves the barrier in `kept`, unless that is null.
  absl::StatusOr<double> add_up(const std::string& what, const absl::StatusOr<double>& own,
                                Barrier* kept = nullptr);

  virtual absl::StatusOr<TensorAccessPtr> add(const TensorSpec& spec) {
    return tensors_.make(spec);
  }
  virtual absl::StatusOr<StateAccessPtr> add_state(const TensorAccessPtr& weights,
                                                   uint64_t elements, const RuleOptions& options) {
    return tensors_.make_state(weights->tensor, elements, options);
  }
  // For each parameter, the gradient that this process is to apply to what it stores, or null.
  virtual absl::StatusOr<std::vector<TensorPtr>> gradients_of(std::span<const Parameter> parameters,
                                                              const std::string& what);
  // Those parameters have been stepped, or their step skipped.
  virtual void note_step(std::span<const Parameter> /*parameters*/) {}

  // As their namesakes in spillway/engine.h.
  virtual absl::Status end_backward() { return absl::OkStatus(); }
  virtual void leave() {}
  virtual void report(Stats& /*stats*/) const {}

 protected:
  LocalTensors& tensors_;
  const Registry& registry_;
};

}  // namespace spillway::engine
