#include "bench/drive_probe.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "bench/must.h"
#include "core/stopwatch.h"
#include "optim/adam.h"

namespace spillway::bench {
namespace {

constexpr uint64_t kRequestBytes = Bytes::mib(4).count();
constexpr int kDepth = 16;
constexpr size_t kPiece = 1 << 20;

// A bf16 parameter's arrays, and where its weights are copied to.
struct Piece {
  std::array<uint16_t, kPiece> weight, master, gradient, copy;
  std::array<float, kPiece> m, v;
};

}  // namespace

DriveProbe::DriveProbe(const std::vector<std::filesystem::path>& folders, uint64_t file_bytes,
                       uint64_t memory_bytes)
    : buffers_(must(tier::Arena::create(memory_bytes))),
      arrays_(must(tier::Arena::create(memory_bytes))),
      space_(must(io::SpillSpace::open(folders, kRequestBytes, std::nullopt))),
      queue_(must(io::make_queue({IoBackend::kAuto, space_->files(), kDepth}))),
      slots_(file_bytes / kRequestBytes) {
  must(space_->reserve(slots_.size()));
  for (io::Slot& slot : slots_) slot = space_->take();
  std::ranges::generate(buffers_->memory(), [random = std::minstd_rand()]() mutable {
    return static_cast<std::byte>(random());
  });
  std::ranges::fill(arrays_->memory(), std::byte{0x3c});  // an ordinary number in every dtype
  queue_->register_memory(buffers_->memory());
  move(slots_.size(), /*reads_too=*/false);
}

double DriveProbe::bytes_per_second(double parameters_per_byte) {
  const uint64_t bytes = 2 * slots_.size() * kRequestBytes;
  moved_bytes_ = 0;
  const Stopwatch watch;
  {
    const std::jthread beside([&] { update(parameters_per_byte, bytes); });
    try {
      move(2 * slots_.size(), /*reads_too=*/true);
    } catch (...) {
      moved_bytes_ = bytes;
      moved_bytes_.notify_one();
      throw;
    }
  }
  return static_cast<double>(bytes) / watch.seconds();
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
    moved_bytes_ += completions.size() * kRequestBytes;
    moved_bytes_.notify_one();
  }
}

void DriveProbe::update(double parameters_per_byte, uint64_t all_bytes) {
  const std::span pieces(reinterpret_cast<Piece*>(arrays_->memory().data()),
                         arrays_->memory().size() / sizeof(Piece));
  const auto coefficients = optim::AdamCoefficients::make({}, 100, 1);
  const auto due_after = [&](uint64_t bytes) {
    return static_cast<size_t>(static_cast<double>(bytes) * parameters_per_byte) / kPiece;
  };
  for (size_t done = 0; done < due_after(all_bytes); ++done) {
    for (uint64_t moved = moved_bytes_; due_after(moved) < done; moved = moved_bytes_) {
      moved_bytes_.wait(moved);
    }
    Piece& piece = pieces[done % pieces.size()];
    optim::adam_update(
        coefficients, {kPiece, DType::kBFloat16, DType::kBFloat16, piece.weight.data(),
                       piece.master.data(), piece.gradient.data(), piece.m.data(), piece.v.data()});
    piece.copy = piece.weight;
  }
}

}  // namespace spillway::bench
