#include "spillway/store.h"

#include "core/status.h"
#include "engine/device_access.h"
#include "engine/ranks.h"
#include "optim/adam.h"
#include "spillway/config_file.h"

namespace spillway {

Lease::Lease(std::unique_ptr<engine::Borrowing> borrowing) : borrowing_(std::move(borrowing)) {}
Lease::Lease(Lease&&) noexcept = default;

Lease& Lease::operator=(Lease&& other) noexcept {
  const Lease ended(std::exchange(borrowing_, std::move(other.borrowing_)));
  return *this;
}

Lease::~Lease() {
  // A child must not take locks that threads of its parent may have held at the fork.
  if (borrowing_ && borrowing_->forked()) std::ignore = borrowing_.release();
}

std::span<std::byte> Lease::bytes(size_t range) const { return borrowing_->bytes(range); }

absl::StatusOr<Store> Store::create(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(const Config overridden, with_environment(config));
  SPILLWAY_ASSIGN_OR_RETURN(const Settings settings, Settings::resolve(overridden));
  SPILLWAY_ASSIGN_OR_RETURN(auto core, engine::Core::create(settings));
  return Store(std::move(core));
}

bool Store::is_shared(TensorId tensor) const { return ranks_ && ranks_->shares(tensor); }

absl::StatusOr<TensorId> Store::add(const TensorSpec& spec) {
  return ranks_ && spec.shared ? ranks_->add(spec) : core_->add(spec);
}

void Store::remove(TensorId tensor) {
  if (!ranks_ || !ranks_->remove(tensor)) core_->remove(tensor);
}

void Store::rename(TensorId tensor, const std::string& name) {
  if (const auto found = core_->find(tensor); found.ok()) (*found)->label->set(name);
}

absl::Status Store::reserve() {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  return core_->with_report(core_->store->reserve());
}

absl::Status Store::check_fits(std::span<const TensorId> tensors, Tier tier) const {
  std::vector<std::shared_ptr<engine::Tensor>> found;
  std::vector<uint64_t> bytes;
  for (const TensorId tensor : tensors) {
    SPILLWAY_ASSIGN_OR_RETURN(found.emplace_back(), core_->find(tensor));
    bytes.push_back(found.back()->bytes());
    if (!is_shared(tensor)) continue;
    SPILLWAY_ASSIGN_OR_RETURN(bytes.back(), ranks_->bytes_of(tensor));
  }
  absl::Status status;
  if (tier == Tier::kDevice) {
    SPILLWAY_ASSIGN_OR_RETURN(engine::DeviceTier* const device, core_->require_device());
    status = device->replicas.check_fits(bytes);
  } else if (tier == Tier::kHost) {
    status = core_->store->check_fits(bytes);
  }
  return status.ok() || found.empty() ? status
                                      : core_->with_report(engine::with_names(status, found));
}

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges) {
  SPILLWAY_ASSIGN_OR_RETURN(auto borrowing,
                            core_->with_report(ranks_ && ranks_->shares_any(ranges)
                                                   ? ranks_->lease(ranges, std::nullopt)
                                                   : engine::HostBorrowing::begin(core_, ranges)));
  return Lease(std::move(borrowing));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access) {
  const Range range{tensor, access};
  return lease({&range, 1});
}

absl::Status Store::use_device(int index) { return core_->with_report(core_->use_device(index)); }

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges, DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(auto borrowing, core_->with_report(ranks_ && ranks_->shares_any(ranges)
                                                                   ? ranks_->lease(ranges, stream)
                                                                   : engine::DeviceBorrowing::begin(
                                                                         core_, ranges, stream)));
  return Lease(std::move(borrowing));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access, DeviceStream stream) {
  const Range range{tensor, access};
  return lease({&range, 1}, stream);
}

void Store::release_device_memory() {
  if (!core_->forked() && core_->device() != nullptr) core_->device()->replicas.give_way();
}

Bytes Store::release_device_memory(Bytes coming) {
  if (core_->forked() || core_->device() == nullptr) return {};
  return Bytes(core_->device()->make_way(coming.count()));
}

absl::Status Store::release_host_memory(Bytes coming) {
  if (core_->forked()) return absl::OkStatus();
  return core_->with_report(core_->store->limit().make_way(coming.count()));
}

absl::Status Store::write(TensorId tensor, std::span<const std::byte> bytes,
                          uint64_t offset_elements) {
  if (is_shared(tensor)) return ranks_->write(tensor, bytes, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::range_of(*found, offset_elements, bytes.size()));
  return core_->with_report(engine::write(*core_, *found, range, bytes.data()));
}

absl::Status Store::read(TensorId tensor, std::span<std::byte> bytes, uint64_t offset_elements) {
  if (is_shared(tensor)) return ranks_->read(tensor, bytes, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::range_of(*found, offset_elements, bytes.size()));
  return core_->with_report(engine::read(*core_, *found, range, bytes.data()));
}

void Store::prefetch(const Range& range, Tier tier) {
  if (tier == Tier::kDisk) return;
  is_shared(range.tensor) ? ranks_->prefetch(range) : engine::prefetch(*core_, range, tier);
}

MemoryReport Store::memory_report() const {
  return core_->forked() ? MemoryReport{} : core_->memory_report();
}

Stats Store::stats() const {
  if (core_->forked()) return {};
  Stats stats = core_->store->stats();
  core_->stall_log.report(stats);
  if (ranks_) ranks_->report(stats);
  if (const engine::DeviceTier* const tier = core_->device()) tier->report(stats);
  stats.prefetch_depth_bytes = core_->prefetcher.depth_bytes();
  stats.steps = core_->steps;
  stats.skipped_steps = core_->skipped_steps;
  stats.simd = optim::simd_target();
  return stats;
}

Thresholds Store::thresholds() const {
  return core_->forked() ? Thresholds{} : core_->store->thresholds();
}

absl::Status Store::set_thresholds(const Thresholds& thresholds) {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  SPILLWAY_RETURN_IF_ERROR(core_->with_report(core_->store->set_thresholds(thresholds)));
  core_->prefetcher.update_depths();
  return absl::OkStatus();
}

absl::Status Store::set_budgets(const Budgets& budgets) {
  return core_->with_report(core_->set_budgets(budgets));
}

absl::Status Store::set_lowest_tier(TensorId tensor, Tier tier) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(tensor));
  return core_->with_report(
      annotate(core_->set_lowest_tier(*found, tier), "cannot keep " + found->name() + " there"));
}

Config Store::config() const {
  return core_->forked() ? core_->store->settings().config : core_->config();
}

Bytes Store::prefetch_depth() const { return Bytes(core_->prefetcher.depth_bytes()); }

}  // namespace spillway
