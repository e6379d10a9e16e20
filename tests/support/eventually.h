// Waits for what a background thread is to bring about.
#pragma once

#include <chrono>
#include <thread>

namespace spillway::testing {

// Whether `condition` comes true. The limit only ends a test that has failed.
template <typename Condition>
[[nodiscard]] bool eventually(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace spillway::testing
