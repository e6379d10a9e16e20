#include "libtorch/ranks/gloo.h"

#include <absl/strings/numbers.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "spillway/process_group.h"

namespace spillway {
namespace {

std::string variable(const char* name, const char* otherwise = nullptr) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  TORCH_CHECK(value != nullptr || otherwise != nullptr, "spillway: ", name, " is not set; start ",
              "the program with torchrun --no-python --nproc-per-node N");
  return value != nullptr ? value : otherwise;
}

int number_in(const char* name, int least, int most) {
  int number = 0;
  const std::string text = variable(name);
  TORCH_CHECK(absl::SimpleAtoi(text, &number) && number >= least && number <= most,
              "spillway: ", name, " is '", text, "'; it has to be a number from ", least, " to ",
              most);
  return number;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> libtorch::make_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                                      int rank, int ranks,
                                                      std::chrono::milliseconds timeout) {
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, ranks, c10d::ProcessGroupGloo::Options::create_default(timeout));
}

c10::intrusive_ptr<c10d::ProcessGroup> init_process_group(std::chrono::milliseconds timeout) {
  const int ranks = number_in("WORLD_SIZE", 1, INT32_MAX);
  const int rank = number_in("RANK", 0, ranks - 1);
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(number_in("MASTER_PORT", 1, UINT16_MAX)),
      .isServer = rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE", "") != "True",
      .timeout = timeout,
      .multiTenant = true};
  const auto tcp = c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), options);
  // torchrun's store outlives a restart of the ranks.
  const std::string attempt = "spillway/attempt-" + variable("TORCHELASTIC_RESTART_COUNT", "0");
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      c10::str(attempt, "/", tcp->add(c10::str(attempt, "/groups/", rank), 1)), tcp);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, ranks);
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO,
                    libtorch::make_gloo(store, rank, ranks, timeout));
  return group;
}

}  // namespace spillway
