// A LibTorch storage whose bytes are a tensor of the engine.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include "core/mutex.h"
#include "libtorch/devices.h"

namespace spillway::libtorch {

// What a storage is to the engine.
struct Purpose {
  Role role = Role::kParameter;
  bool shared = false;                 // by all ranks, if there are several
  TensorId weights = TensorId::kNone;  // of a gradient
};

// Storages are tracked, not tensors, because tied and flattened weights share one. The storage's
// data pointer owns this object, so it is valid for as long as someone holds the storage.
//
// A storage starts out *mirrored*: it keeps its own memory, and the engine has a copy only for the
// length of a step. `take_over` frees that memory, after which the storage has a data pointer only
// while it is leased. That is safe once every tensor on it is tagged.
class ManagedStorage {
 public:
  // Null for an ordinary tensor or storage.
  static ManagedStorage* of(const at::TensorBase& tensor);
  static ManagedStorage* of(const c10::StorageImpl* storage);

  // Adds an engine tensor for a storage that is not managed yet, and leaves the storage mirrored.
  static ManagedStorage& enrol(const std::shared_ptr<Runtime>& runtime, c10::StorageImpl& storage,
                               c10::ScalarType type, const std::string& name, Purpose purpose);
  // A managed tensor of zeros that never had memory of its own.
  static at::Tensor zeros(const std::shared_ptr<Runtime>& runtime, const Layout& layout,
                          c10::ScalarType type, c10::Device device, const std::string& name,
                          Purpose purpose);
  // For autocast's copy of a managed weight. It is leased, with the values that it has, until
  // `close`.
  static ManagedStorage& enrol_cast(const at::Tensor& cast, const at::Tensor& source);
  // Makes a mirrored storage ordinary again, and destroys this object.
  void detach();

  // Tags a tensor on this storage, and remembers it as one that will not be surprised.
  void admit(const at::TensorBase& tensor);
  // Whether anything but the admitted tensors can reach the bytes.
  bool has_strangers() const;
  // Whether one tensor has it, and nothing else, not even a lease.
  bool has_one_user() const;
  // For a storage with one user, which has to be given that device at once.
  void move_to(c10::Device device);
  void take_over();
  // The same without keeping the values, which become zeros.
  void become_absent();
  void copy_to_engine() const;
  void copy_from_engine() const;
  // Visits the engine's bytes in host memory, a chunk at a time, wherever the storage is.
  void each_chunk(Access access,
                  absl::FunctionRef<void(uint64_t offset_bytes, std::span<std::byte>)> visit) const;
  void warn_still_mirrored();
  // Whoever changes the engine's bytes calls this first.
  void before_write() const;
  void close();

  bool mirrored() const { return mirrored_; }
  Role role() const { return purpose_.role; }
  bool shared() const { return purpose_.shared; }
  // Results that are computed from one have its role too.
  bool is_gradient_of_weights() const { return purpose_.weights != TensorId::kNone; }
  // Whether it is too large to be leased whole as a matter of course.
  bool tiled() const {
    return !mirrored_ && !is_cast_ && storage_.nbytes() > tiles().tiled_above_bytes;
  }
  const TileSizes& tiles() const { return runtime_->tiles(device_); }
  bool is_leased() const;
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  Engine& engine() const { return runtime_->engine; }
  // A cast enters the store when it is first asked for this.
  TensorId id() const {
    if (is_cast_) store_cast();
    return id_;
  }
  // Whether it is a cast that is not in the store.
  bool is_cast() const { return is_cast_; }
  // Whether a step or a load may have given its 16-bit values masters that differ from them.
  bool has_masters() const { return has_masters_; }
  void note_masters() const { has_masters_ = size_of(dtype_) == sizeof(uint16_t); }
  // The name of a result that was computed from it in tiles.
  std::string name_of_result() const;
  bool is_result_from(const ManagedStorage& source) const {
    return this != &source && name_ == source.name_of_result();
  }
  c10::Device device() const { return device_; }
  DType dtype() const { return dtype_; }
  const std::string& name() const { return name_; }
  void rename(std::string name);

 private:
  friend class StorageLease;
  ManagedStorage(c10::StorageImpl& storage, std::shared_ptr<Runtime> runtime, TensorId id,
                 DType dtype, Purpose purpose, std::string name);
  static ManagedStorage& attach(std::unique_ptr<ManagedStorage> made);
  static void destroy(void* self);
  void point_at(void* data);
  void copy_mirror(Access access) const;
  void store_own_memory() const;
  void forbid_raw_access_between_leases();
  size_t users() const;
  void open(void* data);

  // In casts.cc.
  struct Cast {
    at::Tensor source;
    Layout layout;
    c10::ScalarType type;
  };
  // False if it is no cast, or has entered the store.
  bool open_cast();
  void remake_cast() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void store_cast() const;

  c10::StorageImpl& storage_;
  const std::shared_ptr<Runtime> runtime_;
  mutable TensorId id_;
  const DType dtype_;
  const Purpose purpose_;
  c10::Device device_;
  std::string name_;
  bool mirrored_ = true;
  bool warned_ = false;
  mutable std::atomic<bool> has_masters_ = false;
  mutable at::DataPtr own_memory_;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  absl::flat_hash_map<const c10::TensorImpl*, WeakTensor> admitted_;

  mutable Mutex mutex_;  // a cast's is taken before its source's
  int leases_ ABSL_GUARDED_BY(mutex_) = 0;
  mutable std::optional<Cast> cast_ ABSL_GUARDED_BY(mutex_);
  mutable std::atomic<bool> is_cast_ = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> casts_ ABSL_GUARDED_BY(mutex_);  // of it
};

// Gives the storages of some tensors their data pointers, until it is destroyed. On a device they
// are for the work that goes on the thread's current stream meanwhile.
class StorageLease {
 public:
  StorageLease() = default;
  StorageLease(const StorageLease&) = delete;
  StorageLease& operator=(const StorageLease&) = delete;
  ~StorageLease();

  // Ignores a tensor that needs no lease.
  void want(const at::TensorBase& tensor, Access access);
  bool holds_host_memory() const;
  // Call it once, after every `want`.
  void acquire();

 private:
  struct Wanted {
    c10::Storage storage;  // the operation may drop its own reference
    ManagedStorage* managed;
    Access access;
    bool open = false;
  };

  absl::InlinedVector<Wanted, 4> wanted_;
  absl::InlinedVector<PlacedLease, 1> leases_;  // one for each Offload and tier
};

// The storage, if the tensor's bytes are in the store and nowhere else.
ManagedStorage* stored(const at::TensorBase& tensor);
// The storage, if it is used in tiles.
ManagedStorage* tiled(const at::TensorBase& tensor);

// As `is_alias_of`, which asks for the data pointers.
inline bool share_storage(const at::TensorBase& a, const at::TensorBase& b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

// Whether nothing but this one reference can reach the tensor's memory, which is its own.
bool is_unshared(const at::Tensor& tensor);

// Whether the tensor's elements are exactly the bytes of its storage, in some order.
bool covers_storage(const at::TensorBase& tensor);

}  // namespace spillway::libtorch
