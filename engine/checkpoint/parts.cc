#include "engine/checkpoint/parts.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "checkpoint/json_walk.h"
#include "core/status.h"

namespace spillway::engine {
namespace {

using checkpoint::quote;

constexpr size_t kMaxPartName = 200;

StoredTensor described(std::string name, std::string dtype, std::vector<uint64_t> shape) {
  return checkpoint::describe_tensor(std::move(name), std::move(dtype), std::move(shape)).value();
}

absl::StatusOr<PartTensor> resolve_tensor(const PartEngine* engine, const SavedTensor& saved) {
  const auto refuse = [&](const std::string& fault) {
    return absl::InvalidArgumentError("tensor " + quote(saved.name) + " " + fault);
  };
  PartTensor resolved{&saved};
  if (saved.copy) {
    if (!saved.shape || saved.tensor != TensorId::kNone) {
      return refuse("has `copy`, so give it a shape and no id");
    }
    SPILLWAY_ASSIGN_OR_RETURN(
        resolved.stored, checkpoint::describe_tensor(
                             saved.name, saved.dtype.empty() ? "U8" : saved.dtype, *saved.shape));
    return resolved;
  }
  if (engine == nullptr) return refuse("has no `copy`, and its part no engine");
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, engine->registry.find(saved.tensor));
  resolved.tensor = found->tensor;
  const Tensor& tensor = *resolved.tensor;
  if (tensor.is_gradient()) return refuse("is a gradient; give it `copy`, or save after the step");
  const std::string dtype = saved.dtype.empty() ? spelling_of(tensor.dtype) : saved.dtype;
  if (tensor.dtype != DType::kByte && dtype != spelling_of(tensor.dtype)) {
    return refuse("holds " + spelling_of(tensor.dtype) + ", not " + quote(dtype));
  }
  const size_t width = size_of(tensor.dtype);
  const uint64_t elements = found->elements;
  const uint64_t rest_bits = minus_or_zero(elements, saved.offset_elements) * width * 8;
  const std::vector<uint64_t> flat = {rest_bits / checkpoint::bits_of(dtype).value_or(8)};
  SPILLWAY_ASSIGN_OR_RETURN(
      resolved.stored, checkpoint::describe_tensor(saved.name, dtype, saved.shape.value_or(flat)));
  SPILLWAY_ASSIGN_OR_RETURN(resolved.range, check_range(tensor, elements, saved.offset_elements,
                                                        resolved.stored.bytes / width));
  if (!tensor.sharding) return resolved;
  if (resolved.stored.bytes / width < elements) {
    return refuse("is a part of one that ranks share; save that whole, or give this one `copy`");
  }
  resolved.range = {0, tensor.elements};
  return resolved;
}

absl::StatusOr<Part> resolve_part(const CheckpointPart& given,
                                  const std::optional<PartEngine>& engine) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
  if (given.name.empty() || given.name.size() > kMaxPartName ||
      !std::ranges::all_of(given.name, plain)) {
    return absl::InvalidArgumentError(absl::StrCat("its name becomes a file's; use 1 to ",
                                                   kMaxPartName, " letters, digits, '_' and '-'"));
  }
  Part part{&given, engine ? &*engine : nullptr};
  std::set<std::string> names;
  const auto claim = [&](const std::string& name) {
    if (names.insert(name).second) return absl::OkStatus();
    return absl::InvalidArgumentError("the name " + quote(name) + " is given twice");
  };
  for (const SavedTensor& saved : given.tensors) {
    SPILLWAY_RETURN_IF_ERROR(claim(saved.name));
    SPILLWAY_ASSIGN_OR_RETURN(part.tensors.emplace_back(), resolve_tensor(part.engine, saved));
  }
  names.clear();
  for (const auto& [name, id] : given.states) {
    SPILLWAY_RETURN_IF_ERROR(claim(name));
    if (!engine) return absl::InvalidArgumentError("it has states and no engine");
    SPILLWAY_ASSIGN_OR_RETURN(const StateAccessPtr found, engine->registry.find(id));
    part.states.emplace_back(name, found->state);
  }
  return part;
}

}  // namespace

absl::StatusOr<std::vector<Part>> resolve_parts(std::span<const CheckpointPart> parts,
                                                PartEngines engines) {
  std::vector<Part> resolved;
  for (const CheckpointPart& given : parts) {
    if (std::ranges::count(parts, given.name, &CheckpointPart::name) > 1) {
      return absl::InvalidArgumentError("two parts are named " + quote(given.name));
    }
    absl::StatusOr<Part> part = resolve_part(given, engines[resolved.size()]);
    SPILLWAY_RETURN_IF_ERROR(annotate(part.status(), "part " + quote(given.name)));
    resolved.push_back(*std::move(part));
  }
  return resolved;
}

StoredTensor describe_masters(const PartTensor& weights, const optim::MasterFormat& format) {
  return described(weights.stored.name, format.saved_dtype(), weights.stored.shape);
}

StoredTensor describe_array(const std::string& state, uint64_t elements,
                            const optim::StateArray& array) {
  return described(state + "/" + array.name, array.dtype, array.shape_of(elements));
}

StoredTensor describe_counters(const std::string& state) {
  return described(state + "/counters", "I64", {2});
}

CheckpointBuffer::CheckpointBuffer(std::span<const Part> parts, uint64_t one_in) {
  constexpr uint64_t kMostBytes = Bytes::mib(64).count();
  const auto part = std::ranges::find_if(parts, &Part::engine);
  if (part != parts.end()) {
    tier::TensorStore& store = part->engine->store;
    const Settings& settings = store.settings();
    workspace_.backend = settings.config.io_backend;
    const uint64_t bytes =
        round_up(std::min(store.usual_bytes() / one_in, kMostBytes), settings.chunk_bytes);
    const tier::Extent extent = tier::whole(
        store.make_buffer(Role::kGradient, bytes, std::make_shared<Name>(kCheckpointName)),
        Access::kOverwrite);
    Stalls unseen;
    if (auto pin = store.pin({&extent, 1}, tier::Tenure::kScratch, unseen); pin.ok()) {
      workspace_.memory = pin_.emplace(*std::move(pin)).bytes(0);
      return;
    }
  }
  workspace_.memory = own_.emplace(part == parts.end() ? kMostBytes / 8 : kCopyBytes).bytes();
}

}  // namespace spillway::engine
