#include "engine/ranks/sharded_tensor.h"

#include <absl/strings/str_cat.h>

#include "core/checksum.h"
#include "core/status.h"
#include "core/wire.h"
#include "engine/ranks/sharded_gradient.h"

namespace spillway::engine {
namespace {

// That rank's part of the bytes, which start at `begin` of an array.
std::vector<std::byte> part_of_rank(const BlockCyclic& layout, int rank, uint64_t begin,
                                    std::span<const std::byte> bytes) {
  std::vector<std::byte> own;
  layout.each_run(begin, begin + bytes.size(), [&](int owner, uint64_t at, uint64_t length) {
    const auto run = bytes.subspan(at - begin, length);
    if (owner == rank) own.insert(own.end(), run.begin(), run.end());
  });
  return own;
}

void count_lease(Tensor& tensor, int change) {
  const MutexLock lock(tensor.mutex);
  tensor.leases.host += change;
}

class ShardedState final : public StateAccess {
 public:
  ShardedState(const ShardedTensor::Home& home, ShardPtr shard)
      : StateAccess(shard->state->state), home_(home), claim_(home.exchange, std::move(shard)) {}

  absl::Status read(size_t array, uint64_t offset_bytes, std::span<std::byte> bytes) override {
    const Slice slice{claim_.shard->serial, Slice::kState + array, offset_bytes,
                      offset_bytes + bytes.size(), layout_of(state->rule->arrays[array]).block};
    return home_.peers.read(claim_.shard->tensor(), slice, bytes.data());
  }

  absl::Status write(const StateSummary& summary, StateArrays arrays,
                     std::optional<uint64_t> offset_elements) override {
    const std::string what =
        absl::StrCat("write the state of ", state->label->get(), " at step ", summary.steps);
    const absl::StatusOr<Segment> range = range_of_arrays(*state, summary, arrays, offset_elements);
    SPILLWAY_RETURN_IF_ERROR(home_.peers.agree(what, range.status()));
    std::vector<std::vector<std::byte>> own(arrays.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      const optim::StateArray& array = state->rule->in_format(summary.format).arrays[i];
      own[i] = part_of_rank(layout_of(array), home_.rank, array.bytes_of(range->begin), arrays[i]);
    }
    const std::vector<std::span<const std::byte>> views(own.begin(), own.end());
    return home_.peers.agree(
        what, home_.states.write(*state, summary, views, claim_.shard->own(*range, home_.rank)));
  }

 private:
  BlockCyclic layout_of(const optim::StateArray& array) const {
    return state->sharding->in_bytes(array.group_bytes, array.group_elements);
  }

  const ShardedTensor::Home& home_;
  const ShardClaim claim_;
};

}  // namespace

StateAccessPtr make_sharded_state(const ShardedTensor::Home& home, ShardPtr shard) {
  return std::make_shared<ShardedState>(home, std::move(shard));
}

Version ShardClaim::next_version() {
  const MutexLock lock(mutex_);
  ++last_version_.starts;
  return last_version_;
}

void ShardClaim::note_step() {
  const MutexLock lock(mutex_);
  last_version_ = {last_version_.steps + 1, 0};
}

// One holder of a copy: a range of a lease, or a read or a write that has found the copy there.
class ShardedTensor::Hold final : public LeasePart::Remote {
 public:
  Hold(std::shared_ptr<ShardedTensor> owner, std::shared_ptr<HeldCopy> held, Segment range)
      : owner_(std::move(owner)), held_(std::move(held)), range_(range) {}
  ~Hold() override { owner_->release(held_); }

  GatheredCopy& copy() const { return *held_->copy; }

  absl::Status await(Tier tier) override {
    SPILLWAY_RETURN_IF_ERROR(copy().await(tier));
    if (is_use) owner_->home_.gatherer.record_use(*owner_, held_->copy, tier);
    return absl::OkStatus();
  }

  void note_granted() override {
    if (!writes) return;
    const MutexLock lock(owner_->mutex_);
    const Segment old = held_->written.value_or(range_);
    held_->written = {std::min(old.begin, range_.begin), std::max(old.end, range_.end)};
    held_->must_agree |= must_agree;
  }

  bool is_use = false;
  bool writes = false;
  bool must_agree = false;

 private:
  const std::shared_ptr<ShardedTensor> owner_;
  const std::shared_ptr<HeldCopy> held_;
  const Segment range_;
};

ShardedTensor::ShardedTensor(const Home& home, std::shared_ptr<ShardClaim> held, TensorPtr own)
    : TensorAccess(std::move(own), held->shard->layout().size),
      claim(std::move(held)),
      home_(home) {}

ShardedTensor::~ShardedTensor() { home_.schedule.forget(tensor->id); }

std::string ShardedTensor::text_of(Segment range) const {
  return absl::StrCat("elements ", range.begin, " to ", range.end, " of ", tensor->name());
}

std::unique_ptr<ShardedTensor::Hold> ShardedTensor::hold_again(Segment range) {
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<HeldCopy>& held : held_) {
    if (held->stale || !held->copy->holds(range)) continue;
    ++held->holders;
    return std::make_unique<Hold>(shared_from_this(), held, range);
  }
  return nullptr;
}

absl::StatusOr<LeasePart> ShardedTensor::open(const Range& asked, Segment range, Tier tier) {
  std::unique_ptr<Hold> hold = hold_again(range);
  if (!hold) {
    const bool overwrites = asked.access == Access::kOverwrite;
    SPILLWAY_ASSIGN_OR_RETURN(CopyPtr copy,
                              overwrites ? home_.gatherer.blank({claim->shard, array(), range})
                                         : fetch_for_lease(range, tier));
    count_lease(*tensor, 1);
    const auto held = std::make_shared<HeldCopy>(HeldCopy{.copy = std::move(copy), .holders = 1});
    hold = std::make_unique<Hold>(shared_from_this(), held, range);
    hold->is_use = !overwrites && !tensor->is_gradient();
    const MutexLock lock(mutex_);
    held_.push_back(held);
  }
  hold->writes = asked.access != Access::kRead;
  hold->must_agree = asked.same_on_all_ranks;
  const GatheredCopy& copy = hold->copy();
  return LeasePart{copy.local->tensor, copy.place_of(range), asked.access, false, std::move(hold)};
}

absl::StatusOr<CopyPtr> ShardedTensor::fetch_for_lease(Segment range, Tier tier) {
  return home_.gatherer.fetch_for_use(claim->shard, range, tier);
}

std::shared_ptr<void> ShardedTensor::gather_ahead(Segment range, Tier tier) {
  return home_.gatherer.fetch_ahead(claim->shard, range, tier);
}

void ShardedTensor::release(const std::shared_ptr<HeldCopy>& held) {
  {
    const MutexLock lock(mutex_);
    if (--held->holders > 0) return;
    std::erase(held_, held);
  }
  count_lease(*tensor, -1);
  if (!held->written) return;
  const Slice slice = shard().slice(*held->written, array());
  absl::Status status = held->must_agree ? check_agreement(*held) : absl::OkStatus();
  if (status.ok())
    status = write_with(*held->written, [&] { return home_.peers.send_copy(*held->copy, slice); });
  home_.peers.fail(status).IgnoreError();
}

// Whether all ranks have written the same into their copies.
absl::Status ShardedTensor::check_agreement(const HeldCopy& held) {
  constexpr uint64_t kPieceElements = 1 << 16;
  const auto [begin, end] = *held.written;
  Checksum sum;
  std::vector<std::byte> piece;
  for (uint64_t at = begin; at < end; at += kPieceElements) {
    const Segment part{at, std::min(at + kPieceElements, end)};
    piece.resize(part.size() * size_of(tensor->dtype));
    SPILLWAY_RETURN_IF_ERROR(held.copy->local->read(held.copy->place_of(part), piece.data()));
    sum.add(piece);
  }
  SPILLWAY_ASSIGN_OR_RETURN(
      const Barrier met,
      home_.peers.barrier("write " + text_of(*held.written), wire::packed(sum.finish())));
  const auto other =
      std::ranges::find_if(met.notes, [&](const auto& each) { return each != met.notes[0]; });
  if (other == met.notes.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "ranks 0 and ", other - met.notes.begin(), " wrote different values to ", tensor->name(),
      ", of which they have only one. Write the same on every rank, and keep what depends on a "
      "rank's own batch, as an embedding's max_norm does, out of shared tensors"));
}

absl::Status ShardedTensor::begin_write(const std::string& what) {
  return home_.peers.agree(what, {}, tensor.get());
}

// Only rank 0 sends its values.
absl::Status ShardedTensor::write_with(Segment range, Action send_values) {
  const std::string what = "write " + text_of(range);
  SPILLWAY_RETURN_IF_ERROR(begin_write(what));
  if (home_.rank == 0) SPILLWAY_RETURN_IF_ERROR(home_.peers.fail(send_values()));
  {
    const MutexLock lock(mutex_);
    for (const std::shared_ptr<HeldCopy>& held : held_) {
      const Segment copied = held->copy->source.range;
      held->stale |= copied.begin < range.end && range.begin < copied.end;
    }
  }
  return home_.peers.agree(what, {}, tensor.get());
}

void ShardedTensor::prefetch(Segment range, bool /*tile*/, Tier /*tier*/) {
  if (!tensor->is_gradient()) home_.gatherer.read_ahead(shard(), range);
}

absl::Status ShardedTensor::read(Segment range, std::byte* bytes) {
  if (const std::unique_ptr<Hold> hold = hold_again(range)) {
    SPILLWAY_RETURN_IF_ERROR(hold->await(Tier::kHost));
    return hold->copy().local->read(hold->copy().place_of(range), bytes);
  }
  return run_read(range,
                  [&] { return home_.peers.read(*tensor, shard().slice(range, array()), bytes); });
}

absl::Status ShardedTensor::write(Segment range, const std::byte* bytes) {
  if (const std::unique_ptr<Hold> hold = hold_again(range)) {
    SPILLWAY_RETURN_IF_ERROR(hold->await(Tier::kHost));
    SPILLWAY_RETURN_IF_ERROR(hold->copy().local->write(hold->copy().place_of(range), bytes));
    hold->writes = true;
    hold->note_granted();
    return absl::OkStatus();
  }
  return write_with(
      range, [&] { return home_.peers.send(*tensor, shard().slice(range, array()), bytes); });
}

absl::Status ShardedTensor::set_lowest_tier(Tier tier) {
  if (tier != Tier::kDevice) return shard().values->set_lowest_tier(tier);
  return absl::InvalidArgumentError("ranks share it, and gather it anew for each use");
}

absl::Status ShardedTensor::read_masters(Segment range, MastersAsOf moment, float* masters) {
  SPILLWAY_RETURN_IF_ERROR(tensor->check_trainable());
  const Slice slice =
      shard().slice(range, moment == MastersAsOf::kNow ? Slice::kMasters : Slice::kLastMasters);
  return home_.peers.read(*tensor, slice, reinterpret_cast<std::byte*>(masters));
}

absl::Status ShardedTensor::write_masters(Segment range, const float* masters) {
  SPILLWAY_RETURN_IF_ERROR(tensor->check_trainable());
  const std::vector<std::byte> own =
      part_of_rank(shard().layout().in_bytes(sizeof(float)), home_.rank,
                   range.begin * sizeof(float), std::as_bytes(std::span(masters, range.size())));
  const std::string what = "write the masters of " + text_of(range);
  SPILLWAY_RETURN_IF_ERROR(home_.peers.agree(what));
  return home_.peers.agree(
      what, shard().values->write_masters(shard().own(range, home_.rank),
                                          reinterpret_cast<const float*>(own.data())));
}

absl::Status ShardedTensor::check_trained_whole(uint64_t count) const {
  SPILLWAY_RETURN_IF_ERROR(tensor->check_trainable());
  if (count == elements) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(tensor->name(), " has ", elements, " elements and is trained as ", count,
                   "; ranks share whole parameters, so give each its own memory"));
}

absl::StatusOr<TensorAccessPtr> ShardedTensor::make_gradient(DType dtype, uint64_t count) {
  if (dtype != tensor->dtype) {
    return absl::FailedPreconditionError(
        "ranks exchange the gradient of " + tensor->name() +
        " in its weights' dtype; set accumulate_in_fp32 to have it summed in fp32");
  }
  SPILLWAY_RETURN_IF_ERROR(check_trained_whole(count));
  SPILLWAY_ASSIGN_OR_RETURN(
      const LocalTensorPtr empty,
      home_.tensors.make({tensor->name() + ".grad", dtype, 0, Role::kGradient}));
  empty->tensor->sharding = tensor->sharding;
  return std::make_shared<ShardedGradient>(home_, claim, empty->tensor);
}

}  // namespace spillway::engine
