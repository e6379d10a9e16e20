#include "libtorch/ranks/group_collectives.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/notice.h"
#include "libtorch/ranks/gloo.h"
#include "libtorch/ranks/nccl.h"
#include "libtorch/storage/devices.h"

namespace spillway::libtorch {
namespace {

at::Tensor tensor_of(std::span<const std::byte> bytes, c10::Device device) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): LibTorch has no constant tensors.
  return bytes_at(const_cast<std::byte*>(bytes.data()), bytes.size(), device);
}

template <typename Call>
absl::Status attempt(const Call& call) {
  std::string cause;
  try {
    call();
    return absl::OkStatus();
  } catch (const c10::OutOfMemoryError& error) {
    return absl::ResourceExhaustedError(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  return absl::UnavailableError("another rank has died or cannot be reached: " + cause);
}

c10::intrusive_ptr<c10d::Work> start_all_to_all(c10d::Backend& backend, c10::Device device,
                                                std::span<const std::byte> sent,
                                                std::span<const uint64_t> sent_bytes,
                                                std::span<std::byte> received,
                                                std::span<const uint64_t> received_bytes) {
  std::vector<int64_t> from_sizes(sent_bytes.begin(), sent_bytes.end());
  std::vector<int64_t> to_sizes(received_bytes.begin(), received_bytes.end());
  at::Tensor from = tensor_of(sent, device), to = tensor_of(received, device);
  return backend.alltoall_base(to, from, to_sizes, from_sizes);
}

class NcclCollectives final : public DeviceCollectives {
 public:
  // The default stream would make each exchange wait for the model's kernels.
  NcclCollectives(c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device,
                  std::chrono::milliseconds timeout)
      : nccl_(std::move(nccl)),
        stream_(c10::impl::VirtualGuardImpl(c10::kCUDA)
                    .getStreamFromGlobalPool(device, /*isHighPriority=*/true)),
        timeout_(timeout) {}
  // Shutting down would wait for ranks that may have died.
  ~NcclCollectives() override {
    attempt([&] { nccl_->abort(); }).IgnoreError();
  }

  int device() const override { return stream_.device_index(); }
  DeviceStream stream() const override { return {stream_.native_handle()}; }

  // Nothing is allocated later, so that a card which fills cannot fail an exchange.
  absl::StatusOr<std::byte*> allocate(uint64_t bytes) override {
    SPILLWAY_RETURN_IF_ERROR(attempt([&] {
      const c10::StreamGuard guard(stream_);
      buffers_ =
          at::empty({static_cast<int64_t>(bytes)}, at::device(stream_.device()).dtype(c10::kByte));
      sum_ = at::empty({kSumElements}, at::device(stream_.device()).dtype(c10::kFloat));
    }));
    return static_cast<std::byte*>(buffers_.mutable_data_ptr());
  }

  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                          std::span<std::byte> received,
                          std::span<const uint64_t> received_bytes) override {
    return attempt([&] {
      const c10::StreamGuard guard(stream_);
      const auto work =
          start_all_to_all(*nccl_, stream_.device(), sent, sent_bytes, received, received_bytes);
      await(*work);
    });
  }

  absl::Status mean(DType dtype, std::span<const std::byte* const> addends,
                    std::span<std::byte> result) override {
    return attempt([&] {
      const c10::StreamGuard guard(stream_);
      const auto elements = static_cast<int64_t>(result.size() / size_of(dtype));
      for (int64_t at = 0; at < elements; at += kSumElements) {
        const at::Tensor sum = sum_.narrow(0, 0, std::min(kSumElements, elements - at));
        const auto part_of = [&](const std::byte* data) {
          return tensor_on(tensor_of({data, result.size()}, stream_.device()).storage(),
                           type_of(dtype), {sum.numel(), 1, at});
        };
        sum.copy_(part_of(addends[0]));
        for (const std::byte* addend : addends.subspan(1)) sum.add_(part_of(addend));
        part_of(result.data()).copy_(sum.mul_(1 / static_cast<float>(nccl_->getSize())));
      }
    });
  }

 private:
  static constexpr int64_t kSumElements = 2 << 20;

  // The work's own wait sleeps for ten milliseconds at a time, which is many exchanges.
  void await(c10d::Work& work) const {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    while (!work.isCompleted() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    work.wait(std::chrono::milliseconds(1));  // throws if it has failed, or is not done
  }

  const c10::intrusive_ptr<c10d::Backend> nccl_;
  const c10::Stream stream_;
  const std::chrono::milliseconds timeout_;
  at::Tensor buffers_;
  at::Tensor sum_;
};

// Rounds are small and many, so they always go over Gloo. Tensors go over NCCL if the group has it.
class GroupCollectives final : public Collectives {
 public:
  explicit GroupCollectives(c10d::ProcessGroup& group)
      : timeout_(group.getDefaultBackend()->getBackendOptions()->timeout) {
    const c10::intrusive_ptr<c10d::Store> store = group.getStore();
    TORCH_CHECK(store, "spillway: this process group has no store, through which ranks could meet");
    const int rank = group.getRank();
    const std::string name = c10::str("spillway/", store->add(c10::str("spillway/made/", rank), 1));
    host_ = make_gloo(c10::make_intrusive<c10d::PrefixStore>(name, store), rank, group.getSize(),
                      timeout_);
    if (uses_nccl(group) && group.getSize() > 1) split_nccl(group, name);
  }

  int rank() const override { return host_->getRank(); }
  int ranks() const override { return host_->getSize(); }
  std::chrono::milliseconds timeout() const override { return timeout_; }

  absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    return attempt([&] {
      at::Tensor from = tensor_of(own, c10::kCPU), to = tensor_of(all, c10::kCPU);
      host_->_allgather_base(to, from)->wait();
    });
  }

  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                          std::span<std::byte> received,
                          std::span<const uint64_t> received_bytes) override {
    return attempt([&] {
      start_all_to_all(*host_, c10::kCPU, sent, sent_bytes, received, received_bytes)->wait();
    });
  }

  DeviceCollectives* on_device() override { return nccl_.get(); }

 private:
  static bool uses_nccl(c10d::ProcessGroup& group) {
    return std::ranges::any_of(group.getDeviceTypes(), [&](c10::Device device) {
      return device.is_cuda() && group.getBackend(c10::kCUDA)->getBackendName() == "nccl";
    });
  }

  void split_nccl(c10d::ProcessGroup& group, const std::string& name) {
    const std::optional<c10::Device> device = group.getBoundDeviceId();
    TORCH_CHECK(device, "spillway: an NCCL group has to know its GPU; pass device_id to ",
                "init_process_group, or call setBoundDeviceId");
    const c10::intrusive_ptr<c10d::Backend> parent = group.getBackend(c10::kCUDA);
    // A split changes the options that it is given, and shares them with what it makes.
    const c10::intrusive_ptr<c10d::Backend::Options> options = copy_nccl_options(*parent);
    if (!options) {
      return notice("ranks exchange tensors over Gloo, since Spillway was built without nccl.h");
    }
    options->group_name = name;
    // An exchange is to time out with an error before NCCL's watchdog ends the process.
    options->timeout = 2 * timeout_;
    std::vector<int> all(group.getSize());
    std::iota(all.begin(), all.end(), 0);
    const c10::DeviceGuard guard(*device);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(name + "/nccl", group.getStore());
    nccl_ =
        std::make_unique<NcclCollectives>(parent->split(store, all, options), *device, timeout_);
  }

  const std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Backend> host_;
  std::unique_ptr<NcclCollectives> nccl_;
};

}  // namespace

std::shared_ptr<Collectives> collectives_on(c10d::ProcessGroup& group) {
  return std::make_shared<GroupCollectives>(group);
}

}  // namespace spillway::libtorch
