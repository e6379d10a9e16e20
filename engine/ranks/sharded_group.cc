#include "engine/ranks/sharded_group.h"

#include <absl/strings/str_cat.h>

#include "core/checksum.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/wire.h"

namespace spillway::engine {
namespace {

// Each rank's result, or the first error among them. It is for use before the exchange has started.
absl::StatusOr<std::vector<std::string>> gather_results(Collectives& collectives,
                                                        const absl::StatusOr<std::string>& own) {
  SPILLWAY_ASSIGN_OR_RETURN(auto notes, gather_texts(collectives, note_of(own)));
  return results_of(std::move(notes));
}

absl::StatusOr<std::shared_ptr<ShardedTensor>> as_sharded(const TensorAccessPtr& access) {
  if (auto sharded = std::dynamic_pointer_cast<ShardedTensor>(access)) return sharded;
  return absl::FailedPreconditionError(
      access->tensor->name() + " belongs to this rank alone, and ranks train only what they share");
}

}  // namespace

absl::StatusOr<Seat> find_seat(Collectives& collectives) {
  Seat seat{collectives.rank(), collectives.ranks()};
  if (seat.rank < 0 || seat.rank >= seat.ranks) {
    return absl::InvalidArgumentError(
        absl::StrCat("the collectives say that this is rank ", seat.rank, " of ", seat.ranks));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const auto machines, gather_texts(collectives, machine_identity()));
  seat.ranks_here = static_cast<int>(std::ranges::count(machines, machines[seat.rank]));
  return seat;
}

absl::StatusOr<uint64_t> agree_on_settings(Collectives& collectives,
                                           const absl::StatusOr<Settings>& own) {
  struct Terms {
    uint64_t lane_bytes = 0;
    uint64_t state_format = 0;
  };
  absl::StatusOr<std::string> note = empty_note(own.status());
  if (own.ok())
    note = wire::packed(Terms{own->lane_bytes, static_cast<uint64_t>(own->config.state)});
  SPILLWAY_ASSIGN_OR_RETURN(const auto notes, gather_results(collectives, note));
  auto agreed = wire::unpacked<Terms>(notes[0]);
  for (size_t rank = 1; rank < notes.size(); ++rank) {
    const auto terms = wire::unpacked<Terms>(notes[rank]);
    agreed.lane_bytes = std::min(agreed.lane_bytes, terms.lane_bytes);
    if (terms.state_format == agreed.state_format) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("ranks 0 and ", rank, " differ in the setting `state`; give all the same"));
  }
  return agreed.lane_bytes;
}

ShardedGroup::ShardedGroup(const std::shared_ptr<Collectives>& collectives, uint64_t lane_bytes,
                           tier::TensorStore& store, const tier::OptionalDevice& device,
                           Schedule& schedule, const HostCopies& copies, States& states,
                           LocalTensors& tensors, const Registry& registry, StallLog& stalls,
                           Health& health)
    : Group(tensors, registry),
      collectives_(*collectives),
      health_(health),
      shards_(rank(), ranks()),
      exchange_(collectives, shards_, lane_bytes, health),
      gatherer_(store, device, schedule, copies, tensors, exchange_, rank()),
      peers_(copies, stalls, health, exchange_, gatherer_),
      home_{device, schedule, states, tensors, exchange_, gatherer_, peers_, rank()} {}

absl::Status ShardedGroup::start(const absl::Status& device_opened) {
  absl::Status status = device_opened;
  if (status.ok())
    status = exchange_.prepare(collectives_.on_device() != nullptr ? &home_.device.get()->device
                                                                   : nullptr);
  SPILLWAY_RETURN_IF_ERROR(gather_results(collectives_, empty_note(status)).status());
  return exchange_.start();
}

// The exchange's thread may hold copies, which count themselves in the gatherer.
void ShardedGroup::leave() {
  gatherer_.drop_copies();
  exchange_.leave();
}

absl::Status ShardedGroup::end_backward() {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  SPILLWAY_RETURN_IF_ERROR(peers_.send_later(nullptr));
  exchange_.end_pass();
  return absl::OkStatus();
}

absl::StatusOr<TensorAccessPtr> ShardedGroup::add(const TensorSpec& spec) {
  if (!spec.shared) return Group::add(spec);
  if (spec.role == Role::kGradient)
    return absl::InvalidArgumentError(spec.name +
                                      " is a gradient; share its weights, and use add_gradient");
  const BlockCyclic layout = BlockCyclic::of_elements(spec.elements, ranks());
  const auto made = tensors_.make({spec.name, spec.dtype, layout.size_at(rank()), spec.role});
  // The shard is there by the time that another rank can ask for it.
  SPILLWAY_ASSIGN_OR_RETURN(const Barrier met,
                            barrier(absl::StrCat("make ", spec.name, " of ", spec.elements, " ",
                                                 to_string(spec.dtype), " elements"),
                                    empty_note(made.status())));
  const auto shard = std::make_shared<Shard>();
  shard->values = *made;
  {
    Tensor& tensor = *shard->values->tensor;
    const MutexLock lock(tensor.mutex);
    tensor.sharding = layout;
    shard->buffer = tensor.values;
  }
  gatherer_.reserve_for(spec.elements * size_of(spec.dtype));
  shards_.add(shard);
  return std::make_shared<ShardedTensor>(home_, std::make_shared<ShardClaim>(exchange_, shard),
                                         shard->values->tensor);
}

absl::StatusOr<StateAccessPtr> ShardedGroup::add_state(const TensorAccessPtr& weights,
                                                       uint64_t elements,
                                                       const RuleOptions& options) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto sharded, as_sharded(weights));
  SPILLWAY_RETURN_IF_ERROR(sharded->check_trained_whole(elements));
  Tensor& own = *weights->tensor;
  const char* const rule = optim::UpdateRule::of(options, StateFormat::kExact).name;
  SPILLWAY_ASSIGN_OR_RETURN(const Barrier met, barrier(absl::StrCat("make optimizer state for ",
                                                                    own.name(), " (", rule, ")"),
                                                       std::string()));
  const absl::StatusOr<StateAccessPtr> state =
      tensors_.make_state(weights->tensor, own.elements, options);
  SPILLWAY_RETURN_IF_ERROR(peers_.fail(state.status()));
  const auto shard = std::make_shared<Shard>();
  shard->values = sharded->claim->shard->values;
  shard->state = *state;
  shards_.add(shard);
  return make_sharded_state(home_, shard);
}

absl::StatusOr<std::shared_ptr<ShardedTensor>> ShardedGroup::find_sharded(TensorId id) const {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, registry_.find(id));
  return as_sharded(found);
}

absl::StatusOr<ShardedGradient::Mark> ShardedGroup::mark_of(const Parameter& parameter,
                                                            const ShardedTensor& weights) const {
  if (parameter.gradient == TensorId::kNone) return ShardedGradient::Mark{};
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found,
                            registry_.find_gradient(parameter.gradient));
  SPILLWAY_ASSIGN_OR_RETURN(const auto gradient, as_sharded(found));
  if (gradient->claim != weights.claim || parameter.offset_elements != 0)
    return absl::InvalidArgumentError(gradient->tensor->name() + " was not made for all of " +
                                      weights.tensor->name());
  SPILLWAY_RETURN_IF_ERROR(gradient->tensor->lock_and_check_unleased());
  return static_cast<const ShardedGradient&>(*gradient).mark();
}

// A gradient that only some ranks have counts as zeros on the others.
absl::StatusOr<std::vector<TensorPtr>> ShardedGroup::gradients_of(
    std::span<const Parameter> parameters, const std::string& what) {
  using Mark = ShardedGradient::Mark;
  std::vector<ShardPtr> shards;
  uint64_t own_list = 0;
  const auto own_marks = [&]() -> absl::StatusOr<std::string> {
    std::vector<Mark> marks;
    std::vector<uint64_t> serials;
    for (const Parameter& parameter : parameters) {
      SPILLWAY_ASSIGN_OR_RETURN(const auto weights, find_sharded(parameter.weights));
      SPILLWAY_ASSIGN_OR_RETURN(marks.emplace_back(), mark_of(parameter, *weights));
      serials.push_back(shards.emplace_back(weights->claim->shard)->serial);
    }
    own_list = checksum(std::as_bytes(std::span(serials)));
    return wire::packed(own_list, marks);
  };
  SPILLWAY_ASSIGN_OR_RETURN(const Barrier met, barrier(what, own_marks()));

  std::vector<Mark> agreed(parameters.size());
  for (std::string_view note : met.notes) {
    uint64_t list = 0;
    std::vector<Mark> marks;
    wire::take(note, list);
    wire::take(note, marks);
    if (list != own_list)
      return absl::FailedPreconditionError("the ranks " + what +
                                           " with different parameters; give each the same list");
    for (size_t i = 0; i < agreed.size(); ++i) {
      const auto& [version, present] = marks[i];
      if (present == 0) continue;
      if (version.started() && agreed[i].version.started() && version != agreed[i].version)
        return versions_differ(shards[i]->tensor());
      agreed[i] = {std::max(version, agreed[i].version), present};
    }
  }
  std::vector<TensorPtr> means(parameters.size());
  for (size_t i = 0; i < means.size(); ++i) {
    if (agreed[i].present == 0) continue;
    const absl::StatusOr<TensorPtr> mean = Shards::gradient(*shards[i], agreed[i].version);
    SPILLWAY_RETURN_IF_ERROR(peers_.fail(mean.status()));
    means[i] = *mean;
  }
  return means;
}

void ShardedGroup::note_step(std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) {
    if (const auto weights = find_sharded(parameter.weights); weights.ok())
      (*weights)->claim->note_step();
  }
}

}  // namespace spillway::engine
