// Joining the other ranks, meeting them, and making and removing what they share.

#include "engine/ranks.h"

#include <absl/strings/str_cat.h>

#include "core/machine.h"
#include "core/status.h"
#include "core/wire.h"
#include "engine/device_tier.h"
#include "engine/gradients.h"
#include "engine/state.h"
#include "spillway/config_file.h"

namespace spillway::engine {
namespace {

absl::StatusOr<std::shared_ptr<Core>> make_core(const Config& given, const Seat& seat,
                                                const tier::Seams& seams) {
  SPILLWAY_ASSIGN_OR_RETURN(const Config config, with_environment(given));
  SPILLWAY_ASSIGN_OR_RETURN(const Settings settings, Settings::resolve(config, seat));
  return Core::create(settings, seams);
}

// What the ranks have to agree on before the first round.
struct Terms {
  uint64_t lane_bytes = 0;
  uint64_t state_format = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Ranks>> Ranks::join(const Config& config,
                                                   const std::shared_ptr<Collectives>& collectives,
                                                   const tier::Seams& seams) {
  Seat seat{collectives->rank(), collectives->ranks()};
  if (seat.rank < 0 || seat.rank >= seat.ranks) {
    return absl::InvalidArgumentError(
        absl::StrCat("the collectives say that this is rank ", seat.rank, " of ", seat.ranks));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const auto machines, gather_texts(*collectives, machine_identity()));
  seat.ranks_here = static_cast<int>(std::ranges::count(machines, machines[seat.rank]));

  const auto core = make_core(config, seat, seams);
  absl::StatusOr<std::string> own = empty_note(core.status());
  if (core.ok()) {
    own = wire::packed(Terms{(*core)->store->settings().lane_bytes,
                             static_cast<uint64_t>((*core)->state_format())});
  }
  SPILLWAY_ASSIGN_OR_RETURN(auto notes, gather_texts(*collectives, note_of(own)));
  SPILLWAY_ASSIGN_OR_RETURN(notes, results_of(std::move(notes)));
  auto agreed = wire::unpacked<Terms>(notes[0]);
  for (size_t rank = 1; rank < notes.size(); ++rank) {
    const auto terms = wire::unpacked<Terms>(notes[rank]);
    agreed.lane_bytes = std::min(agreed.lane_bytes, terms.lane_bytes);
    if (terms.state_format == agreed.state_format) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("ranks 0 and ", rank, " differ in the setting `state`; give all the same"));
  }
  std::shared_ptr<Ranks> ranks(new Ranks(*core, collectives, agreed.lane_bytes), [](Ranks* made) {
    if (!made->core_->forked()) delete made;
  });
  const auto prepare = [&] {
    DeviceCollectives* const between_gpus = collectives->on_device();
    if (between_gpus == nullptr) return ranks->exchange_.prepare(nullptr);
    SPILLWAY_RETURN_IF_ERROR((*core)->use_device(between_gpus->device()));
    return ranks->exchange_.prepare(&(*core)->device()->device);
  };
  SPILLWAY_ASSIGN_OR_RETURN(notes, gather_texts(*collectives, note_of(empty_note(prepare()))));
  SPILLWAY_RETURN_IF_ERROR(results_of(std::move(notes)).status());
  SPILLWAY_RETURN_IF_ERROR(ranks->exchange_.start());
  return ranks;
}

Ranks::Ranks(std::shared_ptr<Core> core, const std::shared_ptr<Collectives>& collectives,
             uint64_t lane_bytes)
    : core_(std::move(core)),
      rank_(collectives->rank()),
      ranks_(collectives->ranks()),
      local_(Inside::engine_on(core_)),
      shares_(Inside::engine_on(core_), rank_, ranks_),
      exchange_(collectives, shares_, lane_bytes),
      gatherer_(*core_, exchange_, rank_) {}

// The exchange's thread may hold copies, which count themselves in the gatherer.
Ranks::~Ranks() { leave(); }

void Ranks::leave() {
  if (core_->forked()) return;
  gatherer_.drop_copies();
  exchange_.leave();
}

Ranks::Claim::~Claim() {
  ranks.gatherer_.forget(*share);
  ranks.exchange_.retire(share->serial);
}

absl::StatusOr<Segment> Ranks::Handle::range(uint64_t offset_elements, uint64_t elements) const {
  return check_range(*tensor, share().spread.size, offset_elements, elements);
}

absl::StatusOr<Segment> Ranks::Handle::range_of_bytes(uint64_t offset_elements,
                                                      size_t bytes) const {
  SPILLWAY_ASSIGN_OR_RETURN(const uint64_t elements, elements_in(*tensor, bytes));
  return range(offset_elements, elements);
}

bool Ranks::shares(TensorId id) const {
  if (core_->forked()) return false;
  const MutexLock lock(mutex_);
  return handles_.contains(id);
}

bool Ranks::shares_any(std::span<const Range> ranges) const {
  return std::ranges::any_of(ranges, [this](const Range& range) { return shares(range.tensor); });
}

absl::StatusOr<Ranks::HandlePtr> Ranks::find(TensorId id) const {
  SPILLWAY_ASSIGN_OR_RETURN(const auto tensor, core_->find(id));
  const MutexLock lock(mutex_);
  if (const auto found = handles_.find(id); found != handles_.end()) return found->second;
  return absl::FailedPreconditionError(
      tensor->name() + " belongs to this rank alone, and ranks train only what they share");
}

absl::StatusOr<Ranks::HandlePtr> Ranks::find_gradient(TensorId id) const {
  SPILLWAY_RETURN_IF_ERROR(engine::find_gradient(*core_, id).status());
  return find(id);
}

absl::StatusOr<SharePtr> Ranks::find(StateId id) const {
  SPILLWAY_RETURN_IF_ERROR(core_->find(id).status());
  const MutexLock lock(mutex_);
  if (const auto found = states_.find(id); found != states_.end()) return found->second->share;
  return absl::NotFoundError("that optimizer state has been removed");
}

absl::StatusOr<Ranks::HandlePtr> Ranks::find_whole(TensorId weights, uint64_t elements) const {
  SPILLWAY_ASSIGN_OR_RETURN(HandlePtr handle, find(weights));
  SPILLWAY_RETURN_IF_ERROR(check_trainable(*handle->tensor));
  if (elements == handle->share().spread.size) return handle;
  return absl::InvalidArgumentError(absl::StrCat(
      handle->tensor->name(), " has ", handle->share().spread.size, " elements and is trained as ",
      elements, "; ranks share whole parameters, so give each its own memory"));
}

absl::StatusOr<uint64_t> Ranks::bytes_of(TensorId id) const {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(id));
  return handle->share().spread.size * size_of(handle->tensor->dtype);
}

absl::StatusOr<Ranks::Meeting> Ranks::meet(const std::string& what,
                                           const absl::StatusOr<std::string>& own,
                                           const Tensor* subject) {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  Meeting meeting{std::unique_lock(turn_)};
  SPILLWAY_RETURN_IF_ERROR(finish_hand_in(std::nullopt));
  gatherer_.drop_copies();
  Stalls stall;
  SPILLWAY_ASSIGN_OR_RETURN(meeting.met, exchange_.meet(what, note_of(own), stall));
  subject != nullptr ? core_->charge(*subject, stall)
                     : core_->charge("(other ranks)", Role::kGradient, stall);
  SPILLWAY_ASSIGN_OR_RETURN(meeting.met.notes, results_of(std::move(meeting.met.notes)));
  return meeting;
}

absl::StatusOr<std::vector<std::string>> Ranks::agree(const std::string& what,
                                                      const absl::StatusOr<std::string>& own) {
  SPILLWAY_ASSIGN_OR_RETURN(Meeting meeting, meet(what, own));
  return std::move(meeting.met.notes);
}

absl::StatusOr<double> Ranks::add_up(const std::string& what, const absl::StatusOr<double>& own,
                                     std::optional<Meeting>& kept) {
  using Note = absl::StatusOr<std::string>;
  SPILLWAY_ASSIGN_OR_RETURN(kept, meet(what, own.ok() ? Note(wire::packed(*own)) : own.status()));
  double sum = 0;
  for (const std::string& note : kept->met.notes) sum += wire::unpacked<double>(note);
  return sum;
}

absl::StatusOr<double> Ranks::add_up(const std::string& what, const absl::StatusOr<double>& own) {
  std::optional<Meeting> meeting;
  return add_up(what, own, meeting);
}

absl::Status Ranks::send(const Tensor& subject, const Slice& slice, const std::byte* bytes,
                         std::optional<DeviceStream> stream) {
  Stalls stall;
  absl::Status status = exchange_.send(slice, bytes, stream, stall);
  core_->charge(subject, stall);
  return status;
}

// The pieces are of one size everywhere, since they decide what is summed together.
absl::Status Ranks::send_copy(const Copy& copy, const Slice& slice) {
  const size_t width = size_of(copy.tensor->dtype);
  std::vector<std::byte> piece;
  for (Slice part = slice; part.begin < slice.end; part.begin = part.end) {
    part.end = std::min(slice.end, part.begin + exchange_.bucket_bytes());
    piece.resize(part.bytes());
    SPILLWAY_RETURN_IF_ERROR(
        local_.read(copy.tensor->id, piece, part.begin / width - copy.source.range.begin));
    SPILLWAY_RETURN_IF_ERROR(send(*copy.source.share->tensor, part, piece.data()));
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorId> Ranks::add(const TensorSpec& spec) {
  if (spec.role == Role::kGradient) {
    return absl::InvalidArgumentError(spec.name +
                                      " is a gradient; share its weights, and use add_gradient");
  }
  const auto share = std::make_shared<Share>();
  share->spread = Spread::of_elements(spec.elements, ranks_);
  TensorSpec own = spec;
  own.elements = share->spread.size_at(rank_);
  absl::StatusOr<TensorId> id = core_->add(own);
  const auto meeting = meet(absl::StrCat("make ", spec.name, " of ", spec.elements, " ",
                                         to_string(spec.dtype), " elements"),
                            empty_note(id.status()));
  if (!meeting.ok()) {
    if (id.ok()) core_->remove(*id);
    return meeting.status();
  }
  SPILLWAY_ASSIGN_OR_RETURN(share->tensor, core_->find(*id));
  {
    Tensor& tensor = *share->tensor;
    const MutexLock lock(tensor.mutex);
    tensor.spread = share->spread;
    share->values = tensor.values;
  }
  gatherer_.announce(spec.elements * size_of(spec.dtype));
  shares_.add(share);
  const MutexLock lock(mutex_);
  handles_[*id] = std::make_shared<Handle>(std::make_shared<Claim>(*this, share), share->tensor);
  return id;
}

absl::StatusOr<StateId> Ranks::add_state(TensorId weights, uint64_t elements, bool amsgrad) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr owner, find_whole(weights, elements));
  SPILLWAY_ASSIGN_OR_RETURN(
      const Meeting meeting,
      meet("make optimizer state for " + owner->tensor->name(), std::string()));
  const auto share = std::make_shared<Share>();
  share->spread = owner->share().spread;
  share->tensor = owner->tensor;
  auto id = local_.add_state(weights, owner->tensor->elements, amsgrad);
  SPILLWAY_RETURN_IF_ERROR(exchange_.fail(id.status()));
  SPILLWAY_ASSIGN_OR_RETURN(const auto state, core_->find(share->state = *id));
  state->spread = share->spread;
  shares_.add(share);
  const MutexLock lock(mutex_);
  states_[*id] = std::make_shared<Claim>(*this, share);
  return id;
}

absl::StatusOr<TensorId> Ranks::add_gradient(TensorId weights, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr owner, find_whole(weights, elements));
  SPILLWAY_ASSIGN_OR_RETURN(
      const TensorId id,
      core_->add({owner->tensor->name() + ".grad", owner->tensor->dtype, 0, Role::kGradient}));
  SPILLWAY_ASSIGN_OR_RETURN(auto tensor, core_->find(id));
  const MutexLock lock(mutex_);
  handles_[id] = std::make_shared<Handle>(owner->claim, std::move(tensor));
  return id;
}

bool Ranks::remove(TensorId id) {
  if (core_->forked()) return false;
  HandlePtr gone;
  Version version;
  {
    const MutexLock lock(mutex_);
    if (auto node = handles_.extract(id)) gone = std::move(node.mapped());
    if (gone) version = gone->mark.version;
  }
  if (gone && gone->tensor->is_gradient()) shares_.discard(gone->share(), version);
  // A share stays until every rank has removed it.
  const auto tensor = core_->find(id);
  return tensor.ok() && (*tensor)->spread;
}

void Ranks::remove(StateId id) {
  if (core_->forked()) return;
  std::shared_ptr<Claim> gone;
  const MutexLock lock(mutex_);
  if (auto node = states_.extract(id)) gone = std::move(node.mapped());
}

}  // namespace spillway::engine
