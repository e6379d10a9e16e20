// A folder on the build's disk that lasts for one test.
#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace spillway::testing {

class ScratchDir {
 public:
  ScratchDir() {
    // The variable is for tests that were built on another machine.
    const char* const folder = std::getenv("SCRATCH_DIR");
    std::string name =
        std::string(folder != nullptr ? folder : SPILLWAY_SCRATCH_DIR) + "/scratch-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), name);
    }
    path_ = name;
  }
  ~ScratchDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace spillway::testing
