// The functions of Store and Engine, for tensors that several ranks share.
//
// A shared tensor or state has the id of this rank's share, which is an ordinary one of the core.
// A gradient's id is that of an empty tensor, and its values are their owners'.
#pragma once

#include "engine/access.h"
#include "engine/gatherer.h"
#include "engine/step.h"

namespace spillway::engine {

class Ranks : public std::enable_shared_from_this<Ranks> {
 public:
  // Makes the core, once it is known how many ranks this machine has.
  static absl::StatusOr<std::shared_ptr<Ranks>> join(
      const Config& config, const std::shared_ptr<Collectives>& collectives,
      const tier::Seams& seams = {});
  Ranks(std::shared_ptr<Core> core, const std::shared_ptr<Collectives>& collectives,
        uint64_t lane_bytes);
  ~Ranks();

  const std::shared_ptr<Core>& core() const { return core_; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  bool shares(TensorId id) const;
  bool shares_any(std::span<const Range> ranges) const;
  void report(Stats& stats) const { exchange_.report(stats); }
  void leave();

  // Each rank's result, or the first error among them. `what` follows "waits to".
  absl::StatusOr<std::vector<std::string>> agree(const std::string& what,
                                                 const absl::StatusOr<std::string>& own);
  absl::StatusOr<double> add_up(const std::string& what, const absl::StatusOr<double>& own);

  // In ranks.cc.
  absl::StatusOr<TensorId> add(const TensorSpec& spec);
  absl::StatusOr<StateId> add_state(TensorId weights, uint64_t elements, bool amsgrad);
  absl::StatusOr<TensorId> add_gradient(TensorId weights, uint64_t elements);
  // False if it is no business of the ranks.
  bool remove(TensorId id);
  void remove(StateId id);
  absl::StatusOr<uint64_t> bytes_of(TensorId id) const;

  // In ranks_access.cc.
  absl::StatusOr<std::unique_ptr<Borrowing>> lease(std::span<const Range> ranges,
                                                   std::optional<DeviceStream> stream);
  void prefetch(const Range& range);
  absl::Status read(TensorId id, std::span<std::byte> bytes, uint64_t offset_elements);
  absl::Status write(TensorId id, std::span<const std::byte> bytes, uint64_t offset_elements);
  absl::Status read_masters(TensorId id, Slice::Array which, std::span<float> masters,
                            uint64_t offset_elements);
  absl::Status write_masters(TensorId id, std::span<const float> masters, uint64_t offset_elements);
  absl::Status read_state(StateId id, size_t array, std::span<std::byte> bytes,
                          uint64_t offset_bytes);
  absl::Status write_state(StateId id, const StateSummary& summary,
                           std::span<const std::span<const std::byte>> arrays,
                           std::optional<uint64_t> offset_elements);

  // In ranks_training.cc. Without an offset, the values are the whole gradient.
  absl::Status accumulate(TensorId id, std::span<const std::byte> values,
                          std::optional<uint64_t> offset_elements);
  absl::Status accumulate(TensorId id, std::span<const std::byte> values,
                          std::optional<uint64_t> offset_elements, DeviceStream stream);
  absl::Status end_backward();
  absl::Status reset(TensorId id, bool present);
  absl::Status unscale_grad(std::span<const Parameter> parameters, double loss_scale);
  absl::StatusOr<Clipping> clip_grad_norm(std::span<const Parameter> parameters, double max_norm);
  absl::StatusOr<bool> step(std::span<const ParameterGroup> groups);

 private:
  class SharedBorrowing;
  using Action = absl::FunctionRef<absl::Status()>;

  // This rank's claim on a share, which is retired when the last holder lets go.
  struct Claim {
    Claim(Ranks& owner, SharePtr claimed) : ranks(owner), share(std::move(claimed)) {}
    ~Claim();
    Ranks& ranks;
    SharePtr share;
  };
  // What a rank knows of a gradient by itself.
  struct Mark {
    Version version;
    uint64_t present = 0;
  };
  // What an id stands for.
  struct Handle {
    Handle(std::shared_ptr<Claim> held, std::shared_ptr<Tensor> own)
        : claim(std::move(held)), tensor(std::move(own)) {}
    Share& share() const { return *claim->share; }
    Slice::Array array() const { return tensor->is_gradient() ? Slice::kGradient : Slice::kValues; }
    absl::StatusOr<Segment> range(uint64_t offset_elements, uint64_t elements) const;
    absl::StatusOr<Segment> range_of_bytes(uint64_t offset_elements, size_t bytes) const;

    std::shared_ptr<Claim> claim;
    std::shared_ptr<Tensor> tensor;
    Mark mark;  // guarded by the mutex
  };
  using HandlePtr = std::shared_ptr<Handle>;
  // A copy that leases hold. What they write goes to the owners when the last of them ends.
  struct Open {
    void note_written(Segment part) {
      const Segment old = written.value_or(part);
      written = {std::min(old.begin, part.begin), std::max(old.end, part.end)};
    }

    HandlePtr handle;
    CopyPtr copy;
    int leases = 0;
    std::optional<Segment> written;
    bool must_agree = false;  // see Range::same_on_all_ranks
    bool stale = false;
  };
  using OpenPtr = std::shared_ptr<Open>;
  // A gradient on its way down from the device, to collectives that run between hosts.
  struct HandIn {
    Slice slice;
    CopyPtr copy;
  };
  struct Meeting {
    std::unique_lock<std::mutex> turn;
    Exchange::Meeting met;  // its notes are the ranks' results
  };

  absl::StatusOr<HandlePtr> find(TensorId id) const;
  absl::StatusOr<HandlePtr> find_gradient(TensorId id) const;
  absl::StatusOr<SharePtr> find(StateId id) const;
  absl::StatusOr<HandlePtr> find_whole(TensorId weights, uint64_t elements) const;
  absl::StatusOr<Meeting> meet(const std::string& what, const absl::StatusOr<std::string>& own,
                               const Tensor* subject = nullptr);
  // Keeps the meeting in `kept`.
  absl::StatusOr<double> add_up(const std::string& what, const absl::StatusOr<double>& own,
                                std::optional<Meeting>& kept);
  absl::Status send(const Tensor& subject, const Slice& slice, const std::byte* bytes,
                    std::optional<DeviceStream> stream = {});
  absl::Status send_copy(const Copy& copy, const Slice& slice);

  absl::StatusOr<std::unique_ptr<Borrowing>> borrow(std::span<const Range> ranges,
                                                    std::optional<DeviceStream> stream);
  // Null unless a lease holds all of that range. Either result has to be closed.
  OpenPtr reopen(const HandlePtr& handle, Segment range);
  absl::StatusOr<OpenPtr> open(const HandlePtr& handle, Segment range, Access access, Tier tier);
  absl::Status await(const Open& open);
  void close(const OpenPtr& open);
  // Whether all ranks have written the same into their copies.
  absl::Status check_agreement(const Open& open);
  // Calls `use` with the copy that a lease holds, and where `range` starts in it. Then it closes.
  absl::Status use_and_close(const OpenPtr& open, Segment range,
                             absl::FunctionRef<absl::Status(TensorId, uint64_t)> use);
  absl::Status read_into(const Tensor& subject, const Slice& slice, std::span<std::byte> bytes);
  absl::Status read_gradient(Handle& gradient, Segment range, Action read);
  // Only rank 0 sends its values.
  absl::Status write_with(Handle& handle, Segment range, Action send_values);

  // Starts a version unless the gradient has one, and returns that.
  Version start(Handle& gradient, bool present);
  absl::StatusOr<Slice> begin_sending(Handle& gradient, size_t bytes,
                                      std::optional<uint64_t> offset_elements);
  absl::Status finish_hand_in(std::optional<HandIn> next);
  // Meets, and makes the owners' values of that gradient its own.
  absl::Status settle(Handle& gradient, const std::string& what, bool writes);
  // The same for many. Returns them as parameters of this rank's shares.
  absl::StatusOr<std::vector<Parameter>> settle(std::span<const Parameter> parameters,
                                                const std::string& what);
  absl::StatusOr<Mark> mark_of(const Parameter& parameter) const;

  const std::shared_ptr<Core> core_;
  const int rank_;
  const int ranks_;
  Engine local_;
  Shares shares_;
  Exchange exchange_;
  Gatherer gatherer_;

  std::mutex turn_;  // of meetings
  mutable Mutex mutex_;
  absl::flat_hash_map<TensorId, HandlePtr> handles_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<StateId, std::shared_ptr<Claim>> states_ ABSL_GUARDED_BY(mutex_);
  std::vector<OpenPtr> open_ ABSL_GUARDED_BY(mutex_);
  std::optional<HandIn> hand_in_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
