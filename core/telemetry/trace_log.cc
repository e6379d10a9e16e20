#include "core/telemetry/trace_log.h"

#include <utility>

namespace spillway {
namespace {

constexpr size_t kLongestSubject = 200;
constexpr std::chrono::milliseconds kTimeBetweenSamples(10);

}  // namespace

void TraceLog::span(const char* activity, std::string subject, Clock::time_point begin,
                    Clock::time_point end) {
  if (subject.size() > kLongestSubject) subject = subject.substr(0, kLongestSubject) + "...";
  const MutexLock lock(mutex_);
  add({activity, std::move(subject), begin, end});
}

void TraceLog::sample(const char* tier, const PerRole<uint64_t>& bytes, uint64_t budget_bytes) {
  const Clock::time_point now = Clock::now();
  Event event{.kind = tier, .begin = now, .end = now, .is_sample = true};
  for (size_t i = 0; i < kRoles.size(); ++i) event.levels[i] = bytes[kRoles[i]];
  event.levels.back() = budget_bytes;
  const MutexLock lock(mutex_);
  add(std::move(event));
}

bool TraceLog::sample_is_due() {
  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  if (now < next_sample_) return false;
  next_sample_ = now + kTimeBetweenSamples;
  return true;
}

void TraceLog::end_step(uint64_t number, const Run& run) {
  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  add({"step", "step " + std::to_string(number), std::exchange(step_began_, now), now});
  contents_.run = run;
}

TraceLog::Contents TraceLog::contents() const {
  const MutexLock lock(mutex_);
  return contents_;
}

void TraceLog::add(Event event) {
  if (contents_.events.size() == kMostEvents) {
    contents_.events.pop_front();
    ++contents_.dropped;
  }
  contents_.events.push_back(std::move(event));
}

}  // namespace spillway
