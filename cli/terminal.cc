#include "cli/terminal.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <system_error>

namespace spillway::cli {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

absl::Status check_interrupt() {
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

Progress::~Progress() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

absl::Status Progress::advance(double amount) {
  constexpr size_t kCells = 30;
  done_ += amount;
  if ((!drawn_ || since_drawn_.seconds() > 0.1) && isatty(STDERR_FILENO) != 0) {
    const double share = total_ > 0 ? std::min(1.0, done_ / total_) : 1;
    std::string bar(static_cast<size_t>(share * kCells), '#');
    bar.resize(kCells, '.');
    absl::FPrintF(stderr, "\r[%s] %3.0f%% %.40s\x1b[K", bar, 100 * share, printable(label_));
    drawn_ = true;
    since_drawn_ = {};
  }
  return check_interrupt();
}

std::string table(const Rows& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&line, "%-*s", static_cast<int>(widths[i] + 2), printable(row[i]));
    }
    absl::StripTrailingAsciiWhitespace(&line);
    text += line + "\n";
  }
  return text;
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](char c) { return absl::ascii_iscntrl(c); }, '?');
  return text;
}

std::string format_count(double count) {
  size_t unit = 0;
  for (; unit < 4 && count >= 999.5; ++unit) count /= 1000;
  return absl::StrFormat("%.3g%s", count, std::array{"", "K", "M", "B", "T"}[unit]);
}

std::string format_rate(double bytes_per_second) {
  return absl::StrFormat("%.3g GB/s", bytes_per_second / 1e9);
}

std::string format_seconds(double seconds) {
  if (seconds >= 999.5) return absl::StrFormat("%.0f s", seconds);
  if (seconds >= 0.9995 || seconds == 0) return absl::StrFormat("%.3g s", seconds);
  if (seconds >= 0.9995e-3) return absl::StrFormat("%.3g ms", seconds * 1e3);
  return absl::StrFormat("%.3g us", seconds * 1e6);
}

absl::Status write_file(const std::filesystem::path& path, const std::string& text) {
  if (std::ofstream(path, std::ios::binary) << text << std::flush) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write '" + path.string() + "'");
}

absl::Status check_writable(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::absolute(path, ignored).parent_path();
  const bool exists = std::filesystem::exists(path, ignored);
  errno = EISDIR;
  if (!std::filesystem::is_directory(path, ignored) &&
      access((exists ? path : folder).c_str(), W_OK) == 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("cannot write '" + path.string() +
                                    "': " + std::generic_category().message(errno));
}

}  // namespace spillway::cli
