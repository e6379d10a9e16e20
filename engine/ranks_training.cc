// Gradients, clipping and steps of what ranks share.

#include <absl/strings/str_format.h>

#include "core/checksum.h"
#include "core/status.h"
#include "core/wire.h"
#include "engine/clipping.h"
#include "engine/device_tier.h"
#include "engine/gradients.h"
#include "engine/ranks.h"

namespace spillway::engine {
namespace {

absl::Status versions_differ(const Tensor& weights) {
  return absl::FailedPreconditionError(
      "the ranks differ in which backward passes the gradient of " + weights.name() +
      " sums; clear gradients on every rank together, and after each step");
}

std::string text_of(const AdamOptions& o) {
  return absl::StrFormat("lr %.17g, betas %.17g and %.17g, eps %.17g, %s %.17g%s", o.lr, o.beta1,
                         o.beta2, o.eps, o.decoupled_weight_decay ? "decay" : "L2", o.weight_decay,
                         o.amsgrad ? ", amsgrad" : "");
}

}  // namespace

Version Ranks::start(Handle& gradient, bool present) {
  Share& share = gradient.share();
  const MutexLock lock(mutex_);
  if (!gradient.mark.version.started()) {
    ++share.started.starts;
    gradient.mark.version = share.started;
  }
  gradient.mark.present |= static_cast<uint64_t>(present);
  return gradient.mark.version;
}

absl::StatusOr<Slice> Ranks::begin_sending(Handle& gradient, size_t bytes,
                                           std::optional<uint64_t> offset_elements) {
  if (!offset_elements) {
    SPILLWAY_RETURN_IF_ERROR(check_whole(*gradient.tensor, gradient.share().spread.size, bytes));
  }
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            gradient.range_of_bytes(offset_elements.value_or(0), bytes));
  SPILLWAY_RETURN_IF_ERROR(lock_and_check_unleased(*gradient.tensor));
  Slice slice = gradient.share().slice(range, Slice::kGradient);
  slice.version = start(gradient, /*present=*/true);
  return slice;
}

absl::Status Ranks::accumulate(TensorId id, std::span<const std::byte> values,
                               std::optional<uint64_t> offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr gradient, find_gradient(id));
  SPILLWAY_ASSIGN_OR_RETURN(const Slice slice,
                            begin_sending(*gradient, values.size(), offset_elements));
  return send(*gradient->tensor, slice, values.data());
}

// For collectives between hosts it comes down in the background, and is sent when the next is
// handed in.
absl::Status Ranks::accumulate(TensorId id, std::span<const std::byte> values,
                               std::optional<uint64_t> offset_elements, DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr gradient, find_gradient(id));
  SPILLWAY_ASSIGN_OR_RETURN(DeviceTier* const tier, core_->require_device());
  if (exchange_.on_device()) {
    SPILLWAY_RETURN_IF_ERROR(tier->device.check_stream(stream));
    SPILLWAY_ASSIGN_OR_RETURN(const Slice slice,
                              begin_sending(*gradient, values.size(), offset_elements));
    return send(*gradient->tensor, slice, values.data(), stream);
  }
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            gradient->range_of_bytes(offset_elements.value_or(0), values.size()));
  SPILLWAY_ASSIGN_OR_RETURN(const CopyPtr copy,
                            gatherer_.blank({gradient->claim->share, Slice::kGradient, range}));
  Slice slice;
  {
    SPILLWAY_ASSIGN_OR_RETURN(const Lease lease,
                              local_.lease(copy->tensor->id, Access::kOverwrite, stream));
    SPILLWAY_ASSIGN_OR_RETURN(slice, begin_sending(*gradient, values.size(), offset_elements));
    SPILLWAY_RETURN_IF_ERROR(core_->fail_device(
        *gradient->tensor, tier->device.copy(stream, tier::Direction::kWithin, lease.bytes().data(),
                                             values.data(), values.size())));
  }
  return finish_hand_in(HandIn{slice, copy});
}

absl::Status Ranks::finish_hand_in(std::optional<HandIn> next) {
  {
    const MutexLock lock(mutex_);
    std::swap(hand_in_, next);
  }
  return next ? exchange_.fail(send_copy(*next->copy, next->slice)) : absl::OkStatus();
}

absl::Status Ranks::end_backward() {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  SPILLWAY_RETURN_IF_ERROR(finish_hand_in(std::nullopt));
  exchange_.end_pass();
  return absl::OkStatus();
}

absl::Status Ranks::reset(TensorId id, bool present) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr gradient, find_gradient(id));
  SPILLWAY_RETURN_IF_ERROR(lock_and_check_unleased(*gradient->tensor));
  Mark old;
  {
    const MutexLock lock(mutex_);
    old = std::exchange(gradient->mark, {.present = static_cast<uint64_t>(present)});
  }
  shares_.discard(gradient->share(), old.version);
  return absl::OkStatus();
}

absl::Status Ranks::settle(Handle& gradient, const std::string& what, bool writes) {
  const Version version = start(gradient, /*present=*/writes);
  SPILLWAY_ASSIGN_OR_RETURN(const Meeting meeting,
                            meet(what, wire::packed(version), gradient.tensor.get()));
  for (const std::string& note : meeting.met.notes) {
    if (wire::unpacked<Version>(note) != version) return versions_differ(*gradient.share().tensor);
  }
  return exchange_.fail(shares_.gradient(gradient.share(), version).status());
}

absl::StatusOr<Ranks::Mark> Ranks::mark_of(const Parameter& parameter) const {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr weights, find(parameter.weights));
  if (parameter.gradient == TensorId::kNone) return Mark{};
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr gradient, find_gradient(parameter.gradient));
  if (gradient->claim != weights->claim || parameter.offset_elements != 0) {
    return absl::InvalidArgumentError(gradient->tensor->name() + " was not made for all of " +
                                      weights->tensor->name());
  }
  SPILLWAY_RETURN_IF_ERROR(lock_and_check_unleased(*gradient->tensor));
  const MutexLock lock(mutex_);
  return gradient->mark;
}

// A gradient that only some ranks have counts as zeros on the others.
absl::StatusOr<std::vector<Parameter>> Ranks::settle(std::span<const Parameter> parameters,
                                                     const std::string& what) {
  std::vector<SharePtr> shares;
  std::vector<uint64_t> serials;
  const auto own_marks = [&]() -> absl::StatusOr<std::string> {
    std::vector<Mark> marks;
    for (const Parameter& parameter : parameters) {
      SPILLWAY_ASSIGN_OR_RETURN(marks.emplace_back(), mark_of(parameter));
      SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr weights, find(parameter.weights));
      serials.push_back(shares.emplace_back(weights->claim->share)->serial);
    }
    return wire::packed(checksum(std::as_bytes(std::span(serials))), marks);
  };
  SPILLWAY_ASSIGN_OR_RETURN(const Meeting meeting, meet(what, own_marks()));

  std::vector<Mark> agreed(parameters.size());
  for (std::string_view note : meeting.met.notes) {
    uint64_t list = 0;
    std::vector<Mark> marks;
    wire::take(note, list);
    wire::take(note, marks);
    if (list != checksum(std::as_bytes(std::span(serials)))) {
      return absl::FailedPreconditionError("the ranks " + what +
                                           " with different parameters; give each the same list");
    }
    for (size_t i = 0; i < agreed.size(); ++i) {
      const auto& [version, present] = marks[i];
      if (present == 0) continue;
      if (version.started() && agreed[i].version.started() && version != agreed[i].version)
        return versions_differ(*shares[i]->tensor);
      agreed[i] = {std::max(version, agreed[i].version), present};
    }
  }
  std::vector<Parameter> own(parameters.begin(), parameters.end());
  for (size_t i = 0; i < own.size(); ++i) {
    own[i].gradient = TensorId::kNone;
    if (agreed[i].present == 0) continue;
    const absl::StatusOr<TensorId> mean = shares_.gradient(*shares[i], agreed[i].version);
    SPILLWAY_RETURN_IF_ERROR(exchange_.fail(mean.status()));
    own[i].gradient = *mean;
  }
  return own;
}

absl::Status Ranks::unscale_grad(std::span<const Parameter> parameters, double loss_scale) {
  const std::string what = absl::StrFormat("divide gradients by %.17g", loss_scale);
  SPILLWAY_ASSIGN_OR_RETURN(const auto own, settle(parameters, what));
  return agree(what, empty_note(engine::unscale_grad(*core_, own, loss_scale))).status();
}

absl::StatusOr<Clipping> Ranks::clip_grad_norm(std::span<const Parameter> parameters,
                                               double max_norm) {
  const std::string what = absl::StrFormat("clip gradients to %.17g", max_norm);
  SPILLWAY_ASSIGN_OR_RETURN(const auto own, settle(parameters, what));
  std::optional<Meeting> until_scaled;
  return engine::clip_grad_norm(*core_, own, max_norm, [&](const absl::StatusOr<double>& squares) {
    return add_up(what, squares, until_scaled);
  });
}

absl::StatusOr<bool> Ranks::step(std::span<const ParameterGroup> groups) {
  std::string what = "step";
  std::vector<Parameter> all;
  for (const auto& [parameters, options] : groups) {
    absl::StrAppendFormat(&what, " (%d parameters, %s)", parameters.size(), text_of(options));
    all.insert(all.end(), parameters.begin(), parameters.end());
  }
  SPILLWAY_ASSIGN_OR_RETURN(const auto own, settle(all, what));
  std::vector<ParameterGroup> own_groups;
  for (std::span<const Parameter> rest = own; const auto& [parameters, options] : groups) {
    own_groups.push_back({rest.first(parameters.size()), options});
    rest = rest.subspan(parameters.size());
  }

  // No rank may read this one's old weights after it has itself stepped.
  std::optional<Meeting> until_launched;
  absl::StatusOr<bool> taken = engine::step(*core_, own_groups, [&](const auto& non_finite) {
    return add_up(what, non_finite, until_launched);
  });
  if (!until_launched) return taken;
  SPILLWAY_RETURN_IF_ERROR(exchange_.fail(taken.status()));
  for (const Parameter& parameter : all) {
    SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr weights, find(parameter.weights));
    const MutexLock lock(mutex_);
    Version& started = weights->share().started;
    started = {started.steps + 1, 0};
  }
  gatherer_.begin_phase(optimizer_of(groups));
  return taken;
}

}  // namespace spillway::engine
