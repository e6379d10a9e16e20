#include "libtorch/train/options.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {
namespace {

namespace optim = torch::optim;

template <typename Options>
AdamOptions adam_options_of(const Options& options) {
  return {.lr = options.lr(),
          .beta1 = std::get<0>(options.betas()),
          .beta2 = std::get<1>(options.betas()),
          .eps = options.eps(),
          .weight_decay = options.weight_decay(),
          .decoupled_weight_decay = std::is_same_v<Options, optim::AdamWOptions>,
          .amsgrad = options.amsgrad()};
}

RuleOptions options_of(const optim::OptimizerOptions& options) {
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options))
    return adam_options_of(*adamw);
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options))
    return adam_options_of(*adam);
  const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options);
  TORCH_CHECK(sgd != nullptr, "spillway: a parameter group has the options of another optimizer; ",
              "give it AdamWOptions, AdamOptions or SGDOptions");
  return SgdOptions{sgd->lr(), sgd->momentum(), sgd->dampening(), sgd->weight_decay(),
                    sgd->nesterov()};
}

template <typename Options>
std::unique_ptr<optim::OptimizerOptions> make_adam_options(const AdamOptions& given) {
  auto options = std::make_unique<Options>(given.lr);
  options->betas({given.beta1, given.beta2})
      .eps(given.eps)
      .weight_decay(given.weight_decay)
      .amsgrad(given.amsgrad);
  return options;
}

}  // namespace

std::vector<TensorGroup> translate(const std::vector<optim::OptimizerParamGroup>& groups) {
  std::vector<TensorGroup> result;
  result.reserve(groups.size());
  for (const auto& group : groups) {
    const RuleOptions& options =
        result.emplace_back(TensorGroup{group.params(), options_of(group.options())}).options;
    check(validate(options));
    TORCH_CHECK(options.index() == result[0].options.index(),
                "spillway: a parameter group has the options of another optimizer than the first ",
                "group has; make one optimizer for each rule");
  }
  return result;
}

std::unique_ptr<optim::OptimizerOptions> make_options(const RuleOptions& options) {
  if (const auto* adam = std::get_if<AdamOptions>(&options)) {
    return adam->decoupled_weight_decay ? make_adam_options<optim::AdamWOptions>(*adam)
                                        : make_adam_options<optim::AdamOptions>(*adam);
  }
  const auto& given = std::get<SgdOptions>(options);
  auto sgd = std::make_unique<optim::SGDOptions>(given.lr);
  sgd->momentum(given.momentum)
      .dampening(given.dampening)
      .weight_decay(given.weight_decay)
      .nesterov(given.nesterov);
  return sgd;
}

void set_options(optim::OptimizerOptions& target, const optim::OptimizerOptions& values) {
  const auto copy_as = [&]<typename Options>(Options* own) {
    const auto* const given = dynamic_cast<const Options*>(&values);
    if (own != nullptr && given != nullptr) *own = *given;
  };
  copy_as(dynamic_cast<optim::AdamWOptions*>(&target));
  copy_as(dynamic_cast<optim::AdamOptions*>(&target));
  copy_as(dynamic_cast<optim::SGDOptions*>(&target));
}

}  // namespace spillway::libtorch
