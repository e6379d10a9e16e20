// What host memory needs of a device that copies to and from it.
#pragma once

#include <absl/status/status.h>

#include <span>

namespace spillway::tier {

// Safe from any thread.
class PageLocker {
 public:
  virtual ~PageLocker() = default;

  // Makes copies asynchronous that lie within `host`. Its contents are unchanged. From then on a
  // copy that lies only partly within it fails, whoever makes it.
  virtual absl::Status pin(std::span<std::byte> host) = 0;
  // Waits for the work on every stream first, since anyone's copy may be using the memory.
  virtual void unpin(std::span<std::byte> host) = 0;
};

}  // namespace spillway::tier
