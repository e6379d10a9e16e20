// A parameter's optimizer state, and its arrays as tensors under the names that PyTorch gives them.
#pragma once

#include <map>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// Adam has "step", and "exp_avg" with "exp_avg_sq" or, for compact state, "codes", "scales" and
// "seed". It may also have "max_exp_avg_sq". SGD may have "momentum_buffer", and with compact state
// has "rounding", which holds its count of steps and its seed. A 16-bit parameter adds "master".
using StateTensors = std::map<std::string, at::Tensor>;

// It belongs to whoever holds it, so it can pass to another parameter or optimizer of its Offload.
class StoredState {
 public:
  // Zeros, for a managed parameter.
  StoredState(const at::Tensor& parameter, const RuleOptions& options);
  ~StoredState() { runtime_->engine.remove(id_); }
  StoredState(const StoredState&) = delete;
  StoredState& operator=(const StoredState&) = delete;

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  StateId id() const { return id_; }
  StateSummary summary() const { return check(runtime_->engine.summarize(id_)); }
  // The order of its elements, which is that of the parameter when it was last trained.
  const Layout& layout() const { return layout_; }
  // For arrays that have been loaded in that order.
  void note_layout(Layout layout) { layout_ = std::move(layout); }
  // Puts its elements into that parameter's order.
  void reorder_for(const at::Tensor& parameter);

  // The names that its arrays have in the exact format, whichever format it has.
  std::vector<std::string> names() const;
  // A managed copy of one of those.
  at::Tensor read(const std::string& name, c10::Device device) const;
  // Managed copies on the CPU of all that it stores, in its own format.
  StateTensors copy() const;

  // Throws unless those are the whole state of such a parameter. `what` starts the message.
  static void check_whole(RuleKind rule, const StateTensors& tensors, const at::Tensor& parameter,
                          const std::string& what);
  // Takes tensors that have passed that check. Exact state without a seed gets `seed`.
  void replace(const StateTensors& tensors, uint64_t seed);
  // Takes any of "step" and the names above, and keeps the rest.
  void change(const StateTensors& tensors);

 private:
  void write(const StateSummary& summary, const StateTensors& tensors);

  std::shared_ptr<Runtime> runtime_;
  std::string name_;
  StateId id_;
  Layout layout_;
};

// The masters of a managed 16-bit parameter, as a managed tensor on the CPU.
at::Tensor copy_of_masters(const at::Tensor& parameter);
// They may be managed, and have any layout.
void set_masters(const at::Tensor& parameter, const at::Tensor& masters);

}  // namespace spillway::libtorch
