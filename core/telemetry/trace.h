// Marks spans of work for a profiler. With no sink set and no log, a span costs one load.
#pragma once

#include <string>

#include "core/telemetry/trace_log.h"

namespace spillway {

// Called from many threads. Each thread's spans nest.
class TraceSink {
 public:
  virtual ~TraceSink() = default;
  virtual void begin(const char* activity, const std::string& tensor) = 0;
  virtual void end() = 0;
};

// There is one sink in a process. It outlives the spans that began under it.
TraceSink* trace_sink();
void set_trace_sink(TraceSink* sink);

class TraceSpan {
 public:
  // `log` may be null.
  TraceSpan(const char* activity, const std::string& tensor, TraceLog* log);
  ~TraceSpan();
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  TraceSink* const sink_ = trace_sink();
  TraceLog* const log_;
  const char* const activity_;
  std::string tensor_;
  TraceLog::Clock::time_point begin_;
};

}  // namespace spillway
