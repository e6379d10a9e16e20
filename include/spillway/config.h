// Budgets, spill folders and the spill policy. Every field has a default taken from the machine.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <vector>

#include "spillway/types.h"

namespace spillway {

// Shares of a tier's budget. Once more than `high` is in use, what is needed last leaves in the
// background until `low` is reached. Nothing leaves while the tier can hold every tensor.
struct Watermarks {
  double low = 0.95;
  double high = 0.96;
};

// The spill policy. It changes speed and never results.
struct Thresholds {
  Watermarks host;
  // A smaller tensor stays in host memory, unless such tensors fill three quarters of it or
  // nothing else can make room for a lease.
  Bytes min_spill_size = Bytes::kib(16);
  // How far ahead of use to read. Default: an eighth of the host budget, at most 512 MiB, and up to
  // twice that for as long as it shortens the waits for the drive.
  std::optional<Bytes> prefetch_depth;
  // How far ahead of use to upload when that evicts something. Free room is always used.
  // Default: a quarter of the device budget.
  std::optional<Bytes> device_prefetch_depth;
  // kHost keeps a role off the disk. If it then outgrows the host budget, it is refused.
  PerRole<Tier> lowest_tier = {Tier::kDisk, Tier::kDisk, Tier::kDisk, Tier::kDisk};
};

// New values for those of Config. One that is unset stays as it is.
struct Budgets {
  std::optional<Bytes> device;
  std::optional<Bytes> host;
  std::optional<Bytes> disk;
};

enum class IoBackend {
  kAuto,     // io_uring, or kThreads with one notice where the kernel refuses it
  kIoUring,  // io_uring, or an error
  kThreads,  // pread and pwrite on a few threads
};

// The file that SPILLWAY_CONFIG names overrides these fields, and a SPILLWAY_* variable overrides
// both. See spillway/config_file.h.
struct Config {
  // The most host memory that holds tensors, those in use included. Default: what `host_limit`
  // leaves after the measured peak of the rest of the process. Spillway then gives way when that
  // grows.
  std::optional<Bytes> host_budget;
  // The most resident memory of the whole process. An allocation that would pass it is refused.
  // With neither setting, Spillway gives way so that the process takes no more than three quarters
  // of what the machine and the cgroup have free, and refuses nothing.
  std::optional<Bytes> host_limit;
  // The most device memory that holds tensors. Default: what `device_limit` leaves after the
  // measured peak of everything else on the card. Spillway then gives way when that grows.
  std::optional<Bytes> device_budget;
  // The most of the card in use by anyone, when there is no `device_budget`. Default: all of it.
  std::optional<Bytes> device_limit;
  // The most spill space over all folders. Default: what the drives have free.
  std::optional<Bytes> disk_budget;
  // Existing folders, best one for each drive. Default: $TMPDIR, or /var/tmp if that is in RAM.
  std::vector<std::filesystem::path> spill_dirs;

  StateFormat state = StateFormat::kExact;
  // Sums the micro-batches of a bf16 or fp16 gradient in fp32, for two more bytes an element.
  bool accumulate_in_fp32 = false;
  Thresholds thresholds;

  // With LibTorch: whether tensors that are saved for backward enter the store. Default: only under
  // the `host_limit` or `device_limit` of their tier, and only those beyond an eighth of it.
  std::optional<bool> spill_activations;
  // With LibTorch: a tensor larger than this is used in tiles of this size, which reorders sums.
  // Default: tiles of 32 MiB at most, for tensors above three quarters of their tier's budget, or
  // with no budget above a quarter of the host's limit or an eighth of the card's.
  std::optional<Bytes> tile_size;

  // The unit of placement and of I/O: a power of two from 4 KiB to 1 GiB.
  // Default: 1/256 of the host budget or limit, at most 4 MiB.
  std::optional<Bytes> chunk_size;
  IoBackend io_backend = IoBackend::kAuto;
  // Requests in flight to the drives. Default: 16 for each folder.
  std::optional<int> queue_depth;
  // Threads that run updates. Default: the CPUs on offer, less one while tensors spill, at most 16.
  std::optional<int> threads;
  // A spill read or write that takes longer is an error.
  std::chrono::milliseconds io_timeout = std::chrono::minutes(2);

  // If not empty, the last 100,000 events go to this file, for `spillway report` or Perfetto. It is
  // written at a step every 30 seconds, and when the store or the process ends. Further stores of a
  // process put ".2" and so on before its extension.
  std::filesystem::path trace;

  // Optimizer state that lives on the drive is rewritten only once in that many steps, and the
  // gradients in between are kept and replayed. It changes no result. A log is shorter where the
  // drive has no room for it, and never longer than 8. Default: by the drive's rates, the cores and
  // the dtypes.
  std::optional<int> log_length;
  // Whether state with a log is read and its new weights are worked out during backward, under a
  // guess of the clip scale. It changes no result. Default: with a device or with cores to spare,
  // and while the guesses are mostly right.
  std::optional<bool> update_ahead;

  // With LibTorch: leaves out the lines on stderr that say what a run will do.
  bool quiet = false;
};

}  // namespace spillway
