// The few functions of NVIDIA's management library that LibTorch and scripts/gpu-check call. No
// wheel has its header. A card's handle is its index, and a result of zero is success.

#include "tests/cuda/stand_in.h"

namespace {

constexpr int kNotSupported = 3;

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's.
extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDART_VERSION;
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(cuda_stand_in()->cards.size());
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* card) {
  *card = index;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*address*/, uintptr_t* card) {
  *card = 0;
  return 0;
}

int nvmlDeviceGetUtilizationRates(uintptr_t card, Utilization* now) {
  *now = {cuda_stand_in()->cards.at(card).has_work() ? 100U : 0U, 0};
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t /*card*/, unsigned* count, void* /*list*/) {
  *count = 0;
  return 0;
}

// LibTorch has filled the answer with "no fabric" beforehand.
int nvmlDeviceGetGpuFabricInfoV(uintptr_t /*card*/, void* /*answer*/) { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
}
// NOLINTEND(readability-identifier-naming)
