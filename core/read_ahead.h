// The window through which a consumer asks for what it will need next.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace spillway {

// A consumer has a sequence of items to work on, such as the segments of a tensor or the uses in a
// recorded step. The window remembers how many of the next items have been asked for, and their
// bytes. Not thread-safe.
class ReadAhead {
 public:
  // Asks for the item that has `ahead` others before it. Returns the bytes that it counts for, or
  // nothing if there is no such item or no room for it.
  using Fetch = absl::FunctionRef<std::optional<uint64_t>(size_t ahead)>;

  // Asks for further items until the window holds `depth_bytes`.
  void fill(uint64_t depth_bytes, Fetch fetch) {
    while (bytes_ < depth_bytes && size() < kMostItems) {
      const std::optional<uint64_t> bytes = fetch(size());
      if (!bytes) return;
      bytes_ += item_bytes_.emplace_back(*bytes);
    }
  }

  // The consumer has come to its next item.
  void pop() {
    if (size() == 0) return;
    bytes_ -= item_bytes_[first_++];
    if (first_ < size()) return;
    item_bytes_.erase(item_bytes_.begin(), item_bytes_.begin() + static_cast<ptrdiff_t>(first_));
    first_ = 0;
  }

  // The consumer goes another way than it had said.
  void clear() {
    item_bytes_.clear();
    first_ = bytes_ = 0;
  }

  size_t size() const { return item_bytes_.size() - first_; }
  uint64_t bytes() const { return bytes_; }

 private:
  // This bounds the work that a wrong prediction wastes when the items are tiny.
  static constexpr size_t kMostItems = 512;

  std::vector<uint64_t> item_bytes_;
  size_t first_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace spillway
