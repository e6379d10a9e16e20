#include "libtorch/train/stored_state.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/scalar_tensor.h>

#include "libtorch/storage/gradients.h"
#include "libtorch/storage/ordinary.h"
#include "libtorch/storage/reordering.h"

namespace spillway::libtorch {
namespace {

constexpr int64_t kStatePieceElements = 1 << 20;
constexpr int64_t kElementsPerScale = 32;

// The names of a rule's exact arrays, in the engine's order. The last is optional.
std::span<const char* const> exact_names(RuleKind rule) {
  static constexpr std::array kAdam = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  static constexpr std::array kSgd = {"momentum_buffer"};
  return rule == RuleKind::kAdam ? std::span<const char* const>(kAdam) : kSgd;
}

bool& has_optional_array(StateSummary& summary) {
  return summary.rule == RuleKind::kAdam ? summary.amsgrad : summary.momentum;
}

struct StateArray {
  // How many of its elements there are for that many of the parameter's.
  int64_t length_for(int64_t elements) const {
    return name == "scales" ? 2 * ((elements + kElementsPerScale - 1) / kElementsPerScale)
                            : elements;
  }

  std::string name;
  c10::ScalarType type;
  Layout layout;
};

std::vector<StateArray> arrays_of(const Layout& own, StateSummary summary) {
  std::vector<StateArray> arrays;
  for (const char* name : exact_names(summary.rule)) arrays.push_back({name, c10::kFloat, own});
  if (summary.rule == RuleKind::kAdam && summary.format == StateFormat::kCompact) {
    const int64_t groups = (own.numel() + kElementsPerScale - 1) / kElementsPerScale;
    arrays[0] = {"codes", c10::kShort, own};
    arrays[1] = {"scales", c10::kFloat, {{groups, 2}, {2, 1}}};
  }
  if (!has_optional_array(summary)) arrays.pop_back();
  return arrays;
}

std::span<float> floats_in(std::span<std::byte> bytes) {
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

using ReadPiece = absl::FunctionRef<absl::Status(uint64_t offset_bytes, std::span<std::byte>)>;

at::Tensor stored_copy(const std::shared_ptr<Runtime>& runtime, const std::string& owner,
                       const StateArray& array, c10::Device device, ReadPiece read) {
  at::Tensor copy = ManagedStorage::zeros(runtime, array.layout, array.type, device,
                                          owner + "." + array.name, {Role::kActivation});
  const ManagedStorage& target = *ManagedStorage::of(copy);
  std::vector<std::byte> piece;
  for (uint64_t at = 0; at < copy.nbytes(); at += piece.size()) {
    piece.resize(std::min<uint64_t>(kStatePieceElements * sizeof(float), copy.nbytes() - at));
    check(read(at, piece));
    check(runtime->engine.write(target.id(), piece, at / size_of(target.dtype())));
  }
  return copy;
}

// Gives any tensor of those sizes in the order of that layout, a piece at a time.
class Pieces {
 public:
  Pieces(const at::Tensor& given, const Layout& layout, c10::ScalarType type) : type_(type) {
    at::Tensor ordered = given;
    if (!same_layout(layout.sizes, layout.strides, given)) {
      const ManagedStorage* const storage = stored(given);
      ordered = storage != nullptr
                    ? make_result(*storage, layout, type, c10::kCPU, /*recorded=*/true)
                    : at::detail::empty_strided_cpu(layout.sizes, layout.strides, type);
      ordered.copy_(given);
    }
    flat_ = view_of(ordered, {layout.numel(), 1, ordered.storage_offset()});
  }
  ~Pieces() { page_out_if_borrowed(flat_); }
  Pieces(const Pieces&) = delete;
  Pieces& operator=(const Pieces&) = delete;

  at::Tensor at(int64_t first, int64_t count) const {
    const at::Tensor part = view_of(flat_, {count, 1, flat_.storage_offset() + first});
    at::Tensor piece = at::detail::empty_cpu({count}, type_);
    if (stored(part) == nullptr) return piece.copy_(part);
    copy_in_any_order(piece, part);
    return piece;
  }

 private:
  at::Tensor flat_;
  c10::ScalarType type_;
};

uint64_t steps_in(const at::Tensor& step, const std::string& what) {
  TORCH_CHECK_VALUE(step.numel() == 1, what, " has a 'step' of the sizes ", step.sizes());
  const auto steps = step.item<double>();
  TORCH_CHECK_VALUE(steps >= 0 && std::isfinite(steps), what, " has the step ", steps);
  return static_cast<uint64_t>(steps);
}

StateSummary summary_of(RuleKind rule, const StateTensors& tensors) {
  StateSummary summary{
      .format = tensors.contains("codes") ? StateFormat::kCompact : StateFormat::kExact,
      .rule = rule};
  has_optional_array(summary) = tensors.contains(exact_names(rule).back());
  return summary;
}

const at::Tensor& find_sized(const StateTensors& tensors, const std::string& name,
                             c10::IntArrayRef sizes, const std::string& what) {
  const auto found = tensors.find(name);
  TORCH_CHECK_VALUE(found != tensors.end(), what, " has no '", name, "', so it is not Adam's");
  TORCH_CHECK_VALUE(found->second.sizes() == sizes && found->second.layout() == c10::kStrided, what,
                    " has a '", name, "' of the sizes ", found->second.sizes(), ", not ", sizes);
  return found->second;
}

}  // namespace

StoredState::StoredState(const at::Tensor& parameter, const RuleOptions& options)
    : runtime_(ManagedStorage::of(parameter)->runtime()),
      name_(ManagedStorage::of(parameter)->name()),
      id_(check(runtime_->engine.add_state(ManagedStorage::of(parameter)->id_without_values(),
                                           parameter.numel(), options))),
      layout_(parameter.sizes(), parameter.strides()) {}

std::vector<std::string> StoredState::names() const {
  StateSummary own = summary();
  const auto all = exact_names(own.rule);
  return {all.begin(), all.end() - (has_optional_array(own) ? 0 : 1)};
}

at::Tensor StoredState::read(const std::string& name, c10::Device device) const {
  const auto all = exact_names(summary().rule);
  const size_t array = std::ranges::find(all, name) - all.begin();
  const Runtime::Turn turn = runtime_->take_turn();
  return stored_copy(
      runtime_, name_, {name, c10::kFloat, layout_}, device, [&](uint64_t at, auto piece) {
        return runtime_->engine.read_moments(id_, array, floats_in(piece), at / sizeof(float));
      });
}

StateTensors StoredState::copy() const {
  const StateSummary own = summary();
  const bool compact = own.format == StateFormat::kCompact;
  StateTensors tensors;
  if (own.rule == RuleKind::kAdam) {
    tensors["step"] = at::scalar_tensor(static_cast<double>(own.steps), c10::kFloat);
    if (compact) tensors["seed"] = at::scalar_tensor(static_cast<int64_t>(own.seed), c10::kLong);
  } else if (compact) {
    const at::Tensor& rounding = tensors["rounding"] = at::detail::empty_cpu({2}, c10::kLong);
    std::ranges::copy(std::array{own.steps, own.seed}, rounding.mutable_data_ptr<int64_t>());
  }
  const std::vector<StateArray> arrays = arrays_of(layout_, own);
  for (size_t i = 0; i < arrays.size(); ++i) {
    tensors[arrays[i].name] = stored_copy(
        runtime_, name_, arrays[i], c10::kCPU,
        [&](uint64_t at, auto piece) { return runtime_->engine.read_state(id_, i, piece, at); });
  }
  return tensors;
}

void StoredState::check_whole(RuleKind rule, const StateTensors& tensors,
                              const at::Tensor& parameter, const std::string& what) {
  if (rule == RuleKind::kAdam) {
    TORCH_CHECK_VALUE(tensors.contains("step"), what, " has no 'step', so it is not Adam's");
    steps_in(tensors.at("step"), what);
  }
  if (tensors.contains("rounding")) find_sized(tensors, "rounding", {2}, what);
  const StateSummary summary = summary_of(rule, tensors);
  for (const StateArray& array : arrays_of(parameter, summary))
    find_sized(tensors, array.name, array.layout.sizes, what);
  if (summary.format == StateFormat::kCompact) {
    find_sized(tensors, "seed", {}, what);
    TORCH_CHECK_VALUE(tensors.at("codes").is_non_overlapping_and_dense(), what,
                      " has 'codes' with gaps");
  }
  if (tensors.contains("master")) find_sized(tensors, "master", parameter.sizes(), what);
}

void StoredState::replace(const StateTensors& tensors, uint64_t seed) {
  StateSummary given = summary_of(summary().rule, tensors);
  given.steps = tensors.contains("step") ? steps_in(tensors.at("step"), name_) : 1;
  given.seed = seed;
  if (const auto rounding = tensors.find("rounding"); rounding != tensors.end()) {
    given.steps = steps_in(rounding->second[0], name_);
    given.seed = rounding->second[1].item<int64_t>();
  }
  // Its scales go with the codes in the order of their memory.
  if (given.format == StateFormat::kCompact) {
    given.seed = tensors.at("seed").item<int64_t>();
    layout_ = {layout_.sizes, tensors.at("codes").strides()};
  }
  write(given, tensors);
}

void StoredState::change(const StateTensors& tensors) {
  const Runtime::Turn turn = runtime_->take_turn();
  const std::string what = "spillway: the state of " + name_;
  StateSummary changed = summary();
  changed.format = StateFormat::kExact;
  for (const auto& [name, tensor] : tensors) {
    if (name == "step") {
      changed.steps = steps_in(tensor, what);
    } else {
      find_sized(tensors, name, layout_.sizes, what);
    }
  }
  if (runtime_->planning) return;
  // The optional array starts as zeros, if the state lacks it.
  has_optional_array(changed) |= tensors.contains(exact_names(changed.rule).back());
  const std::vector<std::span<const std::byte>> none(arrays_of(layout_, changed).size());
  check(runtime_->engine.write_state(id_, changed, none, 0));
  if (tensors.size() > tensors.count("step")) write(changed, tensors);
}

void StoredState::reorder_for(const at::Tensor& parameter) {
  StateTensors tensors;
  for (const std::string& name : names()) tensors[name] = read(name, c10::kCPU);
  StateSummary own = summary();
  own.format = StateFormat::kExact;
  layout_ = {parameter.sizes(), parameter.strides()};
  write(own, tensors);
}

// Arrays that the tensors lack keep their values, and those are of the exact format.
void StoredState::write(const StateSummary& summary, const StateTensors& tensors) {
  const c10::NoGradGuard no_grad;
  Engine& engine = runtime_->engine;
  const std::vector<StateArray> arrays = arrays_of(layout_, summary);
  std::vector<std::optional<Pieces>> sources(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (const auto given = tensors.find(arrays[i].name); given != tensors.end())
      sources[i].emplace(given->second, arrays[i].layout, arrays[i].type);
  }
  for (int64_t first = 0; first < layout_.numel(); first += kStatePieceElements) {
    const int64_t count = std::min(kStatePieceElements, layout_.numel() - first);
    std::vector<at::Tensor> pieces;
    std::vector<std::span<const std::byte>> bytes;
    for (size_t i = 0; i < arrays.size(); ++i) {
      const at::Tensor& piece = pieces.emplace_back(
          sources[i] ? sources[i]->at(arrays[i].length_for(first), arrays[i].length_for(count))
                     : at::Tensor(at::detail::empty_cpu({count}, c10::kFloat)));
      const std::span own(static_cast<std::byte*>(piece.mutable_data_ptr()), piece.nbytes());
      if (!sources[i]) check(engine.read_moments(id_, i, floats_in(own), first));
      bytes.emplace_back(own);
    }
    check(engine.write_state(id_, summary, bytes, first));
  }
}

at::Tensor copy_of_masters(const at::Tensor& parameter) {
  ManagedStorage& weights = *ManagedStorage::of(parameter);
  if (weights.mirrored() && !weights.shared()) weights.copy_to_engine();
  return stored_copy(weights.runtime(), weights.name(),
                     {"master", c10::kFloat, {parameter.sizes(), parameter.strides()}}, c10::kCPU,
                     [&](uint64_t at, auto piece) {
                       return weights.engine().read_masters(
                           weights.id(), floats_in(piece),
                           parameter.storage_offset() + at / sizeof(float));
                     });
}

void set_masters(const at::Tensor& parameter, const at::Tensor& masters) {
  const c10::NoGradGuard no_grad;
  ManagedStorage& weights = *ManagedStorage::of(parameter);
  if (parameter.element_size() != sizeof(uint16_t)) return;
  const Pieces source(masters, {parameter.sizes(), parameter.strides()}, c10::kFloat);
  for (int64_t first = 0; first < parameter.numel(); first += kStatePieceElements) {
    const at::Tensor piece =
        source.at(first, std::min(kStatePieceElements, parameter.numel() - first));
    check(weights.engine().write_masters(
        weights.id_without_values(),
        {piece.const_data_ptr<float>(), static_cast<size_t>(piece.numel())},
        parameter.storage_offset() + first));
  }
  weights.note_masters(ManagedStorage::next_moment());
}

}  // namespace spillway::libtorch
