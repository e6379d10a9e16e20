// The kernels of optim/ on arrays far larger than the caches, beside a loop that only streams them.
//
// items_per_second counts parameters. bytes_per_second counts bytes read plus bytes written.
#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <random>

#include "core/checksum.h"
#include "core/machine.h"
#include "optim/compact_reference.h"
#include "optim/element.h"
#include "optim/gradient.h"

namespace spillway::optim {
namespace {

constexpr size_t kPieceElements = size_t{1} << 20;  // what the engine hands to one call
constexpr size_t kAllPieces = 192;                  // shared among the threads

constexpr DType kFp32 = DType::kFloat32;
constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;

// One thread's share of an array, in huge pages as the host arena is. Every piece starts alike.
class Array {
 public:
  // The values are uniform between `low` and `high`.
  Array(const benchmark::State& state, DType dtype, float low, float high)
      : dtype_(dtype), pieces_(std::max<size_t>(2, kAllPieces / state.threads())) {
    const size_t piece_bytes = kPieceElements * size_of(dtype);
    bytes_.reset(static_cast<std::byte*>(std::aligned_alloc(2 << 20, pieces_ * piece_bytes)));
    if (!bytes_) throw std::bad_alloc();
    madvise(bytes_.get(), pieces_ * piece_bytes, MADV_HUGEPAGE);
    std::minstd_rand random;
    std::uniform_real_distribution<float> uniform(low, high);
    for (size_t i = 0; i < kPieceElements; ++i) store_element(dtype, piece(0), i, uniform(random));
    for (size_t i = 1; i < pieces_; ++i) std::memcpy(piece(i), piece(0), piece_bytes);
  }

  // Indices wrap around.
  template <typename T = void>
  T* piece(size_t index) const {
    return reinterpret_cast<T*>(bytes_.get() + index % pieces_ * kPieceElements * size_of(dtype_));
  }

 private:
  struct Free {
    void operator()(std::byte* bytes) const { std::free(bytes); }
  };

  DType dtype_;
  size_t pieces_;
  std::unique_ptr<std::byte, Free> bytes_;
};

template <class Work>
void time_pieces(benchmark::State& state, size_t bytes_per_element, Work work) {
  size_t index = 0;
  for ([[maybe_unused]] auto iteration : state) {
    work(index++);
    benchmark::ClobberMemory();
  }
  state.SetItemsProcessed(static_cast<int64_t>(index * kPieceElements));
  state.SetBytesProcessed(static_cast<int64_t>(index * kPieceElements * bytes_per_element));
  state.SetLabel(simd_target());
}

class Parameter {
 public:
  Parameter(const benchmark::State& state, DType dtype)
      : dtype_(dtype),
        weight_(state, dtype, -1, 1),
        gradient_(state, dtype, -0.01f, 0.01f),
        m_(state, kFp32, 0, 0),
        v_(state, kFp32, 0, 0) {
    if (dtype != kFp32)
      master_ = std::make_unique<Array>(state, dtype == kBf16 ? kBf16 : kFp32, 0, 0);
  }

  AdamArrays piece(size_t index) const {
    return {.elements = kPieceElements,
            .weight_dtype = dtype_,
            .gradient_dtype = dtype_,
            .weight = weight_.piece(index),
            .master = master_ ? master_->piece(index) : nullptr,
            .gradient = gradient_.piece(index),
            .m = m_.piece<float>(index),
            .v = v_.piece<float>(index)};
  }

  size_t bytes_moved_per_element() const {
    return size_of(dtype_) + 2 * (size_of(dtype_) + master_bytes(dtype_) + 2 * sizeof(float));
  }

 private:
  DType dtype_;
  Array weight_, gradient_, m_, v_;
  std::unique_ptr<Array> master_;
};

void adam(benchmark::State& state, DType dtype) {
  const Parameter parameter(state, dtype);
  const auto clipped = AdamCoefficients::make({}, 10, 0.37f);
  adam_update(clipped, parameter.piece(0));
  reference::adam_update(clipped, parameter.piece(1));
  if (std::memcmp(parameter.piece(0).weight, parameter.piece(1).weight,
                  kPieceElements * size_of(dtype)) != 0) {
    state.SkipWithError("the kernel's weights differ from the reference's");
  }
  time_pieces(state, parameter.bytes_moved_per_element(),
              [&](size_t i) { adam_update(clipped, parameter.piece(i)); });
}

// It borrows the exact arrays, and uses only as much of each as it needs.
CompactArrays as_compact(const AdamArrays& a) {
  return {a.elements,
          a.weight_dtype,
          a.gradient_dtype,
          a.weight,
          a.master,
          a.gradient,
          reinterpret_cast<uint16_t*>(a.m),
          reinterpret_cast<Scales*>(a.v)};
}

void compact(benchmark::State& state, DType dtype) {
  const Parameter parameter(state, dtype);
  const auto piece = [&](size_t index) { return as_compact(parameter.piece(index)); };
  const auto clipped = AdamCoefficients::make({}, 10, 0.37f);
  compact_update(clipped, piece(0));
  reference::compact_update(clipped, piece(1));
  if (std::memcmp(piece(0).codes, piece(1).codes, kPieceElements * sizeof(uint16_t)) != 0) {
    state.SkipWithError("the kernel's moments differ from the reference's");
  }
  const size_t state_bytes = master_bytes(dtype, StateFormat::kCompact) + sizeof(uint16_t);
  time_pieces(state, 3 * size_of(dtype) + 2 * state_bytes,
              [&](size_t i) { compact_update(clipped, piece(i)); });
}

using Words = uint32_t __attribute__((vector_size(16)));

template <size_t BytesPerElement>
void touch(void* array, size_t first_element, Words change) {
  auto* words =
      reinterpret_cast<Words*>(static_cast<std::byte*>(array) + first_element * BytesPerElement);
  for (size_t i = 0; i < 8 * BytesPerElement / sizeof(Words); ++i) words[i] ^= change;
}

// Reads and writes what Adam does, in the same order, with next to no arithmetic.
template <DType Type>
void stream_only(benchmark::State& state) {
  const Parameter parameter(state, Type);
  time_pieces(state, parameter.bytes_moved_per_element(), [&](size_t index) {
    const AdamArrays a = parameter.piece(index);
    const auto* gradient = static_cast<const Words*>(a.gradient);
    for (size_t i = 0; i < kPieceElements; i += 8) {
      Words change = *gradient++;
      if constexpr (Type == kFp32) change ^= *gradient++;
      touch<size_of(Type)>(a.weight, i, change);
      if constexpr (Type != kFp32) touch<master_bytes(Type)>(a.master, i, change);
      touch<sizeof(float)>(a.m, i, change);
      touch<sizeof(float)>(a.v, i, change);
    }
  });
}

// A kernel on a few elements that stay in the first-level cache: its arithmetic, and no memory.
void in_cache(benchmark::State& state, StateFormat format) {
  constexpr size_t kFew = 1024;
  const Parameter parameter(state, kBf16);
  const auto clipped = AdamCoefficients::make({}, 10, 0.37f);
  AdamArrays few = parameter.piece(0);
  few.elements = kFew;
  time_pieces(state, 0, [&](size_t /*index*/) {
    for (size_t done = 0; done < kPieceElements; done += kFew) {
      format == StateFormat::kExact ? adam_update(clipped, few)
                                    : compact_update(clipped, as_compact(few));
    }
  });
}

void checksums(benchmark::State& state) {
  const Array values(state, kFp32, -1, 1);
  time_pieces(state, sizeof(float), [&](size_t i) {
    benchmark::DoNotOptimize(
        checksum({values.piece<std::byte>(i), kPieceElements * sizeof(float)}));
  });
}

void sum_of_squares(benchmark::State& state, DType dtype) {
  const Array values(state, dtype, -1, 1);
  time_pieces(state, size_of(dtype), [&](size_t i) {
    benchmark::DoNotOptimize(add_squares(0, {dtype, values.piece(i)}, kPieceElements));
  });
}

// As a gradient enters the store: from the cache, where backward has just left it.
void hand_in(benchmark::State& state, bool fused) {
  constexpr size_t kFew = 32 << 10;
  const Array source(state, kBf16, -1, 1), target(state, kBf16, 0, 0);
  time_pieces(state, sizeof(uint16_t), [&](size_t i) {
    for (size_t at = 0; at < kPieceElements; at += kFew) {
      uint16_t* const to = target.piece<uint16_t>(i) + at;
      const ConstValues from{kBf16, source.piece<uint16_t>(i % 4) + at};
      if (!fused) convert({kBf16, to}, from, kFew);
      std::array<double, kFew / kSumBlockElements> sums{};
      square_blocks(sums.data(), fused ? from : ConstValues{kBf16, to}, kFew, fused ? to : nullptr);
      benchmark::DoNotOptimize(sums);
    }
  });
}

void conversion(benchmark::State& state, DType from, DType to) {
  const Array source(state, from, -1, 1), target(state, to, 0, 0);
  time_pieces(state, size_of(from) + size_of(to), [&](size_t i) {
    convert({to, target.piece(i)}, {from, source.piece(i)}, kPieceElements);
  });
}

void accumulation(benchmark::State& state, DType from, DType to) {
  const Array source(state, from, -1, 1), target(state, to, 0, 0);
  time_pieces(state, size_of(from) + 2 * size_of(to), [&](size_t i) {
    accumulate({to, target.piece(i)}, {from, source.piece(i)}, kPieceElements);
  });
}

void scaling(benchmark::State& state, DType dtype) {
  const Array values(state, dtype, -1, 1);
  time_pieces(state, 2 * size_of(dtype),
              [&](size_t i) { scale({dtype, values.piece(i)}, -0.99f, kPieceElements); });
}

void forgetting(benchmark::State& state) {
  const Array before(state, kBf16, -1, 1), weight(state, kBf16, -1, 1), master(state, kBf16, -1, 1);
  time_pieces(state, 4 * sizeof(uint16_t), [&](size_t i) {
    forget_changed(before.piece<uint16_t>(i), weight.piece<uint16_t>(i), master.piece<uint16_t>(i),
                   kPieceElements);
  });
}

// A fixed count of iterations, because finding one would fill the arrays several times over.
void on_one_and_all_cpus(benchmark::internal::Benchmark* benchmark) {
  benchmark->Iterations(4 * kAllPieces)->UseRealTime()->Unit(benchmark::kMicrosecond)->Threads(1);
  if (const int cpus = available_cpus(); cpus > 1) benchmark->Threads(cpus);
}

BENCHMARK_CAPTURE(adam, bf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK(stream_only<kBf16>)->Name("stream_only/bf16")->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(compact, bf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(in_cache, exact, StateFormat::kExact)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(in_cache, compact, StateFormat::kCompact)->Apply(on_one_and_all_cpus);
BENCHMARK(checksums)->Name("checksums/xxh3")->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(compact, fp32, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(adam, fp16, kFp16)->Apply(on_one_and_all_cpus);
BENCHMARK(stream_only<kFp16>)->Name("stream_only/fp16")->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(adam, fp32, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK(stream_only<kFp32>)->Name("stream_only/fp32")->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(sum_of_squares, bf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(sum_of_squares, fp16, kFp16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(sum_of_squares, fp32, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(hand_in, fused, true)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(hand_in, in_two_passes, false)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(conversion, bf16_to_bf16, kBf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(conversion, bf16_to_fp32, kBf16, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(conversion, fp32_to_bf16, kFp32, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(accumulation, bf16_to_bf16, kBf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(accumulation, bf16_to_fp32, kBf16, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(scaling, bf16, kBf16)->Apply(on_one_and_all_cpus);
BENCHMARK_CAPTURE(scaling, fp32, kFp32)->Apply(on_one_and_all_cpus);
BENCHMARK(forgetting)->Apply(on_one_and_all_cpus);

}  // namespace
}  // namespace spillway::optim
