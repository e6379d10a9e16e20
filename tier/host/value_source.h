// Values on their way into a tensor, from the caller's memory or from a device.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>

namespace spillway::tier {

class ValueSource {
 public:
  virtual ~ValueSource() = default;

  // The values for those bytes of the tensor, which are no more than a chunk. They are in host
  // memory until the next call.
  virtual absl::StatusOr<const std::byte*> fetch(uint64_t offset_bytes, uint64_t bytes) = 0;
  // Runs `work` on this thread, and perhaps also on idle ones that have sources of their own. It
  // returns once all of them are done.
  virtual void share(absl::FunctionRef<void(ValueSource&)> work) { work(*this); }
};

class HostValues final : public ValueSource {
 public:
  // `values` are for the tensor's bytes from `offset_bytes` on.
  HostValues(const std::byte* values, uint64_t offset_bytes)
      : values_(values), offset_bytes_(offset_bytes) {}

  absl::StatusOr<const std::byte*> fetch(uint64_t offset_bytes, uint64_t /*bytes*/) override {
    return values_ + (offset_bytes - offset_bytes_);
  }

 private:
  const std::byte* values_;
  uint64_t offset_bytes_;
};

}  // namespace spillway::tier
