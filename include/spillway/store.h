// Named tensors that live on a device, in host memory or on disk, within hard budgets.
#pragma once

#include <absl/status/statusor.h>

#include <limits>
#include <memory>
#include <span>
#include <string>

#include "spillway/config.h"
#include "spillway/memory_report.h"
#include "spillway/source_file.h"

namespace spillway {

namespace engine {
class Components;
class OpenLease;
}  // namespace engine

struct TensorSpec {
  std::string name;  // for messages and statistics; it need not be unique
  DType dtype = DType::kFloat32;
  uint64_t elements = 0;
  Role role = Role::kParameter;
  // In an engine of several ranks: all have this one tensor, and each stores a share of it.
  bool shared = false;
};

struct Range {
  static constexpr uint64_t kToEnd = std::numeric_limits<uint64_t>::max();

  TensorId tensor = TensorId::kNone;
  Access access = Access::kRead;
  uint64_t offset_elements = 0;
  uint64_t elements = kToEnd;
  // On the device, a tile that is only read goes up without the rest of its tensor. It may then not
  // show what other leases write while it is held.
  bool tile = false;
  // For a shared tensor that is written. Ranks that write different values then get a final error,
  // where otherwise those of rank 0 would count.
  bool same_on_all_ranks = false;
  // For a gradient that is only read. Its values may then lack the factor of a clipping, which
  // `Lease::scale` gives, so that they are not rewritten. Until this lease ends, any that wants the
  // true values is refused.
  bool unscaled = false;
};

// Holds ranges in host or device memory, each contiguous, until it is destroyed. It may move
// between threads and outlive its tensors and its store. It excludes nobody: as with any memory,
// two threads that use the same bytes must order their accesses.
class [[nodiscard]] Lease {
 public:
  Lease(Lease&&) noexcept;
  Lease& operator=(Lease&&) noexcept;
  ~Lease();

  // `range` counts in the order asked for. A whole tensor is aligned to 64 bytes, and to
  // 256 on the device.
  std::span<std::byte> bytes(size_t range = 0) const;
  template <typename T>
  std::span<T> as(size_t range = 0) const {
    const std::span<std::byte> all = bytes(range);
    return {reinterpret_cast<T*>(all.data()), all.size() / sizeof(T)};
  }
  // What the values have yet to be multiplied by. It is 1 unless the range is `unscaled`.
  float scale(size_t range = 0) const;

 private:
  friend class Store;
  Lease(std::shared_ptr<engine::Components> owner, std::unique_ptr<engine::OpenLease> open);
  std::shared_ptr<engine::Components> owner_;
  std::unique_ptr<engine::OpenLease> open_;
};

// Learns the order in which its tensors, or parts of them, are leased, evicts what will be needed
// last, and reads ahead along that order. Activations come and go, so they are no part of it: each
// is expected back when the weights that were leased before it are. Every function is safe to call
// from several threads. In a forked child they all fail or do nothing. It owns its memory, threads
// and spill files, which go once it and its leases are destroyed.
//
// kNotFound means that an id is not this store's, or was removed.
// kResourceExhausted means that a budget or a drive is too small. Its message says what would do,
// and ends with the memory report.
// kDataLoss means that a drive returned other bytes than were written to it.
// kDeadlineExceeded means that a drive has not answered within `Config::io_timeout`.
class Store {
 public:
  // Checks the config, and each spill folder with a real write.
  static absl::StatusOr<Store> create(const Config& config = {});

  Store(Store&&) noexcept = default;
  Store& operator=(Store&&) noexcept = default;

  // A tensor of zeros, of any size. It costs no memory until it is used.
  absl::StatusOr<TensorId> add(const TensorSpec& spec);
  // Its bytes go once no lease, update or transfer uses them. An unknown id is ignored.
  void remove(TensorId tensor);
  // For messages and statistics. An unknown id is ignored.
  void rename(TensorId tensor, const std::string& name);

  // Reserves the disk for everything added so far. The first use of a new tensor implies it.
  absl::Status reserve();
  // Whether the tier's budget allows one lease of these whole tensors, with nothing else leased.
  absl::Status check_fits(std::span<const TensorId> tensors, Tier tier = Tier::kHost) const;
  absl::Status check_fits(TensorId tensor, Tier tier = Tier::kHost) const {
    return check_fits({&tensor, 1}, tier);
  }

  // All or nothing. If other threads' leases are in the way it waits for them, 30 seconds at most.
  // Lease in one call what is needed together: an earlier lease cannot be moved to make room.
  // If a drive fails during the call, ranges asked for with kOverwrite may have lost their values.
  absl::StatusOr<Lease> lease(std::span<const Range> ranges);
  absl::StatusOr<Lease> lease(TensorId tensor, Access access = Access::kRead);

  // Opens a GPU. From then on, host memory is pinned for it as leases and uploads come to use it. A
  // store has one GPU; asking for it again does nothing. kUnavailable says why there is none. After
  // a failure the store works on without one.
  absl::Status use_device(int index = 0);
  // A lease in device memory, for the work that is put on `stream` while it lasts. It may end
  // before that work has run, and what the work writes is then brought down in the background. A
  // tensor is on the device whole, even for a part that is no tile, and need not fit the host
  // budget. It cannot be leased on the host and the device at once if either lease writes.
  //
  // A stream that is capturing a graph is refused. An error of the device is the result of every
  // later call.
  absl::StatusOr<Lease> lease(std::span<const Range> ranges, DeviceStream stream);
  absl::StatusOr<Lease> lease(TensorId tensor, Access access, DeviceStream stream);
  // Call it before others allocate more of the card than they have so far. Unless there is a
  // `device_budget`, it frees the device memory that no lease holds, but for 1/64 of the limit at
  // most.
  void release_device_memory();
  // The same where it is known how much they will allocate. It frees nothing unless that would pass
  // the limit, and then about what is needed. Returns what it freed or let go of.
  Bytes release_device_memory(Bytes coming);
  // Call it before others make that much more host memory resident. Under a host limit it gives
  // back what is needed for that, and fails if the limit cannot be kept. Once there is a device it
  // can give nothing back. It does nothing under a `host_budget` alone.
  absl::Status release_host_memory(Bytes coming);

  // Copy a piece at a time, so they work on tensors larger than the budget. A `write` that fails
  // leaves the part that it had written.
  absl::Status write(TensorId tensor, std::span<const std::byte> bytes,
                     uint64_t offset_elements = 0);
  absl::Status read(TensorId tensor, std::span<std::byte> bytes, uint64_t offset_elements = 0);

  // Gives a tensor the values in those ranges, laid end to end, without reading them. They are read
  // from there whenever they are needed, and take no spill space until they are written. Floating-
  // point values are rounded to the tensor's dtype. A file that changes makes such reads kDataLoss.
  //
  // It returns false and changes nothing for a tensor that is empty, leased, kept on the host or
  // shared by ranks, for a gradient, and for weights that have masters or a log. Use `write` then.
  absl::StatusOr<bool> back_with_files(TensorId tensor, std::span<const FileRange> ranges);

  // Starts to bring up what is needed soon, as far as there is room. It waits for no transfer, but
  // may for another thread's call on that tensor. A tensor or a tile goes to the device only if it
  // has been leased there before.
  void prefetch(const Range& range, Tier tier = Tier::kHost);
  void prefetch(TensorId tensor, Tier tier = Tier::kHost) { prefetch(Range{tensor}, tier); }

  // A hint that each pass reads only some of a tensor's equal parts, as a router chooses experts.
  // Such parts are then fetched only when they are asked for, and those that are chosen most often
  // stay. It does nothing for a tensor that ranks share.
  void set_routed(TensorId tensor, uint64_t part_elements);

  // Hints for micro-batches that take turns. What is used within a block stays in its tier until
  // the block ends, as far as half of the budget allows, and only its first use enters the order of
  // uses. A block also ends when the next one begins, and at a step.
  void begin_block();
  void end_block();

  // Copies, as of now. They wait for no update.
  Stats stats() const;
  MemoryReport memory_report() const;
  Thresholds thresholds() const;
  // Takes effect at once. On failure the old thresholds stay.
  absl::Status set_thresholds(const Thresholds& thresholds);
  // Takes effect at once, or by the next step for device memory that is leased. It may wait for
  // transfers. A budget is refused if it could not hold a recent lease, and then none changes. Once
  // there is a device, the host budget changes only at a moment without host leases.
  absl::Status set_budgets(const Budgets& budgets);
  // kHost brings a tensor into host memory and keeps it there. kDevice keeps it on the device from
  // its next use, unless a lease fits in no other way. kDisk undoes both. Gradients are refused.
  absl::Status set_lowest_tier(TensorId tensor, Tier tier);
  // With the environment's settings, and the thresholds and budgets as they are now.
  Config config() const;
  // As `stats().prefetch_depth_bytes`, and cheap enough to ask for at every use.
  Bytes prefetch_depth() const;

 protected:
  explicit Store(std::shared_ptr<engine::Components> components)
      : components_(std::move(components)) {}

  std::shared_ptr<engine::Components> components_;
};

}  // namespace spillway
