#include "core/machine.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

#include "tests/support/scratch.h"

namespace spillway {
namespace {

// A machine with 1,024,000 bytes available and, until a test mounts some, no cgroups.
class Machine : public ::testing::Test {
 protected:
  Machine() {
    write("proc/meminfo", "MemTotal:  4000 kB\nMemFree:  10 kB\nMemAvailable:    1000 kB");
  }

  void write(const std::string& name, const std::string& text) {
    const std::filesystem::path file = root_.path() / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text << "\n";
  }

  void mount_v2(const std::string& own_path) {
    write("proc/self/cgroup", "0::" + own_path);
    write("proc/self/mountinfo",
          "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
          "30 22 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  }

  // As in a container on a host with both versions: only the subtree /box is mounted.
  void mount_v1() {
    write("proc/self/cgroup", "0::/\n5:cpuset:/other\n4:cpu,cpuacct:/box/job\n3:memory:/box/job");
    write("proc/self/mountinfo",
          "30 22 0:26 / /cg/unified rw - cgroup2 cgroup2 rw\n"
          "31 22 0:27 /box /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
          "32 22 0:28 /box /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
          "33 22 0:29 /box /cg/the\\040memory rw master:9 - cgroup cgroup rw,memory");
  }

  std::vector<unsigned> nodes() const { return usable_nodes(root_.path()); }
  int cpus() const { return available_cpus(root_.path()); }
  uint64_t memory_bytes() const { return available_memory_bytes(root_.path()); }

  std::optional<uint64_t> windows_bytes() const { return windows_free_bytes(root_.path()); }

  static int cpus_in_mask() {
    cpu_set_t mask;
    EXPECT_EQ(sched_getaffinity(0, sizeof mask, &mask), 0);
    return CPU_COUNT(&mask);
  }

 private:
  testing::ScratchDir root_;
};

TEST_F(Machine, WithoutCgroupsTheMaskAndMemAvailableDecide) {
  EXPECT_EQ(cpus(), cpus_in_mask());
  EXPECT_EQ(memory_bytes(), 1'024'000);
}

TEST_F(Machine, APinnedThreadHasOneCpu) {
  std::thread([&] {
    cpu_set_t mask{};
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_EQ(cpus(), 1);
  }).join();
}

TEST_F(Machine, V2QuotaIsRoundedUpAndInherited) {
  mount_v2("/a/b");
  write("cg/a/b/cpu.max", "max 100000");
  EXPECT_EQ(cpus(), cpus_in_mask());
  write("cg/a/b/cpu.max", "110000 100000");
  EXPECT_EQ(cpus(), std::min(2, cpus_in_mask()));
  write("cg/a/cpu.max", "20000 100000");
  EXPECT_EQ(cpus(), 1);
}

TEST_F(Machine, V1QuotaIsInherited) {
  mount_v1();
  write("cg/cpu,cpuacct/job/cpu.cfs_quota_us", "-1");
  write("cg/cpu,cpuacct/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpus(), cpus_in_mask());
  write("cg/cpu,cpuacct/cpu.cfs_quota_us", "50000");
  write("cg/cpu,cpuacct/cpu.cfs_period_us", "50000");
  EXPECT_EQ(cpus(), 1);
}

TEST_F(Machine, V2PageCacheIsAvailableButTmpfsIsNot) {
  mount_v2("/");
  write("cg/memory.max", "9000");
  write("cg/memory.current", "8000");
  write("cg/memory.stat", "anon 1000\nfile 7000\nshmem 4000\ninactive_file 2500\nactive_file 500");
  EXPECT_EQ(memory_bytes(), 9000 - 1000 - 4000);
}

TEST_F(Machine, V2AncestorWithTheLeastRoomDecides) {
  mount_v2("/a/b:c");
  write("cg/a/b:c/memory.max", "5000");
  write("cg/a/b:c/memory.current", "1000");
  write("cg/a/memory.max", "max");
  write("cg/a/memory.current", "8500");
  EXPECT_EQ(memory_bytes(), 4000);
  write("cg/a/memory.max", "9000");
  EXPECT_EQ(memory_bytes(), 500);
}

TEST_F(Machine, V2ThrottlingThresholdIsALimitAndMayAlreadyBePassed) {
  mount_v2("/");
  write("cg/memory.high", "3000");
  write("cg/memory.current", "1000");
  EXPECT_EQ(memory_bytes(), 2000);
  write("cg/memory.current", "3001");
  EXPECT_EQ(memory_bytes(), 0);
}

TEST_F(Machine, V1LimitCountsTheCacheOfDescendants) {
  mount_v1();
  write("cg/the memory/job/memory.limit_in_bytes", "9223372036854771712");  // none
  EXPECT_EQ(memory_bytes(), 1'024'000);
  write("cg/the memory/memory.limit_in_bytes", "9000");
  write("cg/the memory/memory.usage_in_bytes", "8000");
  write("cg/the memory/memory.stat",
        "inactive_file 1\ntotal_inactive_file 2500\ntotal_active_file 500");
  EXPECT_EQ(memory_bytes(), 4000);
  write("cg/the memory/job/memory.limit_in_bytes", "700");
  EXPECT_EQ(memory_bytes(), 700);
}

TEST_F(Machine, V1LimitOfAnAncestorThatIsNotMountedCounts) {
  mount_v1();
  write("cg/the memory/job/memory.limit_in_bytes", "9223372036854771712");
  write("cg/the memory/job/memory.usage_in_bytes", "1000");
  write("cg/the memory/job/memory.stat", "hierarchical_memory_limit 5000");
  EXPECT_EQ(memory_bytes(), 4000);
}

TEST_F(Machine, OnlyUnderWsl2DoesTheWindowsDriveCount) {
  write("mnt/c/pagefile.sys", "");
  write("proc/sys/kernel/osrelease", "6.1.0-18-amd64");
  EXPECT_EQ(windows_bytes(), std::nullopt);
  write("proc/sys/kernel/osrelease", "5.15.153.1-microsoft-standard-WSL2");
  EXPECT_GT(windows_bytes(), 0U);
}

TEST_F(Machine, AMountThatDoesNotHoldTheProcessSetsNoLimit) {
  mount_v2("/../elsewhere");
  write("cg/memory.max", "1");
  EXPECT_EQ(memory_bytes(), 1'024'000);
}

TEST_F(Machine, MalformedFilesSetNoLimit) {
  mount_v2("/");
  write("cg/cpu.max", "1 0");
  write("cg/memory.max", "");
  EXPECT_EQ(cpus(), cpus_in_mask());
  EXPECT_EQ(memory_bytes(), 1'024'000);
  write("proc/self/mountinfo", "-\n\n1 2 3 / /cg rw - cgroup2");
  write("cg/memory.max", "1");
  EXPECT_EQ(memory_bytes(), 1'024'000);
}

TEST(ThisMachine, OffersSomeOfWhatItHas) {
  EXPECT_LE(available_cpus(), sysconf(_SC_NPROCESSORS_CONF));
  EXPECT_GT(available_memory_bytes(), 0);
  EXPECT_LE(available_memory_bytes(),
            static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE));
}

TEST_F(Machine, ANodeIsUsableIfItHasACpuOfTheMask) {
  EXPECT_TRUE(nodes().empty());
  const std::string own_cpu = "/cpu" + std::to_string(sched_getcpu());
  write("sys/devices/system/node/online", "0,3,12");
  write("sys/devices/system/node/node0/cpu99999", "");
  write("sys/devices/system/node/node12" + own_cpu, "");
  write("sys/devices/system/node/node3" + own_cpu, "");
  EXPECT_EQ(nodes(), (std::vector<unsigned>{3, 12}));
}

}  // namespace
}  // namespace spillway
