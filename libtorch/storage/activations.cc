#include "libtorch/storage/activations.h"

#include <c10/core/StreamGuard.h>

#include "core/read_ahead.h"
#include "core/telemetry/usage_by_name.h"
#include "libtorch/platform/accelerator.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/managed_storage.h"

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

Activation::Activation(std::shared_ptr<Runtime> runtime, c10::Storage storage, uint64_t serial)
    : runtime_(std::move(runtime)),
      serial_(serial),
      bytes_(storage.nbytes()),
      stream_(stream_of(storage.device())),
      name_("activations at " + layer_of(Runtime::last_used_tensor())),
      storage_(std::move(storage)) {}

Activation::~Activation() {
  runtime_->activations.forget(serial_);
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
    if (!last) all.keep(serial_, storage);
  }
  all.prefetch_before(serial_);
  return storage;
}

std::optional<uint64_t> Activations::allowance(Tier tier) const {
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
  activation = std::make_shared<Activation>(runtime_.shared_from_this(), tensor.storage(), serial);
  if (managed != nullptr) {
    stored_.emplace(serial, Stored{{{managed->id()}}, activation->bytes_, tier});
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
      leave_outside(after = due->serial_);
    }
    Stored entry{due->spill(), due->bytes_, tier_of(due->stream_.device())};
    const UnwindableLock lock(mutex_);
    stored_.emplace(after, std::move(entry));
  }
}

void Activations::leave_outside(uint64_t serial) {
  const auto node = outside_.extract(serial);
  if (!node) return;
  const Activation& activation = *node.mapped().activation;
  serials_.erase(node.mapped().storage);
  outside_bytes_[tier_of(activation.stream_.device())] -= activation.bytes_;
}

void Activations::forget(uint64_t serial) {
  const UnwindableLock lock(mutex_);
  leave_outside(serial);
  stored_.erase(serial);
  if (kept_.first == serial) kept_ = {};
}

void Activations::keep(uint64_t serial, c10::Storage loaded) {
  const UnwindableLock lock(mutex_);
  kept_ = {serial, std::move(loaded)};
}

// Backward needs them in about the reverse of the order in which they were saved.
void Activations::prefetch_before(uint64_t serial) {
  const uint64_t depth_bytes = runtime_.engine.prefetch_depth().count();
  std::vector<std::pair<Range, Tier>> ahead;
  {
    const UnwindableLock lock(mutex_);
    auto at = stored_.lower_bound(serial);
    const auto first = stored_.begin();
    ReadAhead window;
    window.fill(depth_bytes, [&](size_t count) -> std::optional<uint64_t> {
      if (at == first || count == kMaxPrefetches) return std::nullopt;
      const auto& [pieces, bytes, tier] = (--at)->second;
      uint64_t left = depth_bytes - window.bytes();
      for (Range piece : pieces) {
        if (piece.elements != Range::kToEnd)
          left -= piece.elements = std::min(piece.elements, left);
        if (piece.elements > 0) ahead.emplace_back(piece, tier);
      }
      return bytes;
    });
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
