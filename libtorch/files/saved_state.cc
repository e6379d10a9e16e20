#include "libtorch/files/saved_state.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "libtorch/files/named_tensors.h"
#include "libtorch/storage/placement.h"
#include "libtorch/train/other_optimizers.h"

namespace spillway::libtorch {
namespace {

constexpr const char* kStep = "step";
constexpr const char* kOptions = "options";

std::vector<OptionField> options_of_groups(torch::optim::Optimizer& optimizer) {
  std::vector<OptionField> all;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups())
    std::ranges::copy(fields_of(group.options()), std::back_inserter(all));
  return all;
}

std::vector<at::Tensor> parameters_to_save(torch::optim::Optimizer& optimizer) {
  TORCH_CHECK(new_state_for(optimizer) != nullptr, "spillway: a checkpoint does not know the ",
              "state of ", name_of_class(optimizer), "; add its tensors by themselves");
  std::vector<at::Tensor> all;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups())
    all.insert(all.end(), group.params().begin(), group.params().end());
  return all;
}

// The place is SIZE_MAX if the name has none.
std::pair<size_t, std::string> place_and_field(const std::string& name) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, '-');
  size_t place = 0;
  return {absl::SimpleAtoi(parts.first, &place) ? place : SIZE_MAX, parts.second};
}

}  // namespace

std::string SavedState::name_of_rates() const {
  const auto state = new_state_for(optimizer_);
  const torch::optim::OptimizerParamState& kind = *state;
  const std::string whole = c10::demangle(typeid(kind).name());
  std::string name = "lr_of_" + whole.substr(whole.rfind(':') + 1);
  for (const auto& group : optimizer_.param_groups()) name += c10::str("_", group.params().size());
  return name;
}

SavedState::SavedState(torch::optim::Optimizer& optimizer)
    : optimizer_(optimizer), parameters_(parameters_to_save(optimizer)) {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  tensors_.register_buffer(name_of_rates(), at::tensor(rates));
  std::vector<double> options;
  for (const OptionField& option : options_of_groups(optimizer))
    options.push_back(std::visit([](auto* value) -> double { return *value; }, option));
  tensors_.register_buffer(kOptions, at::tensor(options));
  for (size_t place = 0; place < parameters_.size(); ++place) {
    const auto entry = optimizer.state().find(parameters_[place].unsafeGetTensorImpl());
    if (entry == optimizer.state().end()) continue;
    const auto [tensors, step] = fields_of(*entry->second);
    if (step != nullptr)
      tensors_.register_buffer(c10::str(place, "-", kStep), at::scalar_tensor(*step, c10::kLong));
    for (const auto& [field, tensor] : tensors) {
      if (tensor->defined()) tensors_.register_buffer(c10::str(place, "-", field), *tensor);
    }
  }
}

SavedState::SavedState(torch::optim::Optimizer& optimizer, const std::string& part,
                       std::span<const StoredTensor> saved, const SavedOrders& orders)
    : optimizer_(optimizer), parameters_(parameters_to_save(optimizer)) {
  const std::string differs = "spillway: cannot load the checkpoint: part '" + part + "' differs: ";
  const std::string rates = name_of_rates();
  TORCH_CHECK(std::ranges::count(saved, rates, &StoredTensor::name) == 1, differs,
              "it is not of a ", name_of_class(optimizer), " with the same groups of parameters");
  const auto state = new_state_for(optimizer);
  const StateFields fields = fields_of(*state);
  for (const StoredTensor& stored : saved) {
    const auto [place, field] = place_and_field(stored.name);
    const std::optional<Layout> layout = orders.layout_of(stored);
    const std::optional<c10::ScalarType> type = scalar_type_of(stored.dtype);
    const bool is_array = place < parameters_.size() && fields.tensors.contains(field);
    const auto fits = [&] {
      if (stored.name == rates)
        return std::cmp_equal(layout->numel(), optimizer.param_groups().size());
      if (stored.name == kOptions)
        return std::cmp_equal(layout->numel(), options_of_groups(optimizer).size());
      if (is_array) return parameters_[place].sizes() == c10::IntArrayRef(layout->sizes);
      return place < parameters_.size() && field == kStep && fields.step && layout->numel() == 1;
    };
    TORCH_CHECK(layout && type && fits(), differs, stored.name, " does not fit its parameter");
    tensors_.register_buffer(stored.name,
                             make_stand_in(*layout, *type, "state of " + name_of_class(optimizer),
                                           is_array ? parameters_[place] : at::Tensor(),
                                           /*replaces_it=*/false, Role::kOptimizerState));
  }
}

void SavedState::give_back() const {
  optimizer_.state().clear();
  for (const auto& item : tensors_.named_buffers()) {
    const at::Tensor& tensor = item.value();
    const auto [place, field] = place_and_field(item.key());
    if (item.key() == kOptions) {
      for (int64_t i = 0; const OptionField& option : options_of_groups(optimizer_)) {
        std::visit([&]<typename Value>(Value* value) { *value = tensor[i++].item<Value>(); },
                   option);
      }
      continue;
    }
    if (place == SIZE_MAX) {
      for (int64_t i = 0; auto& group : optimizer_.param_groups())
        group.options().set_lr(tensor[i++].item<double>());
      continue;
    }
    auto& entry = optimizer_.state()[parameters_[place].unsafeGetTensorImpl()];
    if (!entry) entry = new_state_for(optimizer_);
    if (field == kStep) {
      *fields_of(*entry).step = tensor.item<int64_t>();
      continue;
    }
    const c10::Device device = parameters_[place].device();
    move_if_managed(tensor, {device});
    *fields_of(*entry).tensors.at(field) = tensor.to(device);
  }
}

}  // namespace spillway::libtorch
