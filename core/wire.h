// Plain values as bytes, for processes of one build that talk to each other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace spillway::wire {

template <typename T>
  requires std::is_trivially_copyable_v<T>
void put(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

template <typename Sequence>
  requires(!std::is_trivially_copyable_v<Sequence>)
void put(std::string& bytes, const Sequence& values) {
  put<uint64_t>(bytes, values.size());
  for (const auto& value : values) put(bytes, value);
}

// Each takes from the front of `bytes`, and gives zeros once they have run out.
template <typename T>
  requires std::is_trivially_copyable_v<T>
void take(std::string_view& bytes, T& value) {
  value = {};
  if (bytes.size() >= sizeof(T)) bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  bytes.remove_prefix(std::min(sizeof(T), bytes.size()));
}

template <typename Sequence>
  requires(!std::is_trivially_copyable_v<Sequence>)
void take(std::string_view& bytes, Sequence& values) {
  uint64_t count = 0;
  take(bytes, count);
  values.resize(std::min<uint64_t>(count, bytes.size()));
  for (auto& value : values) take(bytes, value);
}

template <typename... Values>
std::string packed(const Values&... values) {
  std::string bytes;
  (put(bytes, values), ...);
  return bytes;
}

template <typename T>
T unpacked(std::string_view bytes) {
  T value;
  take(bytes, value);
  return value;
}

}  // namespace spillway::wire
