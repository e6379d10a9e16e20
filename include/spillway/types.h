// The vocabulary that the other headers share.
//
// In all of them, a struct is a plain value that owns its fields, unless one is a pointer or a
// span. A call keeps no pointer, span or reference once it has returned, unless it says so. An
// object that was moved from can only be destroyed or assigned to. The namespaces within `spillway`
// are private.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

namespace spillway {

// A size in bytes.
class Bytes {
 public:
  constexpr Bytes() = default;
  constexpr explicit Bytes(uint64_t count) : count_(count) {}
  static constexpr Bytes kib(uint64_t count) { return Bytes(count << 10); }
  static constexpr Bytes mib(uint64_t count) { return Bytes(count << 20); }
  static constexpr Bytes gib(uint64_t count) { return Bytes(count << 30); }

  constexpr uint64_t count() const { return count_; }
  constexpr auto operator<=>(const Bytes&) const = default;

 private:
  uint64_t count_ = 0;
};

// For people to read: "768 MiB", "1.25 GiB".
std::string to_string(Bytes bytes);

// The three floating-point types can be trained. Anything else is stored as kByte.
enum class DType { kFloat32, kBFloat16, kFloat16, kByte };

constexpr size_t size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kByte ? 1 : 2;
}
std::string to_string(DType dtype);

// Never reused within a store.
enum class TensorId : uint64_t { kNone };

// Where bytes live, fastest first.
enum class Tier { kDevice, kHost, kDisk };

// A queue of work on the device: `DeviceStream{stream}` for a cudaStream_t.
struct DeviceStream {
  void* handle = nullptr;
};

// What a tensor is for. Thresholds and statistics go by role.
enum class Role { kParameter, kGradient, kOptimizerState, kActivation };
inline constexpr std::array kRoles = {Role::kParameter, Role::kGradient, Role::kOptimizerState,
                                      Role::kActivation};
std::string to_string(Role role);

// One value for each role.
template <typename T>
struct PerRole {
  T parameter{};
  T gradient{};
  T optimizer_state{};
  T activation{};

  constexpr T& operator[](Role role) { return pick(*this, role); }
  constexpr const T& operator[](Role role) const { return pick(*this, role); }

 private:
  static constexpr auto& pick(auto& self, Role role) {
    if (role == Role::kParameter) return self.parameter;
    if (role == Role::kGradient) return self.gradient;
    return role == Role::kOptimizerState ? self.optimizer_state : self.activation;
  }
};

// What the holder of a lease may do with the bytes.
enum class Access {
  kRead,
  kWrite,      // read and change them
  kOverwrite,  // write every one of them: each starts as its old value or as zero
};

// The hyperparameters of one step. The defaults are those of LibTorch's AdamW.
struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  // True for AdamW, which decays the weight. False for Adam, which adds the decay to the gradient.
  bool decoupled_weight_decay = true;
  bool amsgrad = false;

  bool operator==(const AdamOptions&) const = default;
};

// The same for stochastic gradient descent. They mean what they do in PyTorch's SGD.
struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;

  bool operator==(const SgdOptions&) const = default;
};

// A way to update weights, with its hyperparameters. The kinds are in the order of the variant.
using RuleOptions = std::variant<AdamOptions, SgdOptions>;
enum class RuleKind { kAdam, kSgd };

enum class StateFormat {
  // An fp32 master weight and fp32 moments: 12 bytes for a bf16 parameter, its weight included.
  kExact,
  // 8-bit moments, and a 24-bit master for bf16: 5.25 bytes. They are rounded at random, in the
  // same way in every run. The maximum of amsgrad and the momentum of SGD stay fp32.
  kCompact,
};

// An optimizer state apart from its arrays, which are those that a checkpoint has of it. Adam has m
// and v, or the codes and the scales of compact state, and then the maximum if `amsgrad` is set.
// SGD has one array if `momentum` is set, and otherwise none.
struct StateSummary {
  StateFormat format = StateFormat::kExact;
  uint64_t steps = 0;
  uint64_t seed = 0;  // of compact state's rounding
  bool amsgrad = false;
  RuleKind rule = RuleKind::kAdam;
  bool momentum = false;
};

}  // namespace spillway
