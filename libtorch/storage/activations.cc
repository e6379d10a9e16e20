#include "libtorch/storage/activations.h"

#include <c10/core/StreamGuard.h>

#include "core/sizes.h"
#include "core/telemetry/usage_by_name.h"
#include "libtorch/platform/accelerator.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/managed_storage.h"
#include "libtorch/storage/micro_batch.h"

namespace spillway::libtorch {
namespace {

constexpr size_t kMinBytes = Bytes::kib(1).count();
// Under a limit, this share of it stays with LibTorch. A run with few activations copies none.
constexpr uint64_t kAllowanceShare = 8;
constexpr size_t kMaxPrefetches = 64;

// "encoder.3" for "encoder.3.weight".
std::string layer_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Whether its sizes, strides and storage say everything about it.
bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.is_neg() && !tensor.is_conj() &&
         !tensor._is_zerotensor() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         is_supported(tensor.device());
}

}  // namespace

Activation::Activation(std::shared_ptr<Runtime> runtime, c10::Storage storage, Key key)
    : runtime_(std::move(runtime)),
      key_(std::move(key)),
      bytes_(storage.nbytes()),
      stream_(stream_of(storage.device())),
      name_("activations at " + layer_of(Runtime::last_used_tensor())),
      storage_(std::move(storage)) {}

Activation::~Activation() {
  runtime_->activations.forget(key_);
  for (const Range& piece : pieces_) runtime_->engine.remove(piece.tensor);
}

// On a device it goes in pieces that the device's budget can hold, and on down in the background.
std::vector<Range> Activation::spill() {
  const UnwindableLock lock(mutex_);
  Engine& engine = runtime_->engine;
  const c10::Device device = stream_.device();
  check(use_device(runtime_, device));
  auto* const data = static_cast<std::byte*>(const_cast<void*>(storage_.data()));
  const uint64_t piece_bytes = device.is_cpu() ? bytes_ : runtime_->device_tiles.tile_bytes;
  for (uint64_t at = 0; at < bytes_; at += piece_bytes) {
    const uint64_t bytes = std::min(piece_bytes, bytes_ - at);
    const TensorId id = check(engine.add({name_, DType::kByte, bytes, Role::kActivation}));
    pieces_.push_back({.tensor = id, .elements = bytes});
    if (device.is_cpu()) {
      check(engine.write(id, {data, bytes}));
    } else {
      const c10::StreamGuard on_its_stream(stream_);
      copy_within(device, engine, id, Access::kOverwrite, data + at);
    }
  }
  storage_ = {};
  return pieces_;
}

c10::Storage Activation::load() const {
  const c10::Device device = stream_.device();
  const c10::DeviceGuard guard(device);
  c10::Storage storage(c10::Storage::use_byte_size_t{}, static_cast<int64_t>(bytes_),
                       c10::GetAllocator(device.type()));
  auto* data = static_cast<std::byte*>(storage.mutable_data());
  for (const Range& piece : pieces_) {
    if (device.is_cpu()) {
      check(runtime_->engine.read(piece.tensor, {data, piece.elements}));
    } else {
      copy_within(device, runtime_->engine, piece.tensor, Access::kRead, data);
    }
    data += piece.elements;
  }
  return storage;
}

c10::Storage Activation::fetch(bool last) {
  Activations& all = runtime_->activations;
  const UnwindableLock lock(mutex_);
  c10::Storage storage = storage_;
  if (!storage) {
    storage = c10::Storage(loaded_.lock());
    all.keep(0, {});
    if (!storage) storage = load();
    loaded_ = storage.getWeakStorageImpl();
    if (!last) all.keep(key_.second, storage);
  }
  all.prefetch_before(*this);
  return storage;
}

std::optional<uint64_t> Activations::allowance(Tier tier) const {
  const std::optional<uint64_t> set = allowance_by_settings(tier);
  const MicroBatch* const batch = MicroBatch::current();
  return set || batch == nullptr || runtime_.config.spill_activations == false
             ? set
             : batch->activation_allowance(runtime_);
}

bool Activations::holds(const c10::StorageImpl* storage) const {
  const UnwindableLock lock(mutex_);
  return serials_.contains(storage);
}

std::optional<uint64_t> Activations::allowance_by_settings(Tier tier) const {
  const Config& config = runtime_.config;
  if (config.spill_activations)
    return *config.spill_activations ? std::optional<uint64_t>(0) : std::nullopt;
  const std::optional<Bytes> limit = tier == Tier::kHost ? config.host_limit : config.device_limit;
  return limit ? std::optional(limit->count() / kAllowanceShare) : std::nullopt;
}

std::shared_ptr<Activation> Activations::save(const at::Tensor& tensor) {
  if (!is_plain(tensor) || tensor.storage().nbytes() < kMinBytes) return nullptr;
  const Tier tier = tier_of(tensor.device());
  const c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  // A result of tiles is in the store already, and only has to be read ahead.
  const ManagedStorage* const managed = ManagedStorage::of(storage);
  if (managed != nullptr ? managed->role() != Role::kActivation || managed->is_cast() ||
                               managed->runtime().get() != &runtime_
                         : !allowance(tier) || storage->data_ptr().get_context() == nullptr) {
    return nullptr;
  }
  const c10::DeviceIndex own_index = runtime_.device_index;
  // A graph that is being captured keeps the addresses of what it saves.
  if (tier == Tier::kDevice &&
      ((own_index >= 0 && own_index != tensor.device().index()) || is_capturing())) {
    return nullptr;
  }

  std::shared_ptr<Activation> activation;
  const UnwindableLock lock(mutex_);
  if (const auto known = serials_.find(storage); known != serials_.end()) {
    activation = outside_.at(known->second).owner.lock();
    if (activation) return activation;
    leave_outside(known->second);
  }
  const uint64_t serial = ++last_serial_;
  MicroBatch* const batch = MicroBatch::current();
  const Activation::Key key(batch != nullptr ? batch->index() : 0, serial);
  activation = std::make_shared<Activation>(runtime_.shared_from_this(), tensor.storage(), key);
  if (batch != nullptr) {
    const uint64_t bytes = activation->bytes_;
    const uint64_t chunk_bytes = runtime_.chunk_bytes;
    batch->note_saved(bytes > chunk_bytes / 2 ? round_up(bytes, chunk_bytes) : bytes);
  }
  if (managed != nullptr) {
    stored_.emplace(key, Stored{{{managed->id()}}, activation->bytes_, tier});
  } else {
    outside_.emplace(serial, Outside{activation.get(), activation, storage});
    serials_.emplace(storage, serial);
    outside_bytes_[tier] += activation->bytes_;
  }
  return activation;
}

void Activations::drain() {
  for (uint64_t after = 0;;) {
    std::shared_ptr<Activation> due;
    {
      const UnwindableLock lock(mutex_);
      const auto crowded = [&](Tier tier) ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return outside_bytes_[tier] > allowance(tier).value_or(0);
      };
      if (!crowded(Tier::kHost) && !crowded(Tier::kDevice)) return;
      for (auto at = outside_.upper_bound(after); at != outside_.end() && !due; ++at) {
        const auto& [activation, owner, storage] = at->second;
        if (c10::raw::intrusive_ptr::use_count(const_cast<c10::StorageImpl*>(storage)) == 1 &&
            crowded(tier_of(activation->stream_.device()))) {
          due = owner.lock();
        }
      }
      if (!due) return;
      leave_outside(after = due->key_.second);
    }
    Stored entry{due->spill(), due->bytes_, tier_of(due->stream_.device())};
    const UnwindableLock lock(mutex_);
    stored_.emplace(due->key_, std::move(entry));
  }
}

void Activations::leave_outside(uint64_t serial) {
  const auto node = outside_.extract(serial);
  if (!node) return;
  const Activation& activation = *node.mapped().activation;
  serials_.erase(node.mapped().storage);
  outside_bytes_[tier_of(activation.stream_.device())] -= activation.bytes_;
}

void Activations::forget(Activation::Key key) {
  const UnwindableLock lock(mutex_);
  leave_outside(key.second);
  stored_.erase(key);
  if (kept_.first == key.second) kept_ = {};
}

void Activations::keep(uint64_t serial, c10::Storage loaded) {
  const UnwindableLock lock(mutex_);
  kept_ = {serial, std::move(loaded)};
}

// Backward needs them in about the reverse of the order in which they were saved. Micro-batches
// that take turns each need a turn's worth of their own, and then the next one has its turn.
std::vector<const Activations::Stored*> Activations::needed_after(const Activation& fetched,
                                                                  uint64_t depth_bytes) {
  const MicroBatch* const batch = MicroBatch::current();
  const size_t own = fetched.key_.first;
  const bool begins_turn = fetching_.first != own;
  if (begins_turn) fetching_ = {own, 0};
  fetching_.second += fetched.bytes_;

  std::vector<const Stored*> needed;
  const auto take_before = [&](Activation::Key end, uint64_t bytes) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const auto first = stored_.lower_bound({end.first, 0});
    for (auto at = stored_.lower_bound(end);
         at != first && std::min(bytes, depth_bytes) > 0 && needed.size() < kMaxPrefetches;) {
      const Stored& each = *needed.emplace_back(&(--at)->second);
      bytes = minus_or_zero(bytes, each.bytes);
      depth_bytes = minus_or_zero(depth_bytes, each.bytes);
    }
  };
  if (batch == nullptr) {
    take_before(fetched.key_, depth_bytes);
    return needed;
  }
  const uint64_t turn_bytes = batch->turn_bytes();
  take_before(fetched.key_, std::max<uint64_t>(1, minus_or_zero(turn_bytes, fetching_.second)));
  if (!begins_turn || turn_bytes == UINT64_MAX) return needed;
  for (const auto& [begin, end] : {std::pair(own + 1, SIZE_MAX), std::pair(size_t{0}, own)}) {
    for (auto at = stored_.lower_bound({begin, 0}); at != stored_.end() && at->first.first < end;
         at = stored_.lower_bound({at->first.first + 1, 0})) {
      take_before({at->first.first, UINT64_MAX}, turn_bytes);
    }
  }
  return needed;
}

void Activations::prefetch_before(const Activation& fetched) {
  uint64_t left = runtime_.engine.prefetch_depth().count();
  std::vector<std::pair<Range, Tier>> ahead;
  {
    const UnwindableLock lock(mutex_);
    for (const Stored* const stored : needed_after(fetched, left)) {
      uint64_t left_of_own = left;
      for (Range piece : stored->pieces) {
        if (piece.elements != Range::kToEnd)
          left_of_own -= piece.elements = std::min(piece.elements, left_of_own);
        if (piece.elements > 0) ahead.emplace_back(piece, stored->tier);
      }
      left = minus_or_zero(left, stored->bytes);
    }
  }
  for (const auto& [range, tier] : ahead) runtime_.engine.prefetch(range, tier);
}

std::vector<Holder> Activations::largest_outside() const {
  UsageByName usage;
  const UnwindableLock lock(mutex_);
  for (const auto& [serial, outside] : outside_) {
    usage.add(outside.activation->name_, Role::kActivation, outside.activation->bytes_);
  }
  return usage.largest();
}

}  // namespace spillway::libtorch
