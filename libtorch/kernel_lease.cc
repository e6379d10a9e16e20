#include "libtorch/kernel_lease.h"

#include <cstring>

#include "libtorch/autograd/dequantized.h"
#include "libtorch/autograd/journal.h"

namespace spillway::libtorch {
namespace {

// A custom function may begin within the lease, and has to find the parameters' hooks.
Holds before_use(at::TensorList tensors, Access access) {
  Holds holds{.results_of_steps = StreamedStep::catch_up(tensors)};
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    holds.nodes.push_back(GradientHook::attach(tensor));
    if (StreamedStep::current() != nullptr) StreamedStep::expose(tensor);
  }
  if (MicroBatch* const batch = MicroBatch::current(); batch != nullptr && !tensors.empty())
    holds.turn = batch->before_lease(tensors, access);
  return holds;
}

// `body` gets the bytes of a storage as the store has them.
template <typename Body>
auto with_stored_bytes(const at::Tensor& tensor, const Body& body) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const ManagedStorage& storage = *stored(tensor);
  const Range range = storage.range(Access::kRead);
  const PlacedLease lease(tensor.device(), storage.engine(), {&range, 1});
  return body(bytes_at(lease.bytes().data(), lease.bytes().size(), tensor.device()));
}

}  // namespace

KernelLease::KernelLease(at::TensorList read, at::TensorList written) {
  const StepScope::Busy busy;
  holds_ = {before_use(written, Access::kWrite), before_use(read, Access::kRead)};
  const StepScope::Pause pause;
  for (const at::Tensor& tensor : read) lease_.want(tensor, Access::kRead);
  for (const at::Tensor& tensor : written) {
    if (!tensor.defined()) continue;
    if (Journal* const journal = Journal::current()) journal->before_write(tensor);
    Dequantized::forget(tensor);
    lease_.want(tensor, Access::kWrite);
  }
  const DifferingWrites differing(DifferingWrites::kUntilBackward);
  lease_.acquire();
}

ScratchLease::ScratchLease(at::TensorList tensors) {
  holds_ = before_use(tensors, Access::kRead);
  for (const at::Tensor& tensor : tensors) {
    const ManagedStorage* const storage = stored(tensor);
    const auto is_same = [&](const Copy& copy) { return share_storage(copy.original, tensor); };
    if (storage == nullptr || storage->tiled() || storage->is_leased() ||
        std::ranges::any_of(copies_, is_same)) {
      continue;
    }
    const at::Tensor original =
        tensor_on(tensor.storage(), c10::kByte, {static_cast<int64_t>(storage->bytes()), 1});
    tag(original);
    copies_.push_back(
        {original, with_stored_bytes(tensor, [](const at::Tensor& own) { return own.clone(); })});
  }
  for (const Copy& copy : copies_) stored(copy.original)->open_on(copy.scratch);
}

std::vector<ScratchLease::Copy> ScratchLease::close() {
  for (const Copy& copy : copies_) ManagedStorage::of(copy.original)->close();
  return std::exchange(copies_, {});
}

void ScratchLease::finish() {
  for (const Copy& copy : close()) {
    const bool is_unchanged = with_stored_bytes(copy.original, [&](const at::Tensor& own) {
      return own.is_cpu() ? std::memcmp(own.const_data_ptr(), copy.scratch.const_data_ptr(),
                                        own.nbytes()) == 0
                          : own.equal(copy.scratch);
    });
    if (!is_unchanged) copy.original.copy_(copy.scratch);
  }
}

}  // namespace spillway::libtorch
