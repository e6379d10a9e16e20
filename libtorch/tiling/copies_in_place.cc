// Copies and joins of weights that leave their values in the files that they came from.

#include <ATen/ATen.h>

#include "libtorch/storage/building.h"
#include "libtorch/storage/in_place.h"
#include "libtorch/storage/reordering.h"
#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// Rearranged weights may take this share of what leases may hold, before they go into the store.
constexpr uint64_t kRearrangedShare = 16;

Results convert_in_place(const Invocation& call, const std::shared_ptr<Runtime>& runtime) {
  const Tensor& self = call.tensor(0);
  const auto type = call["dtype"].toOptional<c10::ScalarType>().value_or(self.scalar_type());
  const c10::Device device = device_asked_for(call, self.device());
  const Layout layout = layout_asked_for(call, self.sizes(), self);
  std::optional<FileRanges> ranges = ranges_of(self, type);
  if (!ranges || !asks_for_plain_memory(call) || !is_supported(device) ||
      !at::geometry_is_contiguous(layout.sizes, layout.strides)) {
    return std::nullopt;
  }
  return torch::jit::Stack{tensor_in_place(runtime, self.sizes(), type, device,
                                           stored(self)->name(), *std::move(ranges))};
}

Results join_in_place(const Invocation& call, Building& building) {
  const std::vector<Tensor> parts = call.arguments[0].toTensorVector();
  const Tensor& first = parts.front();
  const bool stacks = call.name() == "stack";
  std::vector<FileRanges> sources;
  std::vector<Tensor> stand_ins;
  for (const Tensor& part : parts) {
    std::optional<FileRanges> ranges = ranges_of(part, first.scalar_type());
    if (!ranges || !part.is_contiguous() || part.dtype() != first.dtype() ||
        part.device() != first.device()) {
      return std::nullopt;
    }
    sources.push_back(*std::move(ranges));
    stand_ins.push_back(at::empty(part.sizes(), part.options().device(c10::kMeta)));
  }
  const int64_t dim = c10::maybe_wrap_dim(call["dim"].toInt(), first.dim() + (stacks ? 1 : 0));
  const Tensor shape = stacks ? at::stack(stand_ins, dim) : at::cat(stand_ins, dim);
  const int64_t rounds = c10::multiply_integers(shape.sizes().slice(0, dim));
  if (rounds > 1 && !is_long_run(shape.nbytes() / rounds / parts.size())) return std::nullopt;

  FileRanges joined;
  for (int64_t round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const uint64_t count = parts[i].nbytes() / size_of(dtype_of(first.scalar_type())) / rounds;
      append_part(joined, sources[i], round * count, count);
    }
  }
  return torch::jit::Stack{tensor_in_place(building.runtime(), shape.sizes(), first.scalar_type(),
                                           first.device(), building.name_for(shape.sizes()),
                                           std::move(joined))};
}

// The results that this thread has been given in ordinary memory.
thread_local std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, size_t>> rearranged;

}  // namespace

Results copy_from_files(const Invocation& call) {
  if (!call.op.schema().overload_name().empty() || is_recorded(call.tensors())) return std::nullopt;
  if (call.name() == "copy_") {
    if (!copy_in_place(call.tensor(0), call.tensor(1))) return std::nullopt;
    note_written(call.tensor(0));
    return torch::jit::Stack{call.tensor(0)};
  }
  Building* const building = Building::current();
  if (building == nullptr) return std::nullopt;
  return call.arguments[0].isList() ? join_in_place(call, *building)
                                    : convert_in_place(call, building->runtime());
}

Results rearrange_weights(const Invocation& call) {
  const Tensor& self = call.tensor(0);
  const ManagedStorage* const storage = stored(self);
  if (storage == nullptr || storage->role() != Role::kParameter || self.is_contiguous() ||
      c10::GradMode::is_enabled() || Building::current() != nullptr) {
    return std::nullopt;
  }
  std::erase_if(rearranged, [](const auto& each) { return each.first.expired(); });
  size_t bytes = 0;
  for (const auto& [earlier, its_bytes] : rearranged) bytes += its_bytes;

  const Layout layout = layout_asked_for(call, self.sizes(), self);
  if (bytes <= storage->tiles().stored_above_bytes / kRearrangedShare) {
    const Tensor copy = make_result(*storage, layout, self.scalar_type(), self.device(), false);
    copy.copy_(self);
    if (stored(copy) == nullptr)
      rearranged.emplace_back(copy.storage().getWeakStorageImpl(), copy.nbytes());
    return torch::jit::Stack{copy};
  }
  const Tensor copy = ManagedStorage::zeros(storage->runtime(), layout, self.scalar_type(),
                                            self.device(), storage->name_of_result(), {});
  if (!copy_in_place(copy, self)) copy_in_any_order(copy, self);
  return torch::jit::Stack{copy};
}

}  // namespace spillway::libtorch
