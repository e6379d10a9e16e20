#include "io/stripes.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace spillway::io {

uint64_t Room::total_slots() const {
  std::vector<uint64_t> usable(drive_slots.size());
  for (const File& file : files) {
    usable[file.drive] = std::min(usable[file.drive] + file.slots, drive_slots[file.drive]);
  }
  return std::accumulate(usable.begin(), usable.end(), uint64_t{0});
}

Stripes::Stripes(const std::vector<double>& weights) {
  for (const double weight : weights) stripes_.push_back({.weight = weight});
}

std::optional<std::vector<uint32_t>> Stripes::plan(uint64_t slots, Room room) const {
  if (slots > slots_ + room.total_slots()) return std::nullopt;
  std::vector<uint32_t> sizes(stripes_.size());
  std::ranges::transform(stripes_, sizes.begin(), &Stripe::slots);

  // Each slot goes to the file that could then be read through soonest.
  const auto read_time = [&](size_t file) { return (sizes[file] + 1.0) / stripes_[file].weight; };
  for (uint64_t planned = slots_; planned < slots; ++planned) {
    std::optional<size_t> best;
    for (size_t file = 0; file < sizes.size(); ++file) {
      if (room.files[file].slots == 0 || room.drive_slots[room.files[file].drive] == 0) continue;
      if (!best || read_time(file) < read_time(*best)) best = file;
    }
    ++sizes[*best];
    --room.files[*best].slots;
    --room.drive_slots[room.files[*best].drive];
  }
  return sizes;
}

uint64_t Stripes::slots_taken() const {
  uint64_t taken = 0;
  for (const Stripe& stripe : stripes_)
    taken += stripe.first_unused - stripe.holes - stripe.given_back.size();
  return taken;
}

uint64_t Stripes::slots_never_taken() const {
  uint64_t unused = 0;
  for (const Stripe& stripe : stripes_) unused += stripe.slots - stripe.first_unused;
  return unused;
}

std::vector<Slot> Stripes::give_up(uint64_t count) {
  slots_ -= count;
  for (Stripe& stripe : stripes_) {
    const uint64_t cut = std::min<uint64_t>(count, stripe.slots - stripe.first_unused);
    stripe.slots -= cut;
    count -= cut;
  }
  std::vector<Slot> holes;
  for (uint32_t file = 0; holes.size() < count; file = (file + 1) % stripes_.size()) {
    Stripe& stripe = stripes_[file];
    if (stripe.given_back.empty()) continue;
    holes.push_back({file, stripe.given_back.back()});
    stripe.given_back.pop_back();
    ++stripe.holes;
  }
  return holes;
}

void Stripes::adopt(const std::vector<uint32_t>& plan) {
  for (size_t file = 0; file < stripes_.size(); ++file) {
    slots_ += plan[file] - stripes_[file].slots;
    stripes_[file].slots = plan[file];
  }
}

// A smooth weighted round robin, so that even a short run of slots keeps every drive busy.
Slot Stripes::take() {
  Stripe* best = nullptr;
  double total_weight = 0;
  for (Stripe& stripe : stripes_) {
    if (stripe.given_back.empty() && stripe.first_unused == stripe.slots) continue;
    stripe.credit += stripe.weight;
    total_weight += stripe.weight;
    if (best == nullptr || stripe.credit > best->credit) best = &stripe;
  }
  if (best == nullptr) {
    // Any slot returned here would overwrite another tensor.
    std::fputs("spillway: internal error: more spill slots were taken than reserved\n", stderr);
    std::abort();
  }
  best->credit -= total_weight;

  const auto file = static_cast<uint32_t>(best - stripes_.data());
  // A used slot is the cheaper to write: the first write to a block also changes metadata.
  if (best->given_back.empty()) return {file, best->first_unused++};
  const uint32_t index = best->given_back.back();
  best->given_back.pop_back();
  return {file, index};
}

void Stripes::give_back(Slot slot) { stripes_[slot.file].given_back.push_back(slot.index); }

}  // namespace spillway::io
