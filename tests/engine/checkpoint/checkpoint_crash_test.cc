// A crash or a failure at any file operation of a save leaves a whole checkpoint.

#include <fcntl.h>
#include <sys/stat.h>

#include "checkpoint/durable.h"
#include "io/unique_fd.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/support/file_calls.h"

namespace spillway::testing {
namespace {

namespace fs = std::filesystem;

// What a drive is sure to have of a folder: each file and folder as of its last sync.
class SyncedTree {
 public:
  explicit SyncedTree(const fs::path& root) : root_(sync(root)) {
    for (const auto& entry : fs::recursive_directory_iterator(root)) sync(entry.path());
  }

  ino_t sync(const fs::path& path) {
    const ino_t inode = know(path);
    Node& node = nodes_[inode];
    if (node.is_folder) {
      node.entries = entries_now(node);
    } else {
      node.bytes = file_text(path);
    }
    return inode;
  }

  // Unsynced data is lost. A folder's unsynced entries may reach the drive without another's, so
  // bit 0 of `lucky` keeps those of the root, and bit 1 those of the folders in it.
  void crash_into(const fs::path& path, unsigned lucky) { write(root_, path, lucky); }

 private:
  using Entries = std::map<std::string, ino_t>;
  struct Node {
    io::UniqueFd handle;  // keeps its number from being used again
    bool is_folder = false;
    std::string bytes;
    Entries entries;
  };

  ino_t know(const fs::path& path) {
    io::UniqueFd handle(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat info{};
    EXPECT_EQ(fstat(handle.get(), &info), 0) << path;
    nodes_.try_emplace(info.st_ino, Node{std::move(handle), S_ISDIR(info.st_mode)});
    return info.st_ino;
  }

  Entries entries_now(const Node& folder) {
    const fs::path path = "/proc/self/fd/" + std::to_string(folder.handle.get());
    Entries entries;
    for (const std::string& name : checkpoint::names_in(path)) entries[name] = know(path / name);
    return entries;
  }

  void write(ino_t inode, const fs::path& path, unsigned lucky) {
    const Node& node = nodes_[inode];
    if (!node.is_folder) {
      std::ofstream(path, std::ios::binary) << node.bytes;
      return;
    }
    fs::create_directory(path);
    for (const auto& [name, child] : (lucky & 1) != 0 ? entries_now(node) : node.entries) {
      write(child, path / name, lucky >> 1);
    }
  }

  std::map<ino_t, Node> nodes_;
  ino_t root_;
};

struct Saving {
  const char* label;
  const char* name;             // "last" is there already
  const char* unsupported;      // a call that the file system lacks
  bool in_lower_layer = false;  // of an overlay, whose folders cannot be renamed
};

class CheckpointCrash : public CheckpointTest, public ::testing::WithParamInterface<Saving> {
 protected:
  CheckpointCrash() {
    must(run.save(path));
    run.train(1);
  }

  absl::Status save() { return run.save(folder / GetParam().name); }
  int refusal_of(std::string_view call) {
    // The old folder is the first that a save renames, when it has failed to exchange the two.
    if (GetParam().in_lower_layer && call == "renameat2") return exchange_failed = true, EXDEV;
    if (call == "rename" && std::exchange(exchange_failed, false)) return EXDEV;
    return call == GetParam().unsupported ? EINVAL : 0;
  }

  // The step of the newest whole checkpoint. The old name is never without one.
  static int step_in(const fs::path& tree) {
    must(must(CheckpointReader::open(tree / "last")).verify());
    const auto reader = must(CheckpointReader::open(newest_checkpoint(tree).value()));
    return std::stoi(must(reader.bytes("optimizer")));
  }

  SmallRun run{config, 40};
  bool exchange_failed = false;
};

TEST_P(CheckpointCrash, AtEveryFileOperationLeavesAWholeOne) {
  SyncedTree tree(folder);
  std::set<int> steps_seen;
  const auto crash = [&] {
    for (unsigned lucky = 0; lucky < 4; ++lucky) {
      const ScratchDir after;
      tree.crash_into(after.path(), lucky);
      steps_seen.insert(step_in(after.path()));
    }
  };
  FileCalls calls;
  calls.before = [&](std::string_view call) { return crash(), refusal_of(call); };
  calls.after_sync = [&](int fd) { tree.sync("/proc/self/fd/" + std::to_string(fd)); };
  must(save());
  calls.before = nullptr;
  EXPECT_EQ(std::exchange(steps_seen, {}), (std::set{0, 1}));
  crash();
  EXPECT_EQ(steps_seen, std::set{1}) << "a save that has returned is durable";
}

TEST_P(CheckpointCrash, SoDoesAFailureOfEachAndTheNextSaveClearsUp) {
  int failures = 0;
  std::string_view failed = "to start";
  for (int failing = 0; !failed.empty(); ++failing) {
    failed = {};
    absl::Status status;
    {
      FileCalls calls;
      calls.before = [&, index = 0](std::string_view call) mutable {
        if (index++ != failing) return refusal_of(call);
        failed = call;
        return call == "fallocate" ? ENOSPC : EIO;
      };
      status = save();
    }
    failures += status.ok() ? 0 : 1;
    if (failed == "fsync") {
      EXPECT_THAT(error_of(status), ::testing::HasSubstr("cannot sync"));
    }
    const int step = step_in(folder);
    EXPECT_TRUE(step == run.step || !status.ok()) << failed;
    ++run.step;
  }
  EXPECT_GT(failures, 10);
  EXPECT_THAT(checkpoint::names_in(folder),
              ::testing::Each(::testing::AnyOf("last", GetParam().name)));
}

INSTANTIATE_TEST_SUITE_P(, CheckpointCrash,
                         ::testing::Values(Saving{"Beside", "next", ""}, Saving{"Over", "last", ""},
                                           Saving{"WithoutExchange", "last", "renameat2"},
                                           Saving{"WithoutLinks", "last", "link"},
                                           Saving{"OnAnOverlay", "last", "", true}),
                         [](const auto& each) { return each.param.label; });

TEST_F(CheckpointTest, ACrashInAnExportLeavesAllOldShardsOrAllNewOnes) {
  const auto export_bytes = [&](char value) {
    const auto read = [value](uint64_t /*offset*/, std::span<std::byte> out) {
      std::ranges::fill(out, static_cast<std::byte>(value));
      return absl::OkStatus();
    };
    const std::vector<ExportedTensor> tensors = {{"a", "U8", {1}, read}, {"b", "U8", {1}, read}};
    must(save_safetensors(folder, tensors, Bytes(1)));
  };
  for (const int error_of_link : {0, EPERM}) {
    export_bytes('o');
    std::set<std::string> seen;
    FileCalls calls;
    calls.before = [&](std::string_view call) {
      const auto reader = must(SafetensorsReader::open(folder));
      std::string values;
      for (const StoredTensor& each : reader.tensors())
        must(reader.read(each, DType::kByte, 0,
                         std::as_writable_bytes(std::span(&values.append("?").back(), 1))));
      seen.insert(values);
      return call == "link" ? error_of_link : 0;
    };
    export_bytes('n');
    EXPECT_THAT(seen, ::testing::ElementsAre("nn", "oo"));
    EXPECT_EQ(checkpoint::names_in(folder).size(), 3);
  }
}

}  // namespace
}  // namespace spillway::testing
