#include "core/telemetry/trace.h"

#include <atomic>

namespace spillway {
namespace {

std::atomic<TraceSink*> current_sink = nullptr;

}  // namespace

TraceSink* trace_sink() { return current_sink.load(std::memory_order_acquire); }
void set_trace_sink(TraceSink* sink) { current_sink.store(sink, std::memory_order_release); }

TraceSpan::TraceSpan(const char* activity, const std::string& tensor, TraceLog* log)
    : log_(log), activity_(activity) {
  if (sink_ != nullptr) sink_->begin(activity, tensor);
  if (log_ == nullptr) return;
  tensor_ = tensor;
  begin_ = TraceLog::Clock::now();
}

TraceSpan::~TraceSpan() {
  if (sink_ != nullptr) sink_->end();
  if (log_ != nullptr) log_->span(activity_, std::move(tensor_), begin_);
}

}  // namespace spillway
