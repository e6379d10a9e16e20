// The stand-in's streams, events and graphs.

#include <algorithm>
#include <utility>

#include "tests/cuda/objects.h"

using spillway::testing::SimulatedGpu;
using namespace spillway::testing::cuda;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUevent_st {
  int device;
  bool spins;
  bool on_strict_stream = false;
  std::shared_ptr<SimulatedGpu::Point> point;
};

struct CUgraphExec_st {
  std::vector<CUgraph_st::Work> nodes;
};

namespace {

struct Captures {
  std::mutex mutex;
  std::vector<CUgraph_st*> open;
  uint64_t last_id = 0;
};

Captures& captures() {
  static auto* const instance = new Captures;
  return *instance;
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t create_stream(cudaStream_t* made, bool strict) {
  RETURN_IF_FAILED(enter());
  *made = new CUstream_st{current_device(), card().create_stream(), strict};
  ++cuda_stand_in()->open_handles;
  return cudaSuccess;
}

}  // namespace

bool spillway::testing::cuda::spoil_captures() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  const std::lock_guard lock(captures().mutex);
  bool any = false;
  for (CUgraph_st* graph : captures().open) {
    const bool forbids = graph->thread == std::this_thread::get_id()
                             ? graph->mode != cudaStreamCaptureModeRelaxed
                             : graph->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) graph->spoiled = any = true;
  }
  return any;
}

void spillway::testing::cuda::submit(cudaStream_t stream, CUgraph_st::Work work) {
  CUstream_st& own = resolve(stream);
  if (CUgraph_st* const graph = own.capture) return graph->nodes.push_back(std::move(work));
  work(own.stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned /*flags*/,
                                         int /*priority*/) {
  return create_stream(pStream, /*strict=*/false);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) card().violate("a stream serialises with the default stream");
  return create_stream(pStream, /*strict=*/true);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::unique_ptr<CUstream_st> owned(stream);
  card(stream->device).destroy_stream(stream->stream);
  --cuda_stand_in()->open_handles;
  return enter(stream->device);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const CUstream_st& own = resolve(stream);
  if (spoil_captures()) return fail(cudaErrorStreamCaptureUnsupported);
  ++cuda_stand_in()->stream_waits;
  card(own.device).finish(own.stream);
  return enter(own.device);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const CUstream_st& own = resolve(stream);
  RETURN_IF_FAILED(enter(own.device));
  if (event->point) card(own.device).wait(own.stream, event->point);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  RETURN_IF_FAILED(enter(resolve(stream).device));
  cuda_stand_in()->launch(stream, [=] { fn(userData); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  RETURN_IF_FAILED(enter());
  *event = new CUevent_st{current_device(), (flags & cudaEventBlockingSync) == 0};
  ++cuda_stand_in()->open_handles;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --cuda_stand_in()->open_handles;
  return enter(std::unique_ptr<CUevent_st>(event)->device);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const CUstream_st& own = resolve(stream);
  if (event->device != own.device) return fail(cudaErrorInvalidResourceHandle);
  RETURN_IF_FAILED(enter(own.device));
  event->point = card(own.device).record(own.stream);
  event->on_strict_stream = own.strict;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RETURN_IF_FAILED(enter_unsafe(event->device));
  const bool done = !event->point || card(event->device).has_reached(*event->point);
  return done ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (spoil_captures()) return fail(cudaErrorStreamCaptureUnsupported);
  SimulatedGpu& gpu = card(event->device);
  if (event->spins && event->on_strict_stream) gpu.violate("waiting for an event would spin");
  ++cuda_stand_in()->event_waits;
  if (event->point) gpu.synchronize(*event->point);
  return enter(event->device);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::lock_guard lock(captures().mutex);
  resolve(stream).capture =
      captures().open.emplace_back(new CUgraph_st{.mode = mode, .id = ++captures().last_id});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  std::unique_ptr<CUgraph_st> graph(resolve(stream).capture.exchange(nullptr));
  const std::lock_guard lock(captures().mutex);
  std::erase(captures().open, graph.get());
  *pGraph = graph->spoiled ? nullptr : graph.release();
  return *pGraph != nullptr ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  ++cuda_stand_in()->calls;
  const CUgraph_st* const graph = resolve(stream).capture;
  *pCaptureStatus = graph == nullptr ? cudaStreamCaptureStatusNone
                    : graph->spoiled ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000  // Earlier headers give it other arguments.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* id_out, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** /*dependencies_out*/,
                                     const cudaGraphEdgeData** /*edgeData_out*/,
                                     size_t* numDependencies_out) {
  CUgraph_st* const graph = resolve(stream).capture;
  if (graph != nullptr && id_out != nullptr) *id_out = graph->id;
  if (graph_out != nullptr) *graph_out = graph;
  if (numDependencies_out != nullptr) *numDependencies_out = 0;
  return cudaStreamIsCapturing(stream, captureStatus_out);
}
#endif

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* numNodes) {
  *numNodes = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *pGraphExec = new CUgraphExec_st{graph->nodes};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  for (const CUgraph_st::Work& node : graphExec->nodes) submit(stream, node);
  return enter(resolve(stream).device);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  delete graphExec;
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming)
