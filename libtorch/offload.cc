#include "core/notice.h"
#include "libtorch/autograd/saved_tensors.h"
#include "libtorch/dispatch/intercept.h"
#include "libtorch/interleave/interleave.h"
#include "libtorch/kernel_lease.h"
#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/ranks/group_collectives.h"
#include "libtorch/storage/adoption.h"
#include "libtorch/storage/announcements.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/modules.h"
#include "libtorch/storage/placement.h"
#include "libtorch/storage/rank_buffers.h"
#include "libtorch/train/dry_run.h"
#include "libtorch/train/other_optimizers.h"
#include "spillway/libtorch.h"

namespace spillway {

using libtorch::check;

struct TensorLease::Impl {
  libtorch::KernelLease lease;
};

void TensorLease::Deleter::operator()(Impl* impl) const { delete impl; }

namespace {

std::shared_ptr<libtorch::Runtime> start(absl::StatusOr<Engine> engine) {
  auto runtime = libtorch::Runtime::create(check(std::move(engine)));
  libtorch::install_interceptor();
  libtorch::install_cpu_allocator();
  libtorch::install_saved_tensor_hooks();
  libtorch::announce_start(*runtime);
  return runtime;
}

}  // namespace

Offload::Offload(const Config& config) : runtime_(start(Engine::create(config))) {}

Offload::Offload(const Config& config, c10d::ProcessGroup& group)
    : runtime_(start(Engine::create(config, libtorch::collectives_on(group)))) {}

int Offload::rank() const { return runtime_->engine.rank(); }

int Offload::ranks() const { return runtime_->engine.ranks(); }

const std::shared_ptr<libtorch::Runtime>& libtorch::runtime_of(const Offload& offload) {
  return offload.runtime_;
}

Offload Offload::process_default() {
  static const Offload instance;
  return instance;
}

torch::Device Offload::device(int index) const {
  const torch::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  const absl::Status status = libtorch::use_device(runtime_, gpu);
  if (!absl::IsUnavailable(status)) {
    check(status);
    return gpu;
  }
  notice("running on the CPU, because " + std::string(status.message()));
  return torch::kCPU;
}

void Offload::manage(torch::nn::Module& module, torch::Device device) const {
  place(module, {.device = device});
  manage(module);
}

void Offload::place(torch::nn::Module& module, const BuildOptions& options) const {
  libtorch::move_module(runtime_, module, {options.device, options.dtype});
}

void Offload::manage(const torch::nn::Module& module) const {
  const libtorch::Runtime::Turn turn = runtime_->take_turn();
  libtorch::adopt_module(runtime_, module);
  libtorch::broadcast_new_buffers(*runtime_, module);
}

void Offload::manage(const std::vector<torch::Tensor>& tensors) const {
  const libtorch::Runtime::Turn turn = runtime_->take_turn();
  libtorch::Adoption adoption(runtime_);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined())
      adoption.add(tensors[i], libtorch::describe("tensor", i, tensors[i]), /*shared=*/true);
  }
  for (libtorch::ManagedStorage* storage : adoption.commit()) storage->warn_still_mirrored();
}

void Offload::manage(torch::optim::Optimizer& optimizer) const {
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups())
    manage(group.params());
  libtorch::manage_state(optimizer);
}

void Offload::run_building(const std::function<void()>& make, const BuildOptions& options) const {
  libtorch::Building building(runtime_, options.initialize, /*finds_parameters=*/true);
  make();
  building.finish();
}

TensorLease Offload::lease(const std::vector<torch::Tensor>& tensors, Access access) const {
  // With kOverwrite the holder may fail half-way, and the rest has to keep its values.
  const at::TensorList all(tensors), none;
  const bool reads = access == Access::kRead;
  TensorLease result;
  result.impl_.reset(new TensorLease::Impl{{reads ? all : none, reads ? none : all}});
  return result;
}

void Offload::run_interleaved(size_t count, const std::function<void(size_t)>& work,
                              const std::type_info& kind) const {
  libtorch::Frontend nothing_more;
  libtorch::interleave(*runtime_, count, {work, kind.hash_code()}, nothing_more);
}

void Offload::synchronize() const { check(runtime_->engine.synchronize()); }

Stats Offload::stats() const { return runtime_->engine.stats(); }

MemoryReport Offload::memory_report() const {
  MemoryReport report = runtime_->engine.memory_report();
  runtime_->complete(report);
  return report;
}

Plan Offload::plan(const std::vector<std::function<void()>>& steps) const {
  return libtorch::dry_run(*runtime_, steps);
}

Thresholds Offload::thresholds() const { return runtime_->engine.thresholds(); }

void Offload::set_thresholds(const Thresholds& thresholds) const {
  check(runtime_->engine.set_thresholds(thresholds));
}

void Offload::set_budgets(const Budgets& budgets) const {
  check(runtime_->engine.set_budgets(budgets));
}

void Offload::set_lowest_tier(const torch::Tensor& tensor, Tier tier) const {
  libtorch::ManagedStorage* const storage = libtorch::ManagedStorage::of(tensor);
  TORCH_CHECK(storage != nullptr && storage->runtime() == runtime_,
              "spillway: this Offload does not manage the tensor; give it to an optimizer or to "
              "manage first");
  storage->set_lowest_tier(tier);
}

Config Offload::config() const { return runtime_->engine.config(); }

}  // namespace spillway
