#include "libtorch/storage/managed_storage.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "libtorch/storage/building.h"

namespace spillway::libtorch {
namespace {

// The data pointer's context would say the same, but another thread may be changing that pointer.
struct Registry {
  Mutex mutex{LockLevel::kStorageTable};
  absl::flat_hash_map<const c10::StorageImpl*, ManagedStorage*> managed ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since tensors in static variables may outlive anything.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

ManagedStorage* ManagedStorage::of(const at::TensorBase& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  return of(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

ManagedStorage* ManagedStorage::of(const c10::StorageImpl* storage) {
  Registry& all = registry();
  const UnwindableLock lock(all.mutex);
  const auto found = all.managed.find(storage);
  return found == all.managed.end() ? nullptr : found->second;
}

ManagedStorage::ManagedStorage(c10::StorageImpl& storage, std::shared_ptr<Runtime> runtime,
                               TensorId id, DType dtype, Purpose purpose, std::string name)
    : storage_(storage),
      runtime_(std::move(runtime)),
      id_(id),
      dtype_(dtype),
      purpose_(purpose),
      device_(storage.device()),
      name_(std::move(name)),
      was_built_(Building::current() != nullptr) {}

ManagedStorage& ManagedStorage::attach(std::unique_ptr<ManagedStorage> made) {
  c10::StorageImpl& storage = made->storage_;
  void* const data = storage.mutable_data();
  ManagedStorage* const self = made.release();
  self->own_memory_ = storage.set_data_ptr({data, self, &destroy, self->device_});
  Registry& all = registry();
  const UnwindableLock lock(all.mutex);
  return *(all.managed[&storage] = self);
}

ManagedStorage& ManagedStorage::enrol(const std::shared_ptr<Runtime>& runtime,
                                      c10::StorageImpl& storage, c10::ScalarType type,
                                      const std::string& name, Purpose purpose) {
  purpose.shared &= runtime->engine.ranks() > 1;
  check(use_device(runtime, storage.device()));
  DType dtype = dtype_of(type);
  if (storage.nbytes() % size_of(dtype) != 0) dtype = DType::kByte;
  Engine& engine = runtime->engine;
  const uint64_t elements = storage.nbytes() / size_of(dtype);
  const TensorId id =
      check(purpose.weights == TensorId::kNone
                ? engine.add({name, dtype, elements, purpose.role, purpose.shared})
            : dtype == DType::kFloat32 ? engine.add_fp32_gradient(purpose.weights, elements)
                                       : engine.add_gradient(purpose.weights, elements));
  return attach(std::unique_ptr<ManagedStorage>(
      new ManagedStorage(storage, runtime, id, dtype, purpose, name)));
}

void ManagedStorage::move_in(const std::shared_ptr<Runtime>& runtime, c10::StorageImpl& storage,
                             c10::ScalarType type, const std::string& name, Purpose purpose) {
  if (storage.nbytes() > 0 && storage.resizable() && of(&storage) == nullptr)
    enrol(runtime, storage, type, name, purpose).take_over();
}

at::Tensor ManagedStorage::zeros(const std::shared_ptr<Runtime>& runtime, const Layout& layout,
                                 c10::ScalarType type, c10::Device device, const std::string& name,
                                 Purpose purpose) {
  const c10::Storage storage(c10::Storage::use_byte_size_t{},
                             layout.span() * c10::elementSize(type), at::DataPtr(nullptr, device));
  enrol(runtime, *storage.unsafeGetStorageImpl(), type, name, purpose).become_absent();
  at::Tensor tensor = tensor_on(storage, type, layout);
  tag(tensor);
  return tensor;
}

void ManagedStorage::destroy(void* context) {
  const std::unique_ptr<ManagedStorage> self(static_cast<ManagedStorage*>(context));
  {
    Registry& all = registry();
    const UnwindableLock lock(all.mutex);
    all.managed.erase(&self->storage_);
  }
  self->engine().remove(self->id_);
}

void ManagedStorage::detach() { storage_.set_data_ptr(std::move(own_memory_)); }

// Python's object for a storage stays once it has been asked for, and has no tensor of its own.
size_t ManagedStorage::users() const {
  const size_t wrapped = storage_.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0;
  return c10::raw::intrusive_ptr::use_count(&storage_) - wrapped;
}

bool ManagedStorage::has_one_user() const { return users() == 1; }

void ManagedStorage::move_to(c10::Device device) {
  device_ = device;
  point_at(nullptr);
}

void ManagedStorage::store_own_memory() const {
  ++writes_;
  // An activation is used again soon, and the stream should not wait for it.
  if (role() == Role::kActivation && !device_.is_cpu()) {
    copy_within(device_, engine(), id_, Access::kOverwrite,
                static_cast<std::byte*>(own_memory_.get()));
  } else {
    copy_to_engine();
  }
}

void ManagedStorage::forbid_raw_access_between_leases() {
  storage_.set_resizable(false);
  storage_.release_data_and_set_meta_custom_data_ptr_error_msg_(
      "spillway: this tensor is offloaded, so it has no data pointer. Hold offload.lease(tensor) "
      "while you use raw memory or torch::save, or work on tensor.clone()");
}

void ManagedStorage::each_chunk(
    Access access, absl::FunctionRef<void(uint64_t, std::span<std::byte>)> visit) const {
  const size_t width = size_of(dtype_);
  for (uint64_t at = 0; at < storage_.nbytes(); at += runtime_->chunk_bytes) {
    const uint64_t bytes = std::min(runtime_->chunk_bytes, storage_.nbytes() - at);
    const Range range{id_, access, at / width, bytes / width};
    visit(at, check(engine().lease({&range, 1})).bytes());
  }
}

void ManagedStorage::share() {
  if (shared() || engine().ranks() == 1) return;
  TORCH_CHECK(!is_leased(), "spillway: ", name_, " is leased; end the lease before ranks share it");
  const size_t width = size_of(dtype_);
  TensorId other =
      check(engine().add({name_, dtype_, storage_.nbytes() / width, role(), /*shared=*/true}));
  const auto remove_other = c10::make_scope_exit([&] { engine().remove(other); });
  const bool has_values = writes_ > 0 && !has_fill_ && !mirrored_;
  std::vector<std::byte> piece;
  for (uint64_t at = 0; has_values && at < storage_.nbytes(); at += piece.size()) {
    piece.resize(std::min(runtime_->chunk_bytes, storage_.nbytes() - at));
    check(engine().read(id_, piece, at / width));
    check(engine().write(other, piece, at / width));
  }
  std::swap(id_, other);
  purpose_.shared = true;
  if (!mirrored_) return;
  copy_to_engine();
  copy_from_engine();
}

void ManagedStorage::set_lowest_tier(Tier tier) {
  check(engine().set_lowest_tier(id_without_values(), tier));
  lowest_tier_ = tier;
}

bool ManagedStorage::is_leased() const {
  const UnwindableLock lock(mutex_);
  return leases_ > 0;
}

std::string ManagedStorage::name_of_result() const {
  const std::string prefix = "a result from ";
  return name_.starts_with(prefix) ? name_ : prefix + name_;
}

void ManagedStorage::rename(std::string name) {
  name_ = std::move(name);
  engine().rename(id_, name_);
}

void ManagedStorage::point_at(void* data) {
  storage_._mutable_data_ptr_no_checks().release_context();
  storage_.set_data_ptr_noswap({data, this, &destroy, device_});
  forbid_raw_access(storage_, data == nullptr);
}

// Leases that overlap in time get the same address.
void ManagedStorage::open(void* data) {
  const UnwindableLock lock(mutex_);
  if (leases_++ == 0) point_at(data);
}

// Another thread's lease gets the same address, so the bytes stay until the last has ended.
void ManagedStorage::open_on(const at::Tensor& bytes) {
  const UnwindableLock lock(mutex_);
  if (leases_++ > 0) return;
  const auto drop = [](void* kept) { delete static_cast<at::Tensor*>(kept); };
  own_memory_ = {bytes.mutable_data_ptr(), new at::Tensor(bytes), drop, device_};
  point_at(own_memory_.get());
}

void ManagedStorage::close() {
  const UnwindableLock lock(mutex_);
  if (--leases_ > 0 || mirrored_) return;
  point_at(nullptr);
  own_memory_.clear();
}

StorageLease::~StorageLease() {
  for (const Wanted& wanted : wanted_) {
    if (wanted.open) wanted.managed->close();
  }
  for (const Wanted& mirror : mirrors_) mirror.managed->release_mirror();
}

void StorageLease::want(const at::TensorBase& tensor, Access access) {
  ManagedStorage* const managed = ManagedStorage::of(tensor);
  if (managed == nullptr) return;
  if (managed->hold_mirror()) return mirrors_.push_back({tensor.storage(), managed, access});
  if (access == Access::kOverwrite && !covers_storage(tensor)) access = Access::kWrite;
  const auto same = std::ranges::find(wanted_, managed, &Wanted::managed);
  if (same == wanted_.end()) {
    wanted_.push_back({tensor.storage(), managed, access});
  } else if (same->access != access) {
    same->access = Access::kWrite;
  }
}

bool StorageLease::holds_host_memory() const {
  return std::ranges::any_of(wanted_,
                             [](const Wanted& each) { return each.managed->device().is_cpu(); });
}

bool StorageLease::holds_shared_tensors() const {
  return std::ranges::any_of(wanted_, [](const Wanted& each) { return each.managed->shared(); });
}

std::optional<c10::Device> StorageLease::gpu() const {
  for (const Wanted& each : wanted_) {
    if (!each.managed->device().is_cpu()) return each.managed->device();
  }
  return std::nullopt;
}

// A clipped gradient that is scaled in the store would have to be written to the drive again.
void* StorageLease::scaled(const Wanted& wanted, std::span<std::byte> values, float scale) {
  if (scale == 1) return values.data();
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const at::Tensor stored = bytes_at(values.data(), values.size(), wanted.managed->device());
  return scaled_.emplace_back(stored.view(type_of(wanted.managed->dtype())).mul(scale)).data_ptr();
}

void StorageLease::acquire() {
  for (Wanted& wanted : wanted_) {
    if (wanted.access != Access::kRead) wanted.managed->before_write();
    wanted.open =
        wanted.access == Access::kRead && wanted.managed->is_cast() && wanted.managed->open_cast();
  }
  for (const Wanted& first : wanted_) {
    if (first.open) continue;
    Engine& engine = first.managed->engine();
    const c10::Device device = first.managed->device();
    const auto together = [&](const Wanted& other) {
      return !other.open && &other.managed->engine() == &engine &&
             other.managed->device() == device;
    };
    absl::InlinedVector<Range, 4> ranges;
    for (const Wanted& wanted : wanted_) {
      if (!together(wanted)) continue;
      ranges.push_back(wanted.managed->range(wanted.access));
      ranges.back().unscaled = StepScope::current() != nullptr && !wanted.managed->is_leased();
    }
    const PlacedLease& lease = leases_.emplace_back(device, engine, ranges);
    size_t range = 0;
    for (Wanted& wanted : wanted_) {
      if (!together(wanted)) continue;
      wanted.managed->open(scaled(wanted, lease.bytes(range), lease.scale(range)));
      wanted.open = true;
      ++range;
    }
  }
}

ManagedStorage* stored(const at::TensorBase& tensor) {
  ManagedStorage* const managed = ManagedStorage::of(tensor);
  return managed != nullptr && !managed->mirrored() ? managed : nullptr;
}

ManagedStorage* tiled(const at::TensorBase& tensor) {
  ManagedStorage* const managed = ManagedStorage::of(tensor);
  return managed != nullptr && managed->tiled() ? managed : nullptr;
}

bool is_unshared(const at::Tensor& tensor) {
  using torch::autograd::impl::is_tensor_stealable;
  if (!tensor.has_storage() || !is_tensor_stealable(tensor)) return false;
  // A view keeps its base alive.
  const bool view = tensor.is_view();
  return (!view || is_tensor_stealable(static_cast<const at::Tensor&>(tensor._base()))) &&
         tensor.storage().use_count() == (view ? 2 : 1) && tensor.storage().resizable();
}

bool covers_storage(const at::TensorBase& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

}  // namespace spillway::libtorch
