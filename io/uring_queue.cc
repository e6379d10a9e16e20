// The queue on io_uring.
//
// Different threads create, drive and destroy a queue, so the ring is tied to none of them: it has
// no SINGLE_ISSUER flag, no registered ring descriptor, and no standing request on the eventfd,
// which would die with the thread that made it. Waiting is a poll on the ring and the eventfd.
#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <iterator>
#include <limits>
#include <optional>
#include <thread>
#include <utility>

#include "core/status.h"
#include "io/backends.h"
#include "io/transfer.h"
#include "io/unique_fd.h"

namespace spillway::io {
namespace {

// The most registered buffers that every supported kernel takes.
constexpr size_t kMaxPieces = 1024;

// liburing maps rings by raw system calls, so ThreadSanitizer does not see that a new one has taken
// the address of another thread's old one. This shows it their order.
std::atomic<uint64_t> rings_closed = 0;

bool supports_every_call(io_uring& ring) {
  io_uring_probe* probe = io_uring_get_probe_ring(&ring);
  if (probe == nullptr) return false;
  const bool supported = std::ranges::all_of(
      std::array{IORING_OP_READ, IORING_OP_WRITE, IORING_OP_READ_FIXED, IORING_OP_WRITE_FIXED,
                 IORING_OP_SYNC_FILE_RANGE, IORING_OP_FADVISE},
      [&](int op) { return io_uring_opcode_supported(probe, op) != 0; });
  io_uring_free_probe(probe);
  return supported;
}

// These lengths have 32 bits, and zero means "to the end of the file".
uint32_t range_length(size_t bytes) {
  return bytes <= std::numeric_limits<uint32_t>::max() ? static_cast<uint32_t>(bytes) : 0;
}

class UringQueue final : public Queue {
 public:
  UringQueue(const QueueOptions& options, size_t piece_bytes)
      : files_(options.files), piece_bytes_(piece_bytes), transfers_(options.depth) {
    for (Transfer& transfer : transfers_) idle_.push_back(&transfer);
  }

  ~UringQueue() override {
    if (!ring_open_) return;
    // Closing a ring does not wait for its requests.
    for (collect(); idle_.size() < transfers_.size(); collect()) wait();
    // Nor does it unpin memory at once, and the next queue may need that share of the limit.
    if (!registered_.empty()) io_uring_unregister_buffers(&ring_);
    if (registered_files_ > 0) io_uring_unregister_files(&ring_);
    rings_closed.fetch_add(1, std::memory_order_release);
    io_uring_queue_exit(&ring_);
  }

  absl::Status start() {
    if (const int result = open_ring(); result < 0) {
      return absl::ErrnoToStatus(-result, "io_uring_setup");
    }
    ring_open_ = true;
    // The rings are shared mappings, so a forked child could otherwise take our completions.
    io_uring_ring_dontfork(&ring_);
    if (!supports_every_call(ring_)) {
      return absl::UnimplementedError(
          "it needs Linux 5.6 or later, with io_uring_register allowed");
    }
    SPILLWAY_RETURN_IF_ERROR(try_a_request());

    wake_event_ = UniqueFd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wake_event_.valid()) return absl::ErrnoToStatus(errno, "eventfd");

    std::vector<int> fds(files_.size());
    std::ranges::transform(files_, fds.begin(), &FileRef::fd);
    if (io_uring_register_files(&ring_, fds.data(), fds.size()) == 0)
      registered_files_ = fds.size();
    return absl::OkStatus();
  }

  void submit(std::span<const Request> requests) override {
    for (const Request& request : requests) {
      if (idle_.empty()) {
        finished_.push_back({request.tag, absl::InternalError("the I/O queue is over its depth")});
        continue;
      }
      Transfer& transfer = *idle_.back();
      idle_.pop_back();
      transfer = Transfer(request, files_);
      proceed(transfer);
    }
    enter();
  }

  void reap(std::vector<Completion>& completions) override {
    collect();
    for (bool woken = false; finished_.empty() && !woken; collect()) woken = wait();
    std::move(finished_.begin(), finished_.end(), std::back_inserter(completions));
    finished_.clear();
  }

  void wake() override { eventfd_write(wake_event_.get(), 1); }

  void add_file(FileRef file) override { stop_read_ahead(files_.emplace_back(file)); }

  uint64_t register_memory(std::span<std::byte> memory) override {
    if (!std::exchange(registered_, {}).empty()) io_uring_unregister_buffers(&ring_);
    if (memory.empty()) return 0;
    memory = memory.first(std::min(memory.size(), kMaxPieces * piece_bytes_));
    if (try_to_register(memory)) return memory.size();

    // All of a user's processes share the limit, and only trying shows what is left of it.
    // Trying starts an eighth below it, as new rings are charged to it too.
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    for (uint64_t eighths = 7; eighths > 0; --eighths) {
      const uint64_t bytes = limit.rlim_cur / 8 * eighths / kAlignment * kAlignment;
      if (bytes < memory.size() && try_to_register(memory.first(bytes))) return bytes;
    }
    return 0;
  }

  std::string name() const override { return "io_uring"; }

 private:
  int open_ring() {
    const int result = io_uring_queue_init(transfers_.size(), &ring_, 0);
    static_cast<void>(rings_closed.load(std::memory_order_acquire));
    return result;
  }

  // A sandbox may allow io_uring_setup and still refuse io_uring_enter.
  absl::Status try_a_request() {
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    int result = io_uring_submit(&ring_);
    io_uring_cqe* cqe = nullptr;
    if (result >= 0) result = io_uring_wait_cqe(&ring_, &cqe);
    if (result < 0) return absl::ErrnoToStatus(-result, "io_uring_enter");
    io_uring_cqe_seen(&ring_, cqe);
    return absl::OkStatus();
  }

  bool try_to_register(std::span<std::byte> memory) {
    std::vector<iovec> pieces;
    for (size_t at = 0; at < memory.size(); at += piece_bytes_) {
      pieces.push_back({memory.data() + at, std::min(piece_bytes_, memory.size() - at)});
    }
    if (io_uring_register_buffers(&ring_, pieces.data(), pieces.size()) != 0) return false;
    registered_ = memory;
    return true;
  }

  // The registered piece that holds all of `buffer`.
  std::optional<int> piece_of(std::span<std::byte> buffer) const {
    // An address below the registered memory wraps round to a large offset.
    const uintptr_t first = reinterpret_cast<uintptr_t>(buffer.data()) -
                            reinterpret_cast<uintptr_t>(registered_.data());
    if (first >= registered_.size() || buffer.size() > registered_.size() - first) return {};
    if (first / piece_bytes_ != (first + buffer.size() - 1) / piece_bytes_) return {};
    return static_cast<int>(first / piece_bytes_);
  }

  // Completes the transfer, or prepares its next call for enter().
  void proceed(Transfer& transfer) {
    if (!transfer.done() && !refusal_.ok()) transfer.fail(refusal_);
    if (transfer.done()) {
      finished_.push_back({transfer.request().tag, transfer.status()});
      idle_.push_back(&transfer);
      return;
    }
    // Never null: the ring has an entry for each transfer, and each has one call at a time.
    prepare(io_uring_get_sqe(&ring_), transfer);
    prepared_.push_back(&transfer);
  }

  void prepare(io_uring_sqe* sqe, Transfer& transfer) const {
    const auto [kind, offset, buffer] = transfer.next();
    const bool fixed_file =
        transfer.request().source.fd < 0 && transfer.request().file < registered_files_;
    const int file = fixed_file ? static_cast<int>(transfer.request().file) : transfer.fd();
    const uint32_t bytes = range_length(buffer.size());
    const std::optional<int> piece = piece_of(buffer);
    if (kind == Call::Kind::kFlush) {
      io_uring_prep_sync_file_range(sqe, file, bytes, offset, kFlushFlags);
    } else if (kind == Call::Kind::kDrop) {
      io_uring_prep_fadvise(sqe, file, offset, bytes, POSIX_FADV_DONTNEED);
    } else if (kind == Call::Kind::kRead && piece) {
      io_uring_prep_read_fixed(sqe, file, buffer.data(), bytes, offset, *piece);
    } else if (kind == Call::Kind::kRead) {
      io_uring_prep_read(sqe, file, buffer.data(), bytes, offset);
    } else if (piece) {
      io_uring_prep_write_fixed(sqe, file, buffer.data(), bytes, offset, *piece);
    } else {
      io_uring_prep_write(sqe, file, buffer.data(), bytes, offset);
    }
    if (fixed_file) sqe->flags |= IOSQE_FIXED_FILE;
    // On a kernel worker the call can block, where inline it might fail the same way again.
    if (transfer.retrying()) sqe->flags |= IOSQE_ASYNC;
    io_uring_sqe_set_data(sqe, &transfer);
  }

  // Hands every prepared call to the kernel, normally in one system call.
  void enter() {
    constexpr int kMaxPauses = 5000;
    for (int pauses = 0; !prepared_.empty();) {
      const int result = io_uring_submit(&ring_);
      const bool passing = result == 0 || result == -EINTR || result == -EAGAIN ||
                           result == -EBUSY || result == -ENOMEM;
      if (result > 0) {
        prepared_.erase(prepared_.begin(), prepared_.begin() + result);
      } else if (passing && ++pauses <= kMaxPauses) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      } else {
        // The entries stay in the ring, so it must never be entered again.
        refusal_ = absl::ErrnoToStatus(result == 0 ? EAGAIN : -result, "io_uring_enter");
        for (Transfer* transfer : std::exchange(prepared_, {})) proceed(*transfer);
      }
    }
  }

  // Takes the results that are ready and starts the calls that follow from them.
  void collect() {
    while (io_uring_cq_ready(&ring_) > 0) {
      io_uring_cqe* cqe = nullptr;
      if (io_uring_peek_cqe(&ring_, &cqe) != 0) break;
      auto& transfer = *static_cast<Transfer*>(io_uring_cqe_get_data(cqe));
      transfer.advance(cqe->res);
      io_uring_cqe_seen(&ring_, cqe);
      proceed(transfer);
    }
    enter();
  }

  // Sleeps until there is a result, a signal or a wake. True for a wake.
  bool wait() {
    std::array<pollfd, 2> events{{{ring_.ring_fd, POLLIN, 0}, {wake_event_.get(), POLLIN, 0}}};
    poll(events.data(), events.size(), -1);
    eventfd_t wakes = 0;
    return events[1].revents != 0 && eventfd_read(wake_event_.get(), &wakes) == 0;
  }

  std::vector<FileRef> files_;
  const size_t piece_bytes_;
  io_uring ring_{};
  bool ring_open_ = false;
  size_t registered_files_ = 0;  // the first so many
  std::span<std::byte> registered_;
  UniqueFd wake_event_;
  // Why the kernel stopped taking requests, if it has.
  absl::Status refusal_;

  std::vector<Transfer> transfers_;
  std::vector<Transfer*> idle_;
  // In the submission ring, in its order, and not yet taken by the kernel.
  std::vector<Transfer*> prepared_;
  std::vector<Completion> finished_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> make_uring_queue(const QueueOptions& options,
                                                        size_t piece_bytes) {
  auto queue = std::make_unique<UringQueue>(options, piece_bytes);
  SPILLWAY_RETURN_IF_ERROR(queue->start());
  return queue;
}

}  // namespace spillway::io
