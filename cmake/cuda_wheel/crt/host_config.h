// The CUDA Toolkit's header of this name checks the host's compiler for nvcc, which is not in use.
#pragma once
