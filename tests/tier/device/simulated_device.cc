#include "tests/tier/device/simulated_device.h"

#include <cstdlib>

#include "core/status.h"

namespace spillway::testing {
namespace {

std::shared_ptr<SimulatedGpu>& card() {
  // Never destroyed, since tensors in static variables may outlive anything.
  static auto* const gpu = new std::shared_ptr(std::make_shared<SimulatedGpu>(GpuModel{}));
  return *gpu;
}

bool is_skipped(tier::Reason reason) {
  static const char* const skipped = std::getenv("SIMULATED_GPU_SKIP");
  return skipped != nullptr && std::stoi(skipped) == static_cast<int>(reason);
}

class SimulatedDevice final : public tier::Device {
 public:
  ~SimulatedDevice() override {
    for (const DeviceStream stream : streams_) gpu_->destroy_stream(simulated(stream));
  }

  std::string name() const override { return "the simulated GPU"; }
  void adopt_thread() override {}

  absl::StatusOr<tier::DeviceMemory> memory() override {
    SPILLWAY_RETURN_IF_ERROR(health());
    return gpu_->memory();
  }
  absl::StatusOr<std::byte*> allocate(uint64_t bytes) override {
    SPILLWAY_RETURN_IF_ERROR(health());
    if (std::byte* const memory = gpu_->allocate(bytes)) return memory;
    return absl::ResourceExhaustedError("out of memory");
  }
  void free(std::byte* memory) override { gpu_->free(memory); }

  absl::Status pin(std::span<std::byte> host) override {
    SPILLWAY_RETURN_IF_ERROR(health());
    gpu_->pin(host);
    return absl::OkStatus();
  }
  void unpin(std::span<std::byte> host) override {
    gpu_->finish_all();
    gpu_->unpin(host.data());
  }

  DeviceStream upload_stream() const override { return streams_[0]; }
  DeviceStream download_stream() const override { return streams_[1]; }

  absl::Status check_stream(DeviceStream /*stream*/) override { return absl::OkStatus(); }
  bool is_lasting(DeviceStream /*stream*/) const override { return false; }
  absl::Status copy(DeviceStream stream, tier::Direction direction, std::byte* to,
                    const std::byte* from, uint64_t bytes) override {
    SPILLWAY_RETURN_IF_ERROR(health());
    gpu_->copy(simulated(stream), direction, to, from, bytes);
    return absl::OkStatus();
  }
  absl::Status copy(DeviceStream stream, const tier::Rows& rows) override {
    SPILLWAY_RETURN_IF_ERROR(health());
    gpu_->copy_rows(simulated(stream), rows);
    return absl::OkStatus();
  }
  absl::Status zero(DeviceStream stream, std::span<std::byte> memory) override {
    SPILLWAY_RETURN_IF_ERROR(health());
    gpu_->launch(simulated(stream), {}, [&gpu = *gpu_, memory](auto /*began*/) {
      std::fill_n(gpu.view(memory.data(), memory.size()), memory.size(), std::byte{});
    });
    return absl::OkStatus();
  }
  absl::StatusOr<tier::EventPtr> record(DeviceStream stream) override {
    SPILLWAY_RETURN_IF_ERROR(health(stream));
    return std::make_shared<const SimulatedEvent>(gpu_->record(simulated(stream)));
  }
  absl::Status wait(DeviceStream stream, const tier::Event& event, tier::Reason reason) override {
    if (!is_skipped(reason)) gpu_->wait(simulated(stream), point_of(event));
    return health();
  }
  absl::Status synchronize(const tier::Event& event, tier::Reason reason) override {
    if (!is_skipped(reason)) gpu_->synchronize(*point_of(event));
    return health();
  }

 private:
  struct SimulatedEvent final : tier::Event {
    explicit SimulatedEvent(std::shared_ptr<SimulatedGpu::Point> at) : point(std::move(at)) {}
    std::shared_ptr<SimulatedGpu::Point> point;
  };

  static const std::shared_ptr<SimulatedGpu::Point>& point_of(const tier::Event& event) {
    return static_cast<const SimulatedEvent&>(event).point;
  }
  // A card that has failed has stopped, so the copy that was under way on `stream` ends first.
  absl::Status health(std::optional<DeviceStream> stream = {}) {
    if (gpu_->healthy()) return absl::OkStatus();
    if (stream) gpu_->finish(simulated(*stream));
    return absl::InternalError("an injected fault");
  }

  const std::shared_ptr<SimulatedGpu> gpu_ = card();
  const std::array<DeviceStream, 2> streams_ = {{{gpu_->create_stream()}, {gpu_->create_stream()}}};
};

}  // namespace

const std::shared_ptr<SimulatedGpu>& simulated_gpu() { return card(); }

void replace_simulated_gpu(const GpuModel& model) {
  card() = std::make_shared<SimulatedGpu>(model);
}

}  // namespace spillway::testing

absl::StatusOr<std::unique_ptr<spillway::tier::Device>> spillway::tier::open_device(int index) {
  if (index != 0) return absl::InvalidArgumentError("there is no GPU " + std::to_string(index));
  return std::make_unique<testing::SimulatedDevice>();
}
