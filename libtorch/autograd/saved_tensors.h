// Takes over the tensors that autograd saves for backward.
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>

namespace spillway::libtorch {

using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

// C++ has no other way to them than an autograd engine of one's own. It stands in front of the one
// that the program has, whose hooks come first. It does nothing after the first time.
void install_saved_tensor_hooks();

// While one exists, `make` gives the hooks for each tensor that this thread saves. That
// leaves out a backward pass begun meanwhile, which runs on this thread only for some devices.
class HookScope {
 public:
  explicit HookScope(std::function<Hooks()> make);
  ~HookScope();
  HookScope(const HookScope&) = delete;
  HookScope& operator=(const HookScope&) = delete;

  // Null within such a backward pass.
  Hooks make() const;

 private:
  const std::function<Hooks()> make_;
  const int backward_pass_;
  const HookScope* const outer_;
};

// While one exists, a managed tensor that this thread saves comes back as an ordinary copy. That is
// for the backward of an extension, which may ask for its pointer.
class SavingCopies {
 public:
  SavingCopies() { ++depth; }
  ~SavingCopies() { --depth; }
  SavingCopies(const SavingCopies&) = delete;
  SavingCopies& operator=(const SavingCopies&) = delete;

  static bool is_on() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

// With hooks, autograd no longer checks that a saved tensor has stayed as it was.
class VersionCheck {
 public:
  VersionCheck() = default;
  explicit VersionCheck(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()), version_(tensor._version()) {}

  // `tensor` is for the message.
  void check(const at::Tensor& tensor) const;

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  int64_t version_ = 0;
};

}  // namespace spillway::libtorch
