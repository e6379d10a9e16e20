// Moves tensors that are saved for backward into the store, and brings them back.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include "core/mutex.h"
#include "spillway/store.h"

namespace spillway::libtorch {

struct Runtime;

// One storage that backward will need. Safe from several threads.
class Activation {
 public:
  // The micro-batch that saved it, or zero, and its place in the order of saving.
  using Key = std::pair<size_t, uint64_t>;

  Activation(std::shared_ptr<Runtime> runtime, c10::Storage storage, Key key);
  ~Activation();
  Activation(const Activation&) = delete;
  Activation& operator=(const Activation&) = delete;

  // The storage, or an ordinary one with the same bytes. `last` says that nobody will ask again.
  c10::Storage fetch(bool last);

 private:
  friend class Activations;
  std::vector<Range> spill();
  c10::Storage load() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Runtime> runtime_;
  const Key key_;
  const size_t bytes_;
  const c10::Stream stream_;  // that made it
  const std::string name_;

  Mutex mutex_{LockLevel::kActivation};
  c10::Storage storage_ ABSL_GUARDED_BY(mutex_);  // null once it has spilled
  std::vector<Range> pieces_ ABSL_GUARDED_BY(mutex_);
  c10::weak_intrusive_ptr<c10::StorageImpl> loaded_ ABSL_GUARDED_BY(mutex_){
      c10::intrusive_ptr<c10::StorageImpl>()};
};

// A storage enters the store once nothing else refers to it. So no byte is held twice, and an input
// or a mask that the trainer keeps is never copied. Safe from several threads.
class Activations {
 public:
  explicit Activations(Runtime& runtime) : runtime_(runtime) {}

  bool may_spill(Tier tier) const { return allowance(tier).has_value(); }
  bool may_spill() const { return may_spill(Tier::kHost) || may_spill(Tier::kDevice); }
  // How much may stay with LibTorch. Nothing if all may, unless micro-batches take turns.
  std::optional<uint64_t> allowance_by_settings(Tier tier) const;
  // Whether that storage has been saved, and has not spilled.
  bool holds(const c10::StorageImpl* storage) const;
  // Null for a tensor that stays as it is. A storage that is saved twice has one Activation.
  std::shared_ptr<Activation> save(const at::Tensor& tensor);
  // Spills what is due.
  void drain();
  std::vector<Holder> largest_outside() const;

 private:
  friend class Activation;

  struct Outside {
    Activation* activation;
    std::weak_ptr<Activation> owner;
    const c10::StorageImpl* storage;
  };
  struct Stored {
    std::vector<Range> pieces;  // of bytes, unless they are whole
    uint64_t bytes;
    Tier tier;
  };

  // How much may stay with LibTorch. Nothing if all may.
  std::optional<uint64_t> allowance(Tier tier) const;
  void leave_outside(uint64_t serial) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void forget(Activation::Key key);
  void prefetch_before(const Activation& fetched);
  std::vector<const Stored*> needed_after(const Activation& fetched, uint64_t depth_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void keep(uint64_t serial, c10::Storage loaded);

  Runtime& runtime_;
  mutable Mutex mutex_{LockLevel::kActivationList};
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::btree_map<uint64_t, Outside> outside_ ABSL_GUARDED_BY(mutex_);  // in the order of saving
  absl::btree_map<Activation::Key, Stored> stored_ ABSL_GUARDED_BY(mutex_);
  // The micro-batch that fetched last, and how much it has since another did.
  std::pair<size_t, uint64_t> fetching_ ABSL_GUARDED_BY(mutex_){SIZE_MAX, 0};
  absl::flat_hash_map<const c10::StorageImpl*, uint64_t> serials_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Tier, uint64_t> outside_bytes_ ABSL_GUARDED_BY(mutex_);
  // One operation's output is often the next one's input, so the last load stays for a moment.
  std::pair<uint64_t, c10::Storage> kept_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::libtorch
