// Collects trace spans, and shows them as a trace file and as text.
#pragma once

#include <chrono>
#include <filesystem>
#include <mutex>
#include <ostream>
#include <vector>

#include "core/telemetry/trace.h"

namespace spillway::bench {

// Tensors are named "<layer>.<part>".
class Timeline final : public TraceSink {
 public:
  using Clock = std::chrono::steady_clock;

  void begin(const char* activity, const std::string& tensor) override;
  void end() override;
  // For work that no thread does: the device's. Call it from that stream's thread.
  void add(const char* activity, const std::string& tensor, Clock::time_point start,
           Clock::time_point finish);

  // Drops what began outside of that time.
  void keep(Clock::time_point start, Clock::time_point finish);
  // One row for each activity. A cell is the last digit of the layer that took most of its time.
  void print(std::ostream& out) const;
  // In the trace event format, which Perfetto opens.
  void save(const std::filesystem::path& path) const;

 private:
  struct Span {
    std::string activity;
    std::string tensor;
    int thread;
    Clock::time_point start;
    Clock::time_point finish;
  };

  static thread_local std::vector<Span> open_;
  mutable std::mutex mutex_;
  std::vector<Span> spans_;
  Clock::time_point start_;
  Clock::time_point finish_;
};

}  // namespace spillway::bench
