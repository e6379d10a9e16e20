#include "libtorch/autograd/dequantized.h"

#include <c10/core/GradMode.h>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/building.h"

namespace spillway::libtorch {
namespace {

// An ordinary argument, such as a scale, is kept as a copy if it is no larger than this.
constexpr size_t kMostCopiedBytes = Bytes::kib(64).count();

struct Alive {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::shared_ptr<const Dequantized> recipe;
  // It shows a write by another thread, which cannot reach this one's list.
  c10::VariableVersion version;
  uint32_t first_version = 0;
  std::weak_ptr<c10::Storage> written;  // shared by those who watch it
};
thread_local std::vector<Alive> alive;

auto find_alive(const at::Tensor& tensor) {
  const c10::StorageImpl* const storage =
      tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  return std::ranges::find(alive, storage,
                           [](const Alive& each) { return each.storage._unsafe_get_target(); });
}

const ManagedStorage* frozen_weights(const at::Tensor& tensor) {
  const ManagedStorage* const storage = stored(tensor);
  return storage != nullptr && storage->role() == Role::kParameter && !storage->tiled() ? storage
                                                                                        : nullptr;
}

bool is_quantized(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  const at::Tensor& tensor = argument.toTensor();
  return (tensor.itemsize() == 1 && tensor.scalar_type() != c10::kBool &&
          frozen_weights(tensor) != nullptr) ||
         Dequantized::of(tensor);
}

}  // namespace

std::shared_ptr<const Dequantized> Dequantized::result_of(const c10::OperatorHandle& op,
                                                          c10::ArrayRef<c10::IValue> arguments) {
  if (!c10::GradMode::is_enabled() || Building::current() != nullptr ||
      std::ranges::none_of(arguments, is_quantized)) {
    return nullptr;
  }
  std::shared_ptr<Dequantized> made(new Dequantized(op));
  made->arguments_ = arguments.vec();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isList()) return nullptr;
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    if (tensor.requires_grad() || !is_dense(tensor) || tensor.is_neg() || tensor.is_conj())
      return nullptr;
    std::shared_ptr<const Dequantized> recipe = of(tensor);
    if (const ManagedStorage* const weights = frozen_weights(tensor);
        recipe || weights != nullptr) {
      if (!recipe) std::ignore = weights->id();  // it has its values from now on
      made->operands_.push_back({i, tensor.storage().getWeakStorageImpl(),
                                 recipe ? 0 : weights->writes(), std::move(recipe), tensor,
                                 tensor.scalar_type()});
      made->arguments_[i] = {};
    } else if (tensor.nbytes() > kMostCopiedBytes) {
      return nullptr;
    } else if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      made->arguments_[i] = tensor.clone();
    }
  }
  return made;
}

void Dequantized::note(std::shared_ptr<const Dequantized> recipe, const at::Tensor& result) {
  if (!is_dense(result) || result.is_inference() || ManagedStorage::of(result) != nullptr) return;
  any_alive();
  tag(result);
  const c10::VariableVersion& version = result.unsafeGetTensorImpl()->version_counter();
  alive.push_back({result.storage().getWeakStorageImpl(), std::move(recipe), version,
                   version.current_version()});
}

std::shared_ptr<const Dequantized> Dequantized::of(const at::Tensor& tensor) {
  if (alive.empty() || !is_tagged(tensor)) return nullptr;
  const auto found = find_alive(tensor);
  if (found == alive.end()) return nullptr;
  // The engine writes a managed tensor without any operation.
  if (ManagedStorage::of(tensor) == nullptr && found->recipe->is_current() &&
      found->version.current_version() == found->first_version) {
    return found->recipe;
  }
  alive.erase(found);
  return nullptr;
}

bool Dequantized::is_current() const {
  return std::ranges::all_of(operands_, [](const Operand& operand) {
    if (operand.recipe) return operand.recipe->is_current();
    const auto storage = operand.storage.lock();
    const ManagedStorage* const weights = ManagedStorage::of(storage.get());
    return weights != nullptr && weights->writes() == operand.writes;
  });
}

std::vector<c10::Storage> Dequantized::weights() const {
  std::vector<c10::Storage> all;
  for (const Operand& operand : operands_) {
    if (operand.recipe) {
      std::ranges::move(operand.recipe->weights(), std::back_inserter(all));
    } else {
      all.emplace_back(operand.storage.lock());
    }
  }
  return all;
}

bool Dequantized::any_alive() {
  std::erase_if(alive, [](const Alive& each) { return each.storage.expired(); });
  return !alive.empty();
}

void Dequantized::forget(const at::Tensor& tensor) {
  const auto found = find_alive(tensor);
  if (found == alive.end()) return;
  if (const auto written = found->written.lock()) *written = tensor.storage();
  alive.erase(found);
}

std::shared_ptr<const c10::Storage> Dequantized::watch(const at::Tensor& tensor) {
  std::weak_ptr<c10::Storage>& shared = find_alive(tensor)->written;
  std::shared_ptr<c10::Storage> written = shared.lock();
  if (!written) shared = written = std::make_shared<c10::Storage>();
  return written;
}

c10::Storage Dequantized::compute() const {
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  torch::jit::Stack stack = arguments_;
  for (const auto& [index, storage, writes, recipe, layout, type] : operands_) {
    const at::Tensor operand =
        tensor_on(recipe ? recipe->compute() : c10::Storage(storage.lock()), type, layout);
    stack[index] = operand;
    if (recipe) continue;
    tag(operand);
    const ManagedStorage& own = *ManagedStorage::of(operand);
    TORCH_CHECK(own.writes() == writes, "spillway: ", own.name(),
                " has been written since the forward pass, and backward needs its old values; "
                "change it after backward");
  }
  op_.callBoxed(stack);
  return stack[0].toTensor().storage();
}

}  // namespace spillway::libtorch
