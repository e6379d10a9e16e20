#include "core/telemetry/trace_file.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/notice.h"
#include "core/status.h"
#include "core/threads.h"

namespace spillway {
namespace {

constexpr double kRefreshSeconds = 30;

void write_or_say_why(TraceFile& file) {
  if (const absl::Status status = file.write(); !status.ok()) notice(std::string(status.message()));
}

struct OpenTraces {
  ForkWatch fork_watch;
  Mutex mutex{LockLevel::kTraceList};
  std::set<TraceFile*> files ABSL_GUARDED_BY(mutex);
  std::map<std::filesystem::path, int> uses ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since a store may outlive any static object.
OpenTraces& open_traces() {
  static auto* const instance = [] {
    std::atexit([] {
      OpenTraces& traces = open_traces();
      if (traces.fork_watch.in_child()) return;
      const MutexLock lock(traces.mutex);
      for (TraceFile* file : traces.files) write_or_say_why(*file);
    });
    return new OpenTraces;
  }();
  return *instance;
}

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Spans on one row must not overlap, so each activity has as many rows as it needs.
class EventWriter {
 public:
  EventWriter(std::ostream& out, TraceLog::Clock::time_point start) : out_(out), start_(start) {}

  // In order of their beginnings.
  void add(const TraceLog::Event& event) {
    if (event.is_sample) return add_sample(event);
    const int row = row_for(event);
    out_ << absl::StreamFormat(
        R"(,%c{"ph":"X","pid":1,"tid":%d,"ts":%d,"dur":%d,"cat":"%s","name":%s})", '\n', row,
        micros(event.begin), micros(event.end) - micros(event.begin), event.kind,
        json_string(event.subject));
  }

 private:
  struct Row {
    int id;
    TraceLog::Clock::time_point end;
  };

  int64_t micros(TraceLog::Clock::time_point time) const {
    return (time - start_) / std::chrono::microseconds(1);
  }

  int row_for(const TraceLog::Event& event) {
    std::vector<Row>& rows = rows_[event.kind];
    auto row = std::ranges::find_if(rows, [&](const Row& each) { return each.end <= event.begin; });
    if (row == rows.end()) {
      row = rows.insert(row, Row{++last_row_});
      out_ << absl::StreamFormat(
          R"(,%c{"ph":"M","pid":1,"tid":%d,"name":"thread_name","args":{"name":"%s"}})", '\n',
          row->id, event.kind);
    }
    row->end = event.end;
    return row->id;
  }

  void add_sample(const TraceLog::Event& event) {
    out_ << absl::StreamFormat(R"(,%c{"ph":"C","pid":1,"ts":%d,"name":"%s","args":{)", '\n',
                               micros(event.begin), event.kind);
    for (size_t i = 0; i < kRoles.size(); ++i) {
      out_ << '"' << to_string(kRoles[i]) << "\":" << event.levels[i] << ',';
    }
    out_ << "\"budget\":" << event.levels.back() << "}}";
  }

  std::ostream& out_;
  const TraceLog::Clock::time_point start_;
  std::map<std::string, std::vector<Row>> rows_;
  int last_row_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TraceFile>> TraceFile::open(const Settings& settings,
                                                           std::shared_ptr<const TraceLog> log) {
  std::error_code ignored;
  std::filesystem::path path = std::filesystem::absolute(settings.config.trace, ignored);
  if (!std::ofstream(path, std::ios::app)) {
    return absl::ErrnoToStatus(errno, "cannot write the trace '" + path.string() + "'");
  }
  OpenTraces& traces = open_traces();
  const MutexLock lock(traces.mutex);
  if (const int use = ++traces.uses[path]; use > 1) {
    path.replace_extension(std::to_string(use) + path.extension().string());
  }
  std::unique_ptr<TraceFile> file(new TraceFile(settings, path, std::move(log)));
  write_or_say_why(*file);  // an older run's must not pass for this one's
  traces.files.insert(file.get());
  return file;
}

TraceFile::~TraceFile() {
  OpenTraces& traces = open_traces();
  const MutexLock lock(traces.mutex);
  traces.files.erase(this);
  write_or_say_why(*this);
}

void TraceFile::refresh() {
  {
    const MutexLock lock(mutex_);
    if (since_written_.seconds() < kRefreshSeconds) return;
  }
  write_or_say_why(*this);
}

absl::Status TraceFile::write() {
  const MutexLock lock(mutex_);
  TraceLog::Contents contents = log_->contents();
  std::ranges::sort(contents.events, {}, &TraceLog::Event::begin);
  const Config& config = settings_.config;
  const TraceLog::Run& run = contents.run;
  std::ofstream out(path_);
  out.imbue(std::locale::classic());
  out << absl::StreamFormat(
      R"({"otherData":{"spillway_trace":1,"dropped_events":%d,"state":"%s","threads":%d,)"
      R"("queue_depth":%d,"prefetch_depth":%d,"log_length":%d,"updated_elements":%d,)"
      R"("ahead_elements":%d,"guessed_steps":%d,"wrong_guesses":%d},"traceEvents":[%c)"
      R"({"ph":"M","pid":1,"name":"process_name","args":{"name":"Spillway"}})",
      contents.dropped, config.state == StateFormat::kExact ? "exact" : "compact",
      settings_.threads, settings_.queue_depth, run.prefetch_depth_bytes, run.log_length,
      run.updated_elements, run.ahead_elements, run.guessed_steps, run.wrong_guesses, '\n');
  EventWriter writer(out, log_->start());
  for (const TraceLog::Event& event : contents.events) writer.add(event);
  out << "\n]}\n" << std::flush;
  since_written_ = {};
  if (out) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write the trace '" + path_.string() + "'");
}

}  // namespace spillway
