#include "engine/access/local_tensors.h"

#include <absl/strings/str_cat.h>

#include <cstring>

#include "core/status.h"
#include "engine/train/state_log.h"

namespace spillway::engine {
namespace {

class LocalState final : public StateAccess {
 public:
  LocalState(States& states, StatePtr own, tier::TensorStore& store, const TensorPtr& weights)
      : StateAccess(std::move(own)), states_(states), store_(store), weights_(weights) {
    count_as_writer(1);
  }
  // A log with entries stays with the weights, whose masters it holds.
  ~LocalState() override {
    if (state->log) state->log->retire();
    count_as_writer(-1);
  }

  absl::Status read(size_t array, uint64_t offset_bytes, std::span<std::byte> bytes) override {
    return states_.read(*state, array, offset_bytes, bytes);
  }
  absl::Status write(const StateSummary& summary, StateArrays arrays,
                     std::optional<uint64_t> offset_elements) override {
    SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                              range_of_arrays(*state, summary, arrays, offset_elements));
    return states_.write(*state, summary, arrays, range);
  }

 private:
  // Weights in source files move to the spill drive at their first update, and need room there.
  void count_as_writer(int change) const {
    const TensorPtr weights = weights_.lock();
    if (!weights) return;
    const MutexLock lock(weights->mutex);
    weights->states += change;
    store_.count_writer(*weights->values, change);
  }

  States& states_;
  tier::TensorStore& store_;
  const std::weak_ptr<Tensor> weights_;
};

}  // namespace

absl::StatusOr<LocalTensorPtr> LocalTensors::make(const TensorSpec& spec, TensorId weights) {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  if (spec.elements > kMaxChunksPerTensor * (chunk_bytes / sizeof(float))) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec.name, " has ", spec.elements, " elements, too many for chunks of ",
                     format_bytes(chunk_bytes), "; check its size, or raise chunk_size"));
  }
  return std::make_shared<LocalTensor>(
      *this, std::make_shared<Tensor>(store_, static_cast<TensorId>(++last_id_), spec, weights));
}

absl::Status LocalTensors::check_trained_part(const Tensor& weights, uint64_t elements) {
  if (elements <= weights.elements) return weights.check_trainable();
  return absl::OutOfRangeError(
      absl::StrCat(weights.name(), " has ", weights.elements, " elements, fewer than ", elements));
}

absl::StatusOr<StateAccessPtr> LocalTensors::make_state(const TensorPtr& weights, uint64_t elements,
                                                        const RuleOptions& options) {
  SPILLWAY_RETURN_IF_ERROR(check_trained_part(*weights, elements));
  SPILLWAY_RETURN_IF_ERROR(masters_.make_trainable(*weights));
  return std::make_shared<LocalState>(states_, states_.make(*weights, elements, options), store_,
                                      weights);
}

absl::Status LocalTensors::make_current(Tensor& tensor, Tier tier, Access access,
                                        uint64_t end_elements) const {
  SPILLWAY_RETURN_IF_ERROR(tensor.check_one_tier(tier, access));
  return catch_up(tensor, access, end_elements);
}

absl::Status LocalTensors::make_current(Tensor& tensor, Tier tier, LeasePart& part,
                                        uint64_t end_elements) const {
  if (!part.scale || part.access != Access::kRead || tensor.gradient.scale == 1 ||
      tensor.gradient.sum || !tensor.values) {
    return make_current(tensor, tier, part.access, end_elements);
  }
  part.scale = tensor.gradient.scale;
  return tensor.gradient.damage;
}

absl::Status LocalTensors::catch_up(Tensor& tensor, Access access, uint64_t end_elements) const {
  if (!tensor.is_gradient()) {
    const bool part = access == Access::kRead && end_elements < tensor.elements;
    return copies_.await_updates(tensor, part ? end_elements : Range::kToEnd);
  }
  // An update only reads its gradient, so others may read along.
  if (access != Access::kRead) SPILLWAY_RETURN_IF_ERROR(gradients_.await_readers(tensor));
  return gradients_.reveal(tensor);
}

void LocalTensors::note_gradient_written(Tensor& tensor, Segment range) const {
  Gradients::note_written(tensor);
  gradients_.note_added(tensor, range.size(), schedule_.latest_next_use());
}

// It goes a chunk at a time, since the room for replaced weights may not hold more.
absl::Status LocalTensors::store_values(Tensor& tensor, Segment range,
                                        tier::ValueSource& values) const {
  SPILLWAY_RETURN_IF_ERROR(catch_up(tensor, Access::kWrite, range.end));
  if (tensor.is_gradient()) Gradients::note_written(tensor);
  tensor.note_change();
  const size_t width = size_of(tensor.dtype);
  const Operands operands = {copies_.values_of(tensor, Access::kOverwrite)};
  for (Segment part{0, range.begin}; part.end < range.end;) {
    part = tier::segment_at(store_, operands, part.end, range.end);
    SPILLWAY_ASSIGN_OR_RETURN(const std::byte* const bytes,
                              values.fetch(part.begin * width, part.size() * width));
    SPILLWAY_RETURN_IF_ERROR(masters_.keep_replaced(tensor, part));
    SPILLWAY_RETURN_IF_ERROR(copies_.scan(tensor, operands, part, [&](const Piece& piece) {
      std::memcpy(piece.data[0], bytes + (piece.first - part.begin) * width,
                  piece.elements * width);
    }));
    masters_.drop_unchanged(tensor, part);
  }
  if (tensor.is_gradient()) note_gradient_written(tensor, range);
  return absl::OkStatus();
}

tier::Download LocalTensors::download_into(const TensorPtr& tensor, Segment range,
                                           const std::byte* values) const {
  const auto store = [this, &target = *tensor, range](tier::ValueSource& source) {
    const MutexLock lock(target.mutex);
    device_.get()->replicas.invalidate_tiles(target);
    health_.fail(store_values(target, range, source)).IgnoreError();
  };
  return {.region = region_of(tensor, range), .values = values, .store = store};
}

// The record of uses has no activations. That matters, since it destroys gathered copies while it
// holds its lock, and they count as activations.
LocalTensor::~LocalTensor() {
  if (tensor->role != Role::kActivation) home_.schedule_.forget(tensor->id);
  if (tier::DeviceTier* const device = home_.device_.get()) device->replicas.forget(tensor->id);
}

absl::StatusOr<LeasePart> LocalTensor::open(const Range& asked, Segment range, Tier /*tier*/) {
  return LeasePart{tensor,     range,   asked.access,
                   asked.tile, nullptr, asked.unscaled ? std::optional(1.0F) : std::nullopt};
}

void LocalTensor::prefetch(Segment range, bool tile, Tier tier) {
  BufferPtr values;
  {
    const MutexLock lock(tensor->mutex);
    values = tensor->values;
  }
  if (!values) return;
  const tier::Region region = region_of(tensor, range);
  if (tier == Tier::kDevice &&
      home_.schedule_.upload_soon(tile ? region : tier::Region::whole(tensor), values))
    return;
  home_.store_.prefetch({values, region.offset_bytes, region.bytes}, home_.store_.now());
}

absl::Status LocalTensor::read(Segment range, std::byte* bytes, bool ranks) {
  Tensor& own = *tensor;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(home_.make_current(own, Tier::kHost, Access::kRead, range.end));
  Operand values = home_.copies_.values_of(own, Access::kRead);
  if (!ranks) values.next_use = tier::kAsBefore;
  const size_t width = size_of(own.dtype);
  return home_.copies_.scan(own, {values}, range, [&](const Piece& piece) {
    std::memcpy(bytes + (piece.first - range.begin) * width, piece.data[0], piece.elements * width);
  });
}

absl::Status LocalTensor::write(Segment range, const std::byte* bytes) {
  Tensor& own = *tensor;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(own.check_one_tier(Tier::kHost, Access::kWrite));
  home_.copies_.drop_replicas(own);
  tier::HostValues values(bytes, range.begin * size_of(own.dtype));
  return home_.store_values(own, range, values);
}

absl::Status LocalTensor::write_from_device(const GivenValues& values) {
  return hand_in(home_.download_into(tensor, values.range, values.data), values);
}

absl::Status LocalTensor::hand_in(tier::Download download, const GivenValues& values) {
  SPILLWAY_ASSIGN_OR_RETURN(tier::DeviceTier* const device, home_.device_.require());
  SPILLWAY_RETURN_IF_ERROR(device->device.check_stream(*values.stream));
  // A whole gradient counts as a use now, in the caller's order, and gets its buffer later.
  if (tensor->is_gradient() && values.range.size() == elements)
    home_.schedule_.use(tensor->use_key, {});
  Stalls stall;
  const absl::Status status =
      device->hand_in(std::move(download), *values.stream, values.owner, stall);
  home_.copies_.charge(*tensor, stall);
  return absl::IsResourceExhausted(status) ? with_names(status, {&tensor, 1}) : status;
}

absl::Status LocalTensor::set_lowest_tier(Tier tier) {
  Tensor& own = *tensor;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  tier::TensorStore& store = home_.store_;
  const MutexLock lock(own.mutex);
  if (tier == Tier::kDevice) {
    SPILLWAY_ASSIGN_OR_RETURN(tier::DeviceTier* const device, home_.device_.require());
    SPILLWAY_RETURN_IF_ERROR(device->replicas.keep(own));
  }
  SPILLWAY_RETURN_IF_ERROR(store.set_kept(*own.values, tier == Tier::kHost));
  if (tier == Tier::kHost) {
    absl::Status status = store.limit().check_budget(store.limit().budget_bytes());
    if (status.ok()) {
      status = home_.copies_.scan(own, {home_.copies_.values_of(own, Access::kRead)},
                                  {0, own.elements}, [](const Piece& /*piece*/) {});
    }
    if (!status.ok()) {
      store.set_kept(*own.values, false).IgnoreError();
      return status;
    }
  }
  if (tier::DeviceTier* const device = home_.device_.get();
      device != nullptr && tier != Tier::kDevice)
    device->replicas.let_go(own.id);
  return absl::OkStatus();
}

absl::StatusOr<bool> LocalTensor::back_with(const tier::SourceRuns& runs) {
  Tensor& own = *tensor;
  if (own.is_gradient()) return false;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  tier::TensorStore& store = home_.store_;
  const MutexLock lock(own.mutex);
  if (!own.check_unleased().ok() || own.trained || !own.logs.empty() || store.is_kept(*own.values))
    return false;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_updates(own));
  BufferPtr values = store.make_in_place(own.role, own.label, runs);
  for (int i = 0; i < own.states; ++i) store.count_writer(*values, 1);
  home_.copies_.drop_replicas(own);
  own.note_change();
  own.values = std::move(values);
  return true;
}

absl::Status LocalTensor::read_masters(Segment range, MastersAsOf moment, float* masters) {
  Tensor& own = *tensor;
  if (own.dtype == DType::kByte)
    return absl::InvalidArgumentError(own.name() + " holds bytes, which have no masters");
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(home_.make_current(own, Tier::kHost, Access::kRead, range.end));
  return home_.masters_.read(own, range, moment, masters);
}

absl::Status LocalTensor::write_masters(Segment range, const float* masters) {
  Tensor& own = *tensor;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  SPILLWAY_RETURN_IF_ERROR(home_.masters_.make_trainable(own));
  if (home_.masters_.format_of(own).bytes() == 0) return absl::OkStatus();
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(own.check_unleased());
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_updates(own));
  return home_.masters_.write(own, range, masters);
}

absl::StatusOr<TensorAccessPtr> LocalTensor::make_gradient(DType dtype, uint64_t count) {
  SPILLWAY_RETURN_IF_ERROR(LocalTensors::check_trained_part(*tensor, count));
  return home_.make({tensor->name() + ".grad", dtype, count, Role::kGradient}, tensor->id);
}

absl::Status LocalTensor::accumulate(const GivenValues& values) {
  using enum Gradients::Recording;
  Tensor& own = *tensor;
  Gradients& gradients = home_.gradients_;
  const Segment range = values.range;
  if (values.stream) {
    SPILLWAY_RETURN_IF_ERROR(own.lock_and_check_unleased());
    // The caller has been told of success by then, so the gradient keeps any error.
    const auto add = [&gradients, &own, range,
                      dtype = values.replacing_in](tier::ValueSource& source) {
      const MutexLock lock(own.mutex);
      const auto recording = range.size() == own.elements ? kRecordedAlready : kNone;
      const absl::Status status = dtype ? gradients.replace(own, *dtype, source)
                                        : gradients.accumulate(own, range, source, recording);
      own.gradient.damage.Update(status);
    };
    tier::Region region = region_of(tensor, range);
    if (values.replacing_in) region.bytes = range.size() * size_of(*values.replacing_in);
    return hand_in({.region = std::move(region), .values = values.data, .store = add}, values);
  }
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(own.check_unleased());
  tier::HostValues source(values.data, range.begin * size_of(own.dtype));
  return gradients.accumulate(own, range, source, values.as_whole ? kAsUse : kNone);
}

absl::Status LocalTensor::reset(bool present) {
  Tensor& own = *tensor;
  SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(own));
  const MutexLock lock(own.mutex);
  SPILLWAY_RETURN_IF_ERROR(own.check_unleased());
  Gradients::reset(own, present);
  return absl::OkStatus();
}

}  // namespace spillway::engine
