// Offloading for unmodified LibTorch modules. A budget that is too small throws
// c10::OutOfMemoryError, a wrong setting c10::ValueError, and any other failure c10::Error.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/sgd.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <typeinfo>
#include <variant>
#include <vector>

#include "spillway/checkpoint.h"
#include "spillway/config.h"
#include "spillway/memory_report.h"
#include "spillway/plan.h"
#include "spillway/recompute.h"

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace spillway {

class Checkpoint;
class Offload;
class Optimizer;

namespace libtorch {
class Collection;
struct Runtime;
class Trainer;
const std::shared_ptr<Runtime>& runtime_of(const Offload& offload);
Trainer& trainer_of(Optimizer& optimizer);
void load_from(const std::shared_ptr<const CheckpointReader>& reader, const Checkpoint& checkpoint);
}  // namespace libtorch

// Holds managed tensors in place, so that their data pointers are valid, until it is destroyed. It
// keeps them alive.
class [[nodiscard]] TensorLease {
 private:
  friend class Offload;
  struct Impl;
  struct Deleter {
    void operator()(Impl* impl) const;
  };
  std::unique_ptr<Impl, Deleter> impl_;
};

struct BuildOptions {
  // Where the module goes afterwards, as by `manage(module, device)`.
  std::optional<torch::Device> device;
  // What its floating-point tensors are converted to afterwards, one at a time.
  std::optional<torch::Dtype> dtype;
  // False puts off random initial values, for weights that will be loaded. A tensor that nothing
  // overwrites gets them when it is first used.
  bool initialize = true;
};

// A shared handle to one set of budgets. Copies refer to the same one, and the tensors that it
// manages keep it alive. Safe to use from several threads.
//
// A managed tensor works in every LibTorch operation, and its bytes are brought to its device for
// just that operation, on the current stream of the thread that runs it. Raw access (`data_ptr`,
// `accessor`, `torch::save`) throws outside a `lease`.
//
// One that is too large for the budget is used a tile at a time: in products, lookups, recurrent
// layers, element-wise operations and reductions. Any other operation on it is refused by name.
class Offload {
 public:
  explicit Offload(const Config& config = {});
  // One rank of that group, each of which makes this call. They share what they build, manage and
  // train, but for a module's small buffers, and all of it starts with rank 0's values. Each stores
  // 1/N of what they share within its own budgets, and steps on the mean of their gradients.
  // spillway/engine.h lists what all ranks have to do together. The group stays free for other use.
  Offload(const Config& config, c10d::ProcessGroup& group);
  // The one that optimizers use when given none. It has the default Config.
  static Offload process_default();

  // Without a group they are 0 and 1.
  int rank() const;
  int ranks() const;

  // That GPU, which this Offload uses from now on. Where there is none it is the CPU, and a notice
  // on stderr says why. An Offload serves the CPU and one GPU.
  torch::Device device(int index = 0) const;

  // Moves parameters and buffers into the store, such as those of a frozen base, a teacher or
  // an EMA copy. Given a module, it also takes their names for messages and statistics.
  void manage(const torch::nn::Module& module) const;
  // As `module.to(device)` and then `manage(module)`, without ever being whole on the device.
  void manage(torch::nn::Module& module, torch::Device device) const;
  void manage(const std::vector<torch::Tensor>& tensors) const;
  void manage(const torch::Tensor& tensor) const { manage(std::vector{tensor}); }
  // Moves its parameters and its state into the store. See `streamed_step` for its steps.
  void manage(torch::optim::Optimizer& optimizer) const;
  // A std::shared_ptr to a module, or a holder such as torch::nn::Linear.
  template <typename Pointer>
    requires std::derived_from<std::remove_cvref_t<decltype(*std::declval<const Pointer&>())>,
                               torch::nn::Module>
  void manage(const Pointer& module) const {
    manage(*module);
  }

  // Returns `make()`, moving tensors into the store as they are made, so that the model is never
  // whole in RAM, nor any tensor that exceeds the budget. Their values are those of an ordinary
  // construction from the same seed.
  template <std::invocable Make>
  auto build(Make&& make, const BuildOptions& options = {}) const {
    std::optional<std::invoke_result_t<Make>> made;
    run_building([&] { made.emplace(std::forward<Make>(make)()); }, options);
    if constexpr (requires { place(**made, options); }) {
      place(**made, options);
    } else {
      TORCH_CHECK(!options.device && !options.dtype, "spillway: build can move or convert only a ",
                  "module; return a std::shared_ptr to one, or a holder");
    }
    if constexpr (requires { manage(*made); }) manage(*made);
    return *std::move(made);
  }

  // For kernels that use raw pointers. Pass kRead if they only read, which saves a write-back.
  TensorLease lease(const std::vector<torch::Tensor>& tensors,
                    Access access = Access::kWrite) const;
  TensorLease lease(const torch::Tensor& tensor, Access access = Access::kWrite) const {
    return lease(std::vector{tensor}, access);
  }

  // Calls `work(0)` to `work(count - 1)`, and returns their results in a vector unless they are
  // void. Each runs the forward and backward passes of one micro-batch. They take turns block by
  // block, so that they share each fetch of a weight, and the gradients have the plain loop's bits.
  //
  // Each has a thread of its own, with the caller's modes and stream, and only one runs at a time.
  // So `work` must not hold a lock, or keep anything of its own in a variable that the others use,
  // while it calls the model. From its first use of a weight on, it has random numbers of its own.
  // What one throws ends them all and is thrown here; the gradients then have some of their parts.
  // Ranks call it together.
  template <std::invocable<size_t> Work>
  auto interleave(size_t count, Work&& work) const {
    using Result = std::decay_t<std::invoke_result_t<Work, size_t>>;
    if constexpr (std::is_void_v<Result>) {
      run_interleaved(count, std::ref(work), typeid(Work));
    } else {
      std::vector<std::optional<Result>> made(count);
      run_interleaved(count, [&](size_t index) { made[index].emplace(work(index)); }, typeid(Work));
      std::vector<Result> results;
      results.reserve(count);
      for (std::optional<Result>& each : made) results.push_back(*std::move(each));
      return results;
    }
  }

  // A dry run. `step` is one whole step of training on the largest batch, `optimizer.step()`
  // included, and is called up to four times. Afterwards every tensor that it wrote or assigned,
  // Spillway's optimizers, the state of LibTorch's, the gradients and the generators are as they
  // were, and LibTorch's schedulers have not moved. The step's own variables are its to keep.
  // Running out of memory makes a plan that does not fit; other errors are thrown.
  Plan plan(const std::function<void()>& step) const { return plan(std::vector{step}); }
  // For several shapes of batch, since memory outside Spillway does not always grow with size.
  Plan plan(const std::vector<std::function<void()>>& steps) const;

  // Waits for the updates and copies in flight, and throws if one failed.
  void synchronize() const;

  // As their namesakes in spillway/store.h. If a change throws, the old values stay. Tiles keep
  // their size, so no change alters a result.
  Stats stats() const;
  MemoryReport memory_report() const;
  Thresholds thresholds() const;
  void set_thresholds(const Thresholds& thresholds) const;
  void set_budgets(const Budgets& budgets) const;
  void set_lowest_tier(const torch::Tensor& tensor, Tier tier) const;
  Config config() const;

 private:
  friend const std::shared_ptr<libtorch::Runtime>& libtorch::runtime_of(const Offload& offload);
  void run_building(const std::function<void()>& make, const BuildOptions& options) const;
  void run_interleaved(size_t count, const std::function<void(size_t)>& work,
                       const std::type_info& kind) const;
  void place(torch::nn::Module& module, const BuildOptions& options) const;
  std::shared_ptr<libtorch::Runtime> runtime_;
};

// What AdamW, Adam and SGD share. Constructing one moves its parameters into the store and reserves
// the disk for their gradients and state. Parameters are dense fp32, bf16 or fp16 tensors, on the
// CPU or a GPU. It keeps them and its Offload alive. Threads take turns at it.
//
// From its first step on, a parameter has an entry in `state()` whose tensors are undefined.
// Erasing that entry makes it start again.
class Optimizer : public torch::optim::Optimizer {
 public:
  ~Optimizer() override;

  // Starts the update and returns. Any later use of a parameter waits for that parameter's update.
  // If a gradient holds an infinity or a NaN, the whole step is skipped. After 100 such steps
  // in a row, each further one throws.
  torch::Tensor step(LossClosure closure = nullptr) override;
  bool last_step_skipped() const;

  // Divides the gradients by the factor that the loss was multiplied with, without a pass over
  // them. Call it before clipping. After an overflow, `last_step_skipped` says to lower the scale.
  void unscale_grad(double loss_scale);
  // As torch::nn::utils::clip_grad_norm_ over this optimizer's parameters, without a pass over the
  // gradients. Returns their L2 norm before clipping.
  double clip_grad_norm(double max_norm);

  // These throw: the state is in the store, where an archive cannot reach it. See save_checkpoint.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Optimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults, const Offload& offload);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;

 private:
  friend libtorch::Trainer& libtorch::trainer_of(Optimizer& optimizer);
  std::unique_ptr<libtorch::Trainer> trainer_;
};

// Takes the place of the LibTorch optimizer whose options are `Options`.
template <typename Options>
class BasicOptimizer : public Optimizer {
 public:
  explicit BasicOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                          const Options& defaults = {},
                          const Offload& offload = Offload::process_default())
      : Optimizer(groups, std::make_unique<Options>(defaults), offload) {}
  explicit BasicOptimizer(std::vector<torch::Tensor> parameters, const Options& defaults = {},
                          const Offload& offload = Offload::process_default())
      : BasicOptimizer({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults,
                       offload) {}
};

using AdamW = BasicOptimizer<torch::optim::AdamWOptions>;
using Adam = BasicOptimizer<torch::optim::AdamOptions>;
using SGD = BasicOptimizer<torch::optim::SGDOptions>;

// As `optimizer.step(closure)`, for an optimizer of your own with managed parameters. It runs its
// own code, and what it makes and keeps goes into the store. LibTorch's optimizers step like this
// without being asked. Ranks are refused.
torch::Tensor streamed_step(torch::optim::Optimizer& optimizer,
                            const torch::optim::Optimizer::LossClosure& closure = nullptr);

// Names all that a run needs to go on. It refers to what it is given, which has to outlive it.
// Names are of letters, digits, '_' and '-'.
class Checkpoint {
 public:
  // Its parameters and buffers, with their master weights. Gradients are not saved.
  Checkpoint& add(std::string name, torch::nn::Module& module) { return with(name, &module); }
  // Its state, and the options of its groups.
  Checkpoint& add(std::string name, Optimizer& optimizer) { return with(name, &optimizer); }
  // The same for LibTorch's own. LBFGS is refused.
  Checkpoint& add(std::string name, torch::optim::Optimizer& optimizer) {
    auto* const fused = dynamic_cast<Optimizer*>(&optimizer);
    return fused != nullptr ? with(name, fused) : with(name, &optimizer);
  }
  // Its count of steps.
  Checkpoint& add(std::string name, torch::optim::LRScheduler& lr) { return with(name, &lr); }
  Checkpoint& add(std::string name, const torch::Tensor& tensor) { return with(name, tensor); }
  Checkpoint& add(std::string name, std::string& bytes) { return with(name, &bytes); }
  // LibTorch's default generators, of the CPU and of the GPU that an Offload uses.
  Checkpoint& add_random_state(std::string name = "random") { return with(name, {}); }

 private:
  friend class libtorch::Collection;
  using Item =
      std::variant<std::monostate, torch::nn::Module*, Optimizer*, torch::optim::Optimizer*,
                   torch::optim::LRScheduler*, torch::Tensor, std::string*>;
  Checkpoint& with(std::string& name, Item item) {
    items_.emplace_back(std::move(name), std::move(item));
    return *this;
  }
  std::vector<std::pair<std::string, Item>> items_;
};

// As their namesakes in spillway/checkpoint.h. A load may leave parts out, and changes nothing
// unless all the others match and are intact. A weight that is not managed yet gets its master
// once it is.
void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint);
PendingSave save_checkpoint_async(const std::filesystem::path& path, const Checkpoint& checkpoint);
void load_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint);
// For the parts "model", "optimizer" and "random". The last is loaded if it is there.
void save_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer);
PendingSave save_checkpoint_async(const std::filesystem::path& path, torch::nn::Module& model,
                                  torch::optim::Optimizer& optimizer);
void load_checkpoint(const std::filesystem::path& path, torch::nn::Module& model,
                     torch::optim::Optimizer& optimizer);

struct LoadOptions {
  // The name in the file, for a name in the module.
  std::function<std::string(const std::string&)> file_name_of;
  // Lets parameters that the file lacks keep their values, as buffers do anyway.
  bool allow_missing = false;
};

struct LoadReport {
  std::vector<std::string> missing;  // the module's names that were not loaded
  std::vector<std::string> unused;   // the file's
};

// Loads weights from a safetensors file, an index of shards or a folder into the parameters and
// buffers of the same names, converting between floating-point dtypes. Managed ones stay in their
// files until they are written, so those may be replaced but not changed. A tied weight may be
// stored under any one of its names. A damaged header, a missing parameter or a wrong shape throws
// before any weight changes.
LoadReport load_safetensors(const std::filesystem::path& path, torch::nn::Module& module,
                            const LoadOptions& options = {});

struct SaveOptions {
  // Of the floating-point tensors. kFloat gives the master weights. Default: each one's own.
  std::optional<torch::Dtype> dtype;
  Bytes shard_size = Bytes::gib(4);
};

// Streams the parameters and buffers out, as its namesake in spillway/safetensors.h does. A tied
// weight is stored under its first name. Steps of other threads wait for it.
void save_safetensors(const std::filesystem::path& path, const torch::nn::Module& module,
                      const SaveOptions& options = {});

}  // namespace spillway
