// What saving and loading share: a part's ids resolved, and the names of its files and arrays.
#pragma once

#include "checkpoint/joined_file.h"
#include "engine/core.h"
#include "spillway/checkpoint.h"

namespace spillway::engine {

// A part has up to five files, whose names end like this.
inline constexpr const char* kTensorsFile = ".safetensors";
inline constexpr const char* kFrozenFile = ".frozen.safetensors";
inline constexpr const char* kMastersFile = ".masters.safetensors";
inline constexpr const char* kStatesFile = ".states.safetensors";
inline constexpr const char* kBytesFile = ".bytes.safetensors";

// In statistics and reports.
inline constexpr const char* kCheckpointName = "(checkpoint)";

// What passes through `SavedTensor::copy` at a time.
inline constexpr uint64_t kCopyBytes = Bytes::kib(256).count();

// As safetensors has it.
inline std::string spelling_of(DType dtype) {
  if (dtype == DType::kFloat32) return "F32";
  if (dtype == DType::kByte) return "U8";
  return dtype == DType::kBFloat16 ? "BF16" : "F16";
}

struct PartTensor {
  const SavedTensor* saved = nullptr;
  StoredTensor stored;
  std::shared_ptr<Tensor> tensor;  // null if it has `copy`
  Segment range;                   // of a shared tensor, this rank's share
};

struct Part {
  const CheckpointPart* given = nullptr;
  Core* core = nullptr;
  std::vector<PartTensor> tensors;
  std::vector<std::pair<std::string, std::shared_ptr<State>>> states;
};

// The ranks of the parts' engines, if there are several.
absl::StatusOr<checkpoint::Team> team_of(std::span<const CheckpointPart> parts);
// Zero unless ranks share the array.
inline uint64_t block_bytes_of(const std::optional<Spread>& spread, const Stream& array) {
  return spread ? spread->in_bytes(array.element_bytes, array.group_elements).block : 0;
}
inline uint64_t whole_elements(const State& state) {
  return state.spread ? state.spread->size : state.elements;
}

// Those of all the parts' engines.
absl::StatusOr<std::vector<Core::Turn>> take_turns(std::span<const CheckpointPart> parts);
// Also waits for the engines' updates and downloads.
absl::StatusOr<std::vector<Part>> resolve_parts(std::span<const CheckpointPart> parts);

// What lies beside weights of that dtype to make their masters. The dtype is not fp32.
StoredTensor describe_masters(const PartTensor& weights, StateFormat format);
// The two arrays of `State::moments`.
std::array<StoredTensor, 2> describe_moments(const std::string& state, uint64_t elements,
                                             StateFormat format);
StoredTensor describe_v_max(const std::string& state, uint64_t elements);
// The steps taken, and the seed.
StoredTensor describe_counters(const std::string& state);

// Memory for the requests to the checkpoint's drive. It is out of the first engine's budget, unless
// that has no room or there is none.
class CheckpointBuffer {
 public:
  explicit CheckpointBuffer(std::span<const Part> parts = {});
  const io::Workspace& workspace() const { return workspace_; }

 private:
  std::optional<tier::Pin> pin_;
  std::optional<io::AlignedBuffer> own_;
  io::Workspace workspace_;
};

}  // namespace spillway::engine
