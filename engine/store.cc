#include "spillway/store.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "engine/device_access.h"
#include "optim/adam.h"

namespace spillway {
namespace {

absl::StatusOr<engine::Segment> range_of(const engine::Tensor& tensor, uint64_t offset_elements,
                                         size_t bytes) {
  if (bytes % size_of(tensor.dtype) != 0) {
    return absl::InvalidArgumentError(absl::StrCat(tensor.name(), " holds ",
                                                   to_string(tensor.dtype), ", and ", bytes,
                                                   " bytes are not a whole number of those"));
  }
  return engine::check_range(tensor, offset_elements, bytes / size_of(tensor.dtype));
}

}  // namespace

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
  SPILLWAY_ASSIGN_OR_RETURN(const Settings settings, Settings::resolve(config));
  SPILLWAY_ASSIGN_OR_RETURN(auto core, engine::Core::create(settings));
  return Store(std::move(core));
}

absl::StatusOr<TensorId> Store::add(const TensorSpec& spec) { return core_->add(spec); }

void Store::remove(TensorId tensor) { core_->remove(tensor); }

void Store::rename(TensorId tensor, const std::string& name) {
  if (const auto found = core_->find(tensor); found.ok()) (*found)->rename(name);
}

absl::Status Store::reserve() {
  SPILLWAY_RETURN_IF_ERROR(core_->health());
  return core_->store->reserve();
}

absl::Status Store::check_fits(std::span<const TensorId> tensors, Tier tier) const {
  std::vector<std::string> names;
  std::vector<uint64_t> bytes;
  for (const TensorId tensor : tensors) {
    SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find(tensor));
    names.push_back(found->name());
    bytes.push_back(found->bytes());
  }
  absl::Status status;
  if (tier == Tier::kDevice) {
    SPILLWAY_ASSIGN_OR_RETURN(engine::DeviceTier* const device, core_->require_device());
    status = device->replicas.check_fits(bytes);
  } else if (tier == Tier::kHost) {
    status = core_->store->check_fits(bytes);
  }
  return status.ok() || names.empty() ? status : engine::with_names(status, names);
}

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges) {
  SPILLWAY_ASSIGN_OR_RETURN(auto borrowing, engine::HostBorrowing::begin(core_, ranges));
  return Lease(std::move(borrowing));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access) {
  const Range range{tensor, access};
  return lease({&range, 1});
}

absl::Status Store::use_device(int index) { return core_->use_device(index); }

absl::StatusOr<Lease> Store::lease(std::span<const Range> ranges, DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(auto borrowing, engine::DeviceBorrowing::begin(core_, ranges, stream));
  return Lease(std::move(borrowing));
}

absl::StatusOr<Lease> Store::lease(TensorId tensor, Access access, DeviceStream stream) {
  const Range range{tensor, access};
  return lease({&range, 1}, stream);
}

void Store::release_device_memory() {
  if (!core_->forked() && core_->device() != nullptr) core_->device()->replicas.give_way();
}

absl::Status Store::write(TensorId tensor, std::span<const std::byte> bytes,
                          uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range, range_of(*found, offset_elements, bytes.size()));
  return engine::write(*core_, *found, range, bytes.data());
}

absl::Status Store::read(TensorId tensor, std::span<std::byte> bytes, uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range, range_of(*found, offset_elements, bytes.size()));
  return engine::read(*core_, *found, range, bytes.data());
}

void Store::prefetch(TensorId tensor) {
  const auto found = core_->find(tensor);
  if (!found.ok()) return;
  engine::Tensor& wanted = **found;
  const MutexLock lock(wanted.mutex);
  if (wanted.values) core_->store->prefetch(tier::whole(wanted.values), core_->prefetcher.now());
}

Stats Store::stats() const {
  if (core_->forked()) return {};
  Stats stats = core_->store->stats();
  core_->stall_log.report(stats);
  if (const engine::DeviceTier* const tier = core_->device()) {
    tier->replicas.report(stats);
    stats.device_name = tier->device.name();
    stats.uploaded_bytes = tier->uploader.uploaded_bytes();
    stats.downloaded_bytes = tier->downloader.downloaded_bytes();
  }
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
  SPILLWAY_RETURN_IF_ERROR(core_->store->set_thresholds(thresholds));
  core_->prefetcher.set_depths(thresholds);
  return absl::OkStatus();
}

}  // namespace spillway
