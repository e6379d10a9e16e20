// Copies, conversions, joins and factories whose source or result is used in tiles.

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/storage/reordering.h"
#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

Results overwrite(const Tensor& target, const Tensor& source) {
  if (!is_dense(target) || !is_dense(source) ||
      !at::is_expandable_to(source.sizes(), target.sizes()) ||
      at::has_internal_overlap(target) == at::MemOverlap::Yes) {
    return std::nullopt;
  }
  const bool same = share_storage(target, source) &&
                    source.storage_offset() == target.storage_offset() &&
                    source.dtype() == target.dtype() && source.is_neg() == target.is_neg() &&
                    same_layout(target.sizes(), target.strides(), source);
  const auto write = [&] {
    if (same) return;
    copy_in_any_order(target, overlap_unevenly(target, source) ? source.clone() : source);
  };
  if (is_recorded({target, source}) && (target.is_floating_point() || target.is_complex())) {
    record_overwrite(target, source.to(target.options()).expand_as(target), write);
  } else {
    write();
    note_written(target);
  }
  return torch::jit::Stack{target};
}

}  // namespace

Layout layout_asked_for(const Invocation& call, c10::IntArrayRef sizes, const Tensor& pattern) {
  const auto format = call["memory_format"].toOptional<c10::MemoryFormat>().value_or(
      pattern.defined() ? c10::MemoryFormat::Preserve : c10::MemoryFormat::Contiguous);
  if (format == c10::MemoryFormat::Preserve && pattern.defined()) return dense_like(pattern);
  return at::empty(sizes, at::device(c10::kMeta), format);
}

c10::Device device_asked_for(const Invocation& call, c10::Device usual) {
  return resolve_device(call["device"].toOptional<c10::Device>().value_or(usual));
}

bool asks_for_plain_memory(const Invocation& call) {
  return call["layout"].toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided &&
         !call["pin_memory"].toOptional<bool>().value_or(false);
}

Results copy_in_tiles(const Invocation& call) {
  if (!call.op.schema().overload_name().empty() || !asks_for_plain_memory(call))
    return std::nullopt;
  const Tensor& self = call.tensor(0);
  if (call.name() == "copy_") return overwrite(self, call.tensor(1));
  return torch::jit::Stack{
      copy_as(self, layout_asked_for(call, self.sizes(), self),
              call["dtype"].toOptional<c10::ScalarType>().value_or(self.scalar_type()),
              device_asked_for(call, self.device()))};
}

Results join_in_tiles(const Invocation& call) {
  if (has_out(call.op.schema())) return std::nullopt;
  std::vector<Tensor> parts = call.arguments[0].toTensorVector();
  // Small views are cheaper as copies.
  const auto large = std::ranges::find_if(
      parts, [](const Tensor& part) { return tiled(part) != nullptr && !is_small_view(part); });
  if (large == parts.end() || !std::ranges::all_of(parts, [&](const Tensor& part) {
        return is_dense(part) && part.device() == large->device();
      })) {
    return std::nullopt;
  }
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the parts are replaced below.
  const Tensor lead = *large;
  std::vector<Tensor> stand_ins;
  stand_ins.reserve(parts.size());
  for (const Tensor& part : parts)
    stand_ins.push_back(
        at::empty_strided(part.sizes(), part.strides(), part.options().device(c10::kMeta)));
  const bool stacks = call.name() == "stack";
  const Tensor shape = (stacks ? at::stack(stand_ins, call["dim"].toInt())
                               : at::cat(stand_ins, call["dim"].toInt()));
  const int64_t dim = c10::maybe_wrap_dim(call["dim"].toInt(), shape.dim());
  std::erase_if(parts, [](const Tensor& part) { return part.numel() == 0; });
  std::vector<int64_t> lengths;
  for (Tensor& part : parts) {
    if (stacks) part = part.unsqueeze(dim);
    lengths.push_back(part.size(dim));
  }

  const Tensor result =
      make_result(*stored(lead), shape, shape.scalar_type(), lead.device(), is_recorded(parts));
  {
    const c10::NoGradGuard no_grad;
    const std::vector<Tensor> places = result.split_with_sizes(lengths, dim);
    for (size_t i = 0; i < parts.size(); ++i) places[i].copy_(parts[i]);
  }
  const auto derivative = [lengths, dim](const Tensor& given, at::TensorList /*saved*/,
                                         const std::vector<bool>& /*wanted*/) {
    return given.split_with_sizes(lengths, dim);
  };
  return torch::jit::Stack{record(result, parts, {}, nullptr, derivative)};
}

Results spread_in_tiles(const Invocation& call) {
  const Tensor& gradient = call.tensor(0);
  if (has_out(call.op.schema()) || is_recorded(gradient)) return std::nullopt;
  const std::vector<int64_t> sizes = call["input_sizes"].toIntVector();
  const Tensor whole = make_result(*stored(gradient), {sizes, c10::contiguous_strides(sizes)},
                                   gradient.scalar_type(), gradient.device(), /*recorded=*/true);
  if (stored(whole) == nullptr) whole.zero_();
  const int64_t dim = call["dim"].toInt();
  (call["index"].isNone()
       ? whole.slice(dim, call["start"].toInt(), call["end"].toInt(), call["step"].toInt())
       : whole.select(dim, call["index"].toInt()))
      .copy_(gradient);
  return torch::jit::Stack{whole};
}

bool outgrows_its_device(const Invocation& call) {
  const Tensor& source = call.tensor(0);
  const ManagedStorage* const storage = stored(source);
  const c10::Device device = device_asked_for(call, source.device());
  return storage != nullptr && source.is_cpu() && device.is_cuda() &&
         use_device(storage->runtime(), device).ok() &&
         source.nbytes() > storage->runtime()->tiles(device).stored_above_bytes;
}

Results make_in_store(const Invocation& call, const std::shared_ptr<Runtime>& runtime, Role role,
                      const std::function<std::string(c10::IntArrayRef)>& name) {
  const Tensor self = call["self"].isTensor() ? call["self"].toTensor() : Tensor();
  const bool like = call["size"].isNone();
  if (!asks_for_plain_memory(call) ||
      (self.defined() && (self.layout() != c10::kStrided || self.is_nested())))
    return std::nullopt;
  const std::vector<int64_t> sizes = like ? self.sizes().vec() : call["size"].toIntVector();
  const c10::IValue value = call["fill_value"];
  c10::ScalarType usual =
      self.defined() ? self.scalar_type() : c10::get_default_dtype_as_scalartype();
  if (!self.defined() && !value.isNone() && !value.isDouble()) usual = value.toScalar().type();
  const c10::ScalarType type = call["dtype"].toOptional<c10::ScalarType>().value_or(usual);
  const c10::Device device = device_asked_for(call, self.defined() ? self.device() : c10::kCPU);
  // LibTorch says what is wrong with sizes that make no sense.
  if (std::ranges::any_of(sizes, [](int64_t size) { return size <= 0; }) || !is_supported(device) ||
      !use_device(runtime, device).ok()) {
    return std::nullopt;
  }
  // An optimizer makes its state like the weights, whatever their size.
  const bool is_state = role == Role::kOptimizerState && like && self.numel() > 1;
  if (!is_state && c10::multiply_integers(sizes) * c10::elementSize(type) <=
                       runtime->tiles(device).stored_above_bytes) {
    return std::nullopt;
  }

  const Layout layout = call["stride"].isNone()
                            ? layout_asked_for(call, sizes, like ? self : Tensor())
                            : Layout(sizes, call["stride"].toIntVector());
  if (dtype_of(type) == DType::kByte && role == Role::kGradient) role = Role::kParameter;
  const Tensor result = ManagedStorage::zeros(runtime, layout, type, device, name(sizes), {role});
  const auto generator = call["generator"].toOptional<at::Generator>();
  const auto is = [&](std::string_view kind) {
    return call.name().find(kind) != std::string_view::npos;
  };
  if (is("ones") || is("full")) {
    result.fill_(value.isNone() ? c10::Scalar(1) : value.toScalar());
  } else if (is("randn") || is("normal")) {
    result.normal_(call["mean"].toOptional<double>().value_or(0),
                   call["std"].toOptional<double>().value_or(1), generator);
  } else if (is("rand")) {
    result.uniform_(0, 1, generator);
  }
  return torch::jit::Stack{result};
}

}  // namespace spillway::libtorch
