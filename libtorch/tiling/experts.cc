// Operations on fused experts: a weight of three dimensions, whose first is the expert. They read
// only the experts that they use.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <map>

#include "libtorch/storage/adoption.h"
#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// Smaller ones are the rows of a table, and cost more one by one than together.
constexpr size_t kMinExpertBytes = Bytes::kib(8).count();

// Forward derivatives and functorch know only LibTorch's own operations.
bool is_transformed() {
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool holds_experts(const Tensor& tensor) {
  const ManagedStorage* const storage = tensor.dim() == 3 ? stored(tensor) : nullptr;
  if (storage == nullptr || storage->role() != Role::kParameter || tensor.size(0) < 2 ||
      !covers_storage(tensor) || tensor.stride(0) * tensor.size(0) != tensor.numel()) {
    return false;
  }
  return storage->tiled() ||
         (storage->bytes() > storage->runtime()->chunk_bytes && !storage->shared() &&
          storage->bytes() / tensor.size(0) >= kMinExpertBytes && !is_transformed());
}

// Whether it is one of them, as it is or transposed.
bool is_expert(const Tensor& view) {
  if (view.dim() != 2 || !view.is_view() || !view.is_non_overlapping_and_dense()) return false;
  const Tensor base(view._base());
  return holds_experts(base) && share_storage(view, base) && view.dtype() == base.dtype() &&
         view.numel() == base.stride(0) && view.storage_offset() % view.numel() == 0;
}

// Those of the chosen experts, in their order. An expert is one tile if two fit the budget.
std::vector<Tile> tiles_of_experts(const Tensor& experts, std::span<const int64_t> chosen) {
  const Layout one({1, experts.size(1), experts.size(2)}, experts.strides());
  std::vector<Tile> each = {{{0, 0, 0}, one.sizes}};
  // A hook for saved tensors may have given backward an ordinary copy.
  if (const ManagedStorage* const storage = stored(experts)) {
    const uint64_t bytes = one.numel() * experts.itemsize();
    storage->engine().set_routed(storage->id(), bytes / size_of(storage->dtype()));
    if (2 * bytes > storage->tiles().tiled_above_bytes)
      each = split(one.sizes, one, storage->tiles().tile_bytes, experts.itemsize());
  }
  std::vector<Tile> tiles;
  for (const int64_t expert : chosen) {
    for (const Tile& tile : each) tiles.emplace_back(tile).starts[0] = expert;
  }
  return tiles;
}

// The rows of a matrix that belong to each expert. Those of expert e begin where those of e - 1
// end.
struct Groups {
  int64_t begin(int64_t expert) const { return expert == 0 ? 0 : ends[expert - 1]; }
  Tensor rows(const Tensor& matrix, int64_t expert) const {
    return matrix.slice(0, begin(expert), ends[expert]);
  }
  // The rows of a tile's expert, and the columns that meet that dimension of the tile.
  Tensor part(const Tensor& matrix, const Tile& tile, size_t dim) const {
    return rows(matrix, tile.starts[0]).narrow(1, tile.starts[dim], tile.sizes[dim]);
  }
  std::vector<int64_t> chosen() const {
    std::vector<int64_t> experts;
    for (int64_t expert = 0; expert < std::ssize(ends); ++expert) {
      if (begin(expert) < ends[expert]) experts.push_back(expert);
    }
    return experts;
  }

  std::vector<int64_t> ends;
};

// A whole expert gives LibTorch's own bits. Tiles are summed in fp32 and rounded once.
Tensor grouped_product(const Tensor& x, const Tensor& experts, const Groups& groups) {
  const std::vector<int64_t> chosen = groups.chosen();
  const std::vector<Tile> tiles = tiles_of_experts(experts, chosen);
  const bool whole = tiles.size() == chosen.size();
  const Tensor sum =
      at::zeros({x.size(0), experts.size(2)}, whole ? x.options() : x.options().dtype(at::kFloat));
  each_tile(tiles, experts, [&](const Tile& tile) {
    const Window weights(tile.of(experts));
    const Tensor right = weights->squeeze(0).to(x.dtype());
    Tensor target = groups.part(sum, tile, 2);
    whole ? at::mm_out(target, groups.part(x, tile, 1), right)
          : target.add_(groups.part(x, tile, 1).mm(right));
  });
  return sum.to(x.dtype());
}

// Multiplies each expert's rows of `x` [n, k] with that one of `experts` [e, k, m].
Tensor multiply_groups(const Tensor& given_x, const Tensor& experts, const Groups& groups) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor x = ordinary(given_x);
  const auto backward = [groups, type = x.scalar_type(), sizes = x.sizes().vec(),
                         by_columns = experts.stride(1) < experts.stride(2),
                         tiles = tiles_of_experts(experts, groups.chosen())](
                            const Tensor& given, at::TensorList saved, GradientSums& sums) {
    const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);
    const Tensor gradient = ordinary(given).to(type);
    if (sums[0]) {
      sums[0]->add({{0, 0}, c10::DimVector(sizes)},
                   grouped_product(gradient, saved[1].mT(), groups));
    }
    if (!sums[1]) return;
    each_tile(tiles, {}, [&](const Tile& tile) {
      const Tensor input = groups.part(saved[0], tile, 1);
      const Tensor part = groups.part(gradient, tile, 2);
      // In a statement of its own, so that no temporary shares it and it can be lent.
      const Tensor of_tile =
          (by_columns ? part.t().mm(input).t() : input.t().mm(part)).unsqueeze(0);
      sums[1]->add(tile, of_tile);
    });
  };
  const auto derivative = [groups](const Tensor& given, at::TensorList saved,
                                   const std::vector<bool>& wanted) {
    const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);
    std::vector<Tensor> of_experts;
    for (int64_t expert = 0; wanted[1] && expert < std::ssize(groups.ends); ++expert)
      of_experts.push_back(groups.rows(saved[0], expert).t().mm(groups.rows(given, expert)));
    return std::vector{wanted[0] ? multiply_groups(given, saved[1].mT(), groups) : Tensor(),
                       wanted[1] ? at::stack(of_experts) : Tensor()};
  };
  return record(grouped_product(x, experts, groups), {x, experts},
                {experts.requires_grad() ? x : Tensor(), x.requires_grad() ? experts : Tensor()},
                backward, derivative);
}

// LibTorch says what is wrong with a call for which this is false.
bool can_multiply(const Tensor& x, const Tensor& experts) {
  return x.dim() == 2 && is_dense(x) && x.size(1) == experts.size(-2) &&
         x.device() == experts.device() && dtype_of(experts.scalar_type()) != DType::kByte;
}

Results grouped_mm(const Invocation& call) {
  const bool on_right = call.tensor(1).dim() == 3;
  if (!holds_experts(call.tensor(on_right ? 1 : 0))) return std::nullopt;
  const Tensor x = on_right ? call.tensor(0) : call.tensor(1).mT();
  const Tensor experts = on_right ? call.tensor(1) : call.tensor(0).mT();
  const auto type = call["out_dtype"].toOptional<c10::ScalarType>().value_or(x.scalar_type());
  const Tensor offsets = call["offs"].toOptional<Tensor>().value_or(Tensor());
  if (x.dtype() != experts.dtype() || type != x.scalar_type() ||
      call["bias"].toOptional<Tensor>().value_or(Tensor()).defined()) {
    return std::nullopt;
  }
  if (x.dim() == 3 && !offsets.defined() && tiled(experts) != nullptr)
    return torch::jit::Stack{x.bmm(experts)};
  if (!can_multiply(x, experts) || !offsets.defined() || offsets.scalar_type() != c10::kInt ||
      offsets.sizes() != experts.sizes().slice(0, 1)) {
    return std::nullopt;
  }
  const Tensor ends = offsets.to(c10::kCPU, c10::kLong).contiguous();
  const Groups groups{
      {ends.const_data_ptr<int64_t>(), ends.const_data_ptr<int64_t>() + ends.numel()}};
  TORCH_CHECK(groups.ends.front() >= 0 && std::ranges::is_sorted(groups.ends) &&
                  groups.ends.back() <= x.size(0),
              "spillway: the offsets of a grouped product with ", stored(experts)->name(),
              " have to rise from 0 to at most ", x.size(0));
  const Tensor product = multiply_groups(x, experts, groups);
  return torch::jit::Stack{on_right ? product : product.t().contiguous()};
}

Results multiply_with_one(const Invocation& call) {
  const Tensor& x = call.tensor(0);
  if (!is_expert(call.tensor(1))) return std::nullopt;
  const Tensor expert = call.name() == "linear" ? call.tensor(1).t() : call.tensor(1);
  const c10::ScalarType type = cast_type(expert);
  const Tensor bias = call["bias"].toOptional<Tensor>().value_or(Tensor());
  if (!can_multiply(x, expert) || cast_type(x) != type ||
      (bias.defined() && cast_type(bias) != type)) {
    return std::nullopt;
  }
  const Tensor product = multiply_groups(x.to(type), expert.unsqueeze(0), {{x.size(0)}});
  return torch::jit::Stack{bias.defined() ? product + bias.to(type) : product};
}

Results select_experts(const Invocation& call) {
  const Tensor& experts = call.tensor(0);
  const bool listed = call.name() == "index";
  if (!holds_experts(experts) || !experts.is_contiguous() ||
      (listed ? call["indices"].toListRef().size() != 1 : call["dim"].toInt() != 0)) {
    return std::nullopt;
  }
  const Tensor index = (listed ? call["indices"].toListRef()[0] : call["index"])
                           .toOptional<Tensor>()
                           .value_or(Tensor());
  if (!index.defined() || index.numel() == 0 || (!listed && index.dim() != 1) ||
      (index.scalar_type() != c10::kLong && index.scalar_type() != c10::kInt)) {
    return std::nullopt;
  }
  const ManagedStorage& storage = *stored(experts);
  const Tensor flat = index.flatten().to(c10::kCPU, c10::kLong, false, /*copy=*/true).contiguous();
  std::map<int64_t, std::vector<int64_t>> places;
  for (int64_t place = 0; place < flat.numel(); ++place) {
    const int64_t expert = flat.const_data_ptr<int64_t>()[place];
    TORCH_CHECK_INDEX(expert >= (listed ? -experts.size(0) : 0) && expert < experts.size(0),
                      "spillway: the index ", expert, " is out of range for ", storage.name(),
                      ", whose first dimension has ", experts.size(0));
    places[expert < 0 ? expert + experts.size(0) : expert].push_back(place);
  }
  std::vector<int64_t> chosen;
  chosen.reserve(places.size());
  for (const auto& [expert, where] : places) chosen.push_back(expert);
  const std::vector<Tile> tiles = tiles_of_experts(experts, chosen);
  const auto at_place = [](Tile tile, int64_t place) { return tile.starts[0] = place, tile; };

  const Layout layout({flat.numel(), experts.size(1), experts.size(2)}, experts.strides());
  const Tensor found = storage.tiled() ? make_result(storage, layout, experts.scalar_type(),
                                                     experts.device(), /*recorded=*/true)
                                       : at::empty(layout.sizes, experts.options());
  const bool on_host = stored(found) != nullptr;
  const auto route = on_host ? Window::Route::kOnHost : Window::Route::kOnDevice;
  each_tile(tiles, experts, on_host ? Tier::kHost : Tier::kDevice, [&](const Tile& tile) {
    const Window values(tile.of(experts), Access::kRead, route);
    for (const int64_t place : places.at(tile.starts[0]))
      Window(at_place(tile, place).of(found), Access::kOverwrite, route)->copy_(*values);
  });

  const auto backward = [tiles, places, at_place](const Tensor& given, at::TensorList /*saved*/,
                                                  GradientSums& sums) {
    const Tensor gradient = given.contiguous();
    each_tile(tiles, {}, [&](const Tile& tile) {
      for (const int64_t place : places.at(tile.starts[0])) {
        sums[0]->add(tile, *Window(at_place(tile, place).of(gradient), Access::kRead,
                                   Window::Route::kOnHost));
      }
    });
  };
  const auto derivative = [flat, sizes = experts.sizes().vec()](
                              const Tensor& given, at::TensorList /*saved*/,
                              const std::vector<bool>& /*wanted*/) {
    const Tensor indices = flat.remainder(sizes[0]).to(given.device());
    return std::vector{at::zeros(sizes, given.options()).index_add(0, indices, given)};
  };
  std::vector<int64_t> sizes = index.sizes().vec();
  sizes.insert(sizes.end(), {experts.size(1), experts.size(2)});
  return torch::jit::Stack{
      at::_unsafe_view(record(found, experts, {}, backward, derivative), sizes)};
}

}  // namespace

Results use_experts(const Invocation& call) {
  if (has_out(call.op.schema()) || call.op.schema().overload_name() == "dtype") return std::nullopt;
  if (call.name() == "_grouped_mm") return grouped_mm(call);
  return call.name().starts_with("index") ? select_experts(call) : multiply_with_one(call);
}

}  // namespace spillway::libtorch
