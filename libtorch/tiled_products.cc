// Matrix products with one tiled operand, and lookups of its rows.

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include "libtorch/tiled_autograd.h"
#include "libtorch/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// Rounding to 16 bits after each tile would lose what one whole product keeps.
Tensor zeros_to_sum(c10::IntArrayRef sizes, const Tensor& like) {
  return at::zeros(sizes, like.options().dtype(at::toOpMathType(like.scalar_type())));
}

void add_product(const Tensor& sum, const Tensor& left, const Tensor& right) {
  sum.dtype() == left.dtype() ? sum.addmm_(left, right) : sum.add_(left.mm(right));
}

Tensor columns(const Tensor& matrix, const Tile& tile, size_t dim) {
  return matrix.narrow(1, tile.starts[dim], tile.sizes[dim]);
}

Tensor ordinary(const Tensor& tensor) {
  if (stored(tensor) == nullptr) return tensor;
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

// [n, k] times a tiled [k, m], computed in the dtype of `x` and not yet rounded to it.
Tensor multiply_matrices(const Tensor& x, const Tensor& weight) {
  const std::vector<Tile> tiles = split(weight);
  const Tensor product = zeros_to_sum({x.size(0), weight.size(1)}, x);
  each_tile(tiles, weight, [&](const Tile& tile) {
    add_product(columns(product, tile, 1), columns(x, tile, 0),
                Window(tile.of(weight))->to(x.dtype()));
  });

  const auto backward = [tiles, sizes = x.sizes().vec(), type = x.scalar_type(),
                         by_columns = weight.stride(0) < weight.stride(1)](
                            const Tensor& given, at::TensorList saved, GradientSums& sums) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor gradient = ordinary(given).to(type);
    const Tensor of_x = sums[0] ? zeros_to_sum(sizes, gradient) : Tensor();
    each_tile(tiles, saved.slice(1, sums[0] ? 1 : 0), [&](const Tile& tile) {
      const Tensor part = columns(gradient, tile, 1);
      if (sums[0])
        add_product(columns(of_x, tile, 0), part, Window(tile.of(saved[1]))->to(part.dtype()).t());
      if (!sums[1]) return;
      const Tensor input = columns(saved[0], tile, 0);
      // In a statement of its own, so that no temporary shares it and it can be lent.
      const Tensor of_tile = by_columns ? part.t().mm(input).t() : input.t().mm(part);
      sums[1]->add(tile, of_tile);
    });
    if (sums[0]) sums[0]->add({{0, 0}, c10::DimVector(sizes)}, of_x);
  };
  return record(product, {x, weight},
                {weight.requires_grad() ? x : Tensor(), x.requires_grad() ? weight : Tensor()},
                backward);
}

// The dtype in which the tensor takes part in a product.
c10::ScalarType cast_type(const Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool cast =
      at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(tensor, device);
  return cast ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

// As matmul, for a tiled `weight` of one or two dimensions on the right.
Tensor times_weight(const Tensor& x, const Tensor& weight) {
  if (weight.dim() == 1) return times_weight(x, weight.unsqueeze(1)).squeeze(-1);
  std::vector<int64_t> sizes = x.sizes().vec();
  const int64_t inner = std::exchange(sizes.back(), weight.size(1));
  const int64_t rows = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
  return at::_unsafe_view(multiply_matrices(x.reshape({rows, inner}), weight), sizes);
}

// Undefined if it cannot be tiled.
Tensor tiled_matmul(const Tensor& left, const Tensor& right) {
  const bool on_right =
      tiled(right) != nullptr && (tiled(left) == nullptr || right.numel() >= left.numel());
  const Tensor& weight = on_right ? right : left;
  const Tensor& other = on_right ? left : right;
  const ManagedStorage* const storage = tiled(weight);
  if (storage == nullptr || weight.dim() == 0 || weight.dim() > 2 || other.dim() == 0 ||
      other.layout() != c10::kStrided || other.is_nested() || !weight.is_floating_point() ||
      (stored(other) != nullptr && other.nbytes() > storage->tiles().stored_above_bytes)) {
    return {};
  }
  const c10::ScalarType type = cast_type(weight);
  TORCH_CHECK(left.size(-1) == right.size(right.dim() == 1 ? 0 : -2), "spillway: the shapes ",
              left.sizes(), " and ", right.sizes(), " cannot be multiplied, in a product with ",
              storage->name());
  TORCH_CHECK(type == cast_type(other) && weight.device() == other.device(),
              "spillway: ", storage->name(), " is ", weight.scalar_type(), " on ", weight.device(),
              ", and is multiplied with ", other.scalar_type(), " on ", other.device(),
              "; give them the same dtype and device");

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor x = other.to(type, /*non_blocking=*/false, /*copy=*/stored(other) != nullptr);
  if (on_right) return times_weight(x, weight);
  if (x.dim() == 1) return times_weight(x, weight.t());
  const Tensor transposed = times_weight(x.mT(), weight.t());
  return weight.dim() == 1 ? transposed : transposed.mT().contiguous();
}

// Rows that start in one chunk are read together, so that the chunk is read once.
Tensor read_rows(const Tensor& table, std::span<const int64_t> rows) {
  const ManagedStorage& storage = *stored(table);
  const auto chunk_of = [&](int64_t row) {
    return (table.storage_offset() + row * table.stride(0)) * table.element_size() /
           storage.runtime()->chunk_bytes;
  };
  std::vector<Tile> groups;
  for (const int64_t row : rows) {
    if (groups.empty() || chunk_of(row) != chunk_of(groups.back().starts[0])) {
      groups.push_back({{row, 0}, {1, table.size(1)}});
    }
    groups.back().sizes[0] = row - groups.back().starts[0] + 1;
  }

  const Tensor found = at::empty({std::ssize(rows), table.size(1)}, table.scalar_type());
  const size_t row_bytes = table.size(1) * table.element_size();
  std::vector<std::byte> bytes;
  size_t next = 0;
  // A lease would enter the order of uses, which the next batch will not repeat.
  each_tile(groups, table, Tier::kHost, [&](const Tile& group) {
    const Range range = range_of(group.of(table));
    bytes.resize(range.elements * size_of(storage.dtype()));
    check(storage.engine().read(storage.id(), bytes, range.offset_elements));
    for (; next < rows.size() && rows[next] < group.starts[0] + group.sizes[0]; ++next) {
      std::memcpy(static_cast<std::byte*>(found.mutable_data_ptr()) + next * row_bytes,
                  &bytes[(rows[next] - group.starts[0]) * table.stride(0) * table.element_size()],
                  row_bytes);
    }
  });
  return found.to(table.device(), found.scalar_type(), /*non_blocking=*/true);
}

// `rows` rise.
Tensor rows_of(const Tensor& table, const std::vector<int64_t>& rows) {
  const auto backward = [rows](const Tensor& given, at::TensorList /*saved*/, GradientSums& sums) {
    const Tensor gradient = given.cpu();
    for (int64_t begin = 0, end = 0; begin < std::ssize(rows); begin = end) {
      while (end < std::ssize(rows) && rows[end] - rows[begin] == end - begin) ++end;
      sums[0]->add({{rows[begin], 0}, {end - begin, gradient.size(1)}},
                   gradient.slice(0, begin, end));
    }
  };
  return record(read_rows(table, rows), table, {}, backward);
}

}  // namespace

Results multiply_in_tiles(const Invocation& call) {
  const std::string_view name = call.name();
  const bool adds = name == "addmm";
  const Tensor& left = call.tensor(adds ? 1 : 0);
  const Tensor& right = call.tensor(adds ? 2 : 1);
  if (!call.op.schema().overload_name().empty() || (name == "linear" && right.dim() > 2) ||
      ((adds || name == "mm") && (left.dim() != 2 || right.dim() != 2))) {
    return std::nullopt;
  }
  Tensor result = tiled_matmul(left, name == "linear" ? right.t() : right);
  if (!result.defined()) return std::nullopt;

  const c10::ScalarType type = cast_type(left);
  if (adds && !call["alpha"].toScalar().equal(1)) result = result * call["alpha"].toScalar();
  const c10::IValue addend = call[adds ? "self" : "bias"];
  const c10::Scalar beta = adds ? call["beta"].toScalar() : c10::Scalar(1);
  if (addend.isTensor() && addend.toTensor().defined() && !beta.equal(0)) {
    result = result.add(addend.toTensor().to(type).expand_as(result), beta);
  }
  return torch::jit::Stack{result.to(type)};
}

Results look_up_in_tiles(const Invocation& call) {
  const bool embeds = call.name() == "embedding";
  const Tensor& table = call.tensor(0);
  const Tensor& indices = call.tensor(embeds ? 1 : 2);
  const ManagedStorage* const storage = tiled(table);
  if (storage == nullptr || !call.op.schema().overload_name().empty() || table.dim() != 2 ||
      table.size(1) == 0 || table.stride(1) != 1 || table.is_neg() || table.is_conj() ||
      table.element_size() % size_of(storage->dtype()) != 0 ||
      (!embeds && c10::maybe_wrap_dim(call["dim"].toInt(), 2) != 0)) {
    return std::nullopt;
  }
  TORCH_CHECK(indices.scalar_type() == c10::kLong || indices.scalar_type() == c10::kInt,
              "spillway: the indices into ", storage->name(), " are ", indices.scalar_type(),
              "; make them Long or Int");
  const auto [unique, places] =
      at::_unique(indices.to(c10::kCPU, c10::kLong), /*sorted=*/true, /*return_inverse=*/true);
  const std::vector<int64_t> rows(unique.const_data_ptr<int64_t>(),
                                  unique.const_data_ptr<int64_t>() + unique.numel());
  for (const int64_t row : rows) {
    TORCH_CHECK_INDEX(row >= 0 && row < table.size(0), "spillway: the index ", row,
                      " is out of range for ", storage->name(), ", which has ", table.size(0),
                      " rows");
  }

  const Tensor found = rows_of(table, rows);
  const Tensor within = places.to(table.device(), places.scalar_type(), /*non_blocking=*/true);
  if (!embeds) return torch::jit::Stack{found.index_select(0, within)};
  const auto padding = std::ranges::find(rows, call["padding_idx"].toInt());
  return torch::jit::Stack{at::embedding(found, within,
                                         padding == rows.end() ? -1 : padding - rows.begin(),
                                         call["scale_grad_by_freq"].toBool())};
}

}  // namespace spillway::libtorch
