// Paths as people type them.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

namespace spillway {

// No shell has been there to expand a "~" in a program's text or in a file.
inline std::filesystem::path expand_home(const std::filesystem::path& path) {
  const char* const home = std::getenv("HOME");
  const std::string& text = path.native();
  if (home == nullptr || (text != "~" && !text.starts_with("~/"))) return path;
  return home + text.substr(1);
}

}  // namespace spillway
