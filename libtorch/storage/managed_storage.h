// A LibTorch storage whose bytes are a tensor of the engine.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include "core/mutex.h"
#include "libtorch/storage/deferred_fill.h"
#include "libtorch/storage/devices.h"

namespace spillway::libtorch {

// What a storage is to the engine.
struct Purpose {
  Role role = Role::kParameter;
  bool shared = false;                 // by all ranks, if there are several
  TensorId weights = TensorId::kNone;  // of a gradient
};

using FileRanges = std::vector<FileRange>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Says, while it lasts, whether ranks may write different values to a tensor that they share. If
// they do, they all get those of rank 0. Outside one they may.
class DifferingWrites {
 public:
  enum Allowed { kAlways, kUntilBackward, kNever };

  explicit DifferingWrites(Allowed allowed) : outer_(std::exchange(current, allowed)) {}
  ~DifferingWrites() { current = outer_; }
  DifferingWrites(const DifferingWrites&) = delete;
  DifferingWrites& operator=(const DifferingWrites&) = delete;

  static bool are_allowed(const Runtime& runtime) {
    return current == kAlways || (current == kUntilBackward && !runtime.has_run_backward);
  }

 private:
  static inline thread_local Allowed current = kAlways;
  const Allowed outer_;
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
  // Takes over an ordinary storage on which every tensor is tagged. It does nothing for one that
  // has lent its memory for good, as to NumPy.
  static void move_in(const std::shared_ptr<Runtime>& runtime, c10::StorageImpl& storage,
                      c10::ScalarType type, const std::string& name, Purpose purpose);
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
  // Does that, unless it has strangers or is in use. Any thread may call it at any time.
  bool try_take_over();
  // An ordinary tensor with the bytes of that one, for code that keeps a pointer. The storage is
  // mirrored for as long as the result or any alias of it lasts.
  at::Tensor lend(const at::Tensor& tensor);
  // Whether it is mirrored only for that.
  bool is_lent() const { return mirrored_ && was_absent_; }
  // Makes it one that the ranks share, with rank 0's values. They all call it together.
  void share();
  // As `take_over`, without keeping the values, which become zeros.
  void become_absent();
  void copy_to_engine() const;
  void copy_from_engine() const;
  // Visits the engine's bytes in host memory, a chunk at a time, wherever the storage is.
  void each_chunk(Access access,
                  absl::FunctionRef<void(uint64_t offset_bytes, std::span<std::byte>)> visit) const;
  void warn_still_mirrored();
  // Whoever changes the engine's bytes calls this first.
  void before_write() const;
  // How often they have.
  uint64_t writes() const { return writes_; }
  // Until `close`, it shows those bytes in place of its own. It must not be leased.
  void open_on(const at::Tensor& bytes);
  void close();
  void set_lowest_tier(Tier tier);

  // In deferred_fill.cc. The fill gives it its values when they are first needed.
  void defer(std::shared_ptr<const DeferredFill> fill) const;
  // For whoever replaces all of its values. Null if it has none.
  std::shared_ptr<const DeferredFill> take_fill() const;

  // In in_place.cc. It gets those values, which stay in their files. False if it cannot.
  bool back_with(FileRanges ranges);
  // Null unless it still has the values that it got that way.
  std::shared_ptr<const FileRanges> origin() const;

  // For a gradient: those elements have been added to.
  void note_added(int64_t first, int64_t count);
  // Whether they are all zeros that nobody has added to or written.
  bool is_untouched(int64_t first, int64_t count) const;

  // In assignment.cc. A tensor is about to leave this storage for that one.
  void hand_over(const at::Tensor& tensor, ManagedStorage& next);
  // Gives the tensors that have come from other storages the masters that they had there.
  // One that is still `coming` will be laid out `as` that tensor.
  void settle_masters(const at::Tensor& coming = {}, const at::Tensor& as = {});

  bool mirrored() const { return mirrored_; }
  Role role() const { return purpose_.role; }
  bool shared() const { return purpose_.shared; }
  bool was_built() const { return was_built_; }
  // As of `next_moment`.
  uint64_t birth() const { return birth_; }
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
  // A cast enters the store, and a fill that was put off is done, when this is asked for.
  TensorId id() const {
    if (is_cast_) store_cast();
    if (has_fill_) fill_now();
    return id_;
  }
  // For a caller that reads none of its values.
  TensorId id_without_values() const { return is_cast_ ? id() : id_; }
  Range range(Access access, uint64_t offset_elements = 0,
              uint64_t elements = Range::kToEnd) const {
    return {id(),     access,         offset_elements,
            elements, /*tile=*/false, !DifferingWrites::are_allowed(*runtime_)};
  }
  // Whether it is a cast that is not in the store.
  bool is_cast() const { return is_cast_; }
  // The weights that it is made from, for as long as it is that.
  const ManagedStorage* source_of_cast() const;
  // Whether a step or a load may have given its 16-bit values masters that differ from them.
  bool has_masters() const { return masters_moment_ > 0; }
  // Moments tell which of two things came later, such as whose masters.
  static uint64_t next_moment();
  uint64_t masters_moment() const { return masters_moment_; }
  // They have been replaced, so those of other storages no longer count.
  void note_masters(uint64_t moment);
  void note_inherited_masters(uint64_t moment) {
    masters_moment_ = std::max<uint64_t>(masters_moment_, moment);
  }
  // The name of a result that was computed from it in tiles.
  std::string name_of_result() const;
  bool is_result() const { return name_ == name_of_result(); }
  c10::Device device() const { return device_; }
  DType dtype() const { return dtype_; }
  uint64_t bytes() const { return storage_.nbytes(); }
  const std::string& name() const { return name_; }
  void rename(std::string name);
  // True the first time that it is managed as part of a whole module.
  bool join_module() { return !std::exchange(is_in_module_, true); }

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
  // False if it is not mirrored. Otherwise it stays so until `release_mirror`.
  bool hold_mirror();
  void release_mirror();
  void become_mirrored();
  void fill_now() const;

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
  Purpose purpose_;
  c10::Device device_;
  std::string name_;
  Tier lowest_tier_ = Tier::kDisk;
  const bool was_built_;
  const uint64_t birth_ = next_moment();
  bool warned_ = false;
  bool is_in_module_ = false;
  mutable std::atomic<uint64_t> writes_ = 0;
  mutable at::DataPtr own_memory_;

  std::recursive_mutex mirror_mutex_;  // taken before `mutex_`
  std::atomic<bool> mirrored_ = true;
  // Since then, every tensor on it has been tagged.
  std::atomic<bool> was_absent_ = false;
  int mirror_holders_ = 0;
  absl::flat_hash_map<const c10::TensorImpl*, WeakTensor> admitted_;

  mutable std::atomic<bool> has_fill_ = false;
  mutable std::shared_ptr<const DeferredFill> fill_;

  // A tensor that was given this storage, and an alias of the one that has its masters.
  struct Heir {
    WeakTensor tensor;
    at::Tensor source;
  };
  using Heirs = absl::flat_hash_map<const c10::TensorImpl*, Heir>;
  std::atomic<uint64_t> masters_moment_ = 0;
  Heirs heirs_ ABSL_GUARDED_BY(mutex_);

  mutable Mutex mutex_{LockLevel::kStorage};
  int leases_ ABSL_GUARDED_BY(mutex_) = 0;
  mutable std::shared_ptr<const FileRanges> origin_ ABSL_GUARDED_BY(mutex_);
  std::pair<int64_t, int64_t> added_ ABSL_GUARDED_BY(mutex_){INT64_MAX, 0};  // from, and up to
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
  bool holds_shared_tensors() const;
  // Nothing unless it holds memory on a GPU.
  std::optional<c10::Device> gpu() const;
  // Call it once, after every `want`.
  void acquire();

 private:
  struct Wanted {
    c10::Storage storage;  // the operation may drop its own reference
    ManagedStorage* managed;
    Access access;
    bool open = false;
  };
  void* scaled(const Wanted& wanted, std::span<std::byte> values, float scale);

  absl::InlinedVector<Wanted, 4> wanted_;
  absl::InlinedVector<Wanted, 1> mirrors_;
  absl::InlinedVector<PlacedLease, 1> leases_;  // one for each Offload and tier
  std::vector<at::Tensor> scaled_;
};

// The storage, if the tensor's bytes are in the store and nowhere else.
ManagedStorage* stored(const at::TensorBase& tensor);
// The storage, if it is used in tiles.
ManagedStorage* tiled(const at::TensorBase& tensor);

// Whether it is of a class with operations of its own, whose bytes are usually in other tensors.
inline bool is_subclass(const at::TensorBase& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

// As `is_alias_of`, which asks for the data pointers.
inline bool share_storage(const at::TensorBase& a, const at::TensorBase& b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

// Whether nothing but this one reference can reach the tensor's memory, which is its own.
bool is_unshared(const at::Tensor& tensor);

// Whether the tensor's elements are exactly the bytes of its storage, in some order.
bool covers_storage(const at::TensorBase& tensor);

}  // namespace spillway::libtorch
