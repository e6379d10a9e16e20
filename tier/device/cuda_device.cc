// The device on the CUDA runtime.

#include <absl/strings/str_cat.h>
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cstdlib>
#include <shared_mutex>
#include <vector>

#include "core/mutex.h"
#include "core/status.h"
#include "core/telemetry/trace.h"
#include "tier/device/cuda_library.h"
#include "tier/device/device.h"

namespace spillway::tier {
namespace {

// `open_device` has found it before any other call.
const CudaLibrary& cuda() { return *CudaLibrary::find(); }

absl::Status check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Left in place, it would be blamed on the caller's next kernel launch.
  cuda().cudaGetLastError();
  return {
      error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                         : absl::StatusCode::kInternal,
      absl::StrCat(call, " gave CUDA error ", error, " (", cuda().cudaGetErrorString(error), ")")};
}

// A store in a static variable is destroyed after the runtime, and its threads may be in a call
// when the process exits. This lets those calls end first, and refuses later ones.
struct ExitGate {
  static ExitGate& instance() {
    static auto* const gate = new ExitGate;
    return *gate;
  }
  static void close() {
    instance().closed = true;
    const std::unique_lock drained(instance().calls);
  }

  std::shared_mutex calls;
  std::atomic<bool> closed = false;
};

// Makes a call with the device current on this thread.
template <typename Call>
absl::Status on_device(int index, const char* name, const Call& call) {
  const std::shared_lock inside(ExitGate::instance().calls);
  if (ExitGate::instance().closed) return absl::CancelledError("the process is exiting");
  int before = 0;
  SPILLWAY_RETURN_IF_ERROR(check(cuda().cudaGetDevice(&before), "cudaGetDevice"));
  if (before == index) return check(call(), name);
  SPILLWAY_RETURN_IF_ERROR(check(cuda().cudaSetDevice(index), "cudaSetDevice"));
  absl::Status status = check(call(), name);
  status.Update(check(cuda().cudaSetDevice(before), "cudaSetDevice"));
  return status;
}

// While any thread captures a graph, CUDA by default fails every call of the process that waits or
// allocates, and the capture with it. A thread in the relaxed mode is exempt.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuda().cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cuda().cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaStream_t native(DeviceStream stream) { return static_cast<cudaStream_t>(stream.handle); }

class NvtxSink final : public TraceSink {
 public:
  // NVTX would set itself up on first use, writing a table that other threads read with no lock.
  NvtxSink() { nvtxInitialize(nullptr); }
  void begin(const char* activity, const std::string& tensor) override {
    nvtxRangePushA(absl::StrCat("spillway ", activity, " ", tensor).c_str());
  }
  void end() override { nvtxRangePop(); }
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {}

  absl::Status start() {
    adopt_thread();
    cudaDeviceProp properties{};
    SPILLWAY_RETURN_IF_ERROR(
        check(cuda().cudaGetDeviceProperties(&properties, index_), "cudaGetDeviceProperties"));
    name_ = absl::StrCat(properties.name, " (cuda:", index_, ")");
    for (cudaStream_t& stream : streams_) {
      SPILLWAY_RETURN_IF_ERROR(call("cudaStreamCreateWithFlags", [&] {
        return cuda().cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
      }));
    }
    return absl::OkStatus();
  }

  // Here and in `free` and `unpin`, an error means that the context or the runtime is gone already.
  ~CudaDevice() override {
    for (cudaEvent_t event : spare_events_) {
      call("cudaEventDestroy", [&] { return cuda().cudaEventDestroy(event); }).IgnoreError();
    }
    for (cudaStream_t stream : streams_) {
      if (stream == nullptr) continue;
      call("cudaStreamDestroy", [&] { return cuda().cudaStreamDestroy(stream); }).IgnoreError();
    }
  }

  std::string name() const override { return name_; }

  // A failure comes again with the thread's first call.
  void adopt_thread() override {
    check(cuda().cudaSetDevice(index_), "cudaSetDevice").IgnoreError();
  }

  absl::StatusOr<DeviceMemory> memory() override {
    size_t free = 0;
    size_t total = 0;
    SPILLWAY_RETURN_IF_ERROR(
        call("cudaMemGetInfo", [&] { return cuda().cudaMemGetInfo(&free, &total); }));
    return DeviceMemory{total, free};
  }

  absl::StatusOr<std::byte*> allocate(uint64_t bytes) override {
    void* memory = nullptr;
    SPILLWAY_RETURN_IF_ERROR(call("cudaMalloc", [&] { return cuda().cudaMalloc(&memory, bytes); }));
    return static_cast<std::byte*>(memory);
  }

  void free(std::byte* memory) override {
    call("cudaFree", [&] { return cuda().cudaFree(memory); }).IgnoreError();
  }

  absl::Status pin(std::span<std::byte> host) override {
    return call("cudaHostRegister", [&] {
      return cuda().cudaHostRegister(host.data(), host.size(), cudaHostRegisterDefault);
    });
  }

  void unpin(std::span<std::byte> host) override {
    call("cudaDeviceSynchronize", [] { return cuda().cudaDeviceSynchronize(); }).IgnoreError();
    call("cudaHostUnregister", [&] {
      return cuda().cudaHostUnregister(host.data());
    }).IgnoreError();
  }

  DeviceStream upload_stream() const override { return {streams_[0]}; }
  DeviceStream download_stream() const override { return {streams_[1]}; }

  // Any other error comes again with the next call, which names the tensor.
  absl::Status check_stream(DeviceStream stream) override {
    if (stream.handle == nullptr) return absl::OkStatus();  // the default stream cannot capture
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    on_device(index_, "cudaStreamIsCapturing", [&] {
      return cuda().cudaStreamIsCapturing(native(stream), &capture);
    }).IgnoreError();
    if (capture == cudaStreamCaptureStatusNone) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the stream is capturing a CUDA graph, and an offloaded tensor has no lasting address; use "
        "it outside the graph");
  }

  // A thread that has never chosen a device has the first. Leaving it for another and coming back
  // would make a context there.
  bool is_lasting(DeviceStream stream) const override {
    return stream.handle == nullptr && index_ == 0;
  }

  absl::Status copy(DeviceStream stream, Direction direction, std::byte* to, const std::byte* from,
                    uint64_t bytes) override {
    const cudaMemcpyKind kind = direction == Direction::kUp     ? cudaMemcpyHostToDevice
                                : direction == Direction::kDown ? cudaMemcpyDeviceToHost
                                                                : cudaMemcpyDeviceToDevice;
    return call("cudaMemcpyAsync",
                [&] { return cuda().cudaMemcpyAsync(to, from, bytes, kind, native(stream)); });
  }

  absl::Status copy(DeviceStream stream, const Rows& rows) override {
    return call("cudaMemcpy2DAsync", [&] {
      return cuda().cudaMemcpy2DAsync(rows.to, rows.to_stride_bytes, rows.from,
                                      rows.from_stride_bytes, rows.row_bytes, rows.count,
                                      cudaMemcpyDeviceToDevice, native(stream));
    });
  }

  absl::Status zero(DeviceStream stream, std::span<std::byte> memory) override {
    return call("cudaMemsetAsync", [&] {
      return cuda().cudaMemsetAsync(memory.data(), 0, memory.size(), native(stream));
    });
  }

  absl::StatusOr<EventPtr> record(DeviceStream stream) override {
    SPILLWAY_ASSIGN_OR_RETURN(cudaEvent_t handle, take_event());
    auto event = std::make_shared<const CudaEvent>(*this, handle);
    SPILLWAY_RETURN_IF_ERROR(on_device(
        index_, "cudaEventRecord", [&] { return cuda().cudaEventRecord(handle, native(stream)); }));
    return event;
  }

  absl::Status wait(DeviceStream stream, const Event& event, Reason /*reason*/) override {
    return on_device(index_, "cudaStreamWaitEvent", [&] {
      return cuda().cudaStreamWaitEvent(native(stream), handle_of(event), 0);
    });
  }

  absl::Status synchronize(const Event& event, Reason /*reason*/) override {
    return call("cudaEventSynchronize",
                [&] { return cuda().cudaEventSynchronize(handle_of(event)); });
  }

 private:
  // A wait that is already enqueued is not affected when its event is recorded again, so an event
  // can be used again as soon as nobody holds it.
  struct CudaEvent final : Event {
    CudaEvent(CudaDevice& owner, cudaEvent_t event) : device(owner), handle(event) {}
    ~CudaEvent() override {
      const MutexLock lock(device.mutex_);
      device.spare_events_.push_back(handle);
    }

    CudaDevice& device;
    cudaEvent_t handle;
  };

  static cudaEvent_t handle_of(const Event& event) {
    return static_cast<const CudaEvent&>(event).handle;
  }

  template <typename Call>
  absl::Status call(const char* name, const Call& call) const {
    return on_device(index_, name, [&] {
      const RelaxedCapture relaxed;
      return call();
    });
  }

  absl::StatusOr<cudaEvent_t> take_event() {
    cudaEvent_t event = nullptr;
    const MutexLock lock(mutex_);
    if (spare_events_.empty()) {
      SPILLWAY_RETURN_IF_ERROR(call("cudaEventCreateWithFlags", [&] {
        return cuda().cudaEventCreateWithFlags(&event,
                                               cudaEventDisableTiming | cudaEventBlockingSync);
      }));
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    return event;
  }

  const int index_;
  std::string name_;
  std::array<cudaStream_t, 2> streams_{};
  Mutex mutex_;
  std::vector<cudaEvent_t> spare_events_ ABSL_GUARDED_BY(mutex_);
};

const char* remedy_for(cudaError_t error) {
  switch (error) {
    case cudaErrorStubLibrary:
      return "libcuda is the toolkit's stub; take its stubs folder out of LD_LIBRARY_PATH";
    case cudaErrorInsufficientDriver:
      return "the NVIDIA driver is missing, or older than the CUDA runtime";
    case cudaErrorNoDevice:
      return "the driver finds none; check CUDA_VISIBLE_DEVICES, and the container's devices";
    default:
      return "the driver does not start; see what nvidia-smi says";
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> open_device(int index) {
  SPILLWAY_RETURN_IF_ERROR(annotate(CudaLibrary::find().status(), "there is no GPU"));
  int count = 0;
  cudaError_t error = cuda().cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count == 0) error = cudaErrorNoDevice;
  if (error != cudaSuccess) {
    cuda().cudaGetLastError();
    return absl::UnavailableError(
        absl::StrCat("there is no GPU: ", remedy_for(error), " (CUDA error ", error, ")"));
  }
  if (index < 0 || index >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no GPU ", index, "; choose one from 0 to ", count - 1));
  }
  auto device = std::make_unique<CudaDevice>(index);
  SPILLWAY_RETURN_IF_ERROR(annotate(device->start(), absl::StrCat("cannot open GPU ", index)));
  // After the runtime has started, so that this runs before its own handler.
  [[maybe_unused]] static const int at_exit = std::atexit(&ExitGate::close);
  static auto* const nvtx = new NvtxSink;
  if (trace_sink() == nullptr) set_trace_sink(nvtx);
  return device;
}

}  // namespace spillway::tier
