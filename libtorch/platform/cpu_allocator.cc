#include "libtorch/platform/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "core/machine.h"
#include "core/page_heap.h"
#include "spillway/types.h"

namespace spillway::libtorch {
namespace {

constexpr size_t kLargeBytes = Bytes::kib(64).count();
// Beyond this, malloc maps each block by itself, and the kernel can refuse one that cannot fit.
constexpr size_t kMaxBytes = Bytes::gib(1).count();
constexpr size_t kIdleBytes = Bytes::mib(64).count();
// Of the available memory, the idle pages that the kernel cannot take are at most one part in this.
constexpr uint64_t kFirmShare = 4;

// Small blocks are watched together, whenever this much has been handed out.
constexpr size_t kWatchedBytes = Bytes::mib(1).count();
// What a tensor takes besides its block.
constexpr size_t kTensorBytes = 512;

PageHeap* heap = nullptr;
std::atomic<size_t> unwatched_bytes = 0;
std::atomic<void (*)(size_t)> watcher = nullptr;

// Null if the block has to come from malloc.
void* allocate_watched(size_t bytes, void (*make_way)(size_t)) {
  for (bool trimmed = false;; trimmed = true) {
    void* const block = heap->allocate(bytes);
    // Kept pages that are used again add nothing to the process, but they count towards its peak.
    std::optional<uint64_t> coming_bytes = heap->untouched_bytes();
    if (block == nullptr) coming_bytes = coming_bytes.value_or(0) + bytes;
    try {
      if (coming_bytes) make_way(*coming_bytes);
      return block;
    } catch (const c10::Error&) {
      if (block != nullptr) heap->free(block);
      heap->trim();
      if (trimmed) throw;
    }
  }
}

void* allocate_large(size_t bytes) {
  if (const auto make_way = watcher.load()) return allocate_watched(bytes, make_way);
  return bytes <= kMaxBytes ? heap->allocate(bytes) : nullptr;
}

void watch_small(size_t bytes) {
  const auto make_way = watcher.load();
  if (make_way == nullptr) return;
  unwatched_bytes += bytes + kTensorBytes;
  if (unwatched_bytes < kWatchedBytes) return;
  // After a refusal, only scalars and the like pass before the next look.
  unwatched_bytes = kWatchedBytes - Bytes::kib(4).count();
  try {
    make_way(heap->untouched_bytes().value_or(0) + kWatchedBytes);
  } catch (const c10::Error&) {
    heap->trim();
    malloc_trim(0);
    make_way(heap->untouched_bytes().value_or(0) + kWatchedBytes);
  }
  unwatched_bytes = 0;
}

class CpuAllocator final : public c10::Allocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    if (bytes < kLargeBytes) watch_small(bytes);
    void* block = bytes >= kLargeBytes ? allocate_large(bytes) : nullptr;
    if (block == nullptr) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, &free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // `raw_deallocate` brings the default allocator's blocks here too.
  static void free(void* block) {
    if (!heap->owns(block)) return c10::GetDefaultCPUAllocator()->raw_deallocate(block);
    c10::profiledCPUMemoryReporter().Delete(block);
    heap->free(block);
  }
};

void lock_heap() ABSL_NO_THREAD_SAFETY_ANALYSIS { heap->mutex().lock(); }
void unlock_heap() ABSL_NO_THREAD_SAFETY_ANALYSIS { heap->mutex().unlock(); }

}  // namespace

void install_cpu_allocator() {
  [[maybe_unused]] static const c10::Allocator* const installed = []() -> c10::Allocator* {
    if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return nullptr;
    heap = PageHeap::create(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), kIdleBytes).release();
    if (heap == nullptr) return nullptr;
    process_heap = heap;
    pthread_atfork(&lock_heap, &unlock_heap, &unlock_heap);
    auto* const allocator = new CpuAllocator;
    c10::SetCPUAllocator(allocator);
    return allocator;
  }();
}

void watch_cpu_allocator(void (*make_way)(size_t)) {
  watcher = make_way;
  trim_cpu_allocator();
}

void expect_another_step() {
  if (heap != nullptr) heap->end_cycle([] { return available_memory_bytes() / kFirmShare; });
}

void trim_cpu_allocator() {
  if (heap != nullptr) heap->trim();
}

void page_out(const void* data, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* first = const_cast<void*>(data);
  if (std::align(page, page, first, bytes) != nullptr) {
    madvise(first, bytes / page * page, MADV_PAGEOUT);
  }
}

void release(at::DataPtr memory, size_t bytes) {
  if (memory.get_deleter() != c10::GetDefaultCPUAllocator()->raw_deleter()) return;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* first = memory.get();
  if (std::align(page, page, first, bytes) != nullptr) {
    madvise(first, bytes / page * page, MADV_DONTNEED);
  }
}

}  // namespace spillway::libtorch
