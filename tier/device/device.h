// The seam to the accelerator. The implementation is chosen by which file is linked.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>

#include "spillway/types.h"
#include "tier/host/page_locker.h"

namespace spillway::tier {

// A point in a stream's work. It may be dropped before that point is reached, and is dropped before
// its device is.
class Event {
 public:
  virtual ~Event() = default;
};
using EventPtr = std::shared_ptr<const Event>;

// Every reason to wait for an event. Tests leave out each in turn, and must then fail.
enum class Reason {
  kBlockBeforeLease,      // for the upload, or for the block's last tenant
  kBlockBeforeHandIn,     // for the block's last tenant
  kBlockBeforeUpload,     // the same
  kBlockBeforeFree,       // the same
  kUploadBeforeUnpin,     // host memory may be reused once its copy is done
  kValuesBeforeDownload,  // for the kernels that make them
  kDownloadBeforeRead,
  kBlockBeforeGather,    // among ranks: for the block's last tenant
  kValuesBeforeScatter,  // for the kernels that make a gradient, and its copy into a bucket
  kLanesBeforeUse,       // for the exchange's own copies
};

enum class Direction { kUp, kDown, kWithin };

// Stretches of device memory at regular distances, to be copied to other such stretches.
struct Rows {
  std::byte* to = nullptr;
  uint64_t to_stride_bytes = 0;
  const std::byte* from = nullptr;
  uint64_t from_stride_bytes = 0;
  uint64_t row_bytes = 0;
  uint64_t count = 0;
};

struct DeviceMemory {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
};

// Safe from any thread, and it leaves each thread's current device as it was. Only `free` and
// `unpin` may wait for the whole device. No other call disturbs a graph that is being captured.
class Device : public PageLocker {
 public:
  // Enough for any vendor library's loads.
  static constexpr uint64_t kAlignment = 256;

  virtual std::string name() const = 0;
  // For a thread that works with this device alone, so that it never wakes another.
  virtual void adopt_thread() = 0;
  // Of the whole card, other processes included.
  virtual absl::StatusOr<DeviceMemory> memory() = 0;
  // kResourceExhausted leaves the device usable. After any other error it may not be.
  virtual absl::StatusOr<std::byte*> allocate(uint64_t bytes) = 0;
  // No stream may still have work on it.
  virtual void free(std::byte* memory) = 0;

  // They are ordered with no other stream.
  virtual DeviceStream upload_stream() const = 0;
  virtual DeviceStream download_stream() const = 0;

  // Refuses a stream whose work is recorded to be run later, and again.
  virtual absl::Status check_stream(DeviceStream stream) = 0;
  // Whether it is the stream with no handle, and any thread may record on that at any later time.
  virtual bool is_lasting(DeviceStream stream) const = 0;
  virtual absl::Status copy(DeviceStream stream, Direction direction, std::byte* to,
                            const std::byte* from, uint64_t bytes) = 0;
  virtual absl::Status copy(DeviceStream stream, const Rows& rows) = 0;
  virtual absl::Status zero(DeviceStream stream, std::span<std::byte> memory) = 0;
  // The point after the work that the stream has been given so far.
  virtual absl::StatusOr<EventPtr> record(DeviceStream stream) = 0;
  // Holds back the stream's later work, and returns at once.
  virtual absl::Status wait(DeviceStream stream, const Event& event, Reason reason) = 0;
  // Holds back this thread, without spinning. An error of the device ends the wait.
  virtual absl::Status synchronize(const Event& event, Reason reason) = 0;
};

// kUnavailable, with the reason, if there is no accelerator at all. It adopts the calling thread.
absl::StatusOr<std::unique_ptr<Device>> open_device(int index);

}  // namespace spillway::tier
