#include "engine/ranks/device_lanes.h"

#include "core/status.h"

namespace spillway::engine {
namespace {

// Blocks of one owner that are alike: `count` of them, end to end in its lane and a turn apart in
// the slice.
struct Blocks {
  uint64_t lane_offset = 0;
  uint64_t slice_offset = 0;
  uint64_t bytes = 0;
  uint64_t count = 0;
};

// The rest of the block in which the slice starts, the whole ones, and the start of the last.
std::vector<Blocks> blocks_of(const Slice& slice, int owner, int ranks) {
  const BlockCyclic layout = slice.layout(ranks);
  const uint64_t begin = slice.begin_at(owner, ranks);
  const uint64_t end = layout.size_at(owner);
  const uint64_t whole_begin = std::min(end, round_up(begin, layout.block));
  const uint64_t whole_end = std::max(whole_begin, end / layout.block * layout.block);
  std::vector<Blocks> all;
  for (const auto& [from, to] :
       {std::pair(begin, whole_begin), {whole_begin, whole_end}, {whole_end, end}}) {
    if (from == to) continue;
    const uint64_t bytes = std::min(to - from, layout.block);
    all.push_back(
        {from - begin, layout.place_of(owner, from) - slice.begin, bytes, (to - from) / bytes});
  }
  return all;
}

}  // namespace

void DeviceLanes::transfer(tier::Direction direction, std::byte* to, const std::byte* from,
                           uint64_t bytes) {
  if (bytes > 0) status_.Update(device_.copy(stream_, direction, to, from, bytes));
}

void DeviceLanes::upload(std::span<const std::byte> bytes) {
  transfer(tier::Direction::kUp, twin_of(bytes.data()), bytes.data(), bytes.size());
}

void DeviceLanes::download(std::span<std::byte> bytes) {
  transfer(tier::Direction::kDown, bytes.data(), twin_of(bytes.data()), bytes.size());
}

void DeviceLanes::copy(std::span<std::byte> to, const std::byte* from) {
  transfer(tier::Direction::kWithin, twin_of(to.data()), twin_of(from), to.size());
}

void DeviceLanes::wait_for(std::span<const tier::EventPtr> events, tier::Reason reason) {
  for (const tier::EventPtr& event : events) status_.Update(device_.wait(stream_, *event, reason));
}

void DeviceLanes::unpack(const Slice& slice, int owner, const std::byte* lane, std::byte* target) {
  for (const auto& [lane_offset, slice_offset, bytes, count] : blocks_of(slice, owner, ranks_)) {
    status_.Update(
        device_.copy(stream_, {target + slice_offset, slice.block_bytes * ranks_,
                               twin_of(lane) + lane_offset, slice.block_bytes, bytes, count}));
  }
}

absl::StatusOr<tier::EventPtr> DeviceLanes::pack(const Slice& slice, const std::byte* source,
                                                 std::span<std::byte* const> lanes,
                                                 DeviceStream stream) const {
  for (int owner = 0; owner < ranks_; ++owner) {
    for (const auto& [lane_offset, slice_offset, bytes, count] : blocks_of(slice, owner, ranks_)) {
      SPILLWAY_RETURN_IF_ERROR(
          device_.copy(stream, {twin_of(lanes[owner]) + lane_offset, slice.block_bytes,
                                source + slice_offset, slice.block_bytes * ranks_, bytes, count}));
    }
  }
  return device_.record(stream);
}

void DeviceLanes::mean(DType dtype, std::span<std::byte* const> addends,
                       std::span<std::byte> result) {
  std::vector<const std::byte*> twins;
  for (const std::byte* addend : addends) twins.push_back(twin_of(addend));
  status_.Update(collectives_.mean(dtype, twins, {twin_of(result.data()), result.size()}));
}

absl::Status DeviceLanes::all_to_all(std::span<const std::byte> sent,
                                     std::span<const uint64_t> sent_bytes,
                                     std::span<std::byte> received,
                                     std::span<const uint64_t> received_bytes) {
  SPILLWAY_RETURN_IF_ERROR(status_);
  return collectives_.all_to_all({twin_of(sent.data()), sent.size()}, sent_bytes,
                                 {twin_of(received.data()), received.size()}, received_bytes);
}

absl::Status DeviceLanes::finish() {
  SPILLWAY_ASSIGN_OR_RETURN(const tier::EventPtr done, device_.record(stream_));
  status_.Update(device_.synchronize(*done, tier::Reason::kLanesBeforeUse));
  return status_;
}

}  // namespace spillway::engine
