// Training on a store: gradients, clipping, and the update pipelined behind the next forward pass.
#pragma once

#include <functional>
#include <vector>

#include "spillway/collectives.h"
#include "spillway/interleaving.h"
#include "spillway/plan.h"
#include "spillway/store.h"

namespace spillway {
namespace engine {
class HeldEngines;
}

// What an update rule keeps for one parameter, such as Adam's moments, and its count of steps.
enum class StateId : uint64_t { kNone };

struct Parameter {
  TensorId weights = TensorId::kNone;
  TensorId gradient = TensorId::kNone;
  StateId state = StateId::kNone;
  // Where it starts in `weights`, when several parameters share one flat tensor.
  uint64_t offset_elements = 0;
};

template <typename Options>
struct GroupWith {
  std::span<const Parameter> parameters;
  Options options;
};
using ParameterGroup = GroupWith<AdamOptions>;
using RuleGroup = GroupWith<RuleOptions>;

// Names the first hyperparameter that is out of range. `step` checks this too.
absl::Status validate(const AdamOptions& options);
absl::Status validate(const RuleOptions& options);

struct Clipping {
  double norm = 0;  // before clipping
  float scale = 1;
};

// One step of training is: lease weights for the forward and backward passes, `accumulate` each
// gradient, `clip_grad_norm` if wanted, `step`, and `clear` the gradients. It is safe from several
// threads. Those that unscale, clip, step, save or load take turns.
//
// Work that is put off is never observable. Leasing, reading or writing a tensor first waits for
// its update, and a gradient shows its clipped values. If an update fails in the background, that
// error is the result of every later call, until `save_checkpoint` has rescued the run. An error
// of the device is final, and so is one that leaves state half changed.
class Engine : public Store {
 public:
  static absl::StatusOr<Engine> create(const Config& config = {});
  // One of several ranks, each of which makes this call. They train only shared tensors, whole, on
  // the mean of their gradients. The budgets are this rank's own. It keeps `collectives`.
  //
  // Any rank may read shared weights, masters and state, accumulate, clear and remove, in any
  // order. All make these calls together: adding a shared tensor or a state, writing one (which
  // gives it rank 0's values), reading a gradient, unscaling, clipping, stepping, planning, saving
  // and loading. If they differ in that, or one fails, dies or outlasts the timeout, each gets a
  // final error.
  static absl::StatusOr<Engine> create(const Config& config,
                                       const std::shared_ptr<Collectives>& collectives);
  // `create` ends with this. Tests use it to put an engine on a drive that fails.
  explicit Engine(std::shared_ptr<engine::Components> components) : Store(std::move(components)) {}

  // Without collectives they are 0 and 1.
  int rank() const;
  int ranks() const;
  // Every rank's `own`, in their order. All call it together.
  absl::StatusOr<std::vector<std::string>> all_gather(const std::string& own);
  // Ends this rank's part, as destruction does. It waits while the others still read its shares,
  // until they have ended too or have asked for nothing for 10 seconds.
  void leave();

  // Adds shared weights of zeros with their gradient and state. The dtype is fp32, bf16 or fp16.
  // The state is Adam's, or that of the given rule, and only that rule can step it.
  absl::StatusOr<Parameter> add_parameter(const TensorSpec& spec, bool amsgrad = false);
  absl::StatusOr<Parameter> add_parameter(const TensorSpec& spec, const RuleOptions& rule);
  // The parts of that, for `elements` of the weights. Several optimizers may each have a state.
  absl::StatusOr<TensorId> add_gradient(TensorId weights, uint64_t elements);
  // The same in fp32, whatever the weights' dtype. Ranks do not offer it.
  absl::StatusOr<TensorId> add_fp32_gradient(TensorId weights, uint64_t elements);
  absl::StatusOr<StateId> add_state(TensorId weights, uint64_t elements, bool amsgrad = false);
  absl::StatusOr<StateId> add_state(TensorId weights, uint64_t elements, const RuleOptions& rule);
  // An unknown id is ignored.
  void remove(StateId state);
  using Store::remove;

  // Adds one micro-batch's values, in the gradient's dtype, to it. A failure either
  // changes nothing, or is the gradient's error until it is cleared.
  absl::Status accumulate(TensorId gradient, std::span<const std::byte> values);
  // The same for a part of the gradient, so that it never has to exist whole. What is left out
  // counts as zeros. Parts that follow each other from the start cost no more than the whole.
  absl::Status accumulate(TensorId gradient, std::span<const std::byte> values,
                          uint64_t offset_elements);
  // The same for all values, in device memory, once the work so far on `stream` has made them.
  // Later work on that stream may reuse their memory: they are copied into the device budget, and
  // from there to the host in the background.
  absl::Status accumulate(TensorId gradient, std::span<const std::byte> values,
                          DeviceStream stream);
  // The same for a part. With an `owner` nothing is copied on the device: the values go down from
  // where they are, and must not change while the engine keeps that owner. It lets go of it within
  // a later `accumulate`, `step`, `synchronize` or `release_device_memory`, on that caller's
  // thread. Besides the newest, it keeps no more than an eighth of `device_budget`, or else 1/32 of
  // the limit.
  absl::Status accumulate(TensorId gradient, std::span<const std::byte> values,
                          uint64_t offset_elements, DeviceStream stream,
                          std::shared_ptr<const void> owner = nullptr);
  // For micro-batches that the caller sums on the device, so that the gradient comes down once. The
  // `sum` takes the place of the gradient's values, so it starts from those if `has_values` says
  // that they are not just zeros. It has the gradient's dtype, or fp32 under `accumulate_in_fp32`.
  // The owner is as above, and is needed. Ranks do not offer these two.
  absl::Status replace(TensorId gradient, std::span<const std::byte> sum, DeviceStream stream,
                       std::shared_ptr<const void> owner);
  absl::StatusOr<bool> has_values(TensorId gradient);
  // Among ranks, it sends the gradients so far, and lets those that have more of them go on.
  // Without it they wait for this one's next gradients or its step, for 30 seconds at most.
  absl::Status end_backward();
  // Frees a gradient's bytes without waiting for its update. After `clear`, steps pass its
  // parameter over, as they do with a new gradient. After `zero`, they update it with zeros.
  absl::Status clear(TensorId gradient);
  absl::Status zero(TensorId gradient);

  // Divides the gradients by the factor that the loss was multiplied with. The update applies that,
  // so it costs no pass over them, unless clipping follows and it is no power of two or they are
  // fp16.
  absl::Status unscale_grad(std::span<const Parameter> parameters, double loss_scale);
  // Scales the gradients so that their joint L2 norm is at most `max_norm`. It costs no pass over
  // them: their squares were summed on the way in, and the update applies the scale.
  absl::StatusOr<Clipping> clip_grad_norm(std::span<const Parameter> parameters, double max_norm);
  // The two halves of that, for one gradient of an engine without ranks. The factor is from 0 to 1.
  absl::StatusOr<double> gradient_norm(TensorId gradient);
  absl::Status scale_gradient(TensorId gradient, float factor);

  // Starts the updates, in the order in which the weights will be needed, and returns true. If a
  // gradient holds an infinity or a NaN, it changes nothing and returns false. A notice names the
  // first such gradient, and after 100 of these steps in a row each further one is an error. No
  // lease of these weights or gradients may be open.
  absl::StatusOr<bool> step(std::span<const ParameterGroup> groups);
  absl::StatusOr<bool> step(std::span<const Parameter> parameters, const AdamOptions& options);
  absl::StatusOr<bool> step(std::span<const RuleGroup> groups);
  // It is a template so that options in braces still mean Adam's.
  absl::StatusOr<bool> step(std::span<const Parameter> parameters,
                            const std::same_as<SgdOptions> auto& options) {
    const RuleGroup group{parameters, options};
    return step({&group, 1});
  }

  // About how much a step of those will write to this process's drives, once the run is steady.
  absl::StatusOr<Bytes> forecast_writes(std::span<const RuleGroup> groups) const;

  // Hints for an optimizer of the caller's own, which leases weights, gradients and its state
  // between these two calls. Its gradients are then read ahead like the rest. With `first_weights`,
  // by which that optimizer is known, it counts as a step. Pass kNone where `step` or another such
  // call does that for the same backward pass. Each call that succeeds needs its `end_own_step`.
  absl::Status begin_own_step(TensorId first_weights);
  void end_own_step();

  // As `read`, but gives the master weights, which have the low bits that 16-bit weights lack.
  absl::Status read_masters(TensorId weights, std::span<float> masters,
                            uint64_t offset_elements = 0);
  // A weight that a caller writes keeps its master if it has its old value again by the next step.
  // This gives the masters that such weights would keep.
  absl::Status read_last_masters(TensorId weights, std::span<float> masters,
                                 uint64_t offset_elements = 0);
  // Sets those. No weight changes, and one that differs from its master at the next step loses it.
  absl::Status write_masters(TensorId weights, std::span<const float> masters,
                             uint64_t offset_elements = 0);

  // These are for file formats of one's own. They show what the updates in flight will leave.
  absl::StatusOr<StateSummary> summarize(StateId state);
  absl::Status read_state(StateId state, size_t array, std::span<std::byte> bytes,
                          uint64_t offset_bytes = 0);
  // The same for the arrays of the exact format, whichever the engine has.
  absl::Status read_moments(StateId state, size_t array, std::span<float> values,
                            uint64_t offset_elements = 0);
  // The arrays are whole, and are converted if their format is not the engine's.
  absl::Status write_state(StateId state, const StateSummary& summary,
                           std::span<const std::span<const std::byte>> arrays);
  // The same for a part, which begins and ends at a multiple of 32 elements or at the end. With
  // empty arrays it sets the summary alone.
  absl::Status write_state(StateId state, const StateSummary& summary,
                           std::span<const std::span<const std::byte>> arrays,
                           uint64_t offset_elements);

  // Waits for every update and copy in flight, and gives the error of one that failed.
  absl::Status synchronize();

  // Says how that many micro-batches like this one should take turns, and reserves the disk for
  // their activations. Ranks call it together. See `begin_block` for running them.
  absl::StatusOr<Interleaving> plan_interleaving(const MicroBatchProfile& profile,
                                                 uint64_t micro_batches);

  // A dry run. Each of `steps` is a whole step of training on a batch of another shape. It calls
  // each once, and the slowest up to three times more. Meanwhile `step` moves the same bytes as
  // ever and changes none. A step that returns kResourceExhausted makes a plan that does not fit,
  // and any other error is returned. Steps of other threads are refused meanwhile.
  absl::StatusOr<Plan> plan(std::span<const std::function<absl::Status()>> steps);

 private:
  friend class engine::HeldEngines;
};

}  // namespace spillway
