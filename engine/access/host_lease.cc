// Leases in host memory.

#include "core/status.h"
#include "engine/access/lease.h"

namespace spillway::engine {

class Leases::OnHost final : public OpenLease {
 public:
  OnHost(const Leases& home, Parts parts) : OpenLease(std::move(parts)), home_(home) {}
  ~OnHost() override {
    for (size_t i = 0; i < entered_; ++i) leave(parts_[i]);
  }

  std::span<std::byte> bytes(size_t range) const override { return pin_->bytes(range); }

 private:
  absl::Status place() override {
    absl::InlinedVector<tier::Extent, 2> extents;
    for (; entered_ < parts_.size(); ++entered_) {
      SPILLWAY_ASSIGN_OR_RETURN(extents.emplace_back(), enter(parts_[entered_]));
    }
    Stalls stall;
    auto pin = home_.store_.pin(extents, tier::Tenure::kHeld, stall);
    home_.copies_.charge(largest(), stall);
    if (!pin.ok()) return with_names(pin.status());
    pin_.emplace(*std::move(pin));
    for (size_t i = 0; i < parts_.size(); ++i) note_use(*parts_[i].tensor, extents[i]);
    return absl::OkStatus();
  }

  absl::StatusOr<tier::Extent> enter(LeasePart& part) const {
    Tensor& tensor = *part.tensor;
    SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(tensor));
    const MutexLock lock(tensor.mutex);
    SPILLWAY_RETURN_IF_ERROR(
        home_.tensors_.make_current(tensor, Tier::kHost, part, part.range.end));
    if (part.access != Access::kRead) {
      SPILLWAY_RETURN_IF_ERROR(home_.masters_.keep_replaced(tensor, part.range));
      ++tensor.leases.host_writers;
      tensor.note_change();
      home_.copies_.drop_replicas(tensor);
    }
    ++tensor.leases.host;
    const size_t width = size_of(tensor.dtype);
    return tier::Extent{tensor.values, part.range.begin * width, part.range.size() * width,
                        part.access};
  }

  void leave(const LeasePart& part) const {
    Tensor& tensor = *part.tensor;
    const MutexLock lock(tensor.mutex);
    --tensor.leases.host;
    if (part.access == Access::kRead) return;
    --tensor.leases.host_writers;
    ++tensor.changes;
    if (pin_ && tensor.is_gradient()) home_.tensors_.note_gradient_written(tensor, part.range);
    home_.masters_.drop_unchanged(tensor, part.range);
  }

  // The record leaves out parts that are written, as in loading.
  void note_use(const Tensor& tensor, const tier::Extent& extent) const {
    Schedule& schedule = home_.schedule_;
    const bool reads = extent.access == Access::kRead;
    if (tensor.is_gradient()) {
      if (!tensor.use_key.gradient) home_.store_.expect(extent, schedule.now());
      schedule.use_gradient(tensor.use_key, extent);
    } else if (tensor.role == Role::kActivation) {
      if (!reads) home_.store_.expect(extent, schedule.latest_next_use());
    } else if (reads || extent.bytes == tensor.bytes()) {
      schedule.use(tensor.use_key, {extent});
    } else {
      home_.store_.expect(extent, schedule.now());
    }
  }

  const Leases& home_;
  std::optional<tier::Pin> pin_;
};

std::unique_ptr<OpenLease> Leases::make_on_host(OpenLease::Parts parts) const {
  return std::make_unique<OnHost>(*this, std::move(parts));
}

}  // namespace spillway::engine
