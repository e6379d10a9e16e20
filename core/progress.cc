#include "core/progress.h"

#include <absl/strings/ascii.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "core/sizes.h"
#include "core/threads.h"

namespace spillway {
namespace {

constexpr uint64_t kLeastShownBytes = Bytes::mib(32).count();
constexpr const char* kEraseLine = "\r\x1b[K";

std::atomic<bool> line_is_taken = false;

// A file's name may hold what a terminal would take for commands.
std::string without_controls(std::string text) {
  std::ranges::replace_if(text, [](char each) { return absl::ascii_iscntrl(each); }, '?');
  return text;
}

}  // namespace

Progress::Progress(std::string what, uint64_t total_bytes)
    : what_(without_controls(std::move(what))),
      total_bytes_(total_bytes),
      shows_(total_bytes >= kLeastShownBytes && !is_background_thread() &&
             isatty(STDERR_FILENO) != 0 && !line_is_taken.exchange(true)) {}

Progress::~Progress() {
  if (!shows_) return;
  std::fputs(kEraseLine, stderr);
  line_is_taken = false;
}

void Progress::advance(uint64_t bytes) {
  if (!shows_) return;
  done_bytes_ = std::min(done_bytes_ + bytes, total_bytes_);
  const auto percent = static_cast<int>(100 * done_bytes_ / total_bytes_);
  if (percent == percent_) return;
  percent_ = percent;
  std::fprintf(stderr, "%sspillway: %s: %d%% of %s", kEraseLine, what_.c_str(), percent,
               format_bytes(total_bytes_).c_str());
}

}  // namespace spillway
