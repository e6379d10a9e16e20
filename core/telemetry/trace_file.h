// Writes a store's trace in Chrome's trace event format. Safe from several threads.
#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/config/settings.h"
#include "core/stopwatch.h"
#include "core/telemetry/trace_log.h"

namespace spillway {

// The file is written when this is destroyed, or when the process exits before that.
class TraceFile {
 public:
  static absl::StatusOr<std::unique_ptr<TraceFile>> open(const Settings& settings,
                                                         std::shared_ptr<const TraceLog> log);
  ~TraceFile();

  // Writes it if the last time was a while ago, so that a killed run leaves a trace too.
  void refresh();
  absl::Status write();

 private:
  TraceFile(Settings settings, std::filesystem::path path, std::shared_ptr<const TraceLog> log)
      : settings_(std::move(settings)), path_(std::move(path)), log_(std::move(log)) {}

  const Settings settings_;
  const std::filesystem::path path_;
  const std::shared_ptr<const TraceLog> log_;
  Mutex mutex_{LockLevel::kTraceFile};
  Stopwatch since_written_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway
