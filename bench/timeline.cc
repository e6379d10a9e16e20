#include "bench/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>

namespace spillway::bench {
namespace {

using Time = Timeline::Clock::time_point;
using Seconds = std::chrono::duration<double>;

double shared_seconds(Time start, Time finish, Time other_start, Time other_finish) {
  return std::max(0.0,
                  Seconds(std::min(finish, other_finish) - std::max(start, other_start)).count());
}

}  // namespace

thread_local std::vector<Timeline::Span> Timeline::open_;

void Timeline::begin(const char* activity, const std::string& tensor) {
  open_.push_back({activity, tensor, 0, Clock::now()});
}

void Timeline::end() {
  add(open_.back().activity.c_str(), open_.back().tensor, open_.back().start, Clock::now());
  open_.pop_back();
}

void Timeline::add(const char* activity, const std::string& tensor, Time start, Time finish) {
  const std::lock_guard lock(mutex_);
  spans_.push_back({activity, tensor, gettid(), start, finish});
}

void Timeline::keep(Time start, Time finish) {
  const std::lock_guard lock(mutex_);
  std::erase_if(spans_,
                [&](const Span& span) { return span.start < start || span.start > finish; });
  start_ = start;
  finish_ = finish;
}

void Timeline::print(std::ostream& out) const {
  constexpr int kCells = 88;
  const std::lock_guard lock(mutex_);
  const auto cell = (finish_ - start_) / kCells;
  for (const char* activity : {"update", "upload", "compute", "download", "update ahead"}) {
    out << std::left << std::setw(13) << activity << '|';
    for (int i = 0; i < kCells; ++i) {
      std::map<int, double> by_layer;
      for (const Span& span : spans_) {
        const double seconds =
            shared_seconds(span.start, span.finish, start_ + i * cell, start_ + (i + 1) * cell);
        if (span.activity == activity && seconds > 0) by_layer[std::stoi(span.tensor)] += seconds;
      }
      const auto most =
          std::ranges::max_element(by_layer, {}, [](auto& entry) { return entry.second; });
      out << (most == by_layer.end() ? " " : std::to_string(most->first % 10));
    }
    out << "|\n";
  }
}

void Timeline::save(const std::filesystem::path& path) const {
  const std::lock_guard lock(mutex_);
  nlohmann::json events = nlohmann::json::array();
  for (const Span& span : spans_) {
    events.push_back({{"name", span.activity + " " + span.tensor},
                      {"cat", span.activity},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", span.thread},
                      {"ts", Seconds(span.start - start_).count() * 1e6},
                      {"dur", Seconds(span.finish - span.start).count() * 1e6}});
  }
  if (!(std::ofstream(path) << nlohmann::json{{"traceEvents", events}} << std::flush)) {
    throw std::runtime_error("cannot write " + path.string());
  }
}

}  // namespace spillway::bench
