#include "engine/ranks/sharded_gradient.h"

#include "core/status.h"
#include "core/wire.h"

namespace spillway::engine {

absl::Status versions_differ(const Tensor& weights) {
  return absl::FailedPreconditionError(
      "the ranks differ in which backward passes the gradient of " + weights.name() +
      " sums; clear gradients on every rank together, and after each step");
}

ShardedGradient::Mark ShardedGradient::mark() const {
  const MutexLock lock(mutex_);
  return mark_;
}

Version ShardedGradient::start(bool present) {
  const MutexLock lock(mutex_);
  if (!mark_.version.started()) mark_.version = claim->next_version();
  mark_.present |= static_cast<uint64_t>(present);
  return mark_.version;
}

absl::Status ShardedGradient::accumulate(const GivenValues& values) {
  SPILLWAY_RETURN_IF_ERROR(tensor->lock_and_check_unleased());
  // Collectives between hosts need values from the device in a copy on the host.
  CopyPtr copy;
  if (values.stream && home_.exchange.on_device()) {
    SPILLWAY_RETURN_IF_ERROR(home_.device.get()->device.check_stream(*values.stream));
  } else if (values.stream) {
    SPILLWAY_ASSIGN_OR_RETURN(copy,
                              home_.gatherer.blank({claim->shard, Slice::kGradient, values.range}));
    SPILLWAY_RETURN_IF_ERROR(copy->local->write_from_device(
        {.data = values.data, .range = copy->place_of(values.range), .stream = values.stream}));
  }
  Slice slice = shard().slice(values.range, Slice::kGradient);
  slice.version = start(/*present=*/true);
  return copy ? home_.peers.send_later(std::move(copy), slice)
              : home_.peers.send(*tensor, slice, values.data, values.stream);
}

absl::Status ShardedGradient::reset(bool present) {
  SPILLWAY_RETURN_IF_ERROR(tensor->lock_and_check_unleased());
  Mark old;
  {
    const MutexLock lock(mutex_);
    old = std::exchange(mark_, {.present = static_cast<uint64_t>(present)});
  }
  Shards::discard(shard(), old.version);
  return absl::OkStatus();
}

absl::Status ShardedGradient::settle(const std::string& what, bool writes) {
  const Version version = start(/*present=*/writes);
  SPILLWAY_ASSIGN_OR_RETURN(const Barrier met,
                            home_.peers.barrier(what, wire::packed(version), tensor.get()));
  for (const std::string& note : met.notes) {
    if (wire::unpacked<Version>(note) != version) return versions_differ(shard().tensor());
  }
  return home_.peers.fail(Shards::gradient(shard(), version).status());
}

// The second barrier keeps an owner from clearing the gradient while another rank still reads.
absl::Status ShardedGradient::run_read(Segment range, Action read) {
  const std::string what = "read " + text_of(range);
  SPILLWAY_RETURN_IF_ERROR(settle(what, /*writes=*/false));
  return home_.peers.agree(what, read());
}

absl::StatusOr<CopyPtr> ShardedGradient::fetch_for_lease(Segment range, Tier /*tier*/) {
  CopyPtr copy;
  SPILLWAY_RETURN_IF_ERROR(run_read(range, [&] {
    SPILLWAY_ASSIGN_OR_RETURN(copy, home_.gatherer.fetch({claim->shard, Slice::kGradient, range}));
    return copy->await(Tier::kHost);
  }));
  return copy;
}

}  // namespace spillway::engine
