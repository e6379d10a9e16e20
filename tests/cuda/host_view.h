// How the CPU's kernels reach tensors that are on a simulated card.
#pragma once

#include <ATen/core/Tensor.h>

namespace spillway::testing {

// A CPU tensor on the same bytes. It does not keep them alive, just as a kernel would not. Any
// other tensor is returned as it is.
at::Tensor host_view(const at::Tensor& tensor);

// Waits for the current stream, so that host views may be used on this thread.
void finish_stream();
// A tensor on the current card with those values. It counts as a kernel's result and not as a copy.
at::Tensor result_on_card(const at::Tensor& values);

// LibTorch's warnings are dropped while one exists.
struct Quiet : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  const c10::WarningUtils::WarningHandlerGuard guard{this};
};

// While one exists, the CPU's default generator draws from that seed.
class SeededDraws {
 public:
  explicit SeededDraws(uint64_t seed);
  ~SeededDraws();
  SeededDraws(const SeededDraws&) = delete;
  SeededDraws& operator=(const SeededDraws&) = delete;

  // Advances a generator of the current card, or its default one.
  static uint64_t next_seed(std::optional<at::Generator> generator = {});

 private:
  at::Tensor state_;
};

}  // namespace spillway::testing
