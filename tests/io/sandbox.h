// Runs part of a test in a child process, on what looks to it like a more restricted machine.
#pragma once

#include <fcntl.h>
#include <grp.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

namespace spillway::testing {

inline constexpr int kChildSkipped = 77;

// In a child: skips the test if this machine cannot give it what it needs.
inline void need(bool available, const char* what) {
  if (available) return;
  std::printf("cannot %s: %s\n", what, std::strerror(errno));
  std::fflush(stdout);
  _exit(kChildSkipped);
}

// The child's failures, crashes and skips become the test's.
inline void in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFEXITED(status)) << "the child died of " << strsignal(WTERMSIG(status));
  if (WEXITSTATUS(status) == kChildSkipped) GTEST_SKIP() << "for the reason printed above";
  EXPECT_EQ(WEXITSTATUS(status), 0) << "the child failed";
}

// Holds when (the low 32 bits of an argument & mask) == value.
struct ArgumentIs {
  uint32_t index = 0;
  uint32_t value = 0;
  uint32_t mask = ~0U;
};

// From now on the system call fails with `error`, in this thread and those it starts.
inline void refuse_call(uint32_t number, uint32_t error, ArgumentIs when = {.mask = 0}) {
  const auto argument =
      static_cast<uint32_t>(offsetof(seccomp_data, args) + size_t{8} * when.index);
  std::vector<sock_filter> steps = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, when.mask),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, when.value, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{static_cast<uint16_t>(steps.size()), steps.data()};
  need(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
       "install a seccomp filter");
}

template <typename Resource>
void set_limit(Resource resource, rlim_t value) {
  const rlimit limit{value, value};
  need(setrlimit(resource, &limit) == 0, "set a resource limit");
}

// Root is exempt from permissions and from the limit on locked memory.
inline void give_up_root() {
  constexpr uid_t kNobody = 65534;
  if (geteuid() != 0) return;
  need(setgroups(0, nullptr) == 0 && setgid(kNobody) == 0 && setuid(kNobody) == 0,
       "become an ordinary user");
}

// Makes `folder` a small drive that only this process sees.
inline void mount_small_drive(const std::filesystem::path& folder, int mebibytes,
                              unsigned long flags = 0) {
  if (const uid_t user = geteuid(), group = getegid(); user != 0) {
    need(unshare(CLONE_NEWUSER) == 0, "make a user namespace");
    const auto write = [](const char* path, const std::string& text) {
      need((std::ofstream(path) << text << std::flush).good(), "set up a user namespace");
    };
    write("/proc/self/setgroups", "deny");
    write("/proc/self/uid_map", "0 " + std::to_string(user) + " 1");
    write("/proc/self/gid_map", "0 " + std::to_string(group) + " 1");
  }
  need(unshare(CLONE_NEWNS) == 0 && mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0,
       "make a private mount namespace");
  std::filesystem::create_directories(folder);
  const std::string options = "size=" + std::to_string(mebibytes) + "m";
  need(mount("none", folder.c_str(), "tmpfs", flags, options.c_str()) == 0, "mount a tmpfs");
}

// What `body` prints to stderr.
inline std::string notices_of(const std::function<void()>& body) {
  const int capture = memfd_create("stderr", 0);
  const int original = dup(STDERR_FILENO);
  dup2(capture, STDERR_FILENO);
  body();
  dup2(original, STDERR_FILENO);
  std::string text(4096, '\0');
  text.resize(pread(capture, text.data(), text.size(), 0));
  close(original);
  close(capture);
  return text;
}

}  // namespace spillway::testing
