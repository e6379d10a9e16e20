// Operations on the rows of a tiled table that some indices name. They run on a table of just
// those.

#include <ATen/ATen.h>

#include <cstring>

#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// Calls `visit` with each stretch of rows that follow each other, and its place among them.
void each_run(std::span<const int64_t> rows, int64_t width,
              absl::FunctionRef<void(const Tile&, int64_t begin, int64_t end)> visit) {
  for (int64_t begin = 0, end = 0; begin < std::ssize(rows); begin = end) {
    while (end < std::ssize(rows) && rows[end] - rows[begin] == end - begin) ++end;
    visit({{rows[begin], 0}, {end - begin, width}}, begin, end);
  }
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
Tensor rows_of(const Tensor& table, const std::vector<int64_t>& rows, bool sparse) {
  const Derivative as_sparse = [rows, sizes = table.sizes().vec()](
                                   const Tensor& given, at::TensorList /*saved*/,
                                   const std::vector<bool>& /*wanted*/) {
    const Tensor indices = at::tensor(rows, c10::kLong).to(given.device()).unsqueeze(0);
    return std::vector{at::_sparse_coo_tensor_unsafe(indices, given, sizes)};
  };
  const Backward backward = [rows](const Tensor& given, at::TensorList /*saved*/,
                                   GradientSums& sums) {
    const Tensor gradient = given.cpu();
    each_run(rows, gradient.size(1), [&](const Tile& run, int64_t begin, int64_t end) {
      sums[0]->add(run, gradient.slice(0, begin, end));
    });
  };
  const Tensor found = read_rows(table, rows);
  return sparse ? record(found, table, {}, nullptr, as_sparse) : record(found, table, {}, backward);
}

void write_rows(const Tensor& table, std::span<const int64_t> rows, const Tensor& values) {
  each_run(rows, table.size(1), [&](const Tile& run, int64_t begin, int64_t end) {
    const Tensor target = run.of(table);
    copy_by_tiles(split(target), target, values.slice(0, begin, end));
  });
  note_written(table);
}

bool is_table(const Tensor& table) {
  const ManagedStorage* const storage = tiled(table);
  return storage != nullptr && table.dim() == 2 && table.size(1) > 0 && table.stride(1) == 1 &&
         table.stride(0) > 0 && !table.is_neg() && !table.is_conj() &&
         table.element_size() % size_of(storage->dtype()) == 0;
}

bool is_mask_for(const Tensor& index, const Tensor& table) {
  return index.defined() && index.scalar_type() == c10::kBool && index.sizes() == table.sizes() &&
         index.device() == table.device();
}

}  // namespace

Results use_rows_in_tiles(const Invocation& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const Tensor& table = call.tensor(0);
  const int place = schema.argumentIndexWithName("indices").value_or(
      schema.argumentIndexWithName("index").value_or(0));
  const c10::IValue& given = call.arguments[place];
  // Indexing takes a list, with one entry or none for each dimension.
  const bool listed = given.isList();
  const c10::IValue first = !listed                     ? given
                            : given.toListRef().empty() ? c10::IValue()
                                                        : given.toListRef()[0];
  if (call.name() == "index_put_" && first.isTensor() && given.toListRef().size() == 1 &&
      is_mask_for(first.toTensor(), table) && call.tensor(2).dim() == 0 &&
      !call["accumulate"].toBool() && !is_recorded(call.tensors())) {
    return torch::jit::Stack{table.masked_fill_(first.toTensor(), call.tensor(2).item())};
  }
  if (!is_table(table) || has_out(schema) || !first.isTensor() || !first.toTensor().defined() ||
      (call["dim"].isInt() && c10::maybe_wrap_dim(call["dim"].toInt(), 2) != 0) ||
      (schema.is_mutable() && is_recorded(call.tensors()))) {
    return std::nullopt;
  }
  const std::string& name = stored(table)->name();
  Tensor indices = first.toTensor().cpu();
  if (listed && indices.scalar_type() == c10::kBool) {
    if (indices.sizes() != table.sizes().slice(0, 1)) return std::nullopt;
    indices = indices.nonzero().squeeze(1);
  }
  TORCH_CHECK(indices.scalar_type() == c10::kLong || indices.scalar_type() == c10::kInt,
              "spillway: the indices into ", name, " are ", indices.scalar_type(),
              "; make them Long or Int");
  const c10::ScalarType index_type = indices.scalar_type();
  indices = indices.to(c10::kLong);
  if (listed || call.name() == "index_fill_" || call.name() == "embedding_renorm_")
    indices = at::where(indices.lt(0).logical_and(indices.ge(-table.size(0))),
                        indices + table.size(0), indices);
  const auto [unique, places] = at::_unique(indices, /*sorted=*/true, /*return_inverse=*/true);
  const std::vector<int64_t> rows(unique.const_data_ptr<int64_t>(),
                                  unique.const_data_ptr<int64_t>() + unique.numel());
  for (const int64_t row : rows) {
    TORCH_CHECK_INDEX(row >= 0 && row < table.size(0), "spillway: the index ", row,
                      " is out of range for ", name, ", which has ", table.size(0), " rows");
  }

  torch::jit::Stack stack = call.arguments.vec();
  const Tensor found = rows_of(table, rows, call["sparse"].toOptional<bool>().value_or(false));
  const Tensor within = places.to(first.toTensor().device(), index_type, /*non_blocking=*/true);
  stack[0] = found;
  stack[place] = listed ? c10::IValue(given.toList().copy()) : within;
  if (listed) stack[place].toList().set(0, within);
  if (const auto sparse = schema.argumentIndexWithName("sparse")) stack[*sparse] = false;
  if (call["padding_idx"].isInt()) {
    const bool embeds = call.name() == "embedding";  // which says "none" with -1
    const int64_t wanted = call["padding_idx"].toInt();
    const auto padding =
        std::ranges::find(rows, wanted < 0 && !embeds ? wanted + table.size(0) : wanted);
    stack[*schema.argumentIndexWithName("padding_idx")] = padding != rows.end()
                                                              ? c10::IValue(padding - rows.begin())
                                                          : embeds ? c10::IValue(-1)
                                                                   : c10::IValue();
  }
  call.op.callBoxed(stack);
  if (!schema.is_mutable()) return stack;
  write_rows(table, rows, found);
  return torch::jit::Stack{table};
}

}  // namespace spillway::libtorch
