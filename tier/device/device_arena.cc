#include "tier/device/device_arena.h"

#include <algorithm>

#include "core/sizes.h"
#include "core/status.h"

namespace spillway::tier {

uint64_t DeviceArena::block_bytes(uint64_t bytes) {
  return round_up(std::max<uint64_t>(bytes, 1), Device::kAlignment);
}

std::optional<DeviceBlock> DeviceArena::take(uint64_t bytes) {
  bytes = block_bytes(bytes);
  const std::optional<uint64_t> address = free_.take(bytes);
  if (!address) return std::nullopt;
  const auto& [first, slab] = *std::prev(slabs_.upper_bound(*address));
  return DeviceBlock{&slab[*address - first], bytes, *address,
                     take_pending(*address, *address + bytes)};
}

// `begin` was the start of a free range, so nothing unfinished starts before it and reaches in.
std::vector<EventPtr> DeviceArena::take_pending(uint64_t begin, uint64_t end) {
  std::vector<EventPtr> pending;
  for (auto next = unfinished_.lower_bound(begin); next != unfinished_.end() && next->first < end;
       next = unfinished_.lower_bound(begin)) {
    Unfinished work = std::move(unfinished_.extract(next).mapped());
    pending.insert(pending.end(), work.events.begin(), work.events.end());
    if (work.end > end) unfinished_.emplace(end, std::move(work));
  }
  std::ranges::sort(pending);
  pending.erase(std::unique(pending.begin(), pending.end()), pending.end());
  return pending;
}

void DeviceArena::give_back(DeviceBlock block) {
  free_.add({block.address, block.bytes});
  if (block.pending.empty()) return;
  unfinished_.emplace(block.address,
                      Unfinished{block.address + block.bytes, std::move(block.pending)});
}

absl::Status DeviceArena::add_slab(uint64_t bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(std::byte* const memory, device_.allocate(bytes));
  slabs_.emplace(next_address_, std::span(memory, bytes));
  free_.add({next_address_, bytes});
  next_address_ += block_bytes(bytes + 1);
  reserved_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, reserved_bytes_);
  return absl::OkStatus();
}

uint64_t DeviceArena::used_bytes(uint64_t slab) const {
  const uint64_t bytes = slabs_.at(slab).size();
  uint64_t used = bytes;
  for (auto gap = free_.gaps().lower_bound(slab);
       gap != free_.gaps().end() && gap->first < slab + bytes; ++gap) {
    used -= gap->second;
  }
  return used;
}

void DeviceArena::shrink_to(uint64_t bytes) {
  for (auto slab = slabs_.end(); slab != slabs_.begin() && reserved_bytes_ > bytes;) {
    const auto [first, memory] = *--slab;
    const auto gap = free_.gaps().find(first);
    if (gap == free_.gaps().end() || gap->second < memory.size()) continue;
    // A device that has failed runs nothing more, so its memory is safe to free too.
    for (const EventPtr& event : take_pending(first, first + memory.size())) {
      device_.synchronize(*event, Reason::kBlockBeforeFree).IgnoreError();
    }
    device_.free(memory.data());
    reserved_bytes_ -= free_.remove(first);
    slab = slabs_.erase(slab);
  }
}

}  // namespace spillway::tier
