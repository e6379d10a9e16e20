// The kernel's own figures for this process, as a check on Spillway's counters.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

namespace process {

// The number that follows `label` in a file of /proc.
inline uint64_t read_counter(const std::string& path, const std::string& label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(label)) return std::stoull(line.substr(label.size()));
  }
  throw std::runtime_error("this kernel does not report " + label + " in " + path);
}

inline uint64_t peak_rss_bytes() { return read_counter("/proc/self/status", "VmHWM:") * 1024; }

// Starts the peak again from the present resident size.
inline void reset_peak_rss() {
  std::ofstream file("/proc/self/clear_refs");
  if (!(file << "5" << std::flush)) throw std::runtime_error("cannot write /proc/self/clear_refs");
}

// To storage, by all threads.
inline uint64_t written_bytes() { return read_counter("/proc/self/io", "write_bytes:"); }
// The same, and what they have read from it.
inline uint64_t disk_bytes() {
  return read_counter("/proc/self/io", "read_bytes:") + written_bytes();
}

}  // namespace process
