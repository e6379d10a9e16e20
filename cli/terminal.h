// What people see and do while a command runs.
#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <string>
#include <vector>

#include "core/stopwatch.h"

namespace spillway::cli {

// From now on the first SIGINT or SIGTERM makes `check_interrupt` fail, and a second one kills.
void catch_interrupts();
// kCancelled once there has been one.
absl::Status check_interrupt();

// A bar on stderr, if that is a terminal. It is wiped at the end.
class Progress {
 public:
  explicit Progress(double total) : total_(total) {}
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void set_label(std::string label) { label_ = std::move(label); }
  // Returns `check_interrupt()`.
  absl::Status advance(double amount);

 private:
  const double total_;
  double done_ = 0;
  std::string label_;
  bool drawn_ = false;
  Stopwatch since_drawn_;
};

// Columns that line up. The first row is the heading.
using Rows = std::vector<std::vector<std::string>>;
std::string table(const Rows& rows);

// Text from a file, with nothing in it that a terminal would obey.
std::string printable(std::string text);
// "303M", "7B"
std::string format_count(double count);
// "2.61 GB/s"
std::string format_rate(double bytes_per_second);
// "410 us", "12.4 s"
std::string format_seconds(double seconds);

absl::Status write_file(const std::filesystem::path& path, const std::string& text);
// Says now what `write_file` would say after the work, and changes nothing.
absl::Status check_writable(const std::filesystem::path& path);

}  // namespace spillway::cli
