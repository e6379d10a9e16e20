// What the machine offers this process, which in a container is less than what it has.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace spillway {

// These functions read proc/, sys/ and the cgroup (v1 or v2) file systems under `root`, which only
// tests change. The limits of a cgroup's ancestors count too. A file that cannot be read sets no
// limit.

// The lesser of the CPUs in the calling thread's affinity mask and the cgroup's quota, rounded up.
// At least 1.
int available_cpus(const std::filesystem::path& root = "/");

// The lesser of the kernel's MemAvailable and what the cgroup's limit leaves. Page cache that the
// kernel can reclaim counts as available.
uint64_t available_memory_bytes(const std::filesystem::path& root = "/");

// The lesser of the kernel's MemTotal and the cgroup's limit.
uint64_t total_memory_bytes(const std::filesystem::path& root = "/");

// The NUMA nodes that have a CPU of the calling thread's affinity mask, in order.
std::vector<unsigned> usable_nodes(const std::filesystem::path& root = "/");

// Under WSL2, what is free on the Windows drive C:. Linux's own file system is a growing file that
// is usually kept there, and reports all the room that it may ever grow to.
std::optional<uint64_t> windows_free_bytes(const std::filesystem::path& root = "/");

// The same for all processes that share this kernel, whatever their containers.
std::string machine_identity();

// Whatever the limits.
uint64_t installed_memory_bytes();

// This process's resident size, now and at its highest. The first costs a few microseconds.
uint64_t resident_bytes();
uint64_t peak_resident_bytes();

}  // namespace spillway
