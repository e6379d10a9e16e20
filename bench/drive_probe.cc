#include "bench/drive_probe.h"

#include <algorithm>
#include <random>

#include "bench/must.h"
#include "core/stopwatch.h"

namespace spillway::bench {
namespace {

constexpr uint64_t kRequestBytes = Bytes::mib(4).count();
constexpr int kDepth = 16;

}  // namespace

DriveProbe::DriveProbe(const std::vector<std::filesystem::path>& folders, uint64_t file_bytes,
                       uint64_t memory_bytes)
    : buffers_(must(tier::Arena::create(memory_bytes))),
      space_(must(io::SpillSpace::open(folders, kRequestBytes, std::nullopt))),
      queue_(must(io::make_queue({IoBackend::kAuto, space_->files(), kDepth}))),
      slots_(file_bytes / kRequestBytes) {
  must(space_->reserve(slots_.size()));
  for (io::Slot& slot : slots_) slot = space_->take();
  std::ranges::generate(buffers_->memory(), [random = std::minstd_rand()]() mutable {
    return static_cast<std::byte>(random());
  });
  queue_->register_memory(buffers_->memory());
  move(slots_.size(), /*reads_too=*/false);
}

double DriveProbe::bytes_per_second() {
  const Stopwatch watch;
  move(2 * slots_.size(), /*reads_too=*/true);
  return static_cast<double>(2 * slots_.size() * kRequestBytes) / watch.seconds();
}

// Reads run a quarter of the file ahead of writes.
void DriveProbe::move(size_t requests, bool reads_too) {
  const std::span<std::byte> memory = buffers_->memory();
  size_t started = 0;
  const auto start = [&] {
    if (started == requests) return;
    const size_t index = started++;
    const bool read = reads_too && index % 2 == 0;
    const size_t block = reads_too ? index / 2 + (read ? slots_.size() / 4 : 0) : index;
    const io::Slot& slot = slots_[block % slots_.size()];
    const size_t buffer = index % (memory.size() / kRequestBytes);
    const io::Request request{read ? io::Op::kRead : io::Op::kWrite, slot.file,
                              slot.index * kRequestBytes,
                              memory.subspan(buffer * kRequestBytes, kRequestBytes)};
    queue_->submit({&request, 1});
  };
  for (int i = 0; i < kDepth; ++i) start();
  std::vector<io::Completion> completions;
  for (size_t done = 0; done < requests; done += completions.size()) {
    completions.clear();
    queue_->reap(completions);
    for (const io::Completion& completion : completions) {
      must(completion.status);
      start();
    }
  }
}

}  // namespace spillway::bench
