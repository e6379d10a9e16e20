// Reads what the ranks of one run saved under one name, for a rank of a run of any other size.
#pragma once

#include "checkpoint/folder.h"

namespace spillway::checkpoint {

// It shows shared tensors whole. The others are those that rank `reader % saved ranks` saved.
class JoinedFile {
 public:
  // It has no tensors if the checkpoint has no such file. The folder outlives it.
  static absl::StatusOr<JoinedFile> open(const Folder& folder, const std::string& name,
                                         int reader = 0, int readers = 1);

  // In the order of their data.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  // The names in the folder of the files that this reader has to check. All readers' are all.
  std::vector<std::string> files_to_verify() const;

  // As Folder::read. Where `block_bytes_of` is not zero, the tap gives only this reader's share
  // of that tensor, dealt out in such blocks.
  absl::Status read(const io::Workspace& workspace,
                    absl::FunctionRef<uint64_t(const StoredTensor&)> block_bytes_of,
                    Consume consume) const;
  // Checks no sum.
  absl::Status read_at(size_t tensor, uint64_t offset_bytes, std::span<std::byte> out) const;

 private:
  struct Index;
  struct Layout {
    BlockCyclic layout;
    std::vector<size_t> entries;  // in the file of each owner
  };

  JoinedFile(const Folder& folder, std::string name, int reader, int readers)
      : folder_(&folder), name_(std::move(name)), reader_(reader), readers_(readers) {}
  absl::Status add_shared(const StoredTensor& share, const SharedTensor& shared,
                          std::span<Index> indexes);
  int home() const { return reader_ % folder_->manifest.ranks; }
  // The rank whose file has that owner's bytes of the tensor.
  int saver_of(const Layout& layout, int owner) const {
    return layout.layout.ranks == 1 ? home() : owner;
  }
  std::string file_of(int rank) const { return folder_->manifest.file_of(name_, rank); }

  const Folder* folder_;
  std::string name_;
  int reader_;
  int readers_;
  std::vector<StoredTensor> tensors_;
  std::vector<Layout> layouts_;
};

}  // namespace spillway::checkpoint
