// The few functions of the CUDA driver that LibTorch calls itself: for contexts, and for the memory
// of its expandable segments.

#include <cuda.h>
#include <dlfcn.h>

#include "tests/cuda/objects.h"

using namespace spillway::testing::cuda;

namespace {

constexpr size_t kGranuleBytes = 2 << 20;

struct Physical {
  int device;
  size_t bytes;
};

// A handle is an integer, which here holds an address.
// NOLINTBEGIN(performance-no-int-to-ptr)
Physical* physical(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<Physical*>(handle);
}
std::byte* address(CUdeviceptr pointer) { return reinterpret_cast<std::byte*>(pointer); }
// NOLINTEND(performance-no-int-to-ptr)

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  void* const own = dlsym(RTLD_DEFAULT, symbol);
  *funcPtr = own != nullptr ? own : reinterpret_cast<void*>(&unsupported);
  if (driverStatus != nullptr) *driverStatus = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* flags, int* active) {
  *flags = 0;
  *active = cuda_stand_in()->has_context.at(dev) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = reinterpret_cast<CUcontext>(&card());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// The cards have none of the optional features.
CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute /*attrib*/, CUdevice /*dev*/) {
  *pi = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranuleBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long /*flags*/) {
  *ptr = reinterpret_cast<CUdeviceptr>(card().reserve(size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr /*ptr*/, size_t /*size*/) { return CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  if (!card(prop->location.id).take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical{prop->location.id, size});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::unique_ptr<Physical> owned(physical(handle));
  card(owned->device).give_back(owned->bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  card(physical(handle)->device).map(address(ptr), size);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr /*ptr*/, size_t /*size*/, const CUmemAccessDesc* /*desc*/,
                        size_t /*count*/) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t /*size*/) {
  for (spillway::testing::SimulatedGpu& gpu : cuda_stand_in()->cards) {
    if (gpu.owns(address(ptr))) gpu.unmap(address(ptr));
  }
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
