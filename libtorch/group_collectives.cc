#include "libtorch/group_collectives.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <bit>
#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "libtorch/gloo.h"

namespace spillway::libtorch {
namespace {

at::Tensor tensor_of(std::span<const std::byte> bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): LibTorch has no constant tensors.
  return at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, c10::kByte);
}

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
    if (uses_nccl(group)) split_nccl(group, name);
  }

  // Shutting down would wait for ranks that may have died.
  ~GroupCollectives() override {
    if (nccl_) attempt([&] { nccl_->abort(); }).IgnoreError();
  }

  int rank() const override { return host_->getRank(); }
  int ranks() const override { return host_->getSize(); }
  std::chrono::milliseconds timeout() const override { return timeout_; }

  absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    return attempt([&] {
      at::Tensor from = tensor_of(own), to = tensor_of(all);
      host_->_allgather_base(to, from)->wait();
    });
  }

  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                          std::span<std::byte> received,
                          std::span<const uint64_t> received_bytes) override {
    return attempt([&] {
      std::vector<int64_t> from_sizes(sent_bytes.begin(), sent_bytes.end());
      std::vector<int64_t> to_sizes(received_bytes.begin(), received_bytes.end());
      at::Tensor from = tensor_of(sent), to = tensor_of(received);
      if (!stream_) {
        host_->alltoall_base(to, from, to_sizes, from_sizes)->wait();
        return;
      }
      const c10::StreamGuard guard(*stream_);
      at::Tensor up = first_of(up_, from.numel(), stream_->device()).copy_(from);
      at::Tensor down = first_of(down_, to.numel(), stream_->device());
      nccl_->getBackend(c10::kCUDA)->alltoall_base(down, up, to_sizes, from_sizes)->wait(timeout_);
      to.copy_(down);
    });
  }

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
    std::vector<int> all(group.getSize());
    std::iota(all.begin(), all.end(), 0);
    // An exchange is to time out with an error before NCCL's watchdog ends the process.
    nccl_ = group.splitGroup(all, 2 * timeout_, std::nullopt, name, "spillway");
    // The default stream would make each exchange wait for the model's kernels.
    stream_ = c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(*device);
  }

  // The buffers are kept, so that a card which fills later cannot fail an exchange.
  static at::Tensor first_of(at::Tensor& buffer, int64_t bytes, c10::Device device) {
    if (!buffer.defined() || buffer.numel() < bytes) {
      const auto room = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
      buffer = at::empty({room}, at::TensorOptions(device).dtype(c10::kByte));
    }
    return buffer.narrow(0, 0, bytes);
  }

  template <typename Call>
  absl::Status attempt(const Call& call) const {
    std::string cause;
    try {
      call();
      return absl::OkStatus();
    } catch (const c10::Error& error) {
      cause = error.what_without_backtrace();
    } catch (const std::exception& error) {
      cause = error.what();
    }
    return absl::UnavailableError("another rank has died or cannot be reached: " + cause);
  }

  const std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Backend> host_;
  c10::intrusive_ptr<c10d::ProcessGroup> nccl_;
  std::optional<c10::Stream> stream_;
  at::Tensor up_;
  at::Tensor down_;
};

}  // namespace

std::shared_ptr<Collectives> collectives_on(c10d::ProcessGroup& group) {
  return std::make_shared<GroupCollectives>(group);
}

}  // namespace spillway::libtorch
