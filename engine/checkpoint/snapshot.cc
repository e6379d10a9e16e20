#include "engine/checkpoint/snapshot.h"

#include <mutex>

#include "core/status.h"

namespace spillway::engine {
namespace {

using checkpoint::Sink;

// Takes its place among the updates of a tensor or a state, behind those that are under way.
class AfterUpdates final : public PendingUpdate {
 public:
  AfterUpdates(uint64_t elements, std::function<void()> then)
      : elements_(elements), then_(std::move(then)) {}

  void hurry(uint64_t /*end_elements*/) override {}
  // Only readers wait for less than all.
  absl::Status wait(uint64_t end_elements, Stalls& /*stalls*/) override {
    if (end_elements >= elements_) then_();
    return absl::OkStatus();
  }

 private:
  const uint64_t elements_;
  const std::function<void()> then_;
};

absl::Status written_meanwhile(const Tensor& tensor) {
  return absl::AbortedError("another thread keeps writing " + tensor.name() +
                            "; save between two steps, on the thread that trains");
}

absl::Status check_no_other_writer(const Tensor& tensor)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  if (tensor.leases.host_writers + tensor.leases.device_writers > 0 &&
      tensor.last_writer != std::this_thread::get_id()) {
    return written_meanwhile(tensor);
  }
  return tensor.check_one_tier(Tier::kHost, Access::kRead);
}

// Fills a buffer from a stream, and holds no pin while that stream runs.
absl::Status fill_from_stream(const PartEngine& engine, const BufferPtr& buffer,
                              const Snapshot::Produce& produce) {
  absl::Status status;
  uint64_t at = 0;
  const absl::Status produced = produce([&](std::span<const std::byte> bytes) {
    const uint64_t begin = std::exchange(at, at + bytes.size());
    if (!status.ok()) return;
    status = engine.copies.scan_state(
        kCheckpointName, {Operand{buffer, 1, Access::kOverwrite, engine.schedule.next_step()}},
        {begin, at}, [&](const Piece& piece) {
          std::copy_n(&bytes[piece.first - begin], piece.elements, piece.data[0]);
        });
  });
  return produced.ok() ? status : produced;
}

// Streams the masters of weights that have been written since their last step.
Snapshot::Produce settled_masters(Masters& masters, Tensor& tensor, Segment range) {
  return [&masters, &tensor, range](Sink sink) {
    std::vector<std::byte> piece;
    for (uint64_t at = range.begin; at < range.end; at += kCopyBytes, piece.clear()) {
      {
        const MutexLock lock(tensor.mutex);
        SPILLWAY_RETURN_IF_ERROR(
            masters.read_stored(tensor, {at, std::min(range.end, at + kCopyBytes)},
                                [&](std::span<const std::byte> bytes) {
                                  piece.insert(piece.end(), bytes.begin(), bytes.end());
                                }));
      }
      sink(piece);
    }
    return absl::OkStatus();
  };
}

}  // namespace

// Of one buffer, or of a log with all its arrays.
class Snapshot::Copy {
 public:
  Copy(tier::TensorStore& store, BufferPtr buffer) : store_(store), buffer_(std::move(buffer)) {}
  Copy(tier::TensorStore& store, const LogPtr& original)
      : log(original->prepare_copy()), store_(store), original_(original) {}

  // Only the first call does anything, and the others wait for it.
  void start() {
    std::call_once(started_,
                   [this] { log ? original_->start_copy(*log) : store_.start_copy(buffer_); });
  }

  const LogPtr log;

 private:
  tier::TensorStore& store_;
  const BufferPtr buffer_;
  const LogPtr original_;
  std::once_flag started_;
};

void Snapshot::copy_plainly(Copied copied) {
  ArraySource& source = *copied.source;
  if (scope_ != Scope::kEverything || source.extent.bytes == 0) return;
  tier::TensorStore& store = **stores_.insert(&source.engine.store).first;
  source.extent = store.prepare_copy(source.extent);
  copied.copy = std::make_shared<Copy>(store, source.extent.buffer);
  copied_.push_back(std::move(copied));
}

bool Snapshot::copy_from_log(Copied copied, const LogPtr& log, size_t place, Segment elements) {
  ArraySource& source = *copied.source;
  if (scope_ == Scope::kNothing || log->base(place).buffer != source.extent.buffer) return false;
  std::shared_ptr<Copy>& copy = logs_[log];
  if (!copy) copy = std::make_shared<Copy>(**stores_.insert(&source.engine.store).first, log);
  const Operand array = copy->log->base(place);
  if (!array.buffer) return false;  // the log has ended meanwhile
  source.extent = extent_of(array, elements);
  source.logs = {copy->log};
  copied.copy = copy;
  copied_.push_back(std::move(copied));
  return true;
}

// What is read in place fails if the tensor changes between now and the end of its writing.
Snapshot::Produce Snapshot::unless_changed(Produce produce, Tensor& tensor) const {
  if (scope_ == Scope::kEverything) return produce;
  return [produce = std::move(produce), &tensor, changes = tensor.changes](Sink sink) {
    SPILLWAY_RETURN_IF_ERROR(produce(sink));
    const MutexLock lock(tensor.mutex);
    return tensor.changes == changes ? absl::OkStatus() : written_meanwhile(tensor);
  };
}

absl::StatusOr<Snapshot::Produce> Snapshot::add_values(const PartEngine& engine,
                                                       const PartTensor& each) {
  Tensor& tensor = *each.tensor;
  SPILLWAY_RETURN_IF_ERROR(engine.copies.await_downloads(tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_no_other_writer(tensor));
  const Operand values = engine.copies.values_of(tensor, Access::kRead);
  ArraySource& source =
      streams_.add({engine, each.stored.name, extent_of(values, each.range), values.next_use});
  copy_plainly({.source = &source, .tensor = each.tensor, .rereadable = each.saved->frozen});
  return unless_changed(streams_.last(), tensor);
}

absl::StatusOr<Snapshot::Produce> Snapshot::add_masters(const PartEngine& engine,
                                                        const PartTensor& each) {
  Tensor& tensor = *each.tensor;
  const Segment range = each.range;
  const MutexLock lock(tensor.mutex);
  const Operand masters = engine.masters.operand_of(tensor, Access::kRead);
  if (!tensor.replaced.empty()) {
    SPILLWAY_RETURN_IF_ERROR(engine.copies.await_updates(tensor));
    const StoredTensor own{.name = each.stored.name, .bytes = masters.bytes_of(range.size())};
    return unless_changed(
        add_elsewhere(&engine, own, settled_masters(engine.masters, tensor, range)), tensor);
  }
  ArraySource& source = streams_.add({.engine = engine,
                                      .name = each.stored.name,
                                      .extent = extent_of(masters, range),
                                      .next_use = masters.next_use,
                                      .logs = logs_of(tensor, range),
                                      .logged = range});
  const Copied copied{.source = &source, .tensor = each.tensor};
  std::erase_if(source.logs, [](const LogPtr& log) { return log->retired(); });
  const LogPtr log = source.logs.size() == 1 ? source.logs[0] : nullptr;
  if (log && log->range.begin <= range.begin && range.end <= log->range.end &&
      copy_from_log(copied, log, UpdateTarget::kMaster,
                    {range.begin - log->range.begin, range.end - log->range.begin})) {
    return unless_changed(streams_.last(), tensor);
  }
  if (scope_ == Scope::kEverything && !std::exchange(source.logs, {}).empty()) {
    SPILLWAY_RETURN_IF_ERROR(engine.copies.await_updates(tensor));
    SPILLWAY_RETURN_IF_ERROR(engine.masters.make_current(tensor, range));
  }
  copy_plainly(copied);
  return unless_changed(streams_.last(), tensor);
}

Snapshot::Produce Snapshot::add_array(const PartEngine& engine, const StatePtr& state, size_t array,
                                      const std::string& name) {
  const Operand operand = engine.states.operand_of(*state, array, Access::kRead);
  const Segment all{0, state->elements};
  ArraySource& source = streams_.add({engine, name, extent_of(operand, all), operand.next_use});
  const Copied copied{.source = &source, .state = state};
  // A log that does not have this array does not change it either.
  if (!state->log || !copy_from_log(copied, state->log, UpdateTarget::kState + array, all)) {
    if (state->log && scope_ == Scope::kNothing) source.logs = {state->log};
    copy_plainly(copied);
  }
  return streams_.last();
}

Snapshot::Produce Snapshot::add_elsewhere(const PartEngine* engine, const StoredTensor& stored,
                                          Produce produce) {
  if (scope_ != Scope::kEverything) return produce;
  tier::TensorStore& store = **stores_.insert(&engine->store).first;
  const BufferPtr buffer = store.make_buffer(
      Role::kGradient, stored.bytes, std::make_shared<Name>(kCheckpointName), tier::kCopies);
  streams_.add({*engine, stored.name, tier::whole(buffer)});
  fills_.emplace_back(std::bind_front(fill_from_stream, *engine, buffer, std::move(produce)));
  return streams_.last();
}

bool Snapshot::reserve(uint64_t free_bytes) const {
  return std::ranges::all_of(
      stores_, [&](tier::TensorStore* store) { return store->reserve_spare(0, free_bytes); });
}

absl::Status Snapshot::take(const Copied& copied) {
  const auto& [source, copy, tensor, state, rereadable] = copied;
  source->keeps = copy;
  source->next_use = tier::kNever;
  const auto start =
      std::make_shared<AfterUpdates>(tensor ? tensor->elements : 0, [weak = std::weak_ptr(copy)] {
        if (const auto alive = weak.lock()) alive->start();
      });
  if (state) {
    state->updates.push_back(start);
    source->updates = state->updates;
    return absl::OkStatus();
  }
  const MutexLock lock(tensor->mutex);
  SPILLWAY_RETURN_IF_ERROR(check_no_other_writer(*tensor));
  tensor->updates.push_back(start);
  source->updates = tensor->updates;
  if (tensor->leases.host_writers == 0) return absl::OkStatus();
  // This thread's own lease lets it write without asking again.
  SPILLWAY_RETURN_IF_ERROR(source->engine.copies.await_updates(*tensor));
  Stalls unseen;
  return source->engine.store.complete_copy(source->extent, unseen);
}

absl::Status Snapshot::take() {
  logs_.clear();
  const std::vector<Copied> all = std::exchange(copied_, {});
  std::map<const tier::Buffer*, int> readers;
  for (const Copied& copied : all) ++readers[copied.source->extent.buffer.get()];
  for (const Copied& copied : all) {
    copied.source->read_once =
        !copied.rereadable && readers[copied.source->extent.buffer.get()] == 1;
    SPILLWAY_RETURN_IF_ERROR(take(copied));
  }
  for (const auto& each : std::exchange(fills_, {})) SPILLWAY_RETURN_IF_ERROR(each());
  if (scope_ == Scope::kEverything) streams_.give_way_to_updates();
  return absl::OkStatus();
}

}  // namespace spillway::engine
