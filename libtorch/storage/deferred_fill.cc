#include "libtorch/storage/deferred_fill.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {
namespace {

// The values depend on it, so it follows no setting.
constexpr int64_t kFillPieceElements = 256 << 10;

// Fills are seldom done, and whoever else needs that tensor has to wait.
Mutex& fill_mutex() {
  static auto* const instance = new Mutex(LockLevel::kDeferredFill);
  return *instance;
}

}  // namespace

DeferredFill::DeferredFill(const c10::OperatorHandle& fill, c10::ArrayRef<c10::IValue> given)
    : op(fill), arguments(given.vec()) {
  const c10::ScalarType type = std::exchange(arguments.front(), {}).toTensor().scalar_type();
  auto generator = std::exchange(arguments.back(), {}).toOptional<at::Generator>();
  if (generator && !generator->device().is_cpu()) generator.reset();
  apply(at::detail::empty_cpu({1}, type), at::detail::createCPUGenerator());
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  seed = at::Tensor(at::detail::empty_cpu({}, c10::kLong)).random_(generator).item<int64_t>();
}

void DeferredFill::apply(const at::Tensor& tensor, const at::Generator& generator) const {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  torch::jit::Stack stack = arguments;
  stack.front() = tensor;
  stack.back() = generator;
  op.callBoxed(stack);
}

void ManagedStorage::defer(std::shared_ptr<const DeferredFill> fill) const {
  const UnwindableLock lock(fill_mutex());
  fill_ = std::move(fill);
  has_fill_ = fill_ != nullptr;
}

std::shared_ptr<const DeferredFill> ManagedStorage::take_fill() const {
  if (!has_fill_) return nullptr;
  const UnwindableLock lock(fill_mutex());
  has_fill_ = false;
  return std::exchange(fill_, nullptr);
}

void ManagedStorage::fill_now() const {
  const UnwindableLock lock(fill_mutex());
  if (!fill_) return;
  const at::Generator generator = at::detail::createCPUGenerator(fill_->seed);
  const auto elements = static_cast<int64_t>(storage_.nbytes() / size_of(dtype_));
  for (int64_t at = 0; at < elements; at += kFillPieceElements) {
    const at::Tensor piece =
        at::detail::empty_cpu({std::min(kFillPieceElements, elements - at)}, type_of(dtype_));
    fill_->apply(piece, generator);
    check(engine().write(
        id_, {static_cast<const std::byte*>(piece.const_data_ptr()), piece.nbytes()}, at));
  }
  ++writes_;
  fill_.reset();
  has_fill_ = false;
}

}  // namespace spillway::libtorch
