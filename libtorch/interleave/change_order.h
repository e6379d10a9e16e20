// Keeps the plain loop's order for whatever the micro-batches share and change: gradients, running
// statistics, a total of losses, the calls of a process group. Not thread-safe.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <c10/util/intrusive_ptr.h>

namespace spillway::libtorch {

// Usually the address of a storage, or that of a parameter for its gradient.
using SharedKey = uint64_t;

// While this is kept, nothing else gets an object's address. A key that is no address has an empty
// one.
class AddressPin {
 public:
  AddressPin() = default;
  template <typename Object, typename Null>
  explicit AddressPin(c10::weak_intrusive_ptr<Object, Null> object) : object_(std::move(object)) {}

  bool has_expired() const { return object_._unsafe_get_target() != nullptr && object_.expired(); }

 private:
  c10::weak_intrusive_ptr<c10::intrusive_ptr_target> object_{
      c10::intrusive_ptr<c10::intrusive_ptr_target>()};
};

// What one micro-batch has done to things that it has not made itself.
struct Accesses {
  struct Entry {
    AddressPin pin;
    // A gradient has an entry from the first use of its parameter on, and is counted as it arrives.
    bool is_gradient = false;
    bool wrote = false;
    // The accesses have to be in one turn even though nobody changes it.
    bool is_bound = false;
    uint32_t count = 0;
    // The points that the micro-batch had passed at the first access and at the last.
    size_t first_point = 0;
    size_t last_point = 0;
  };

  const Entry* find(SharedKey key) const {
    const auto found = entries.find(key);
    return found == entries.end() ? nullptr : &found->second;
  }

  absl::flat_hash_map<SharedKey, Entry> entries;
  // How often it has gone from using parameters to a backward pass.
  int rounds = 0;
};

// A micro-batch may touch a thing that changes once all earlier ones are done with it. Nobody says
// when that is, so it is learnt from how often micro-batches that have ended touched it. Where
// nothing is known, the later one waits for the end of the earlier.
class ChangeOrder {
 public:
  void note_change(SharedKey key) { changed_.insert(key); }
  bool has_changed(SharedKey key) const { return changed_.contains(key); }
  bool may_change(SharedKey key) const { return has_changed(key) || expected_.contains(key); }

  bool is_done(const Accesses& running, SharedKey key, bool is_gradient) const;
  // Whether it has used that parameter, and has yet to give it a gradient.
  static bool owes_gradient(const Accesses& running, SharedKey key);

  void learn(const Accesses& ended);
  // The order was not kept for that one, so it is never taken to have stopped changing. False if
  // that has happened before.
  bool note_surprise(SharedKey key) { return surprises_.insert(key).second; }
  // From now on, whoever touches that one waits for the end of the earlier micro-batches.
  void wait_for_ends(SharedKey key, const AddressPin& pin);
  // Takes over what an earlier call has learnt.
  void recall(ChangeOrder earlier);
  // After a call in which no micro-batch failed, what that call has not seen is forgotten.
  void end_call(bool is_complete);

 private:
  struct Expected {
    AddressPin pin;
    uint32_t count = 0;
    uint32_t count_in_call = 0;
    bool is_gradient = false;
    bool is_new = true;  // in this call
  };

  absl::flat_hash_set<SharedKey> changed_;  // in this call
  absl::flat_hash_set<SharedKey> surprises_;
  absl::flat_hash_map<SharedKey, Expected> expected_;
  // What is made anew for each call is never known, but is likely touched as often as the last.
  uint32_t count_of_new_ = 0;
  int rounds_ = 1;
  int rounds_in_call_ = 0;
};

}  // namespace spillway::libtorch
