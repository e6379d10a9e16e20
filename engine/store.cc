// The functions of spillway/store.h.

#include "spillway/store.h"

#include "core/status.h"
#include "engine/components.h"
#include "optim/adam.h"

namespace spillway {

using engine::Segment, engine::TensorAccessPtr;

Lease::Lease(std::shared_ptr<engine::Components> owner, std::unique_ptr<engine::OpenLease> open)
    : owner_(std::move(owner)), open_(std::move(open)) {}
Lease::Lease(Lease&&) noexcept = default;

Lease& Lease::operator=(Lease&& other) noexcept {
  Lease ended(std::move(other));
  owner_.swap(ended.owner_);
  open_.swap(ended.open_);
  return *this;
}

Lease::~Lease() {
  // A child must not take locks that threads of its parent may have held at the fork.
  if (open_ && owner_->health.forked()) std::ignore = open_.release();
}

std::span<std::byte> Lease::bytes(size_t range) const { return open_->bytes(range); }

float Lease::scale(size_t range) const { return open_->scale(range); }

absl::StatusOr<Store> Store::create(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(auto components, engine::Components::create(config, nullptr));
  return Store(std::move(components));
}

absl::StatusOr<TensorId> Store::add(const TensorSpec& spec) {
  SPILLWAY_ASSIGN_OR_RETURN(TensorAccessPtr made, components_->group->add(spec));
  return components_->registry.add(std::move(made));
}

void Store::remove(TensorId tensor) { components_->registry.remove(tensor); }

void Store::rename(TensorId tensor, const std::string& name) {
  if (const auto found = components_->registry.find(tensor); found.ok())
    (*found)->tensor->label->set(name);
}

absl::Status Store::reserve() {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  return components_->with_report(components_->store->reserve());
}

absl::Status Store::check_fits(std::span<const TensorId> tensors, Tier tier) const {
  std::vector<engine::TensorPtr> named;
  std::vector<uint64_t> bytes;
  for (const TensorId id : tensors) {
    SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(id));
    named.push_back(found->tensor);
    bytes.push_back(found->elements * size_of(found->tensor->dtype));
  }
  absl::Status status;
  if (tier == Tier::kDevice) {
    SPILLWAY_ASSIGN_OR_RETURN(tier::DeviceTier* const device, components_->device.require());
    status = device->replicas.check_fits(bytes);
  } else if (tier == Tier::kHost) {
    status = components_->store->check_fits(bytes);
  }
  return status.ok() || named.empty() ? status
                                      : components_->with_report(engine::with_names(status, named));
}

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges) {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  SPILLWAY_ASSIGN_OR_RETURN(
      auto open, components_->with_report(components_->leases.open(ranges, std::nullopt)));
  return Lease(components_, std::move(open));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access) {
  const Range range{tensor, access};
  return lease({&range, 1});
}

absl::Status Store::use_device(int index) {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  // The buffer of a save would be in the way.
  if (components_->device.get() == nullptr) components_->latest_save.finish();
  return components_->with_report(components_->budgets.use_device(index));
}

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges, DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(auto open,
                            components_->with_report(components_->leases.open(ranges, stream)));
  return Lease(components_, std::move(open));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access, DeviceStream stream) {
  const Range range{tensor, access};
  return lease({&range, 1}, stream);
}

void Store::release_device_memory() {
  tier::DeviceTier* const device = components_->device.get();
  if (device != nullptr && !components_->health.forked()) device->replicas.give_way();
}

Bytes Store::release_device_memory(Bytes coming) {
  tier::DeviceTier* const device = components_->device.get();
  return Bytes(
      device == nullptr || components_->health.forked() ? 0 : device->make_way(coming.count()));
}

absl::Status Store::release_host_memory(Bytes coming) {
  if (components_->health.forked()) return absl::OkStatus();
  absl::Status status;
  do {
    status = components_->store->limit().make_way(coming.count());
  } while (absl::IsResourceExhausted(status) && components_->free_spare(Tier::kHost));
  return components_->with_report(status);
}

absl::Status Store::write(TensorId tensor, std::span<const std::byte> bytes,
                          uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            engine::range_of_bytes(*found, offset_elements, bytes.size()));
  return components_->with_report(found->write(range, bytes.data()));
}

absl::Status Store::read(TensorId tensor, std::span<std::byte> bytes, uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            engine::range_of_bytes(*found, offset_elements, bytes.size()));
  return components_->with_report(found->read(range, bytes.data()));
}

absl::StatusOr<bool> Store::back_with_files(TensorId tensor, std::span<const FileRange> ranges) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const tier::SourceRuns runs, engine::runs_for(*found, ranges));
  if (runs.empty()) return false;
  return found->back_with(runs);
}

void Store::set_routed(TensorId tensor, uint64_t part_elements) {
  const auto found = components_->registry.find(tensor);
  if (!found.ok() || part_elements == 0) return;
  const engine::Tensor& own = *(*found)->tensor;
  if (own.sharding || own.role != Role::kParameter || own.elements % part_elements != 0) return;
  components_->schedule.route(own.id, part_elements * size_of(own.dtype),
                              own.elements / part_elements);
}

void Store::prefetch(const Range& range, Tier tier) {
  const auto found = components_->registry.find(range.tensor);
  if (!found.ok() || tier == Tier::kDisk) return;
  if (const auto part = (*found)->check_range(range.offset_elements, range.elements); part.ok())
    (*found)->prefetch(*part, range.tile, tier);
}

void Store::begin_block() {
  if (!components_->health.forked()) components_->schedule.set_in_block(true);
}

void Store::end_block() {
  if (!components_->health.forked()) components_->schedule.set_in_block(false);
}

MemoryReport Store::memory_report() const {
  return components_->health.forked() ? MemoryReport{} : components_->memory_report();
}

Stats Store::stats() const {
  if (components_->health.forked()) return {};
  Stats stats = components_->store->stats();
  components_->stalls.report(stats);
  components_->group->report(stats);
  components_->stepper.report(stats);
  components_->interleaver.report(stats);
  if (const tier::DeviceTier* const device = components_->device.get()) device->report(stats);
  stats.prefetch_depth_bytes = prefetch_depth().count();
  stats.simd = optim::simd_target();
  return stats;
}

Thresholds Store::thresholds() const {
  return components_->health.forked() ? Thresholds{} : components_->store->thresholds();
}

absl::Status Store::set_thresholds(const Thresholds& thresholds) {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  SPILLWAY_RETURN_IF_ERROR(
      components_->with_report(components_->store->set_thresholds(thresholds)));
  components_->schedule.update_depths();
  return absl::OkStatus();
}

absl::Status Store::set_budgets(const Budgets& budgets) {
  SPILLWAY_RETURN_IF_ERROR(components_->health.status());
  if (budgets.host) components_->latest_save.finish();
  // A write that was made on the device gets its room under the budgets that it was made under.
  if (tier::DeviceTier* const device = components_->device.get()) {
    Stalls unseen;
    device->downloader.await_all(unseen);
  }
  components_->logs.forget_limit();
  return components_->with_report(components_->budgets.set_budgets(budgets));
}

absl::Status Store::set_lowest_tier(TensorId tensor, Tier tier) {
  SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr found, components_->registry.find(tensor));
  const absl::Status status =
      found->tensor->is_gradient()
          ? absl::InvalidArgumentError(
                "a gradient's bytes come and go; set thresholds.lowest_tier.gradient instead")
          : found->set_lowest_tier(tier);
  return components_->with_report(
      annotate(status, "cannot keep " + found->tensor->name() + " there"));
}

Config Store::config() const {
  return components_->health.forked() ? components_->store->settings().config
                                      : components_->budgets.config();
}

Bytes Store::prefetch_depth() const { return Bytes(components_->store->read_ahead_bytes()); }

}  // namespace spillway
