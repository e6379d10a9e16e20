#include "engine/restore.h"

#include <algorithm>

#include "core/status.h"
#include "engine/masters.h"
#include "optim/compact.h"

namespace spillway::engine {
namespace {

using checkpoint::Tap;

absl::Status overwrite(Core& core, const Stream& stream, Segment range, Visit visit) {
  Streams streams = {stream};
  streams[0].access = Access::kOverwrite;
  return sweep_state(core, streams, range, visit);
}

absl::Status fill(Core& core, const Stream& stream, Segment range, Tap tap) {
  return overwrite(core, stream, range, [&](const Piece& piece) {
    tap({piece.data[0], stream.bytes_of(piece.elements)});
  });
}

Stream for_next_step(const Core& core, BufferPtr buffer, size_t element_bytes) {
  return {std::move(buffer), element_bytes, Access::kOverwrite, core.prefetcher.next_step()};
}

}  // namespace

absl::Status sweep_state(Core& core, const Streams& streams, Segment range, Visit visit) {
  Stalls stall;
  absl::Status status = sweep(*core.store, core.prefetcher, streams, range, stall, visit);
  core.charge(kCheckpointName, Role::kOptimizerState, stall);
  return status;
}

absl::Status load_values(Core& core, const PartTensor& each, bool has_masters, Tap tap) {
  Tensor& tensor = *each.tensor;
  const MutexLock lock(tensor.mutex);
  core.invalidate_replica(tensor);
  SPILLWAY_RETURN_IF_ERROR(settle_masters(core, tensor, each.range));
  SPILLWAY_RETURN_IF_ERROR(fill(core, core.stream_of(tensor, Access::kOverwrite), each.range, tap));
  if (has_masters || !tensor.trained || !tensor.master) return absl::OkStatus();
  const size_t width = optim::master_bytes(tensor.dtype, core.state_format());
  return fill(core, for_next_step(core, tensor.master, width), each.range,
              [](std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{}); });
}

// Compact low bits are the top byte of the exact ones.
absl::Status load_masters(Core& core, const PartTensor& each, bool converts, Tap tap) {
  Tensor& tensor = *each.tensor;
  const MutexLock lock(tensor.mutex);
  tensor.trained = true;
  const size_t width = optim::master_bytes(tensor.dtype, core.state_format());
  const Stream masters = for_next_step(core, tensor.master, width);
  if (!converts) return fill(core, masters, each.range, tap);
  std::vector<std::byte> saved;
  return overwrite(core, masters, each.range, [&](const Piece& piece) {
    saved.resize(piece.elements * (width == 1 ? 2 : 1));
    tap(saved);
    for (size_t i = 0; i < piece.elements; ++i) {
      if (width == 1) {
        piece.data[0][i] = saved[2 * i + 1];
      } else {
        piece.as<uint16_t>(0)[i] = static_cast<uint16_t>(std::to_integer<int>(saved[i]) << 8);
      }
    }
  });
}

absl::Status load_array(Core& core, const BufferPtr& buffer, Tap tap) {
  return fill(core, for_next_step(core, buffer, 1), {0, buffer->bytes()}, tap);
}

absl::Status read_array(Core& core, const BufferPtr& buffer, uint64_t offset_bytes,
                        std::span<std::byte> bytes) {
  return sweep_state(core, {Stream{buffer, 1, Access::kRead, core.prefetcher.next_step()}},
                     {offset_bytes, offset_bytes + bytes.size()}, [&](const Piece& piece) {
                       std::copy_n(piece.data[0], piece.elements,
                                   &bytes[piece.first - offset_bytes]);
                     });
}

absl::Status Converter::take(size_t array, Tap tap) {
  Stream& stream = saved_[array];
  stream.buffer = core_.store->make_buffer(Role::kOptimizerState, stream.bytes_of(state_.elements),
                                           state_.label);
  stream.next_use = core_.prefetcher.now();
  SPILLWAY_RETURN_IF_ERROR(fill(core_, stream, {0, state_.elements}, tap));
  return saved_[0].buffer && saved_[1].buffer ? convert() : absl::OkStatus();
}

absl::Status Converter::convert() {
  const bool packs = core_.state_format() == StateFormat::kCompact;
  Streams streams;
  for (size_t i = 0; i < 2; ++i) {
    Stream& from = streams[(packs ? 0 : 2) + i] = std::exchange(saved_[i], {});
    Stream& to = streams[(packs ? 2 : 0) + i] = state_.moments[i];
    from.access = Access::kRead;
    to.access = Access::kOverwrite;
  }
  return sweep_state(core_, streams, {0, state_.elements}, [&](const Piece& piece) {
    const optim::CompactArrays compact{
        .elements = piece.elements,
        .codes = piece.as<uint16_t>(2),
        .scales = piece.as<optim::Scales>(3),
        .noise = optim::noise_of(0, 0, piece.first / optim::kGroupElements)};
    packs ? optim::pack_moments(piece.as<float>(0), piece.as<float>(1), compact)
          : optim::unpack_moments(compact, piece.as<float>(0), piece.as<float>(1));
  });
}

}  // namespace spillway::engine
