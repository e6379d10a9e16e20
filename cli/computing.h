// Stands in for a model's passes on the CPUs, to show what they and the drive take from each other.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace spillway::cli {

// Runs `work` while every CPU does rounds of arithmetic, and gives the rounds done in a second. As
// in LibTorch's operations, no thread starts a round until all have ended the last.
absl::StatusOr<double> compute_beside(absl::FunctionRef<absl::Status()> work);

}  // namespace spillway::cli
