// Matrix products with tiled operands.

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"
#include "libtorch/tiling/tiled_ops.h"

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
  const auto derivative = [type = x.scalar_type()](const Tensor& given, at::TensorList saved,
                                                   const std::vector<bool>& wanted) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor gradient = ordinary(given).to(type);
    return std::vector{wanted[0] ? multiply_matrices(gradient, saved[1].t()) : Tensor(),
                       wanted[1] ? saved[0].t().mm(gradient) : Tensor()};
  };
  return record(product, {x, weight},
                {weight.requires_grad() ? x : Tensor(), x.requires_grad() ? weight : Tensor()},
                backward, derivative);
}

// As matmul, for a tiled `weight` of one or two dimensions on the right.
Tensor times_weight(const Tensor& x, const Tensor& weight) {
  if (weight.dim() == 1) return times_weight(x, weight.unsqueeze(1)).squeeze(-1);
  std::vector<int64_t> sizes = x.sizes().vec();
  const int64_t inner = std::exchange(sizes.back(), weight.size(1));
  const int64_t rows = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
  return at::_unsafe_view(multiply_matrices(x.reshape({rows, inner}), weight), sizes);
}

Tensor tiled_matmul(const Tensor& left, const Tensor& right);

// For a tiled operand of more than two dimensions.
Tensor multiply_each(const Tensor& left, const Tensor& right) {
  const int64_t dim = std::max(left.dim(), right.dim());
  const auto count_of = [&](const Tensor& each) { return each.dim() == dim ? each.size(0) : 1; };
  const int64_t count = std::max(count_of(left), count_of(right));
  const auto at_index = [&](const Tensor& each, int64_t i) {
    TORCH_CHECK(count_of(each) == 1 || count_of(each) == count, "spillway: the shapes ",
                left.sizes(), " and ", right.sizes(), " cannot be multiplied");
    return each.dim() < dim ? each : count_of(each) == 1 ? each.squeeze(0) : each.select(0, i);
  };
  std::vector<Tensor> products;
  products.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    products.push_back(at_index(left, i).matmul(at_index(right, i)));
  return at::stack(products);
}

// For two operands that the budget cannot hold. The smaller is cut where that leaves no gaps.
Tensor multiply_halves(const Tensor& left, const Tensor& right, bool cuts_left) {
  const Tensor& cut = cuts_left ? left : right;
  int64_t dim = 0;
  for (int64_t each = 1; each < cut.dim(); ++each) {
    if (cut.size(dim) == 1 || (cut.size(each) > 1 && cut.stride(each) > cut.stride(dim)))
      dim = each;
  }
  const int64_t inner_of_right = std::max<int64_t>(right.dim() - 2, 0);
  const bool is_inner = dim == (cuts_left ? left.dim() - 1 : inner_of_right);
  std::vector<Tensor> parts;
  const int64_t half = cut.size(dim) / 2;
  for (const auto& [start, length] :
       {std::pair<int64_t, int64_t>(0, half), {half, cut.size(dim) - half}}) {
    parts.push_back(is_inner    ? tiled_matmul(left.narrow(-1, start, length),
                                               right.narrow(inner_of_right, start, length))
                    : cuts_left ? tiled_matmul(left.narrow(dim, start, length), right)
                                : tiled_matmul(left, right.narrow(dim, start, length)));
  }
  if (is_inner) return parts[0] + parts[1];
  const bool is_columns = !cuts_left && dim == right.dim() - 1;
  return at::cat(parts, is_columns ? -1 : dim);
}

// Undefined if it cannot be tiled.
Tensor tiled_matmul(const Tensor& left, const Tensor& right) {
  const bool on_right =
      tiled(right) != nullptr && (tiled(left) == nullptr || right.numel() >= left.numel());
  const Tensor& weight = on_right ? right : left;
  const Tensor& other = on_right ? left : right;
  const ManagedStorage* const storage = tiled(weight);
  if (storage == nullptr || weight.dim() == 0 || other.dim() == 0 ||
      other.layout() != c10::kStrided || other.is_nested() || !weight.is_floating_point()) {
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
  if (weight.dim() > 2)
    return weight.numel() == 0 || other.numel() == 0 ? Tensor() : multiply_each(left, right);
  if (stored(other) != nullptr && other.nbytes() > storage->tiles().stored_above_bytes)
    return multiply_halves(left, right, /*cuts_left=*/on_right);

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor x = other.to(type, /*non_blocking=*/false, /*copy=*/stored(other) != nullptr);
  if (on_right) return times_weight(x, weight);
  if (x.dim() == 1) return times_weight(x, weight.t());
  const Tensor transposed = times_weight(x.mT(), weight.t());
  return weight.dim() == 1 ? transposed : transposed.mT().contiguous();
}

// How an operation takes its operands. The first is an addend, if it has three.
struct Form {
  std::string_view name;
  bool adds;
  // The operands' numbers of dimensions, or zero for any.
  int64_t left_dim, right_dim;
};

constexpr Form kForms[] = {{"linear", false, 0, 0}, {"matmul", false, 0, 0},
                           {"mm", false, 2, 2},     {"mv", false, 2, 1},
                           {"dot", false, 1, 1},    {"bmm", false, 3, 3},
                           {"addmm", true, 2, 2},   {"addmv", true, 2, 1},
                           {"baddbmm", true, 3, 3}, {"_addmm_activation", true, 2, 2}};

}  // namespace

Tensor ordinary(const Tensor& tensor) {
  if (stored(tensor) == nullptr) return tensor;
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

c10::ScalarType cast_type(const Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool cast =
      at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(tensor, device);
  return cast ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

Results multiply_in_tiles(const Invocation& call) {
  const Form* const form = std::ranges::find(kForms, call.name(), &Form::name);
  if (form == std::end(kForms) || !call.op.schema().overload_name().empty()) return std::nullopt;
  const auto& [name, adds, left_dim, right_dim] = *form;
  const Tensor& left = call.tensor(adds ? 1 : 0);
  const Tensor& right = call.tensor(adds ? 2 : 1);
  if ((name == "linear" && right.dim() > 2) ||
      (left_dim > 0 && (left.dim() != left_dim || right.dim() != right_dim)) ||
      (left_dim == 3 && left.size(0) != right.size(0))) {
    return std::nullopt;
  }
  const c10::IValue addend = call[adds ? "self" : "bias"];
  const bool has_addend = addend.isTensor() && addend.toTensor().defined();
  Tensor result = tiled_matmul(left, name == "linear" ? right.t() : right);
  if (!result.defined() && adds && tiled(addend.toTensor()) != nullptr) result = left.matmul(right);
  if (!result.defined()) return std::nullopt;

  const c10::ScalarType type = cast_type(left);
  if (adds && !call["alpha"].toScalar().equal(1)) result = result * call["alpha"].toScalar();
  const c10::Scalar beta = adds ? call["beta"].toScalar() : c10::Scalar(1);
  if (has_addend && !beta.equal(0))
    result = result.add(addend.toTensor().to(type).expand_as(result), beta);
  result = result.to(type);
  if (call["use_gelu"].isBool())
    result = call["use_gelu"].toBool() ? at::gelu(result, result.is_cuda() ? "tanh" : "none")
                                       : result.relu();
  return torch::jit::Stack{result};
}

Results add_product_in_tiles(const Invocation& call) {
  const Tensor& target = call.tensor(0);
  const bool outer = call.name() == "addr_";
  const int64_t dim = outer ? 1 : 2;
  const auto is_factor = [&](const Tensor& each) {
    return each.dim() == dim && (tiled(each) == nullptr || is_small_view(each)) &&
           each.layout() == c10::kStrided && each.dtype() == target.dtype() &&
           each.device() == target.device();
  };
  if (tiled(target) == nullptr || target.dim() != 2 || !target.is_non_overlapping_and_dense() ||
      !is_factor(call.tensor(1)) || !is_factor(call.tensor(2)) || is_recorded(call.tensors())) {
    return std::nullopt;
  }
  const Tensor left = outer ? ordinary(call.tensor(1)).unsqueeze(1) : ordinary(call.tensor(1));
  const Tensor right = outer ? ordinary(call.tensor(2)).unsqueeze(0) : ordinary(call.tensor(2));
  if (left.size(0) != target.size(0) || right.size(1) != target.size(1)) return std::nullopt;
  each_tile(split(target), target, [&](const Tile& tile) {
    Window part(tile.of(target), Access::kWrite);
    part->addmm_(left.narrow(0, tile.starts[0], tile.sizes[0]), columns(right, tile, 1),
                 call["beta"].toScalar(), call["alpha"].toScalar());
    part.commit();
  });
  note_written(target);
  return torch::jit::Stack{target};
}

}  // namespace spillway::libtorch
