#include "tier/host/frame_table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tier/host/arena.h"

namespace spillway::tier {
namespace {

// `bytes` is a multiple of io::kAlignment.
void swap_bytes(std::byte* a, std::byte* b, size_t bytes) {
  std::array<std::byte, io::kAlignment> page;
  for (size_t at = 0; at < bytes; at += page.size()) {
    std::memcpy(page.data(), a + at, page.size());
    std::memcpy(a + at, b + at, page.size());
    std::memcpy(b + at, page.data(), page.size());
  }
}

}  // namespace

FrameTable::FrameTable(std::span<std::byte> memory, uint64_t chunk_bytes, bool elastic)
    : memory_(memory.data()),
      chunk_bytes_(chunk_bytes),
      size_(memory.size() / chunk_bytes),
      elastic_(elastic) {
  extend_to(size_);
}

void FrameTable::extend_to(uint64_t frames) {
  for (; owners_.size() < frames; owners_.push_back(nullptr)) {
    free_.insert(free_.end(), std::ssize(owners_));
  }
}

void FrameTable::make_elastic() {
  if (std::exchange(elastic_, true)) return;
  for (const Frame frame : free_) release_pages(frame, 1);
}

void FrameTable::assign(Chunk& chunk) { put(chunk, free_frame_for(chunk)); }

void FrameTable::release(Chunk& chunk) {
  owners_[chunk.frame] = nullptr;
  free_.insert(chunk.frame);
  if (elastic_) warm_.insert(chunk.frame);
  chunk.frame = kNoFrame;
}

void FrameTable::zero(const Chunk& chunk) {
  jobs_.emplace_back([memory = memory_of(chunk)] { std::memset(memory.data(), 0, memory.size()); });
}

void FrameTable::resize(uint64_t frames) {
  size_ = frames;
  cool_down_to(frames);
}

// Before a frame gets its bytes. Touching all of it keeps `resident` exact.
void FrameTable::warm(Frame frame) {
  if (!elastic_ || owners_[frame] != nullptr || warm_.contains(frame)) return;
  cool_down_to(size_ - 1);
  jobs_.emplace_back([memory = std::span(address(frame), chunk_bytes_)] { Arena::touch(memory); });
  warm_.insert(frame);
}

void FrameTable::release_pages(Frame first, uint64_t count) {
  const std::span memory(address(first), count * chunk_bytes_);
  jobs_.emplace_back([memory] { Arena::release(memory); });
}

void FrameTable::cool_down_to(uint64_t resident_frames) {
  while (resident() > resident_frames && !warm_.empty()) {
    release_pages(*warm_.rbegin(), 1);
    warm_.erase(std::prev(warm_.end()));
  }
}

// Chunks that are used one at a time fill the arena from the top, which leaves the long gaps at the
// bottom to tensors that are leased whole. A good guess here saves a copy in `arrange`.
Frame FrameTable::free_frame_for(const Chunk& chunk) const {
  const absl::btree_set<Frame>& best = warm_.empty() ? free_ : warm_;
  if (chunk.before + chunk.behind == 0) return *best.rbegin();
  if (chunk.before > 0) {
    const Frame previous = (&chunk - 1)->frame;
    if (previous != kNoFrame && best.contains(previous + 1)) return previous + 1;
  }
  if (chunk.behind > 0) {
    const Frame next = (&chunk + 1)->frame;
    if (next != kNoFrame && best.contains(next - 1)) return next - 1;
  }
  Frame longest = kNoFrame;
  Frame longest_length = 0;
  Frame start = kNoFrame;
  Frame length = 0;
  for (const Frame frame : best) {
    if (frame != start + length) start = frame, length = 0;
    if (++length > longest_length) longest = start, longest_length = length;
    if (length > chunk.behind) break;
  }
  return longest;
}

FrameUse FrameTable::use_of(Frame frame) const {
  if (frame < first_) return FrameUse::kHeld;
  const Chunk* owner = owners_[frame];
  if (owner == nullptr) return FrameUse::kFree;
  if (owner->held_pins > 0) return FrameUse::kHeld;
  return owner->pins > 0 || in_flight(owner->state) ? FrameUse::kBusy : FrameUse::kMovable;
}

void FrameTable::put(Chunk& chunk, Frame frame) {
  warm(frame);
  warm_.erase(frame);
  free_.erase(frame);
  owners_[frame] = &chunk;
  chunk.frame = frame;
  peak_used_ = std::max(peak_used_, used());
}

// Whatever is in `target` takes the chunk's old frame.
void FrameTable::move(Chunk& chunk, Frame target) {
  const Frame source = chunk.frame;
  Chunk* const other = owners_[target];
  std::byte* const from = address(source);
  std::byte* const to = address(target);
  if (other == nullptr) {
    warm(target);
    jobs_.emplace_back([to, from, bytes = chunk.bytes] { std::memcpy(to, from, bytes); });
    release(chunk);
  } else {
    const size_t bytes = std::max(chunk.bytes, other->bytes);
    jobs_.emplace_back([to, from, bytes] { swap_bytes(to, from, bytes); });
    moved_.push_back(other);
    relocated_bytes_ += other->bytes;
    put(*other, source);
  }
  moved_.push_back(&chunk);
  relocated_bytes_ += chunk.bytes;
  put(chunk, target);
  cool_down_to(size_);
}

FrameUse FrameTable::arrange(std::span<const std::span<Chunk>> runs) {
  if (std::ranges::all_of(runs, adjacent)) return FrameUse::kFree;
  std::vector<FrameUse> uses(owners_.size());
  for (Frame frame = 0; frame < std::ssize(uses); ++frame) uses[frame] = use_of(frame);
  std::vector<std::vector<Frame>> present;
  for (const auto run : runs) {
    auto& frames = present.emplace_back();
    for (const Chunk& chunk : run) frames.push_back(chunk.frame);
  }
  const WindowPlan plan = plan_windows(uses, present);
  if (plan.obstacle > FrameUse::kMovable) return plan.obstacle;

  const auto each_chunk = [&](auto visit) {
    for (size_t run = 0; run < runs.size(); ++run) {
      Frame target = plan.starts[run];
      for (Chunk& chunk : runs[run]) visit(chunk, target++);
    }
  };
  each_chunk([&](Chunk& chunk, Frame target) {
    if (chunk.frame != kNoFrame && chunk.frame != target) move(chunk, target);
  });
  each_chunk([&](Chunk& chunk, Frame target) {
    if (owners_[target] == nullptr) put(chunk, target);
  });
  // Every frame still free now lies outside the windows.
  each_chunk([&](Chunk& chunk, Frame target) {
    if (chunk.frame == target) return;
    move(*owners_[target], free_frame_for(*owners_[target]));
    put(chunk, target);
  });
  return plan.obstacle;
}

FrameUse FrameTable::confine(Frame first, uint64_t count) {
  const Frame end = first + static_cast<Frame>(count);
  std::vector<Chunk*> outside;
  FrameUse obstacle = FrameUse::kFree;
  for (Frame frame = first_; frame < std::ssize(owners_); ++frame) {
    if (owners_[frame] == nullptr || (first <= frame && frame < end)) continue;
    outside.push_back(owners_[frame]);
    obstacle = std::max(obstacle, use_of(frame));
  }
  if (obstacle > FrameUse::kMovable) return obstacle;
  extend_to(end);
  for (Chunk* chunk : outside) move(*chunk, *free_.lower_bound(first));
  cool_down_to(0);
  if (!std::exchange(elastic_, false)) release_pages(end, owners_.size() - end);
  absl::erase_if(free_, [&](Frame frame) { return frame < first || frame >= end; });
  owners_.resize(end);
  first_ = first;
  size_ = count;
  return obstacle;
}

bool FrameTable::adjacent(std::span<const Chunk> run) {
  const auto apart = [](const Chunk& a, const Chunk& b) { return b.frame != a.frame + 1; };
  return run.front().frame != kNoFrame && std::ranges::adjacent_find(run, apart) == run.end();
}

}  // namespace spillway::tier
