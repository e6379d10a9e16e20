// Holds the tensors of torch.distributed's calls, which go on after they have returned.
#pragma once

#include <ATen/core/ivalue.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// `work` is the last result of such a call. It becomes one that ends the lease when it is done.
void hold_until_done(c10::IValue& work, std::unique_ptr<StorageLease> lease, bool between_two);

// Ends the leases of the calls that are done. Call it before a step.
void release_finished_collectives();
// Waits for the calls on the CPU that all ranks make, and ends their leases. False if there are
// none.
bool finish_collectives();

}  // namespace spillway::libtorch
