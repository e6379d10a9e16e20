#include "libtorch/storage/gradients.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include "core/borrowed_threads.h"
#include "libtorch/storage/micro_batch.h"
#include "libtorch/storage/reordering.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// at::parallel_for is serial in code that is built without LibTorch's own OpenMP. An iterator's
// loop is split within LibTorch.
void on_intra_op_threads(size_t count, BorrowedThreads::Work work) {
  // The engine's chunks are pinned now, so this must not ask it to make way as our allocator would.
  const at::TensorBase items = at::detail::empty_generic(
      {static_cast<int64_t>(count)}, c10::GetDefaultCPUAllocator(),
      c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, std::nullopt);
  const auto* const first = static_cast<const char*>(items.const_data_ptr());
  const auto loop = [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
    for (int64_t i = 0; i < size; ++i) work(data[0] - first + i);
  };
  at::TensorIteratorConfig().add_const_input(items).build().for_each(loop, /*grain_size=*/1);
}

void accumulate_tiles(const at::Tensor& gradient, const at::Tensor& values, uint64_t tile_bytes,
                      bool lends) {
  std::vector<Tile> tiles = split(gradient.sizes(), gradient, tile_bytes, gradient.itemsize());
  // The gradient of one expert comes as that of them all.
  if (const ManagedStorage* const source = whole_gradient(values)) {
    const auto is_zero = [&](const Tile& tile) {
      const Layout part = tile.of(Layout(values));
      return source->is_untouched(part.offset, part.span());
    };
    if (!std::ranges::all_of(tiles, is_zero)) std::erase_if(tiles, is_zero);
  }
  each_tile(tiles, {gradient, values}, Tier::kHost, [&](const Tile& tile) {
    add_to_gradient(tile.of(gradient),
                    *Window(tile.of(values), Access::kRead, Window::Route::kOnHost), lends);
  });
}

// Adds values to a whole managed gradient.
void accumulate(const at::Tensor& gradient, const at::Tensor& values, bool lends) {
  const ManagedStorage& storage = *stored(gradient);
  if (!storage.tiled() && stored(values) == nullptr)
    return add_to_gradient(gradient, values, lends);
  // A longer lease might have to join pinned memory, and that waits for the card.
  if (gradient.is_cuda() && !storage.shared() && whole_gradient(values) != nullptr &&
      same_layout(gradient.sizes(), gradient.strides(), values)) {
    const Layout flat(gradient.numel(), 1);
    return accumulate_tiles(view_of(gradient, flat), view_of(values, flat),
                            storage.runtime()->chunk_bytes, lends);
  }
  accumulate_tiles(gradient, in_order_of(values, gradient), storage.tiles().tile_bytes, lends);
}

}  // namespace

void ManagedStorage::note_added(int64_t first, int64_t count) {
  const UnwindableLock lock(mutex_);
  added_ = {std::min(added_.first, first), std::max(added_.second, first + count)};
}

bool ManagedStorage::is_untouched(int64_t first, int64_t count) const {
  const UnwindableLock lock(mutex_);
  return writes_ == 0 && !shared() && (first >= added_.second || first + count <= added_.first);
}

void add_to_gradient(const at::Tensor& part, const at::Tensor& given, bool lends) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const int64_t span = Layout(part).span();
  stored(part)->note_added(part.storage_offset(), span);
  const c10::Device device = given.device() == part.device() ? part.device() : c10::kCPU;
  at::Tensor values = given;
  if (values.device() != device || values.dtype() != part.dtype() || values.is_neg() ||
      values._is_zerotensor() || span != part.numel() ||
      !same_layout(part.sizes(), part.strides(), values)) {
    const c10::NoGradGuard no_grad;
    values = at::empty({span}, part.options().device(device));
    if (span != part.numel()) values.zero_();
    values.as_strided(part.sizes(), part.strides()).copy_(given);
    lends = true;
  }
  if (MicroBatch* const batch = MicroBatch::current();
      batch != nullptr && batch->sum_on_device(part, values, lends)) {
    return;
  }
  const ManagedStorage& storage = *stored(part);
  Engine& engine = storage.engine();
  const std::span bytes(static_cast<const std::byte*>(values.const_data_ptr()),
                        span * part.element_size());
  if (!device.is_cpu()) {
    const auto owner = lends && ManagedStorage::of(values) == nullptr
                           ? std::make_shared<c10::Storage>(values.storage())
                           : nullptr;
    return check(on_stream(device, [&](DeviceStream stream) {
      return engine.accumulate(storage.id(), bytes, part.storage_offset(), stream, owner);
    }));
  }
  if (!covers_storage(part))
    return check(engine.accumulate(storage.id(), bytes, part.storage_offset()));
  const BorrowedThreads team(storage.shared() ? nullptr : on_intra_op_threads);
  check(engine.accumulate(storage.id(), bytes));
}

ManagedStorage* whole_gradient(const at::Tensor& tensor) {
  ManagedStorage* const storage = stored(tensor);
  const bool whole = storage != nullptr && storage->role() == Role::kGradient &&
                     covers_storage(tensor) && storage->dtype() == dtype_of(tensor.scalar_type()) &&
                     !tensor.is_neg();
  return whole ? storage : nullptr;
}

bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const at::Tensor& other) {
  if (sizes != other.sizes()) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other.strides()[dim]) return false;
  }
  return true;
}

TensorId gradient_id(const at::Tensor& gradient, const at::Tensor& parameter,
                     const ManagedStorage& weights) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  const bool fits = storage != nullptr && storage->runtime() == weights.runtime() &&
                    (storage->dtype() == weights.dtype() || storage->dtype() == DType::kFloat32) &&
                    storage->shared() == weights.shared() &&
                    same_layout(parameter.sizes(), parameter.strides(), gradient);
  return fits ? storage->id() : TensorId::kNone;
}

at::Tensor managed_gradient(const at::Tensor& values, const at::Tensor& parameter,
                            const ManagedStorage& weights, bool lends) {
  const bool wider = values.element_size() > parameter.element_size();
  at::Tensor gradient = ManagedStorage::zeros(
      weights.runtime(), {parameter.sizes(), parameter.strides()},
      wider ? c10::kFloat : parameter.scalar_type(), weights.device(), weights.name() + ".grad",
      {Role::kGradient, weights.shared(), weights.id()});
  accumulate(gradient, values, lends);
  return gradient;
}

bool try_accumulate(const at::Tensor& gradient, const at::Tensor& addend, bool lends) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  if (storage == nullptr || storage->is_leased() || gradient.requires_grad() ||
      (addend.requires_grad() && c10::GradMode::is_enabled()) ||
      addend.device() != gradient.device() || addend.layout() != c10::kStrided ||
      addend.is_nested() || addend.dtype() != gradient.dtype() ||
      addend.sizes() != gradient.sizes() || share_storage(addend, gradient)) {
    if (MicroBatch* const batch = MicroBatch::current()) batch->end_sum(gradient);
    return false;
  }
  accumulate(gradient, addend, lends);
  autograd::impl::bump_version(gradient);
  return true;
}

bool try_zero(const at::Tensor& gradient) {
  const ManagedStorage* const storage = whole_gradient(gradient);
  if (storage == nullptr || storage->is_leased() || gradient.requires_grad()) return false;
  check(storage->engine().zero(storage->id()));
  autograd::impl::bump_version(gradient);
  return true;
}

}  // namespace spillway::libtorch
