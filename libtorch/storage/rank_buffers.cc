#include "libtorch/storage/rank_buffers.h"

#include <ATen/ops/from_blob.h>

#include "core/checksum.h"
#include "core/wire.h"
#include "libtorch/storage/adoption.h"
#include "libtorch/storage/ordinary.h"

namespace spillway::libtorch {
namespace {

struct BufferSummary {
  uint64_t identity = 0;  // of its name, dtype and sizes
  uint64_t checksum = 0;
  uint64_t bytes = 0;
};

// The collective takes this much from every rank, so large buffers go in pieces.
constexpr uint64_t kPieceBytes = Bytes::mib(1).count();

std::string_view bytes_of(const at::Tensor& ordinary) {
  return {static_cast<const char*>(ordinary.const_data_ptr()), ordinary.nbytes()};
}

uint64_t checksum_of_text(std::string_view text) {
  return checksum(std::as_bytes(std::span(text)));
}

// Those of rank 0 that some other rank has with other values.
std::vector<BufferSummary> differing(Engine& engine, const std::vector<BufferSummary>& own) {
  const std::vector<std::string> notes = check(engine.all_gather(wire::packed(own)));
  absl::flat_hash_map<uint64_t, absl::flat_hash_set<uint64_t>> checksums;
  for (const std::string& note : notes) {
    for (const BufferSummary& each : wire::unpacked<std::vector<BufferSummary>>(note))
      checksums[each.identity].insert(each.checksum);
  }
  auto first = wire::unpacked<std::vector<BufferSummary>>(notes[0]);
  std::erase_if(first, [&](const auto& each) { return checksums[each.identity].size() == 1; });
  return first;
}

}  // namespace

void broadcast_buffers(Runtime& runtime, const NamedBuffers& named) {
  const Runtime::Turn turn = runtime.take_turn();
  const c10::NoGradGuard no_grad;
  std::vector<BufferSummary> own;
  absl::flat_hash_map<uint64_t, at::Tensor> buffers;
  for (const auto& item : named) {
    const at::Tensor& buffer = item.value();
    const ManagedStorage* const storage = buffer.defined() ? ManagedStorage::of(buffer) : nullptr;
    if (!buffer.defined() || !is_dense(buffer) || (storage && storage->shared())) continue;
    const uint64_t identity =
        checksum_of_text(c10::str(item.key(), buffer.scalar_type(), buffer.sizes()));
    const at::Tensor values = ordinary_copy(buffer).contiguous();
    own.push_back({identity, checksum_of_text(bytes_of(values)), buffer.nbytes()});
    buffers[identity] = buffer;
  }
  const std::vector<BufferSummary> wanted = differing(runtime.engine, own);

  const bool is_first = runtime.engine.rank() == 0;
  std::string values;
  uint64_t total_bytes = 0;
  for (const BufferSummary& each : wanted) {
    total_bytes += each.bytes;
    if (is_first) values += bytes_of(ordinary_copy(buffers.at(each.identity)).contiguous());
  }
  for (uint64_t sent = 0; sent < total_bytes; sent += kPieceBytes) {
    const std::string piece = is_first ? values.substr(sent, kPieceBytes) : "";
    const std::vector<std::string> pieces = check(runtime.engine.all_gather(piece));
    if (!is_first) values += pieces[0];
  }
  if (is_first) return;

  uint64_t offset = 0;
  for (const BufferSummary& each : wanted) {
    // A copy of its own is aligned for any dtype.
    std::string part = values.substr(std::exchange(offset, offset + each.bytes), each.bytes);
    const auto found = buffers.find(each.identity);
    if (found == buffers.end()) continue;
    // A graph that has saved running statistics stays valid, as under DistributedDataParallel.
    const at::Tensor buffer = found->second.variable_data();
    buffer.copy_(at::from_blob(part.data(), buffer.sizes(), at::dtype(buffer.scalar_type())));
  }
}

void broadcast_new_buffers(Runtime& runtime, const torch::nn::Module& module) {
  if (runtime.engine.ranks() == 1) return;
  const auto is_new = [](const at::Tensor& tensor) {
    ManagedStorage* const storage = tensor.defined() ? ManagedStorage::of(tensor) : nullptr;
    return storage != nullptr && storage->join_module();
  };
  if (std::ranges::count_if(module.parameters(), is_new) == 0) return;
  NamedBuffers buffers;
  for (const auto& item : module.named_buffers()) {
    if (is_new(item.value())) buffers.insert(item.key(), item.value());
  }
  broadcast_buffers(runtime, buffers);
}

}  // namespace spillway::libtorch
