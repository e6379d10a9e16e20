#include "libtorch/interleave/change_order.h"

#include <algorithm>

namespace spillway::libtorch {

bool ChangeOrder::is_done(const Accesses& running, SharedKey key, bool is_gradient) const {
  const Accesses::Entry* const own = running.find(key);
  const auto known = expected_.find(key);
  // In its last backward pass it comes to no parameter that it has not used.
  if (own == nullptr && is_gradient) return running.rounds >= rounds_;
  // It has passed the place at which the later one is, so that one has the thing to itself.
  if (own == nullptr) return known == expected_.end();
  if (known != expected_.end()) return own->count >= known->second.count;
  return !is_gradient && count_of_new_ > 0 && own->count >= count_of_new_;
}

bool ChangeOrder::owes_gradient(const Accesses& running, SharedKey key) {
  const Accesses::Entry* const own = running.find(key);
  return own != nullptr && own->count == 0;
}

void ChangeOrder::learn(const Accesses& ended) {
  rounds_in_call_ = std::max(rounds_in_call_, ended.rounds);
  rounds_ = std::max(rounds_, rounds_in_call_);
  for (const auto& [key, entry] : ended.entries) {
    if (entry.count == 0 || !has_changed(key) || entry.pin.has_expired()) continue;
    Expected& known =
        expected_.try_emplace(key, Expected{.pin = entry.pin, .is_gradient = entry.is_gradient})
            .first->second;
    known.count_in_call = std::max(known.count_in_call, entry.count);
    known.count = std::max(known.count, entry.count);
  }
}

void ChangeOrder::wait_for_ends(SharedKey key, const AddressPin& pin) {
  surprises_.insert(key);
  expected_.insert_or_assign(key, Expected{.pin = pin, .count = UINT32_MAX, .is_new = false});
}

void ChangeOrder::recall(ChangeOrder earlier) {
  earlier.changed_ = std::move(changed_);
  *this = std::move(earlier);
}

void ChangeOrder::end_call(bool is_complete) {
  uint32_t count_of_new = 0;
  for (auto at = expected_.begin(); at != expected_.end();) {
    auto& [key, known] = *at;
    if (std::exchange(known.is_new, false) && !known.is_gradient)
      count_of_new = std::max(count_of_new, known.count);
    const uint32_t count = std::exchange(known.count_in_call, 0);
    // An expert that no token chose in this call will have a gradient again.
    const bool stays =
        !is_complete || surprises_.contains(key) || (known.is_gradient && count == 0);
    if (!stays) known.count = count;
    if (known.count > 0 && !known.pin.has_expired()) {
      ++at;
    } else {
      surprises_.erase(key);
      expected_.erase(at++);
    }
  }
  if (count_of_new > 0) count_of_new_ = count_of_new;
  if (is_complete) rounds_ = std::max(1, rounds_in_call_);
  rounds_in_call_ = 0;
  changed_.clear();
}

}  // namespace spillway::libtorch
