// A LibTorch storage whose bytes are a tensor of the engine.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include "core/mutex.h"
#include "libtorch/internals.h"
#include "libtorch/runtime.h"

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
  // Makes a mirrored storage ordinary again, and destroys this object.
  void detach();

  // Tags a tensor on this storage, and remembers it as one that will not be surprised.
  void admit(const at::TensorBase& tensor);
  // Whether anything but the admitted tensors can reach the bytes.
  bool has_strangers() const;
  void take_over();
  // The same without keeping the values, which become zeros.
  void become_absent();
  void copy_to_engine() const;
  void copy_from_engine() const;
  // Visits the engine's bytes in host memory, a chunk at a time, wherever the storage is.
  void each_chunk(Access access,
                  absl::FunctionRef<void(uint64_t offset_bytes, std::span<std::byte>)> visit) const;
  void warn_still_mirrored();

  bool mirrored() const { return mirrored_; }
  Role role() const { return purpose_.role; }
  bool shared() const { return purpose_.shared; }
  // Results that are computed from one have its role too.
  bool is_gradient_of_weights() const { return purpose_.weights != TensorId::kNone; }
  // Whether it is too large to be leased whole as a matter of course.
  bool tiled() const { return !mirrored_ && storage_.nbytes() > tiles().tiled_above_bytes; }
  const TileSizes& tiles() const { return runtime_->tiles(device_); }
  bool is_leased() const;
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  Engine& engine() const { return runtime_->engine; }
  TensorId id() const { return id_; }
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
  void open(void* data);
  void close();

  c10::StorageImpl& storage_;
  const std::shared_ptr<Runtime> runtime_;
  const TensorId id_;
  const DType dtype_;
  const Purpose purpose_;
  const c10::Device device_;
  std::string name_;
  bool mirrored_ = true;
  bool warned_ = false;
  at::DataPtr own_memory_;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  absl::flat_hash_map<const c10::TensorImpl*, WeakTensor> admitted_;

  mutable Mutex mutex_;
  int leases_ ABSL_GUARDED_BY(mutex_) = 0;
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
  absl::InlinedVector<std::pair<c10::Device, Lease>, 1> leases_;  // one for each Offload and tier
};

// The storage, if the tensor's bytes are in the store and nowhere else.
ManagedStorage* stored(const at::TensorBase& tensor);
// The storage, if it is used in tiles.
ManagedStorage* tiled(const at::TensorBase& tensor);

// As `is_alias_of`, which asks for the data pointers.
inline bool share_storage(const at::TensorBase& a, const at::TensorBase& b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

// Whether the tensor's elements are exactly the bytes of its storage, in some order.
bool covers_storage(const at::TensorBase& tensor);

}  // namespace spillway::libtorch
