// Marks spans of work for a profiler. With no sink set, a span costs one load.
#pragma once

#include <string>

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
  TraceSpan(const char* activity, const std::string& tensor) : sink_(trace_sink()) {
    if (sink_ != nullptr) sink_->begin(activity, tensor);
  }
  ~TraceSpan() {
    if (sink_ != nullptr) sink_->end();
  }
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  TraceSink* const sink_;
};

}  // namespace spillway
