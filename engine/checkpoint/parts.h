// What saving and loading share: a part's ids resolved, and the names of its files and arrays.
#pragma once

#include "checkpoint/joined_file.h"
#include "engine/access/registry.h"
#include "engine/train/pipeline.h"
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

// What saving and loading need of the engine of a part.
struct PartEngine {
  tier::TensorStore& store;
  const Schedule& schedule;
  const HostCopies& copies;
  Masters& masters;
  States& states;
  Pipeline& pipeline;
  const Registry& registry;
  Health& health;
};
// One for each part, which is empty if it has no engine.
using PartEngines = std::span<const std::optional<PartEngine>>;

struct PartTensor {
  const SavedTensor* saved = nullptr;
  StoredTensor stored;
  TensorPtr tensor;  // null if it has `copy`
  Segment range;     // of a sharded tensor, this rank's shard
};

struct Part {
  const CheckpointPart* given = nullptr;
  const PartEngine* engine = nullptr;
  std::vector<PartTensor> tensors;
  std::vector<std::pair<std::string, StatePtr>> states;
};

absl::StatusOr<std::vector<Part>> resolve_parts(std::span<const CheckpointPart> parts,
                                                PartEngines engines);

// Zero unless the array is sharded.
inline uint64_t block_bytes_of(const std::optional<BlockCyclic>& sharding, size_t group_bytes,
                               size_t group_elements = 1) {
  return sharding ? sharding->in_bytes(group_bytes, group_elements).block : 0;
}

// What lies beside 16-bit weights to make their masters.
StoredTensor describe_masters(const PartTensor& weights, const optim::MasterFormat& format);
StoredTensor describe_array(const std::string& state, uint64_t elements,
                            const optim::StateArray& array);
// The steps taken, and the seed.
StoredTensor describe_counters(const std::string& state);

// Memory for the requests to the checkpoint's drive. It is that fraction of the first engine's
// budget, unless that has no room or there is none.
class CheckpointBuffer {
 public:
  explicit CheckpointBuffer(std::span<const Part> parts = {}, uint64_t one_in = 8);
  const io::Workspace& workspace() const { return workspace_; }

 private:
  std::optional<tier::Pin> pin_;
  std::optional<io::AlignedBuffer> own_;
  io::Workspace workspace_;
};

}  // namespace spillway::engine
