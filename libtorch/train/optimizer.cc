#include "libtorch/train/trainer.h"
#include "spillway/libtorch.h"

namespace spillway {
namespace {

[[noreturn]] void refuse_archive() {
  TORCH_CHECK(false, "spillway: the optimizer's state is offloaded, and torch::save and ",
              "torch::load cannot reach it; use spillway::save_checkpoint and load_checkpoint");
}

}  // namespace

libtorch::Trainer& libtorch::trainer_of(Optimizer& optimizer) { return *optimizer.trainer_; }

Optimizer::Optimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     const Offload& offload)
    : torch::optim::Optimizer(groups, std::move(defaults)),
      trainer_(std::make_unique<libtorch::Trainer>(libtorch::runtime_of(offload), *this)) {}

Optimizer::Optimizer(Optimizer&& other) noexcept
    : torch::optim::Optimizer(std::move(static_cast<torch::optim::Optimizer&>(other))),
      trainer_(std::move(other.trainer_)) {
  if (trainer_) trainer_->move_to(*this);
}

Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  trainer_ = std::move(other.trainer_);
  torch::optim::Optimizer::operator=(std::move(other));
  if (trainer_) trainer_->move_to(*this);
  return *this;
}

Optimizer::~Optimizer() = default;

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  const libtorch::Runtime::Turn turn = trainer_->runtime()->take_turn();
  trainer_->step();
  return loss;
}

bool Optimizer::last_step_skipped() const { return trainer_->last_step_skipped(); }

void Optimizer::unscale_grad(double loss_scale) {
  const libtorch::Runtime::Turn turn = trainer_->runtime()->take_turn();
  trainer_->unscale_grad(loss_scale);
}

double Optimizer::clip_grad_norm(double max_norm) {
  const libtorch::Runtime::Turn turn = trainer_->runtime()->take_turn();
  return trainer_->clip_grad_norm(max_norm);
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_archive(); }
void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_archive(); }

}  // namespace spillway
