// XXH3 with 64 bits, on the widest instructions that the CPU has.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

struct XXH3_state_s;

namespace spillway {

uint64_t checksum(std::span<const std::byte> bytes);

// The same, of bytes that come in parts.
class Checksum {
 public:
  Checksum();

  void add(std::span<const std::byte> bytes);
  // Of what was added since the last call.
  uint64_t finish();

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };
  std::unique_ptr<XXH3_state_s, Free> state_;
};

}  // namespace spillway
