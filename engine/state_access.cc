// The Engine's functions that move optimizer state to and from the caller's memory.

#include <absl/strings/str_cat.h>

#include <cstring>

#include "core/status.h"
#include "engine/masters.h"
#include "engine/ranks.h"
#include "engine/restore.h"
#include "engine/state.h"
#include "engine/update.h"
#include "optim/compact.h"

namespace spillway {
namespace {

using Arrays = std::span<const std::span<const std::byte>>;

absl::StatusOr<std::shared_ptr<engine::State>> settled(Engine& owner, StateId id) {
  SPILLWAY_RETURN_IF_ERROR(owner.synchronize());
  return engine::Inside::core(owner).find(id);
}

// The caller's bytes need not be aligned.
template <typename T>
std::vector<T> aligned(std::span<const std::byte> bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Fills the moments of a piece from those of the other format.
void convert(StateFormat given, Arrays arrays, const engine::Piece& piece) {
  optim::CompactArrays compact{.elements = piece.elements,
                               .noise = optim::noise_of(0, 0, piece.first / optim::kGroupElements)};
  if (given == StateFormat::kExact) {
    compact.codes = piece.as<uint16_t>(0);
    compact.scales = piece.as<optim::Scales>(1);
    optim::pack_moments(aligned<float>(arrays[0]).data(), aligned<float>(arrays[1]).data(),
                        compact);
  } else {
    std::vector codes = aligned<uint16_t>(arrays[0]);
    std::vector scales = aligned<optim::Scales>(arrays[1]);
    compact.codes = codes.data();
    compact.scales = scales.data();
    optim::unpack_moments(compact, piece.as<float>(0), piece.as<float>(1));
  }
}

absl::Status write_arrays(engine::Core& core, engine::State& state, StateFormat given,
                          Arrays arrays, engine::Segment range) {
  engine::Streams streams = {state.moments[0], state.moments[1]};
  if (arrays.size() > engine::kVMaxArray)
    streams[engine::kVMaxArray] = {state.v_max, sizeof(float)};
  for (engine::Stream& stream : streams) {
    stream.access = Access::kOverwrite;
    stream.next_use = core.prefetcher.next_step();
  }
  const bool converts = given != core.state_format();
  return engine::sweep_state(core, streams, range, [&](const engine::Piece& piece) {
    std::array<std::span<const std::byte>, engine::kVMaxArray + 1> parts;
    for (size_t i = 0; i < arrays.size(); ++i) {
      const engine::Stream form = engine::state_stream(given, i);
      parts[i] = arrays[i].subspan(form.bytes_of(piece.first - range.begin),
                                   form.bytes_of(piece.elements));
      if (!converts || i == engine::kVMaxArray) std::ranges::copy(parts[i], piece.data[i]);
    }
    if (converts) convert(given, parts, piece);
  });
}

absl::Status read_masters_as_of(engine::Core& core, TensorId weights, engine::MastersAsOf moment,
                                std::span<float> masters, uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core.find_on_host(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::check_range(*found, offset_elements, masters.size()));
  return core.with_report(engine::read_masters(core, *found, range, moment, masters.data()));
}

}  // namespace

absl::StatusOr<StateSummary> Engine::summarize(StateId state) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find(state));
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  return StateSummary{core_->state_format(), found->steps, found->seed, found->v_max != nullptr};
}

absl::Status Engine::read_state(StateId state, size_t array, std::span<std::byte> bytes,
                                uint64_t offset_bytes) {
  if (ranks_) return ranks_->read_state(state, array, bytes, offset_bytes);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find(state));
  // A share is read for other ranks while this one's step waits for them.
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn,
                            found->spread ? engine::Core::Turn() : core_->take_turn());
  SPILLWAY_RETURN_IF_ERROR(synchronize());
  const std::array buffers = {found->moments[0].buffer, found->moments[1].buffer, found->v_max};
  if (array >= buffers.size() || !buffers[array] || offset_bytes > buffers[array]->bytes() ||
      bytes.size() > buffers[array]->bytes() - offset_bytes) {
    return engine::no_such_array(found->label->get(), array, offset_bytes, bytes.size());
  }
  return core_->with_report(engine::read_array(*core_, buffers[array], offset_bytes, bytes));
}

absl::Status Engine::read_moments(StateId state, size_t array, std::span<float> values,
                                  uint64_t offset_elements) {
  if (core_->state_format() == StateFormat::kExact || array >= engine::kVMaxArray) {
    return read_state(state, array, std::as_writable_bytes(values),
                      offset_elements * sizeof(float));
  }
  const uint64_t first_group = offset_elements / optim::kGroupElements;
  const uint64_t skipped = offset_elements % optim::kGroupElements;
  std::vector<uint16_t> codes(skipped + values.size());
  std::vector<optim::Scales> scales(divide_up(codes.size(), optim::kGroupElements));
  SPILLWAY_RETURN_IF_ERROR(read_state(state, 0, std::as_writable_bytes(std::span(codes)),
                                      (offset_elements - skipped) * sizeof(uint16_t)));
  SPILLWAY_RETURN_IF_ERROR(read_state(state, 1, std::as_writable_bytes(std::span(scales)),
                                      first_group * sizeof(optim::Scales)));
  std::array moments = {std::vector<float>(codes.size()), std::vector<float>(codes.size())};
  optim::unpack_moments({.elements = codes.size(), .codes = codes.data(), .scales = scales.data()},
                        moments[0].data(), moments[1].data());
  std::ranges::copy(std::span(moments[array]).subspan(skipped), values.begin());
  return absl::OkStatus();
}

absl::Status Engine::write_state(StateId state, const StateSummary& summary, Arrays arrays) {
  if (ranks_) return ranks_->write_state(state, summary, arrays, std::nullopt);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find(state));
  SPILLWAY_RETURN_IF_ERROR(
      engine::range_of_arrays(found->label->get(), found->elements, summary, arrays, std::nullopt)
          .status());
  return write_state(state, summary, arrays, 0);
}

absl::Status Engine::write_state(StateId state, const StateSummary& summary, Arrays arrays,
                                 uint64_t offset_elements) {
  if (ranks_) return ranks_->write_state(state, summary, arrays, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, core_->take_turn());
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, settled(*this, state));
  SPILLWAY_ASSIGN_OR_RETURN(const engine::Segment range,
                            engine::range_of_arrays(found->label->get(), found->elements, summary,
                                                    arrays, offset_elements));
  if (summary.amsgrad != (found->v_max != nullptr)) engine::make_v_max(*core_, *found);
  SPILLWAY_RETURN_IF_ERROR(reserve());

  found->steps = summary.steps;
  core_->registry.retire_seed(found->seed = summary.seed);
  const absl::Status status = write_arrays(*core_, *found, summary.format, arrays, range);
  // Half of one state beside half of another must never train.
  core_->pipeline.fail(annotate(status, "a state was only partly written"));
  return core_->with_report(status);
}

absl::Status Engine::read_masters(TensorId weights, std::span<float> masters,
                                  uint64_t offset_elements) {
  if (is_shared(weights))
    return ranks_->read_masters(weights, engine::Slice::kMasters, masters, offset_elements);
  return read_masters_as_of(*core_, weights, engine::MastersAsOf::kNow, masters, offset_elements);
}

absl::Status Engine::read_last_masters(TensorId weights, std::span<float> masters,
                                       uint64_t offset_elements) {
  if (is_shared(weights))
    return ranks_->read_masters(weights, engine::Slice::kLastMasters, masters, offset_elements);
  return read_masters_as_of(*core_, weights, engine::MastersAsOf::kLastStep, masters,
                            offset_elements);
}

absl::Status Engine::write_masters(TensorId weights, std::span<const float> masters,
                                   uint64_t offset_elements) {
  if (is_shared(weights)) return ranks_->write_masters(weights, masters, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::check_range(*found, offset_elements, masters.size()));
  SPILLWAY_RETURN_IF_ERROR(engine::make_trainable(*core_, *found));
  return core_->with_report(engine::write_masters(*core_, *found, range, masters.data()));
}

}  // namespace spillway
