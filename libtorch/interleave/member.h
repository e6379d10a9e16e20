// One micro-batch of a group. It sees every operation of its thread, hands over at the edges of
// blocks, and waits wherever going on would leave the plain loop's order.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "libtorch/dispatch/op_rules.h"
#include "libtorch/interleave/change_order.h"
#include "libtorch/interleave/device_sums.h"
#include "libtorch/interleave/interleave.h"
#include "libtorch/interleave/process_state.h"
#include "libtorch/interleave/profiler.h"
#include "libtorch/interleave/worker.h"
#include "libtorch/storage/micro_batch.h"

namespace spillway::libtorch {

class Member;

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

inline SharedKey gradient_key(const at::Tensor& parameter) {
  return reinterpret_cast<SharedKey>(parameter.unsafeGetTensorImpl());
}

// What the micro-batches that take turns have in common. Only one thread at a time runs.
struct Group {
  struct Stop {
    size_t block = 0;
    uint64_t live_bytes = 0;  // in the profile
  };

  Runtime& runtime;
  Frontend& frontend;
  ProcessState process;
  // Each member calls it before its first use of a weight. It may make the plan.
  std::function<void(const ManagedStorage&)> on_first_weights;

  std::vector<std::unique_ptr<Member>> members;  // in order
  // These three are from the plan.
  absl::flat_hash_map<uint64_t, Stop> stops;  // by name
  std::vector<bool> block_fits;
  uint64_t outside_bytes = UINT64_MAX;

  uint64_t turn_bytes = 0;  // the most that a member has saved in a block that fits
  ChangeOrder order;
  // The keys of gradients, by their storages.
  absl::flat_hash_map<const c10::StorageImpl*, std::pair<SharedKey, AddressPin>> gradients;
  DeviceSums sums;
  bool has_warned = false;
  bool has_misread = false;  // so the profile no longer fits the work
  std::atomic<bool> is_cancelled = false;
};

// It can hand over before an operation on weights, and after a gradient has arrived. Such a point
// is named after the weights and how often they have been used, so that it has the same name in
// micro-batches that go other ways, and on other ranks.
class Member final : public MicroBatch {
 public:
  // One that is not `watched` runs alone and teaches nothing, so only its generators are looked at.
  Member(Group& group, Worker& worker, size_t index, bool watched)
      : group_(group), worker_(worker), index_(index), watched_(watched) {}

  // On its worker.
  void run(const Work& work);

  // The rest of this part is for the thread that gives the turns.
  Worker& worker() const { return worker_; }
  // The one that it is in, or waits to begin.
  size_t block() const { return block_; }
  bool block_fits() const { return block_ < group_.block_fits.size() && group_.block_fits[block_]; }
  bool is_waiting() const { return may_go_on_ && !may_go_on_(); }
  // In micro-batches of the profile's size, as its first stop has shown.
  double size() const { return size_; }
  bool has_ended() const { return has_ended_; }
  // Teaches the group's order, and returns its profile if it has one.
  std::optional<MicroBatchProfile> end(bool succeeded);

  // Autograd is about to add `incoming` to the gradient of a parameter.
  void before_gradient(const at::Tensor& parameter, const at::Tensor& incoming);

  void run_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                     absl::FunctionRef<void(bool)> run) override;
  Hold before_lease(at::TensorList tensors, Access access) override;
  Hold before_recomputation() override;
  void go_on_alone() override;
  void before_adding_to_gradient(const at::Tensor& parameter) override;
  void before_change(uint64_t key, const at::Tensor& replaces) override;
  bool sum_on_device(const at::Tensor& part, const at::Tensor& values, bool lends) override;
  void end_sum(const at::Tensor& gradient) override { group_.sums.end(gradient); }
  std::optional<uint64_t> activation_allowance(const Runtime& runtime) const override;
  void note_saved(uint64_t bytes) override;
  uint64_t turn_bytes() const override { return block_fits() ? group_.turn_bytes : UINT64_MAX; }
  size_t index() const override { return index_; }

 private:
  struct Operand {
    const at::Tensor* tensor;
    bool is_written;
  };
  using Operands = absl::InlinedVector<Operand, 6>;

  const ManagedStorage* weights_of(const at::Tensor& tensor) const;
  void use_weights(const Operands& operands);
  uint64_t name_next_use(const ManagedStorage& weights, bool of_gradient);
  void pass_point(uint64_t name);
  void pass_point_after_gradient();
  void yield();
  void check_cancelled();

  void note_pass();
  void touch(const Operand& operand);
  void note_place_in_graph(const at::Tensor& tensor);
  void draw_from(const at::Generator& generator);
  // Until that holds for each earlier one that has not ended.
  void wait_for_earlier(absl::FunctionRef<bool(const Member&)> is_done);
  void access(SharedKey key, bool writes, absl::FunctionRef<std::string()> name);
  Accesses::Entry& count(Accesses::Entry& entry) const;
  Accesses::Entry& entry_for(SharedKey key, absl::FunctionRef<AddressPin()> pin);
  void note_parameter(const at::Tensor& parameter, bool may_be_cast);
  void watch_gradient(const at::Tensor& parameter) const;
  void note_arrived();

  Group& group_;
  Worker& worker_;
  const size_t index_;
  const bool watched_;

  size_t block_ = 0;
  double size_ = 1;
  std::function<bool()> may_go_on_;  // set while it waits for earlier ones
  bool has_ended_ = false;
  bool knows_of_cancel_ = false;
  const Hold hold_ = std::make_shared<int>();
  Hold hold_to_end_;

  const ManagedStorage* first_weights_ = nullptr;  // only compared
  absl::flat_hash_map<uint64_t, uint64_t> uses_;   // by the hash of the weights' name
  uint64_t last_name_ = 0;
  bool has_point_due_ = false;
  Profiler profiler_{group_.runtime.activations};
  uint64_t saved_in_turn_bytes_ = 0;

  Accesses accesses_;
  bool has_used_parameters_ = false;  // since its last backward pass
  at::Tensor arrived_;                // the parameter whose gradient came last
};

}  // namespace spillway::libtorch
