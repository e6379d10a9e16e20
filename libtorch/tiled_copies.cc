// Copies, conversions and factories whose source or result is used in tiles.

#include <ATen/ops/empty.h>

#include <algorithm>

#include "libtorch/building.h"
#include "libtorch/devices.h"
#include "libtorch/tiled_autograd.h"
#include "libtorch/tiled_operands.h"
#include "libtorch/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// As the `memory_format` of the call asks, and otherwise as `pattern` is, if that is defined.
Layout layout_asked_for(const Invocation& call, c10::IntArrayRef sizes, const Tensor& pattern) {
  const auto format = call["memory_format"].toOptional<c10::MemoryFormat>().value_or(
      pattern.defined() ? c10::MemoryFormat::Preserve : c10::MemoryFormat::Contiguous);
  if (format == c10::MemoryFormat::Preserve && pattern.defined()) return dense_like(pattern);
  return at::empty(sizes, at::device(c10::kMeta), format);
}

c10::Device device_asked_for(const Invocation& call, c10::Device usual) {
  const c10::Device device = call["device"].toOptional<c10::Device>().value_or(usual);
  if (device.is_cpu()) return c10::kCPU;
  return device.has_index() || !is_supported(device)
             ? device
             : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

bool asks_for_plain_memory(const Invocation& call) {
  return call["layout"].toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided &&
         !call["pin_memory"].toOptional<bool>().value_or(false);
}

}  // namespace

Results copy_in_tiles(const Invocation& call) {
  if (!call.op.schema().overload_name().empty() || !asks_for_plain_memory(call))
    return std::nullopt;
  if (call.name() == "copy_") {
    const std::array operands = {call.tensor(0), call.tensor(1)};
    const std::optional<Tiling> tiling = tile_together(operands);
    if (!tiling || !can_write(operands[0], operands, *tiling)) return std::nullopt;
    if (!share_storage(operands[0], operands[1]) ||
        operands[0].storage_offset() != operands[1].storage_offset()) {
      copy_by_tiles(tiling->tiles, operands[0], operands[1]);
    }
    note_written(operands[0]);
    return torch::jit::Stack{operands[0]};
  }

  const Tensor& source = call.tensor(0);
  const Tensor result =
      make_result(*stored(source), layout_asked_for(call, source.sizes(), source),
                  call["dtype"].toOptional<c10::ScalarType>().value_or(source.scalar_type()),
                  device_asked_for(call, source.device()), is_recorded(source));
  const std::optional<Tiling> tiling = tile_together({source, result});
  if (!tiling) return std::nullopt;
  copy_by_tiles(tiling->tiles, result, source);
  return torch::jit::Stack{record(
      result, source, {},
      [tiles = tiling->tiles](const Tensor& gradient, at::TensorList /*saved*/,
                              GradientSums& sums) {
        each_tile(tiles, gradient, Tier::kHost, [&](const Tile& tile) {
          sums[0]->add(tile, *Window(tile.of(gradient), Access::kRead, Window::Route::kOnHost));
        });
      })};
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
      !use_device(runtime, device).ok() ||
      c10::multiply_integers(sizes) * c10::elementSize(type) <=
          runtime->tiles(device).stored_above_bytes) {
    return std::nullopt;
  }

  const Layout layout = call["stride"].isNone()
                            ? layout_asked_for(call, sizes, like ? self : Tensor())
                            : Layout(sizes, call["stride"].toIntVector());
  if (dtype_of(type) == DType::kByte && role == Role::kGradient) role = Role::kParameter;
  const Tensor result =
      ManagedStorage::zeros(runtime, layout, type, device, name(sizes), Building::purpose_of(role));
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
