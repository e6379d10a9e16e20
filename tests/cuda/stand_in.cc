// The stand-in's cards, and the calls about devices and errors.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "tests/cuda/objects.h"

using spillway::testing::CudaStandIn;
using spillway::testing::SimulatedGpu;
using namespace spillway::testing::cuda;

namespace {

thread_local int this_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

struct Process {
  Process() {
    for (SimulatedGpu& gpu : stand_in.cards) {
      default_streams.emplace_back(static_cast<int>(default_streams.size()), gpu.create_stream());
    }
  }

  CudaStandIn stand_in;
  std::deque<CUstream_st> default_streams;
};

// Never destroyed at exit, since LibTorch calls the runtime until the very end.
Process*& process() {
  static auto* instance = new Process;
  return instance;
}

std::optional<uint64_t> setting(const char* name) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::optional(std::stoull(text)) : std::nullopt;
}

[[gnu::destructor]] void report_violations() {
  const std::string violations = cuda_stand_in()->take_violations();
  if (violations.empty()) return;
  std::fprintf(stderr, "The stand-in for CUDA saw violations:\n%s", violations.c_str());
  _exit(1);
}

}  // namespace

namespace spillway::testing {

CudaStandIn::CudaStandIn() {
  GpuModel model;
  if (const auto mib = setting("STAND_IN_CARD_MIB")) {
    model.memory_bytes = Bytes::mib(*mib).count();
    // LibTorch's allocators go through addresses quickly. A sanitizer would not allow so many.
    model.address_bytes = Bytes::gib(4096).count();
  }
  for (uint64_t count = setting("STAND_IN_CARDS").value_or(2); count > 0; --count) {
    cards.emplace_back(model);
    has_context.emplace_back(false);
  }
}

std::string CudaStandIn::take_violations() {
  std::string all;
  for (SimulatedGpu& gpu : cards) all += gpu.take_violations();
  return all;
}

void CudaStandIn::launch(cudaStream_t stream, std::function<void()> kernel) {
  SimulatedGpu& gpu = cards.at(resolve(stream).device);
  submit(stream, [&gpu, kernel = std::move(kernel)](SimulatedGpu::Stream* on) {
    gpu.launch(on, {}, [kernel](auto /*start*/) { kernel(); });
  });
}

void CudaStandIn::finish(cudaStream_t stream) {
  const CUstream_st& own = resolve(stream);
  if (own.capture != nullptr) cards.at(own.device).violate("this operation cannot be captured");
  cards.at(own.device).finish(own.stream);
}

int cuda::current_device() { return this_device; }

SimulatedGpu& cuda::card(int device) {
  cuda_stand_in()->has_context.at(device) = true;
  return cuda_stand_in()->cards.at(device);
}

CUstream_st& cuda::resolve(cudaStream_t stream) {
  const bool is_default =
      stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? process()->default_streams.at(this_device) : *stream;
}

cudaError_t cuda::fail(cudaError_t error) { return last_error = error; }

cudaError_t cuda::enter(int device) {
  ++cuda_stand_in()->calls;
  return card(device).healthy() ? cudaSuccess : fail(cudaErrorIllegalAddress);
}

cudaError_t cuda::enter_unsafe(int device) {
  return spoil_captures() ? fail(cudaErrorStreamCaptureUnsupported) : enter(device);
}

void cuda::wait_for_card(int device) {
  ++cuda_stand_in()->card_waits;
  if (setting("STAND_IN_PRINTS_WAITS")) std::fputs("{\"event\": \"card wait\"}\n", stdout);
  card(device).finish_all();
}

}  // namespace spillway::testing

CudaStandIn* cuda_stand_in() { return &process()->stand_in; }

void reset_cuda_stand_in() {
  delete std::exchange(process(), new Process);
  this_device = 0;
  last_error = cudaSuccess;
}

const char* cuda_stand_in_counts() {
  const CudaStandIn& stand_in = *cuda_stand_in();
  std::map<std::string, uint64_t> counts = {{"calls", stand_in.calls},
                                            {"card_waits", stand_in.card_waits},
                                            {"stream_waits", stand_in.stream_waits},
                                            {"event_waits", stand_in.event_waits}};
  for (const SimulatedGpu& gpu : stand_in.cards) {
    const SimulatedGpu::Counts own = gpu.counts();
    counts["up_bytes"] += own.up.bytes;
    counts["down_bytes"] += own.down.bytes;
    counts["within_bytes"] += own.within.bytes;
    counts["freed_bytes"] += own.freed_bytes;
    counts["pinned_bytes"] += own.pinned_bytes;
    counts["peak_bytes"] += own.peak_bytes;
  }
  std::ostringstream json;
  for (const auto& [name, count] : counts)
    json << (json.tellp() ? ',' : '{') << '"' << name << "\":" << count;
  static thread_local std::string text;
  return (text = json.str() + '}').c_str();
}

const char* cuda_stand_in_violations() {
  static thread_local std::string text;
  return (text = cuda_stand_in()->take_violations()).c_str();
}

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorIllegalAddress:
      return "an illegal address";
    case cudaErrorStreamCaptureUnsupported:
      return "not permitted during a capture";
    case cudaErrorStreamCaptureInvalidated:
      return "the capture was spoiled";
    default:
      return "an error of the stand-in";
  }
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (cuda_stand_in()->driver != cudaSuccess) return fail(cuda_stand_in()->driver);
  *count = static_cast<int>(cuda_stand_in()->cards.size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = this_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ++cuda_stand_in()->calls;
  if (device < 0 || device >= std::ssize(cuda_stand_in()->cards))
    return fail(cudaErrorInvalidDevice);
  card(this_device = device);
  return cudaSuccess;
}

// Those of an H100, but for its name and its memory.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  std::snprintf(prop->name, sizeof(prop->name), "Stand-in");
  prop->totalGlobalMem = cuda_stand_in()->cards.at(device).memory().total_bytes;
  prop->major = 9;
  prop->multiProcessorCount = 132;
  prop->warpSize = 32;
  prop->maxThreadsPerBlock = 1024;
  prop->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_FAILED(enter_unsafe());
  wait_for_card(this_device);
  return cudaSuccess;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): nvcc's code for `<<<...>>>` calls it first.
extern "C" unsigned __cudaPushCallConfiguration(dim3 /*grid*/, dim3 /*block*/, size_t /*shared*/,
                                                cudaStream_t /*stream*/) {
  card().violate("a kernel was launched, and the stand-in cannot run it");
  return fail(cudaErrorNotSupported);
}
// NOLINTEND(readability-identifier-naming)
