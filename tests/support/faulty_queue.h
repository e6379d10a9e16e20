// A queue that behaves like a bad drive.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "io/queue.h"

namespace spillway::testing {

// A rate is the chance for each request as it is submitted. All but the seed may change at any
// time. Files that are added to the queue later are on a drive that has none of the rates.
struct Faults {
  // The same seed and the same requests in the same order give the same faults.
  uint64_t seed = 0;
  // The read fails with EIO and leaves rubbish in its buffer.
  std::atomic<double> read_error_rate{0};
  // The write fails with ENOSPC or EIO, having written only a first part or nothing.
  std::atomic<double> write_error_rate{0};
  // The read reports success with one bit flipped.
  std::atomic<double> corrupt_read_rate{0};
  // The write reports success and never reaches the file.
  std::atomic<double> lost_write_rate{0};
  // The write reports success, and lands on the place of an earlier one.
  std::atomic<double> misdirected_write_rate{0};
  // While set, no completion is delivered.
  std::atomic<bool> hold{false};
  // The queue sets it once `hold` keeps a request from ending.
  std::atomic<bool> held{false};
};

// Even with every rate at zero, it reorders requests and delays their completions.
std::unique_ptr<io::Queue> make_faulty_queue(std::unique_ptr<io::Queue> inner,
                                             std::shared_ptr<Faults> faults);

}  // namespace spillway::testing
