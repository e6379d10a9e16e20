#include "engine/masters.h"

#include <algorithm>
#include <cstring>

#include "core/notice.h"
#include "core/status.h"
#include "engine/access.h"
#include "engine/state.h"
#include "optim/compact_reference.h"

namespace spillway::engine {
namespace {

// The streams of the sweeps in this file.
enum : size_t { kWeights, kMasters, kReplaced };

// The elements whose replaced weights are kept together, and those among them that are wanted.
struct Block {
  Segment all;
  Segment wanted;
};

std::vector<Block> blocks_of(const Core& core, const Tensor& tensor, Segment range) {
  const uint64_t length = core.store->settings().chunk_bytes / sizeof(uint16_t);
  std::vector<Block> blocks;
  for (uint64_t at = range.begin; at < range.end; at = blocks.back().wanted.end) {
    const uint64_t begin = at / length * length;
    const uint64_t end = std::min(begin + length, tensor.elements);
    blocks.push_back({{begin, end}, {at, std::min(end, range.end)}});
  }
  return blocks;
}

Stream masters_of(const Core& core, Tensor& tensor, Access access)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  return {tensor.master, optim::master_bytes(tensor.dtype, core.state_format()), access,
          core.prefetcher.next_step()};
}

// Visits the wanted weights, with `masters` and with the replaced weights if there are any. A piece
// counts from the start of the tensor.
absl::Status sweep_block(Core& core, Tensor& tensor, const Block& block, Stream masters,
                         Access to_replaced, Visit visit)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  const uint64_t begin = block.all.begin;
  Streams streams = {core.stream_of(tensor, Access::kRead), std::move(masters)};
  streams[kWeights].offset_elements = streams[kMasters].offset_elements = begin;
  if (const auto kept = tensor.replaced.find(begin); kept != tensor.replaced.end()) {
    streams[kReplaced] = {kept->second.values, sizeof(uint16_t), to_replaced,
                          core.prefetcher.next_step()};
  }
  return core.sweep(tensor, streams, {block.wanted.begin - begin, block.wanted.end - begin},
                    [&](Piece piece) {
                      piece.first += begin;
                      visit(piece);
                    });
}

// Visits the weights and their masters, and the replaced weights where there are any.
absl::Status sweep_masters(Core& core, Tensor& tensor, Segment range, Visit visit)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  const Stream masters = tensor.trained ? masters_of(core, tensor, Access::kRead) : Stream{};
  if (tensor.replaced.empty())
    return core.sweep(tensor, {core.stream_of(tensor, Access::kRead), masters}, range, visit);
  for (const Block& block : blocks_of(core, tensor, range)) {
    SPILLWAY_RETURN_IF_ERROR(sweep_block(core, tensor, block, masters, Access::kRead, visit));
  }
  return absl::OkStatus();
}

void forget_changed(const Core& core, const Piece& piece, std::byte* remainders) {
  const uint16_t* const before = piece.as<uint16_t>(kReplaced);
  const uint16_t* const weights = piece.as<uint16_t>(kWeights);
  core.state_format() == StateFormat::kExact
      ? optim::forget_changed(before, weights, reinterpret_cast<uint16_t*>(remainders),
                              piece.elements)
      : optim::forget_changed(before, weights, reinterpret_cast<uint8_t*>(remainders),
                              piece.elements);
}

float master_at(const Core& core, DType dtype, const Piece& piece, size_t i, MastersAsOf moment) {
  std::byte* weights = piece.data[kWeights];
  std::byte* const masters = piece.data[kMasters];
  const bool now = moment == MastersAsOf::kNow;
  const bool changed = piece.data[kReplaced] != nullptr &&
                       piece.as<uint16_t>(kReplaced)[i] != piece.as<uint16_t>(kWeights)[i];
  if (masters == nullptr || (changed && now)) return optim::load_element(dtype, weights, i);
  if (dtype == DType::kFloat16 && !now) return piece.as<float>(kMasters)[i];
  if (changed) weights = piece.data[kReplaced];
  using optim::reference::load_master;
  return core.state_format() == StateFormat::kExact
             ? load_master(
                   optim::AdamArrays{.weight_dtype = dtype, .weight = weights, .master = masters},
                   i)
             : load_master(
                   optim::CompactArrays{
                       .weight_dtype = dtype, .weight = weights, .master = masters},
                   i);
}

// The room that is reserved from the start serves one write at a time.
bool find_room(Core& core, ReplacedWeights& replaced) {
  if (replaced.room) return true;
  replaced.room =
      std::make_unique<tier::Announcement>(*core.store, Role::kGradient, replaced.values->bytes());
  if (core.store->reserve().ok()) return true;
  replaced.room.reset();
  notice(
      "there is no spill space to keep the bf16 weights that a write replaces, so they lose the "
      "low bits of their masters even if they are written back before the next step. Allow 2 "
      "more bytes for each weight");
  return false;
}

absl::Status write_split_masters(Core& core, Tensor& tensor, Segment range, const float* masters)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  const bool exact = core.state_format() == StateFormat::kExact;
  const auto write = [&](const Piece& piece) {
    for (size_t i = 0; i < piece.elements; ++i) {
      const auto [weight, remainder] = optim::split_master(masters[piece.first - range.begin + i]);
      piece.as<uint16_t>(kReplaced)[i] = weight;
      if (exact) {
        piece.as<uint16_t>(kMasters)[i] = remainder;
      } else {
        piece.as<uint8_t>(kMasters)[i] = static_cast<uint8_t>(remainder >> 8);
      }
    }
  };
  for (const Block& block : blocks_of(core, tensor, range)) {
    SPILLWAY_RETURN_IF_ERROR(keep_replaced(core, tensor, block.wanted));
    SPILLWAY_RETURN_IF_ERROR(sweep_block(
        core, tensor, block, masters_of(core, tensor, Access::kWrite), Access::kWrite, write));
    drop_unchanged(core, tensor, block.wanted);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status keep_replaced(Core& core, Tensor& tensor, Segment range) {
  if (!tensor.trained || tensor.dtype != DType::kBFloat16) return absl::OkStatus();
  for (const auto& [all, wanted] : blocks_of(core, tensor, range)) {
    if (tensor.replaced.contains(all.begin)) continue;
    tensor.replaced[all.begin].values = core.store->make_buffer(
        Role::kGradient, (all.end - all.begin) * sizeof(uint16_t), tensor.label);
    absl::Status copied =
        sweep_block(core, tensor, {all, all}, {}, Access::kOverwrite, [](const Piece& piece) {
          std::memcpy(piece.data[kReplaced], piece.data[kWeights],
                      piece.elements * sizeof(uint16_t));
        });
    if (copied.ok()) continue;
    tensor.replaced.erase(all.begin);
    return copied;
  }
  return absl::OkStatus();
}

void drop_unchanged(Core& core, Tensor& tensor, Segment range) {
  if (tensor.replaced.empty() || tensor.leases.host_writers > 0) return;
  for (const auto& [all, wanted] : blocks_of(core, tensor, range)) {
    if (!tensor.replaced.contains(all.begin)) continue;
    bool same = true;
    const absl::Status compared =
        sweep_block(core, tensor, {all, all}, {}, Access::kRead, [&](const Piece& piece) {
          same = same && std::memcmp(piece.data[kReplaced], piece.data[kWeights],
                                     piece.elements * sizeof(uint16_t)) == 0;
        });
    if (!compared.ok()) continue;
    if (same) {
      tensor.replaced.erase(all.begin);
    } else if (!find_room(core, tensor.replaced.at(all.begin))) {
      settle_masters(core, tensor, all).IgnoreError();  // the next step tries again
    }
  }
}

absl::Status settle_masters(Core& core, Tensor& tensor, Segment range) {
  if (tensor.replaced.empty()) return absl::OkStatus();
  for (const auto& [all, wanted] : blocks_of(core, tensor, range)) {
    if (!tensor.replaced.contains(all.begin)) continue;
    SPILLWAY_RETURN_IF_ERROR(sweep_block(
        core, tensor, {all, all}, masters_of(core, tensor, Access::kWrite), Access::kRead,
        [&](const Piece& piece) { forget_changed(core, piece, piece.data[kMasters]); }));
    tensor.replaced.erase(all.begin);
  }
  return absl::OkStatus();
}

absl::Status stream_masters(Core& core, Tensor& tensor, Segment range,
                            absl::FunctionRef<void(std::span<const std::byte>)> take) {
  const size_t width = optim::master_bytes(tensor.dtype, core.state_format());
  std::vector<std::byte> copy(Manner{}.piece_elements * width);
  return sweep_masters(core, tensor, range, [&](const Piece& piece) {
    std::copy_n(piece.data[kMasters], piece.elements * width, copy.data());
    if (piece.data[kReplaced] != nullptr) forget_changed(core, piece, copy.data());
    take(std::span(copy).first(piece.elements * width));
  });
}

absl::Status read_masters(Core& core, Tensor& tensor, Segment range, MastersAsOf moment,
                          float* masters) {
  if (tensor.dtype == DType::kByte) {
    return absl::InvalidArgumentError(tensor.name() + " holds bytes, which have no masters");
  }
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, Access::kRead));
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kRead, range.end));
  return sweep_masters(core, tensor, range, [&](const Piece& piece) {
    for (size_t i = 0; i < piece.elements; ++i)
      masters[piece.first - range.begin + i] = master_at(core, tensor.dtype, piece, i, moment);
  });
}

absl::Status write_masters(Core& core, Tensor& tensor, Segment range, const float* masters) {
  if (size_of(tensor.dtype) != sizeof(uint16_t) || tensor.is_gradient()) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(make_trainable(core, tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_unleased(tensor));
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kRead));
  tensor.trained = true;
  tensor.note_change();
  if (tensor.dtype == DType::kBFloat16) return write_split_masters(core, tensor, range, masters);
  return core.sweep(
      tensor, {masters_of(core, tensor, Access::kWrite)}, range, [&](const Piece& piece) {
        std::copy_n(masters + (piece.first - range.begin), piece.elements, piece.as<float>(0));
      });
}

}  // namespace spillway::engine
