#include "libtorch/state_tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/scalar_tensor.h>

#include "libtorch/ordinary.h"

namespace spillway::libtorch {
namespace {

constexpr uint64_t kPieceBytes = Bytes::mib(16).count();
constexpr int64_t kElementsPerScale = 32;

struct StateArray {
  const char* name;
  c10::ScalarType type;
  Layout layout;
};

Layout in_memory(const at::Tensor& parameter) { return {parameter.sizes(), parameter.strides()}; }

// In the engine's order.
std::vector<StateArray> arrays_of(const at::Tensor& parameter, const StateSummary& summary) {
  const Layout own = in_memory(parameter);
  std::vector<StateArray> arrays = {{"exp_avg", c10::kFloat, own},
                                    {"exp_avg_sq", c10::kFloat, own}};
  if (summary.format == StateFormat::kCompact) {
    const int64_t groups = (parameter.numel() + kElementsPerScale - 1) / kElementsPerScale;
    arrays = {{"codes", c10::kShort, own}, {"scales", c10::kFloat, {{groups, 2}, {2, 1}}}};
  }
  if (summary.amsgrad) arrays.push_back({"max_exp_avg_sq", c10::kFloat, own});
  return arrays;
}

StateArray masters_of(const at::Tensor& parameter) {
  return {"master", c10::kFloat, in_memory(parameter)};
}

std::vector<at::Tensor> all_parameters(std::span<const TensorGroup> groups) {
  std::vector<at::Tensor> all;
  for (const TensorGroup& group : groups) {
    all.insert(all.end(), group.parameters.begin(), group.parameters.end());
  }
  return all;
}

using ReadPiece = absl::FunctionRef<absl::Status(uint64_t offset_bytes, std::span<std::byte>)>;

at::Tensor stored_copy(const ManagedStorage& weights, const StateArray& array, ReadPiece read) {
  at::Tensor copy = ManagedStorage::zeros(weights.runtime(), array.layout, array.type, c10::kCPU,
                                          weights.name() + "." + array.name, {Role::kActivation});
  const ManagedStorage& target = *ManagedStorage::of(copy);
  std::vector<std::byte> piece;
  for (uint64_t at = 0; at < copy.nbytes(); at += piece.size()) {
    piece.resize(std::min(kPieceBytes, copy.nbytes() - at));
    check(read(at, piece));
    check(weights.engine().write(target.id(), piece, at / size_of(target.dtype())));
  }
  return copy;
}

StateTensors copy_one(const at::Tensor& parameter, StateId id, const StateSummary& summary) {
  const ManagedStorage& weights = *ManagedStorage::of(parameter);
  Engine& engine = weights.engine();
  StateTensors tensors = {
      {"step", at::scalar_tensor(static_cast<double>(summary.steps), c10::kFloat)}};
  if (summary.format == StateFormat::kCompact) {
    tensors["seed"] = at::scalar_tensor(static_cast<int64_t>(summary.seed), c10::kLong);
  }
  const std::vector<StateArray> arrays = arrays_of(parameter, summary);
  for (size_t i = 0; i < arrays.size(); ++i) {
    tensors[arrays[i].name] = stored_copy(weights, arrays[i], [&](uint64_t at, auto piece) {
      return engine.read_state(id, i, piece, at);
    });
  }
  if (parameter.scalar_type() == c10::kFloat) return tensors;
  const StateArray masters = masters_of(parameter);
  tensors[masters.name] = stored_copy(weights, masters, [&](uint64_t at, auto piece) {
    return engine.read_masters(
        weights.id(), {reinterpret_cast<float*>(piece.data()), piece.size() / sizeof(float)},
        parameter.storage_offset() + at / sizeof(float));
  });
  return tensors;
}

// What is to be written of one parameter. Making it checks that.
class IncomingState {
 public:
  IncomingState(size_t index, const at::Tensor& parameter, const StateTensors& tensors)
      : index_(index), parameter_(parameter), tensors_(tensors) {
    const auto steps = find("step", {}).item<double>();
    TORCH_CHECK_VALUE(steps >= 0 && std::isfinite(steps), what(), " has the step ", steps);
    summary_ = {.steps = static_cast<uint64_t>(steps),
                .amsgrad = tensors.contains("max_exp_avg_sq")};
    summary_.seed = index;
    if (tensors.contains("codes")) {
      summary_.format = StateFormat::kCompact;
      summary_.seed = find("seed", {}).item<int64_t>();
      TORCH_CHECK_VALUE(
          same_layout(parameter.sizes(), parameter.strides(), find("codes", parameter.sizes())),
          what(), " is compact, and of another memory format than the parameter");
    }
    for (const StateArray& array : arrays_of(parameter, summary_))
      find(array.name, array.layout.sizes);
    if (tensors.contains("master")) find("master", parameter.sizes());
  }

  void write(StateId id) const {
    const ManagedStorage& weights = *ManagedStorage::of(parameter_);
    std::vector<at::Tensor> kept;
    std::vector<std::span<const std::byte>> bytes;
    for (const StateArray& array : arrays_of(parameter_, summary_)) {
      const at::Tensor& values = kept.emplace_back(readable(array));
      bytes.emplace_back(static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes());
    }
    check(weights.engine().write_state(id, summary_, bytes));
    kept.clear();
    if (tensors_.contains("master")) {
      const at::Tensor masters = readable(masters_of(parameter_));
      if (weights.mirrored()) weights.copy_to_engine();
      weights.note_masters();
      check(weights.engine().write_masters(
          weights.id(), {masters.const_data_ptr<float>(), static_cast<size_t>(masters.numel())},
          parameter_.storage_offset()));
    }
    for (const auto& [name, tensor] : tensors_) page_out_if_borrowed(tensor);
  }

 private:
  std::string what() const { return c10::str("spillway: the state of parameter ", index_); }

  const at::Tensor& find(const std::string& name, c10::IntArrayRef sizes) const {
    const auto found = tensors_.find(name);
    TORCH_CHECK_VALUE(found != tensors_.end(), what(), " has no '", name, "', so it is not Adam's");
    TORCH_CHECK_VALUE(found->second.sizes() == sizes, what(), " has a '", name, "' of the sizes ",
                      found->second.sizes(), ", not ", sizes);
    return found->second;
  }

  at::Tensor readable(const StateArray& array) const {
    const at::Tensor& given = tensors_.at(array.name);
    const auto& [sizes, strides, offset] = array.layout;
    if (given.is_cpu() && stored(given) == nullptr && given.scalar_type() == array.type &&
        same_layout(sizes, strides, given) && !given.is_neg()) {
      return given;
    }
    return at::Tensor(at::detail::empty_strided_cpu(sizes, strides, array.type)).copy_(given);
  }

  size_t index_;
  const at::Tensor& parameter_;
  const StateTensors& tensors_;
  StateSummary summary_;
};

}  // namespace

OptimizerTensors copy_state(Trainer& trainer, std::span<const TensorGroup> groups) {
  const std::vector<at::Tensor> parameters = all_parameters(groups);
  OptimizerTensors state;
  for (const auto& [name, id] : trainer.states(groups, nullptr)) {
    const StateSummary summary = check(trainer.engine().summarize(id));
    const size_t index = std::stoul(name);
    if (summary.steps > 0) state[index] = copy_one(parameters[index], id, summary);
  }
  return state;
}

void set_state(Trainer& trainer, std::span<const TensorGroup> groups,
               const OptimizerTensors& state) {
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> parameters = all_parameters(groups);
  std::map<std::string, IncomingState> incoming;
  for (const auto& [index, tensors] : state) {
    incoming.try_emplace(std::to_string(index), index, parameters.at(index), tensors);
  }
  std::vector<std::string> names;
  names.reserve(incoming.size());
  for (const auto& [name, each] : incoming) names.push_back(name);

  const std::vector<SavedState> loaded = trainer.states(groups, &names);
  for (const auto& [name, id] : loaded) incoming.at(name).write(id);
  trainer.keep_only(loaded);
}

}  // namespace spillway::libtorch
