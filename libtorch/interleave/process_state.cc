#include "libtorch/interleave/process_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>

#include "core/checksum.h"

namespace spillway::libtorch {
namespace {

std::span<const std::byte> bytes_of(const RandomState& random, size_t generator) {
  const at::Tensor& state = random.states()[generator].second;
  return {static_cast<const std::byte*>(state.const_data_ptr()), state.nbytes()};
}

bool is_same(const RandomState& a, const RandomState& b, size_t generator) {
  return std::ranges::equal(bytes_of(a, generator), bytes_of(b, generator));
}

}  // namespace

ProcessState::Kernels::Kernels()
    : cudnn(at::globalContext().userEnabledCuDNN()),
      flash_attention(at::globalContext().userEnabledFlashSDP()),
      efficient_attention(at::globalContext().userEnabledMemEfficientSDP()),
      math_attention(at::globalContext().userEnabledMathSDP()),
      cudnn_attention(at::globalContext().userEnabledCuDNNSDP()) {}

void ProcessState::Kernels::restore() const {
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(cudnn);
  context.setSDPUseFlash(flash_attention);
  context.setSDPUseMemEfficient(efficient_attention);
  context.setSDPUseMath(math_attention);
  context.setSDPUseCuDNN(cudnn_attention);
}

ProcessState::ProcessState(std::vector<c10::Device> devices)
    : devices_(std::move(devices)), random_(devices_), drawn_from_(random_.states().size()) {}

void ProcessState::enter(size_t index) {
  const auto [found, is_new] = own_.try_emplace(index, Own{kernels_});
  Own& own = found->second;
  own.kernels.restore();
  (own.random ? *own.random : random_).restore();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const bool wanted = i < own.requires_grad.size() ? own.requires_grad[i] : parameters_[i].second;
    if (const auto parameter = parameters_[i].first.lock();
        parameter && parameter->requires_grad() != wanted) {
      parameter->set_requires_grad(wanted);
    }
  }
  if (!is_new) return;
  for (const auto& [generator, state] : random_.states())
    own.first_seeds.push_back(generator.current_seed());
}

// A cached cast is a node of one micro-batch's graph, which the next must not take for its own.
void ProcessState::leave(size_t index) {
  Own& own = own_.at(index);
  own.kernels = Kernels();
  (own.random ? *own.random : random_) = RandomState(devices_);
  at::autocast::clear_cache();
  own.requires_grad.clear();
  for (const auto& [weak, first] : parameters_) {
    const auto parameter = weak.lock();
    own.requires_grad.push_back(parameter ? parameter->requires_grad() : first);
  }
}

void ProcessState::note_parameter(const at::Tensor& parameter) {
  if (noted_.insert(parameter.unsafeGetTensorImpl()).second)
    parameters_.emplace_back(WeakTensor(parameter.getIntrusivePtr()), parameter.requires_grad());
}

// A recomputation that began before the fork has restored the state of that time, and comes here
// with the very state that the first call had.
void ProcessState::fork(size_t index) {
  Own& own = own_.at(index);
  const RandomState now(devices_);
  const bool is_first = !own.before_fork;
  if (is_first) own.before_fork = random_ = now;
  for (size_t i = 0; i < now.states().size(); ++i) {
    at::Generator generator = now.states()[i].first;
    // Work that has set a seed has generators of its own already.
    if (generator.current_seed() != own.first_seeds[i] || !is_same(now, *own.before_fork, i))
      continue;
    const std::array<uint64_t, 2> source = {checksum(bytes_of(now, i)), index};
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(checksum(std::as_bytes(std::span(source))));
  }
  if (is_first) own.random = own.after_fork = RandomState(devices_);
}

void ProcessState::end(size_t index) {
  const Own own = std::move(own_.extract(index).mapped());
  kernels_ = own.kernels;
  if (own_.empty()) parameters_.clear(), noted_.clear();
  for (size_t i = 0; own.random && i < drawn_from_.size(); ++i) {
    if (!is_same(*own.random, *own.after_fork, i)) drawn_from_[i] = true;
  }
}

void ProcessState::finish() {
  constexpr uint64_t kPhiloxStride = 4;
  kernels_.restore();
  random_.restore();
  for (size_t i = 0; i < drawn_from_.size(); ++i) {
    if (!drawn_from_[i]) continue;
    at::Generator generator = random_.states()[i].first;
    const std::lock_guard lock(generator.mutex());
    if (generator.device().is_cpu()) {
      generator.get<at::CPUGeneratorImpl>()->random();
    } else {
      generator.set_offset(generator.get_offset() + kPhiloxStride);
    }
  }
}

}  // namespace spillway::libtorch
