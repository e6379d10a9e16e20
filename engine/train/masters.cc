#include "engine/train/masters.h"

#include <algorithm>
#include <cstring>

#include "core/notice.h"
#include "core/status.h"
#include "engine/train/state_log.h"
#include "optim/element.h"

namespace spillway::engine {
namespace {

// The operands of the scans in this file.
enum : size_t { kValues, kMasters, kReplaced };

float master_at(const optim::MasterFormat& format, const Piece& piece, size_t i,
                MastersAsOf moment) {
  const auto& [weights, masters, replaced] =
      std::tie(piece.data[kValues], piece.data[kMasters], piece.data[kReplaced]);
  const bool changed =
      replaced != nullptr && piece.as<uint16_t>(kReplaced)[i] != piece.as<uint16_t>(kValues)[i];
  if (masters == nullptr || (changed && moment == MastersAsOf::kNow))
    return optim::load_element(format.weight_dtype, weights, i);
  return moment == MastersAsOf::kNow ? format.load(weights, masters, i)
                                     : format.load_last(changed ? replaced : weights, masters, i);
}

}  // namespace

absl::Status Masters::make_trainable(Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(tensor.check_trainable());
  const optim::MasterFormat format = format_of(tensor);
  const MutexLock lock(tensor.mutex);
  if (format.bytes() == 0 || tensor.master) return absl::OkStatus();
  tensor.master =
      store_.make_buffer(Role::kOptimizerState, tensor.elements * format.bytes(), tensor.label);
  const uint64_t bytes = std::min(tensor.bytes(), store_.limit().budget_bytes());
  const MutexLock room_lock(mutex_);
  if (format.is_split() && bytes > room_bytes_)
    room_.emplace(store_, Role::kGradient, room_bytes_ = bytes);
  return absl::OkStatus();
}

absl::Status Masters::make_current(const Tensor& tensor, Segment range) const {
  Stalls stall;
  absl::Status status = fold_logs(tensor, range, schedule_.next_step(), stall);
  copies_.charge(tensor, stall);
  return status;
}

Operand Masters::operand_of(const Tensor& tensor, Access access) const {
  return {tensor.master, format_of(tensor).bytes(), access, schedule_.next_step()};
}

std::vector<Masters::Block> Masters::blocks_of(const Tensor& tensor, Segment range) const {
  const uint64_t length = store_.settings().chunk_bytes / sizeof(uint16_t);
  std::vector<Block> blocks;
  for (uint64_t at = range.begin; at < range.end; at = blocks.back().wanted.end) {
    const uint64_t begin = at / length * length;
    const uint64_t end = std::min(begin + length, tensor.elements);
    blocks.push_back({{begin, end}, {at, std::min(end, range.end)}});
  }
  return blocks;
}

// Visits the wanted weights, with `masters` and with the replaced weights if there are any. A piece
// counts from the start of the tensor.
absl::Status Masters::scan_block(Tensor& tensor, const Block& block, Operand masters,
                                 Access to_replaced, tier::Visit visit) {
  SPILLWAY_RETURN_IF_ERROR(make_current(tensor, block.wanted));
  const uint64_t begin = block.all.begin;
  Operands operands = {copies_.values_of(tensor, Access::kRead), std::move(masters)};
  operands[kValues].offset_elements = operands[kMasters].offset_elements = begin;
  if (const auto kept = tensor.replaced.find(begin); kept != tensor.replaced.end())
    operands[kReplaced] = {kept->second.values, sizeof(uint16_t), to_replaced,
                           schedule_.next_step()};
  return copies_.scan(tensor, operands, {block.wanted.begin - begin, block.wanted.end - begin},
                      [&](Piece piece) {
                        piece.first += begin;
                        visit(piece);
                      });
}

// Reads the weights and their masters, and the replaced weights where there are any.
absl::Status Masters::scan(Tensor& tensor, Segment range, tier::Visit visit) {
  SPILLWAY_RETURN_IF_ERROR(make_current(tensor, range));
  const Operand masters = tensor.trained ? operand_of(tensor, Access::kRead) : Operand{};
  if (tensor.replaced.empty())
    return copies_.scan(tensor, {copies_.values_of(tensor, Access::kRead), masters}, range, visit);
  for (const Block& block : blocks_of(tensor, range))
    SPILLWAY_RETURN_IF_ERROR(scan_block(tensor, block, masters, Access::kRead, visit));
  return absl::OkStatus();
}

absl::Status Masters::keep_replaced(Tensor& tensor, Segment range) {
  if (!tensor.trained) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(make_current(tensor, range));
  if (!format_of(tensor).is_split()) return absl::OkStatus();
  for (const auto& [all, wanted] : blocks_of(tensor, range)) {
    if (tensor.replaced.contains(all.begin)) continue;
    const BufferPtr& kept = tensor.replaced[all.begin].values =
        store_.make_buffer(Role::kGradient, all.size() * sizeof(uint16_t), tensor.label);
    if (store_.share_backing({tensor.values, all.begin * sizeof(uint16_t), kept->bytes()},
                             tier::whole(kept)))
      continue;
    absl::Status copied =
        scan_block(tensor, {all, all}, {}, Access::kOverwrite, [](const Piece& piece) {
          std::memcpy(piece.data[kReplaced], piece.data[kValues],
                      piece.elements * sizeof(uint16_t));
        });
    if (copied.ok()) continue;
    tensor.replaced.erase(all.begin);
    return copied;
  }
  return absl::OkStatus();
}

bool Masters::find_room(ReplacedWeights& replaced) {
  if (replaced.room) return true;
  replaced.room =
      std::make_unique<tier::Reservation>(store_, Role::kGradient, replaced.values->bytes());
  if (store_.reserve().ok()) return true;
  replaced.room.reset();
  notice(
      "there is no spill space to keep the bf16 weights that a write replaces, so they lose the "
      "low bits of their masters even if they are written back before the next step. Allow 2 "
      "more bytes for each weight");
  return false;
}

void Masters::drop_unchanged(Tensor& tensor, Segment range) {
  if (tensor.replaced.empty() || tensor.leases.host_writers > 0) return;
  for (const auto& [all, wanted] : blocks_of(tensor, range)) {
    if (!tensor.replaced.contains(all.begin)) continue;
    bool same = true;
    const absl::Status compared =
        scan_block(tensor, {all, all}, {}, Access::kRead, [&](const Piece& piece) {
          same = same && std::memcmp(piece.data[kReplaced], piece.data[kValues],
                                     piece.elements * sizeof(uint16_t)) == 0;
        });
    if (!compared.ok()) continue;
    if (same) {
      tensor.replaced.erase(all.begin);
    } else if (!find_room(tensor.replaced.at(all.begin))) {
      settle(tensor, all).IgnoreError();  // the next step tries again
    }
  }
}

absl::Status Masters::settle(Tensor& tensor, Segment range) {
  if (tensor.replaced.empty()) return absl::OkStatus();
  const optim::MasterFormat format = format_of(tensor);
  for (const auto& [all, wanted] : blocks_of(tensor, range)) {
    if (!tensor.replaced.contains(all.begin)) continue;
    SPILLWAY_RETURN_IF_ERROR(scan_block(tensor, {all, all}, operand_of(tensor, Access::kWrite),
                                        Access::kRead, [&](const Piece& piece) {
                                          format.forget_changed(
                                              piece.data[kReplaced], piece.data[kValues],
                                              piece.data[kMasters], piece.elements);
                                        }));
    tensor.replaced.erase(all.begin);
  }
  return absl::OkStatus();
}

absl::Status Masters::read_stored(Tensor& tensor, Segment range,
                                  absl::FunctionRef<void(std::span<const std::byte>)> take) {
  const optim::MasterFormat format = format_of(tensor);
  std::vector<std::byte> copy;
  return scan(tensor, range, [&](const Piece& piece) {
    copy.assign(piece.data[kMasters], piece.data[kMasters] + piece.elements * format.bytes());
    if (piece.data[kReplaced] != nullptr)
      format.forget_changed(piece.data[kReplaced], piece.data[kValues], copy.data(),
                            piece.elements);
    take(copy);
  });
}

absl::Status Masters::read(Tensor& tensor, Segment range, MastersAsOf moment, float* masters) {
  const optim::MasterFormat format = format_of(tensor);
  return scan(tensor, range, [&](const Piece& piece) {
    for (size_t i = 0; i < piece.elements; ++i)
      masters[piece.first - range.begin + i] = master_at(format, piece, i, moment);
  });
}

// The weight that goes with a split master is stored as the replaced one.
absl::Status Masters::write(Tensor& tensor, Segment range, const float* masters) {
  const optim::MasterFormat format = format_of(tensor);
  SPILLWAY_RETURN_IF_ERROR(make_current(tensor, range));
  tensor.trained = true;
  tensor.note_change();
  const auto store = [&](const Piece& piece) {
    for (size_t i = 0; i < piece.elements; ++i)
      format.store(piece.data[kReplaced], piece.data[kMasters], i,
                   masters[piece.first - range.begin + i]);
  };
  const Operand stored = operand_of(tensor, Access::kWrite);
  if (!format.is_split()) return copies_.scan(tensor, {Operand{}, stored}, range, store);
  for (const Block& block : blocks_of(tensor, range)) {
    SPILLWAY_RETURN_IF_ERROR(keep_replaced(tensor, block.wanted));
    SPILLWAY_RETURN_IF_ERROR(scan_block(tensor, block, stored, Access::kWrite, store));
    drop_unchanged(tensor, block.wanted);
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
