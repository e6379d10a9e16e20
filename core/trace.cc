#include "core/trace.h"

#include <atomic>

namespace spillway {
namespace {

std::atomic<TraceSink*> current_sink = nullptr;

}  // namespace

TraceSink* trace_sink() { return current_sink.load(std::memory_order_acquire); }
void set_trace_sink(TraceSink* sink) { current_sink.store(sink, std::memory_order_release); }

}  // namespace spillway
