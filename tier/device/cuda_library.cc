#include "tier/device/cuda_library.h"

#include <absl/strings/str_cat.h>
#include <dlfcn.h>

// Each is null unless the program has it, which it may have from a static library.
#define SPILLWAY_PRAGMA(text) _Pragma(#text)
#define SPILLWAY_MAKE_WEAK(name) SPILLWAY_PRAGMA(weak name)
SPILLWAY_CUDA_FUNCTIONS(SPILLWAY_MAKE_WEAK)

namespace spillway::tier {
namespace {

template <typename Function>
Function* linked_or_loaded(Function* linked, const char* name) {
  return linked != nullptr ? linked : reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

bool load(const std::string& library) {
  return dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr;
}

absl::StatusOr<CudaLibrary> find_runtime() {
  // The wheels' folders are not among those that the loader searches, so the build notes its own.
  const std::string name = absl::StrCat("libcudart.so.", CUDART_VERSION / 1000);
  if (&cudaGetDeviceCount == nullptr && !load(name) && !load(SPILLWAY_CUDA_RUNTIME)) {
    return absl::UnavailableError(absl::StrCat(
        "the CUDA runtime is not installed; put the folder of ", name, " in LD_LIBRARY_PATH"));
  }
  CudaLibrary library;
  // The header may have replaced the name by that of a later version of the function.
#define SPILLWAY_TEXT_OF(name) #name
#define SPILLWAY_FIND(name) library.name = linked_or_loaded(&(name), SPILLWAY_TEXT_OF(name));
  SPILLWAY_CUDA_FUNCTIONS(SPILLWAY_FIND)
  return library;
}

}  // namespace

const absl::StatusOr<CudaLibrary>& CudaLibrary::find() {
  // Never destroyed, since a store in a static variable may outlive anything.
  static const auto* const found = new absl::StatusOr<CudaLibrary>(find_runtime());
  return *found;
}

}  // namespace spillway::tier
