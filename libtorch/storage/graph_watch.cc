#include "libtorch/storage/graph_watch.h"

#include <torch/csrc/autograd/function.h>

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// One optimizer may step this many times for each step of another, as a GAN's critic does.
constexpr uint64_t kLongestRound = 16;

class Marker final : public autograd::FunctionPreHook {
 public:
  explicit Marker(std::shared_ptr<const uint64_t> token) : token_(std::move(token)) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    return gradients;
  }

 private:
  const std::shared_ptr<const uint64_t> token_;
};

}  // namespace

void GraphWatch::mark(const at::Tensor& result) {
  if (!result.requires_grad() || !result.grad_fn()) return;
  const UnwindableLock lock(mutex_);
  result.grad_fn()->add_pre_hook(std::make_unique<Marker>(present_));
}

void GraphWatch::end_step() {
  const UnwindableLock lock(mutex_);
  earlier_.push_back(present_);
  present_ = std::make_shared<uint64_t>(*present_ + 1);
  std::erase_if(earlier_, [](const auto& token) { return token.expired(); });
}

std::optional<std::string> GraphWatch::warning(size_t optimizers) const {
  const UnwindableLock lock(mutex_);
  size_t alive = 0;
  uint64_t age = 0;
  for (const auto& weak : earlier_) {
    if (const Token token = weak.lock()) ++alive, age = std::max(age, *present_ - *token);
  }
  optimizers = std::max<size_t>(optimizers, 1);
  if (alive <= optimizers && age <= kLongestRound * optimizers) return std::nullopt;
  return c10::str("autograd graphs from ", alive, " earlier step", alive > 1 ? "s" : "",
                  " are still alive, the oldest from ", age,
                  " steps ago. The usual cause is keeping a loss or an output, as in "
                  "`running_loss += loss`; keep loss.item<double>() or loss.detach() instead, and "
                  "evaluate under torch::NoGradGuard");
}

}  // namespace spillway::libtorch
