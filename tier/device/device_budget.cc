#include "tier/device/device_budget.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/sizes.h"
#include "tier/host/refusal.h"

namespace spillway::tier {
namespace {

// Working room holds this many of the largest lease: one in use, some ahead, and a gradient.
constexpr uint64_t kWorkingLeases = 4;
// Left free for what allocates without warning, such as a kernel that is loaded on first use.
constexpr uint64_t kMarginShare = 32;
constexpr uint64_t kFloorShare = 64;
constexpr size_t kMostRemembered = 4096;

}  // namespace

DeviceBudget::DeviceBudget(const Config& config, uint64_t card_bytes)
    : card_bytes_(card_bytes),
      limit_bytes_(std::min(card_bytes, config.device_limit.value_or(Bytes(card_bytes)).count())) {
  if (config.device_budget) fixed_ = config.device_budget->count();
}

void DeviceBudget::observe(DeviceMemory card, uint64_t own_bytes) {
  outside_bytes_ = minus_or_zero(card.total_bytes - card.free_bytes, own_bytes);
  recent_peak_bytes_ = std::max(recent_peak_bytes_, outside_bytes_);
}

// It gives way only once half of the margin would go, and then restores all of it. So others may
// vary a little without any effect.
uint64_t DeviceBudget::make_way(uint64_t coming_bytes, uint64_t own_bytes) {
  if (fixed_) return own_bytes;
  const uint64_t others = outside_bytes_ + coming_bytes;
  // What cannot be had in any case says nothing about later steps.
  if (others <= limit_bytes_) recent_peak_bytes_ = std::max(recent_peak_bytes_, others);
  if (others + own_bytes + limit_bytes_ / kMarginShare / 2 <= limit_bytes_) return own_bytes;
  const uint64_t kept = std::min({own_bytes, bytes(), minus_or_zero(limit_bytes_, others)});
  gave_way_ |= kept < own_bytes;
  return kept;
}

void DeviceBudget::settle() {
  if (std::exchange(gave_way_, false)) remembered_ = std::min(2 * remembered_, kMostRemembered);
  peaks_.push_back(std::exchange(recent_peak_bytes_, outside_bytes_));
  if (peaks_.size() > remembered_) peaks_.pop_front();
  peak_bytes_ = std::ranges::max(peaks_);
  settled_ = true;
}

uint64_t DeviceBudget::bytes() const {
  if (fixed_) return *fixed_;
  const uint64_t margin = limit_bytes_ / kMarginShare;
  const uint64_t working = std::max(floor_bytes(), kWorkingLeases * demand_bytes_);
  const uint64_t spare =
      minus_or_zero(limit_bytes_, std::max(peak_bytes_, recent_peak_bytes_) + margin);
  return std::min(ceiling_bytes(), std::max(working, settled_ ? spare : 0));
}

uint64_t DeviceBudget::ceiling_bytes() const {
  return fixed_.value_or(minus_or_zero(limit_bytes_, outside_bytes_));
}

uint64_t DeviceBudget::floor_bytes() const {
  return fixed_.value_or(std::min(limit_bytes_ / kFloorShare, ceiling_bytes() / 8));
}

uint64_t DeviceBudget::loan_bytes() const {
  return fixed_ ? *fixed_ / 8 : limit_bytes_ / kMarginShare;
}

// Spillway gives way a slab at a time, so slabs are small where others may need them. Each holds a
// whole number of blocks of the size that it was made for, and once settled any lease so far.
uint64_t DeviceBudget::slab_bytes(uint64_t needed_bytes, uint64_t own_bytes,
                                  uint64_t all_tensors_bytes, bool whole) const {
  const uint64_t room =
      minus_or_zero(std::min(bytes(), minus_or_zero(card_bytes_, outside_bytes_)), own_bytes) /
      Device::kAlignment * Device::kAlignment;
  if (room < needed_bytes) return 0;
  const uint64_t least =
      fixed()    ? std::max(kWorkingLeases * needed_bytes, std::min(bytes() / 8, all_tensors_bytes))
      : settled_ ? std::max(demand_bytes_, std::min(bytes() / 32, all_tensors_bytes))
                 : floor_bytes() / 2;
  const uint64_t wanted = round_up(std::max(least, needed_bytes), needed_bytes);
  if (whole)
    return fixed() ? room : std::min(room, std::max(wanted, kWorkingLeases * demand_bytes_));
  const uint64_t useless_rest = settled() ? wanted / 2 : 0;
  return room < wanted + useless_rest ? room : wanted;
}

absl::Status DeviceBudget::refusal(uint64_t needed_bytes, uint64_t held_bytes) const {
  std::string message =
      absl::StrCat("needs ", format_bytes(needed_bytes), " at once and ", describe());
  if (held_bytes > 0) absl::StrAppend(&message, "; other leases hold ", format_bytes(held_bytes));
  const uint64_t total = needed_bytes + held_bytes;
  if (fixed_ && total > *fixed_) {
    absl::StrAppend(&message, "; set device_budget to ", format_at_least(total), " or more");
  } else if (total + outside_bytes_ > card_bytes_) {
    absl::StrAppend(&message, "; the card has ", format_bytes(card_bytes_), " and others use ",
                    format_bytes(outside_bytes_), ", so lower the batch size or free some of it");
  } else if (total > ceiling_bytes()) {
    absl::StrAppend(&message, "; set device_limit to ", format_at_least(total + outside_bytes_),
                    " or more");
  } else {
    absl::StrAppend(&message, "; no gap is that large, so end other leases first, lease the ",
                    "tensors together in one call, or allow more device memory");
  }
  return refusal_error(message);
}

std::string DeviceBudget::describe() const {
  if (fixed_) return "the device budget is " + format_bytes(*fixed_);
  return absl::StrCat("the device budget is ", format_bytes(ceiling_bytes()),
                      ", which is what others leave of the limit of ", format_bytes(limit_bytes_));
}

}  // namespace spillway::tier
