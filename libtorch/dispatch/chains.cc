#include "libtorch/dispatch/chains.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <bit>
#include <deque>

#include "core/sizes.h"
#include "libtorch/autograd/dequantized.h"
#include "libtorch/autograd/journal.h"
#include "libtorch/storage/adoption.h"
#include "libtorch/tiling/tiled_operands.h"

namespace spillway::libtorch {
namespace {

// A loop over parameters has a few chains that have not met yet. Older ones are finished, and run
// while what the loop has just fetched for them is still there.
constexpr size_t kOpenChains = 4;
// The size of a tile leaves room for this many at once.
constexpr size_t kUsualWindows = 4;

c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

bool is_number(const at::Tensor& tensor) {
  return tensor.dim() == 0 && is_dense(tensor) && !is_tagged(tensor) && !tensor.is_complex();
}

at::Tensor result_without_memory(const Layout& layout, c10::ScalarType type, c10::Device device) {
  const c10::Storage storage(c10::Storage::use_byte_size_t{},
                             layout.span() * c10::elementSize(type), at::DataPtr(nullptr, device),
                             c10::GetAllocator(device.type()), /*resizable=*/true);
  forbid_raw_access(*storage.unsafeGetStorageImpl(), true);
  at::Tensor result = tensor_on(storage, type, layout);
  tag(result);
  if (Journal* const journal = Journal::current()) journal->note_made(result);
  return result;
}

void give_memory(const at::Tensor& result, const at::Tensor& computed) {
  const at::Tensor values =
      computed.strides() == result.strides() ? computed : at::empty_like(result).copy_(computed);
  forbid_raw_access(*storage_of(result), false);
  storage_of(result)->set_data_ptr_noswap(std::move(storage_of(values)->mutable_data_ptr()));
}

}  // namespace

bool Chains::can_join(const at::Tensor& tensor, const at::Tensor& lead) const {
  if (!is_tagged(tensor) || !is_dense(tensor) || !tensor.is_floating_point() || tensor.is_neg() ||
      tensor.dim() == 0 || !covers_storage(tensor) || tensor.device() != lead.device() ||
      tensor.sizes() != lead.sizes() || tensor.strides() != lead.strides()) {
    return false;
  }
  if (const auto found = by_storage_.find(storage_of(tensor)); found != by_storage_.end()) {
    const Chain& chain = *found->second;
    const auto member =
        std::ranges::find(chain.members, storage_of(tensor),
                          [](const Member& each) { return storage_of(each.alias); });
    return member->alias.dtype() == tensor.dtype() && member->alias.sizes() == tensor.sizes() &&
           member->alias.strides() == tensor.strides() && chain.stream == stream_of(lead.device());
  }
  const ManagedStorage* const storage = stored(tensor);
  return storage != nullptr && !storage->shared() && !storage->is_cast() && !storage->is_leased();
}

Results Chains::put_off(const Invocation& call) {
  const auto is_complex = [](const c10::IValue& value) {
    return value.isComplexDouble() ||
           (value.isList() &&
            std::ranges::any_of(value.toListRef(), &c10::IValue::isComplexDouble));
  };
  if (!Pattern::suits(call) || std::ranges::any_of(call.arguments, is_complex)) return std::nullopt;
  std::vector<at::Tensor> operands, whole;
  const Pattern pattern(call, operands);
  std::ranges::remove_copy_if(operands, std::back_inserter(whole), is_number);
  const bool in_place = call.op.schema().is_mutable();
  if (whole.empty()) return std::nullopt;
  at::Tensor result = has_out(call.op.schema()) ? operands.back() : operands[0];
  if ((in_place && is_number(result)) ||
      !std::ranges::all_of(whole, [&](const at::Tensor& each) { return can_join(each, whole[0]); }))
    return std::nullopt;

  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  if (in_place) {
    if (Journal* const journal = Journal::current()) journal->before_write(result);
    Dequantized::forget(result);
    note_written(result);
  } else {
    c10::ScalarType type = whole[0].scalar_type();
    for (const at::Tensor& each : whole) type = c10::promoteTypes(type, each.scalar_type());
    result = result_without_memory(whole[0], type, whole[0].device());
  }
  const auto chain = join(whole);
  Link link{pattern};
  for (size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& operand = operands[i];
    // A number such as the count of steps may have changed by then.
    const bool is_constant = operand.unsafeGetTensorImpl()->is_wrapped_number();
    link.operands.push_back(is_constant          ? operand
                            : is_number(operand) ? operand.clone()
                                                 : alias_in(chain, operand, pattern.writes(i)));
  }
  if (!in_place) link.result = alias_in(chain, result, /*is_written=*/true);
  chain->links.push_back(std::move(link));
  if (std::ranges::any_of(call.arguments, &c10::IValue::isTensorList) &&
      !std::exchange(chain->has_lists, true)) {
    --without_lists_;
  }
  run_stale();
  return pattern.results_of(result);
}

Chains::Place Chains::join(std::span<const at::Tensor> tensors) {
  auto joined = chains_.end();
  for (const at::Tensor& tensor : tensors) {
    const auto found = by_storage_.find(storage_of(tensor));
    if (found == by_storage_.end() || found->second == joined) continue;
    const Place other = found->second;
    if (joined == chains_.end()) {
      joined = other;
      continue;
    }
    if (!joined->has_lists || !other->has_lists) --without_lists_;
    joined->has_lists |= other->has_lists;
    joined->links.splice(joined->links.end(), other->links);
    for (Member& member : other->members) {
      by_storage_[storage_of(member.alias)] = joined;
      joined->members.push_back(std::move(member));
    }
    chains_.erase(other);
  }
  if (joined != chains_.end()) return joined;
  ++without_lists_;
  return chains_.insert(chains_.end(), {stream_of(tensors[0].device())});
}

at::Tensor Chains::alias_in(Place chain, const at::Tensor& tensor, bool is_written) {
  const auto alias = [&] { return tensor_on(tensor.storage(), tensor.scalar_type(), tensor); };
  if (by_storage_.try_emplace(storage_of(tensor), chain).second)
    chain->members.push_back({alias()});
  Member& member = *std::ranges::find(chain->members, storage_of(tensor),
                                      [](const Member& each) { return storage_of(each.alias); });
  member.is_written |= is_written;
  ++member.aliases;
  return alias();
}

void Chains::run_stale() {
  if (without_lists_ > kOpenChains) run(std::ranges::find(chains_, false, &Chain::has_lists));
}

void Chains::run_before(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!is_tagged(tensor) || !tensor.has_storage()) continue;
    if (const auto found = by_storage_.find(storage_of(tensor)); found != by_storage_.end())
      run(found->second);
  }
}

void Chains::run_all(absl::FunctionRef<void()> after_each) {
  std::exception_ptr first;
  while (!chains_.empty()) {
    try {
      run(chains_.begin());
      after_each();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

void Chains::run(Place place) {
  Chain chain = std::move(*place);
  chains_.erase(place);
  if (!chain.has_lists) --without_lists_;
  for (const Member& member : chain.members) by_storage_.erase(storage_of(member.alias));

  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::autocast_dispatch_keyset.add(kKey));
  const c10::NoGradGuard no_grad;
  const c10::Stream current = stream_of(chain.stream.device());
  const c10::OptionalStreamGuard on_its_stream(
      current == chain.stream ? std::nullopt : std::optional(chain.stream));
  try {
    if (!try_whole(chain)) run_in_tiles(chain);
  } catch (...) {
    for (const Link& link : chain.links) {
      if (!link.result.defined() || stored(link.result) != nullptr) continue;
      storage_of(link.result)
          ->release_data_and_set_meta_custom_data_ptr_error_msg_(
              "spillway: this tensor has no values, because the optimizer's step that made it "
              "failed. "
              "Resume from a checkpoint");
    }
    throw;
  }
  // Whatever the optimizer did to order the two streams, it did before this work was there.
  if (current == chain.stream) return;
  c10::Event done(current.device_type());
  done.record(chain.stream);
  done.block(current);
}

// The tensors of one chain may be more than the engine reads ahead by itself.
void Chains::prefetch_next() const {
  if (chains_.empty()) return;
  for (const Member& member : chains_.front().members) {
    const ManagedStorage* const storage = stored(member.alias);
    if (storage != nullptr && !storage->tiled()) storage->engine().prefetch(storage->id());
  }
}

bool Chains::try_whole(Chain& chain) {
  StorageLease lease;
  for (const auto& [alias, is_written, aliases] : chain.members) {
    if (tiled(alias) != nullptr) return false;
    lease.want(alias, is_written ? Access::kWrite : Access::kRead);
  }
  try {
    lease.acquire();
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  prefetch_next();
  // Each result is freed with the last link that has it.
  chain.members.clear();
  for (; !chain.links.empty(); chain.links.pop_front()) {
    const Link& link = chain.links.front();
    const at::Tensor computed = link.pattern(link.operands);
    if (!link.result.defined()) continue;
    give_memory(link.result, computed);
    note_made_(link.result);
  }
  return true;
}

void Chains::run_in_tiles(Chain& chain) {
  const ManagedStorage& like = *stored(chain.members[0].alias);
  const Layout flat(chain.members[0].alias.numel(), 1);
  std::vector<at::Tensor> in_store;
  std::vector<Access> accesses;
  size_t widest = 1;
  for (const auto& [alias, is_written, aliases] : chain.members) {
    widest = std::max<size_t>(widest, alias.element_size());
    if (stored(alias) == nullptr) {
      // A result that only the chain has never exists whole.
      if (alias.storage().use_count() == aliases) continue;
      forbid_raw_access(*storage_of(alias), false);
      ManagedStorage::enrol(like.runtime(), *storage_of(alias), alias.scalar_type(),
                            like.name_of_result(), {Role::kOptimizerState})
          .become_absent();
    }
    in_store.push_back(view_of(alias, flat));
    accesses.push_back(is_written ? Access::kWrite : Access::kRead);
  }
  const uint64_t tile_bytes =
      like.tiles().tile_bytes / std::bit_ceil(divide_up(in_store.size(), kUsualWindows));
  each_tile(split(flat.sizes, flat, tile_bytes, widest), in_store, [&](const Tile& tile) {
    std::deque<Window> windows;
    absl::flat_hash_map<const c10::StorageImpl*, at::Tensor> shown;
    for (size_t i = 0; i < in_store.size(); ++i)
      shown[storage_of(in_store[i])] = *windows.emplace_back(tile.of(in_store[i]), accesses[i]);
    for (const Link& link : chain.links) {
      std::vector<at::Tensor> operands = link.operands;
      for (at::Tensor& each : operands) {
        if (each.dim() > 0) each = shown.at(storage_of(each));
      }
      const at::Tensor computed = link.pattern(operands);
      if (!link.result.defined()) continue;
      const auto [kept, is_new] = shown.try_emplace(storage_of(link.result), computed);
      if (!is_new) kept->second.copy_(computed);
    }
    for (Window& window : windows) window.commit();
  });
}

}  // namespace spillway::libtorch
