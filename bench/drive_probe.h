// Measures what a drive gives to reads and writes together, with no store and no checksums.
#pragma once

#include <algorithm>
#include <random>

#include "bench/must.h"
#include "core/stopwatch.h"
#include "io/spill_space.h"
#include "tier/arena.h"

namespace spillway::bench {

class DriveProbe {
 public:
  DriveProbe(const std::vector<std::filesystem::path>& folders, uint64_t bytes)
      : space_(must(io::SpillSpace::open(folders, kRequestBytes, std::nullopt))),
        queue_(must(io::make_queue({IoBackend::kAuto, space_->files(), kDepth}))),
        slots_(bytes / kRequestBytes) {
    must(space_->reserve(slots_.size()));
    for (io::Slot& slot : slots_) slot = space_->take();
    const std::span<std::byte> memory = arena_->memory();
    std::ranges::generate(memory, [random = std::minstd_rand()]() mutable {
      return static_cast<std::byte>(random());
    });
    queue_->register_memory(memory);
    run(slots_.size(), /*reads_too=*/false);
  }

  // Reads each block and writes one that was read before, as an update does.
  double bytes_per_second() { return run(2 * slots_.size(), /*reads_too=*/true); }

 private:
  static constexpr uint64_t kRequestBytes = Bytes::mib(4).count();
  static constexpr int kDepth = 16;

  double run(size_t requests, bool reads_too) {
    const Stopwatch watch;
    size_t started = 0;
    const auto start = [&](uint64_t buffer) {
      if (started == requests) return;
      const size_t index = started++;
      const bool read = reads_too && index % 2 == 0;
      const size_t block = reads_too ? index / 2 + (read ? slots_.size() / 4 : 0) : index;
      const io::Slot& slot = slots_[block % slots_.size()];
      const io::Request request{
          read ? io::Op::kRead : io::Op::kWrite, slot.file, slot.index * kRequestBytes,
          arena_->memory().subspan(buffer * kRequestBytes, kRequestBytes), buffer};
      queue_->submit({&request, 1});
    };
    for (int buffer = 0; buffer < kDepth; ++buffer) start(buffer);
    std::vector<io::Completion> completions;
    for (size_t done = 0; done < requests; done += completions.size()) {
      completions.clear();
      queue_->reap(completions);
      for (const io::Completion& completion : completions) {
        must(completion.status);
        start(completion.tag);
      }
    }
    return static_cast<double>(requests * kRequestBytes) / watch.seconds();
  }

  const std::unique_ptr<tier::Arena> arena_ = must(tier::Arena::create(kDepth * kRequestBytes));
  const std::unique_ptr<io::SpillSpace> space_;
  const std::unique_ptr<io::Queue> queue_;
  std::vector<io::Slot> slots_;
};

}  // namespace spillway::bench
