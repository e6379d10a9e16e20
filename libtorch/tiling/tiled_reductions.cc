// Reductions of a tensor that is used in tiles. Each tile is reduced, and the parts are combined.

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>

#include <algorithm>
#include <cmath>

#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;
using OfTile = std::function<Tensor(const Tensor& values, const Tile& tile)>;

// The index space of one reduction. Its results keep the reduced dimensions, with size 1.
struct Axes {
  int64_t count() const {
    int64_t product = 1;
    for (const int64_t dim : reduced) product *= sizes[dim];
    return product;
  }
  std::vector<int64_t> kept_sizes() const {
    std::vector<int64_t> kept = sizes;
    for (const int64_t dim : reduced) kept[dim] = 1;
    return kept;
  }
  // The index of each element of a tile among those that it is reduced with.
  Tensor positions(const Tile& tile, c10::Device device) const {
    Tensor position = at::zeros({}, c10::kLong);
    for (const int64_t dim : reduced) {
      std::vector<int64_t> along(sizes.size(), 1);
      along[dim] = tile.sizes[dim];
      position = position * sizes[dim] +
                 at::arange(tile.starts[dim], tile.starts[dim] + tile.sizes[dim]).view(along);
    }
    return position.to(device);
  }

  std::vector<int64_t> sizes;
  std::vector<int64_t> reduced;  // rising
};

enum class Fold { kSum, kProduct, kMax, kMin };

// Folds `term` of every element. Sums are in double or int64 from one tile to the next.
Tensor fold(const Tensor& x, const Axes& axes, Fold how, const OfTile& term = {}) {
  Tensor total;
  each_tile(split(x), x, [&](const Tile& tile) {
    const Window window(tile.of(x));
    Tensor part = term ? term(*window, tile) : *window;
    const bool real = part.is_floating_point();
    if (how == Fold::kSum || how == Fold::kProduct) {
      if (real) part = part.to(at::toOpMathType(part.scalar_type()));
      if (how == Fold::kSum) part = part.sum(axes.reduced, /*keepdim=*/true);
      if (how == Fold::kProduct) {
        for (const int64_t dim : axes.reduced) part = part.prod(dim, /*keepdim=*/true);
      }
      if (real) part = part.to(c10::kDouble);
    } else {
      part = how == Fold::kMax ? part.amax(axes.reduced, true) : part.amin(axes.reduced, true);
    }

    if (!total.defined()) total = at::empty(axes.kept_sizes(), part.options());
    const Tensor so_far = tile.of(total);
    const bool first =
        std::ranges::all_of(axes.reduced, [&](int64_t dim) { return tile.starts[dim] == 0; });
    so_far.copy_(first                   ? part
                 : how == Fold::kSum     ? so_far + part
                 : how == Fold::kProduct ? so_far * part
                 : how == Fold::kMax     ? so_far.maximum(part)
                                         : so_far.minimum(part));
  });
  return total;
}

Tensor widened(const Tensor& values) { return values.to(at::toOpMathType(values.scalar_type())); }

// A tile of a result, in the dtype in which the values are worked on.
Tensor beside(const Tensor& values, const Tile& tile, const Tensor& result) {
  return tile.of(result).to(at::toOpMathType(values.scalar_type()));
}

struct Reduced {
  Tensor values;
  // Of the result with respect to each element. It holds nothing of the operand.
  OfTile slope;
  Tensor indices;
};

Reduced extreme(const Tensor& x, const Axes& axes, Fold how, bool absolute, bool indexed) {
  const auto size = [absolute](const Tensor& values) { return absolute ? values.abs() : values; };
  const Tensor best =
      fold(x, axes, how, [&](const Tensor& values, const Tile& /*tile*/) { return size(values); });
  const auto is_best = [size, best](const Tensor& values, const Tile& tile) {
    return size(values).eq(tile.of(best)).logical_or(values.isnan());
  };
  if (indexed) {
    const Tensor index = fold(x, axes, Fold::kMin, [&](const Tensor& values, const Tile& tile) {
      return at::where(is_best(values, tile), axes.positions(tile, values.device()), axes.count());
    });
    return {best,
            [axes, index](const Tensor& values, const Tile& tile) {
              return axes.positions(tile, values.device()).eq(tile.of(index));
            },
            index};
  }
  // Equal extremes share the gradient.
  const Tensor ties = is_recorded(x) ? fold(x, axes, Fold::kSum, is_best) : Tensor();
  return {best, [is_best, ties, absolute](const Tensor& values, const Tile& tile) {
            const Tensor share = is_best(values, tile) / beside(values, tile, ties);
            return absolute ? share * values.sign() : share;
          }};
}

Tensor count_nonzero(const Tensor& x, const Axes& axes) {
  return fold(x, axes, Fold::kSum,
              [](const Tensor& values, const Tile& /*tile*/) { return values.ne(0); });
}

OfTile constant(double slope) {
  return [slope](const Tensor& values, const Tile& /*tile*/) {
    return at::full({}, slope, values.options().dtype(at::toOpMathType(values.scalar_type())));
  };
}

Reduced norm(const Tensor& x, const Axes& axes, double order) {
  if (std::isinf(order))
    return extreme(x, axes, order > 0 ? Fold::kMax : Fold::kMin, /*absolute=*/true,
                   /*indexed=*/false);
  if (order == 0) return {count_nonzero(x, axes), constant(0)};
  const Tensor result =
      fold(x, axes, Fold::kSum, [&](const Tensor& values, const Tile& /*tile*/) {
        return order == 2 ? widened(values).square() : widened(values).abs().pow(order);
      }).pow(1 / order);
  return {result, [result, order](const Tensor& values, const Tile& tile) {
            const Tensor share = widened(values).abs() / beside(values, tile, result);
            return (values.sign() * share.pow(order - 1)).masked_fill(values.eq(0), 0);
          }};
}

Reduced spread(const Tensor& x, const Axes& axes, double correction, bool root) {
  const Tensor mean = fold(x, axes, Fold::kSum) / axes.count();
  const auto deviation = [mean](const Tensor& values, const Tile& tile) {
    return widened(values) - beside(values, tile, mean);
  };
  const double freedom = std::max(0.0, static_cast<double>(axes.count()) - correction);
  const Tensor variance = fold(x, axes, Fold::kSum,
                               [&](const Tensor& values, const Tile& tile) {
                                 return deviation(values, tile).square();
                               }) /
                          freedom;
  const Tensor result = root ? variance.sqrt() : variance;
  const Tensor factor = root ? (result * freedom).reciprocal().masked_fill(result.eq(0), 0)
                             : at::full_like(result, 2 / freedom);
  return {result, [deviation, factor](const Tensor& values, const Tile& tile) {
            return deviation(values, tile) * beside(values, tile, factor);
          }};
}

Reduced product(const Tensor& x, const Axes& axes) {
  const auto or_one = [](const Tensor& values, const Tile& /*tile*/) {
    return values.masked_fill(values.eq(0), 1);
  };
  if (!is_recorded(x)) return {fold(x, axes, Fold::kProduct)};
  const Tensor others = fold(x, axes, Fold::kProduct, or_one);
  const Tensor zeros = axes.count() - count_nonzero(x, axes);
  return {others * zeros.eq(0), [=](const Tensor& values, const Tile& tile) {
            return beside(values, tile, others) / or_one(values, tile) *
                   tile.of(zeros).eq(values.eq(0));
          }};
}

Reduced reduce(const Invocation& call, const Tensor& x, const Axes& axes) {
  const std::string_view name = call.name();
  const auto count = static_cast<double>(axes.count());
  const auto number = [&](std::string_view argument, double usual) {
    return call[argument].isNone() ? usual : call[argument].toScalar().toDouble();
  };
  const auto dtype = call["dtype"].toOptional<c10::ScalarType>().value_or(x.scalar_type());
  const auto converted = [&](const Tensor& values, const Tile& /*tile*/) {
    return values.to(dtype);
  };
  if (name == "sum") return {fold(x, axes, Fold::kSum, converted), constant(1)};
  if (name == "mean") return {fold(x, axes, Fold::kSum, converted) / count, constant(1 / count)};
  if (name == "prod") return product(x, axes);
  if (name == "count_nonzero") return {count_nonzero(x, axes)};
  if (name == "any") return {count_nonzero(x, axes).gt(0)};
  if (name == "all") return {count_nonzero(x, axes).eq(axes.count())};
  if (name == "var" || name == "std")
    return spread(x, axes, number("correction", 1), name == "std");
  if (name.ends_with("norm")) return norm(x, axes, number(name == "norm" ? "p" : "ord", 2));
  const bool indexed = name.starts_with("arg") || call.op.schema().returns().size() == 2;
  Reduced found = extreme(x, axes, name.ends_with("max") ? Fold::kMax : Fold::kMin,
                          /*absolute=*/false, indexed);
  return name.starts_with("arg") ? Reduced{found.indices} : found;
}

}  // namespace

Results reduce_in_tiles(const Invocation& call) {
  const bool listed = call.arguments[0].isTensorList();
  if (call.op.schema().is_mutable() || (listed && call.arguments[0].toListRef().size() != 1))
    return std::nullopt;
  const Tensor x = (listed ? call.arguments[0].toListRef()[0] : call.arguments[0]).toTensor();
  const c10::IValue dim = call["dim"];
  const std::vector<int64_t> named = dim.isNone()  ? std::vector<int64_t>()
                                     : dim.isInt() ? std::vector{dim.toInt()}
                                                   : dim.toIntVector();
  const bool reduces_nothing =
      dim.isIntList() && named.empty() && (call.name() == "any" || call.name() == "all");
  if (stored(x) == nullptr || x.dim() == 0 || x.numel() == 0 || x.is_complex() || reduces_nothing)
    return std::nullopt;

  // On a small stand-in, LibTorch checks the arguments and gives the result's dtype.
  torch::jit::Stack trial = call.arguments.vec();
  const Tensor stand_in = at::ones(std::vector<int64_t>(x.dim(), 2), x.options());
  trial[0] = listed ? c10::IValue(std::vector{stand_in}) : stand_in;
  call.op.callBoxed(trial);
  const c10::ScalarType type =
      (listed ? trial[0].toListRef()[0] : trial[0]).toTensor().scalar_type();

  Axes axes{x.sizes().vec()};
  std::vector<int64_t> sizes;
  const auto is_named = at::dim_list_to_bitset(named, x.dim());
  for (int64_t each = 0; each < x.dim(); ++each) {
    const bool gone = named.empty() || is_named[each];
    if (gone) axes.reduced.push_back(each);
    if (!gone || call["keepdim"].toOptional<bool>().value_or(false))
      sizes.push_back(gone ? 1 : x.size(each));
  }

  const Reduced reduced = reduce(call, x, axes);
  const auto backward = [slope = reduced.slope, kept = axes.kept_sizes()](
                            const Tensor& given, at::TensorList saved, GradientSums& sums) {
    const Tensor gradient = given.reshape(kept);
    each_tile(split(saved[0]), saved, [&](const Tile& tile) {
      const Window values(tile.of(saved[0]));
      sums[0]->add(tile, (slope(*values, tile) * *Window(tile.of(gradient))).expand_as(*values));
    });
  };
  const Tensor result =
      record(reduced.values.reshape(sizes).to(type, false, /*copy=*/true), x, x, backward);
  torch::jit::Stack results{listed ? c10::IValue(std::vector{result}) : result};
  if (trial.size() == 2) results.emplace_back(reduced.indices.reshape(sizes).clone());
  return results;
}

}  // namespace spillway::libtorch
