// The CUDA runtime's headers include this one, which belongs to nvcc and is in none of the wheels
// that torch brings. These are the words that they need, as they are to a host's compiler.
#pragma once

#define CUDARTAPI
#define CUDARTAPI_CDECL
#define __host__
#define __device__
#define __cudart_builtin__
#define __device_builtin__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
