#include "checkpoint/joined_file.h"

#include <cstring>

#include "checkpoint/json_walk.h"
#include "core/status.h"
#include "io/transfer.h"

namespace spillway::checkpoint {
namespace {

// Starts to read a rank's file when it is first needed.
class RankReaders {
 public:
  // With as many readers as savers, each needs only its own file as a rule.
  RankReaders(const Folder& folder, const io::Workspace& workspace, int home, bool same_ranks)
      : folder_(folder),
        workspace_(workspace),
        home_(home),
        each_bytes_(same_ranks ? 0
                               : workspace.memory.size() / folder.manifest.ranks / io::kAlignment *
                                     io::kAlignment) {}

  TensorFileReader& of(int rank, const std::string& file) {
    constexpr size_t kSpareBytes = Bytes::kib(64).count();
    if (const auto found = readers_.find(rank); found != readers_.end()) return found->second;
    io::Workspace own = workspace_;
    if (each_bytes_ > 0) {
      own.memory = own.memory.subspan(rank * each_bytes_, each_bytes_);
    } else if (rank != home_) {
      own.memory = spares_.emplace_back(kSpareBytes).bytes();
    }
    return readers_.try_emplace(rank, folder_.files.at(file), folder_.manifest.files.at(file), own)
        .first->second;
  }

 private:
  const Folder& folder_;
  const io::Workspace& workspace_;
  const int home_;
  const size_t each_bytes_;
  std::vector<io::AlignedBuffer> spares_;
  std::map<int, TensorFileReader> readers_;
};

}  // namespace

absl::StatusOr<JoinedFile> JoinedFile::open(const Folder& folder, const std::string& name,
                                            int reader, int readers) {
  JoinedFile file(folder, name, reader, readers);
  const Shard* const own = folder.find(file.file_of(file.home()));
  if (own == nullptr) return file;
  const auto shared = folder.manifest.shared.find(name);
  std::vector<size_t> next_entries(folder.manifest.ranks);
  for (size_t i = 0; i < own->entries.size(); ++i) {
    const StoredTensor& tensor = file.tensors_.emplace_back(own->entries[i].tensor);
    if (shared == folder.manifest.shared.end() || !shared->second.contains(tensor.name)) {
      file.layouts_.push_back({Spread::whole(tensor.bytes), {i}});
    } else {
      const std::string tensor_name = tensor.name;
      SPILLWAY_RETURN_IF_ERROR(annotate(
          file.add_shared(tensor_name, shared->second.at(tensor_name), next_entries), name));
    }
  }
  return file;
}

absl::Status JoinedFile::add_shared(const std::string& tensor, const SharedTensor& shared,
                                    std::vector<size_t>& next_entries) {
  const auto misfit = [&] {
    return absl::DataLossError("the shares of " + quote(tensor) + " do not make it up");
  };
  const auto whole = describe_tensor(tensor, tensors_.back().dtype, shared.shape);
  constexpr uint64_t kMaxBlockBytes = Bytes::gib(1).count();
  if (!whole.ok() || shared.block_bytes == 0 || shared.block_bytes > kMaxBlockBytes)
    return misfit();
  tensors_.back() = *whole;
  Layout& layout =
      layouts_.emplace_back(Layout{{whole->bytes, shared.block_bytes, folder_->manifest.ranks}});
  for (int rank = 0; rank < layout.spread.ranks; ++rank) {
    const Shard* const file = folder_->find(file_of(rank));
    if (file == nullptr) return misfit();
    size_t& at = next_entries[rank];
    while (at < file->entries.size() && file->entries[at].tensor.name != tensor) ++at;
    if (at == file->entries.size() || file->entries[at].tensor.bytes != layout.spread.size_at(rank))
      return misfit();
    layout.entries.push_back(at++);
  }
  return absl::OkStatus();
}

std::vector<std::string> JoinedFile::files_to_verify() const {
  std::vector<std::string> files;
  for (int rank = reader_; rank < folder_->manifest.ranks; rank += readers_) {
    if (folder_->find(file_of(rank)) != nullptr) files.push_back(file_of(rank));
  }
  return files;
}

absl::Status JoinedFile::read(const io::Workspace& workspace,
                              absl::FunctionRef<uint64_t(const StoredTensor&)> block_bytes_of,
                              Consume consume) const {
  RankReaders readers(*folder_, workspace, home(), readers_ == folder_->manifest.ranks);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const StoredTensor& tensor = tensors_[i];
    const Layout& layout = layouts_[i];
    const uint64_t block_bytes = block_bytes_of(tensor);
    const Spread wanted =
        block_bytes > 0 ? Spread{tensor.bytes, block_bytes, readers_} : Spread::whole(tensor.bytes);
    const int seat = block_bytes > 0 ? reader_ : 0;
    std::vector<TensorFileReader*> used(layout.spread.ranks);
    uint64_t taken = 0;
    SPILLWAY_RETURN_IF_ERROR(consume(tensor, [&](std::span<std::byte> out) {
      for (uint64_t length = 0; !out.empty() && taken < wanted.size_at(seat);
           taken += length, out = out.subspan(length)) {
        const uint64_t at = wanted.place_of(seat, taken);
        length = std::min({out.size(), wanted.rest_of_block(at), layout.spread.rest_of_block(at)});
        const int owner = layout.spread.owner_of(at);
        const int saver = saver_of(layout, owner);
        if (used[owner] == nullptr) used[owner] = &readers.of(saver, file_of(saver));
        used[owner]->read(layout.entries[owner], layout.spread.before(owner, at),
                          out.first(length));
      }
    }));
    for (int owner = 0; owner < layout.spread.ranks; ++owner) {
      if (used[owner] == nullptr) continue;
      SPILLWAY_RETURN_IF_ERROR(annotate(used[owner]->finish(layout.entries[owner] + 1),
                                        file_of(saver_of(layout, owner))));
    }
  }
  return absl::OkStatus();
}

absl::Status JoinedFile::read_at(size_t tensor, uint64_t offset_bytes,
                                 std::span<std::byte> out) const {
  const auto& [spread, entries] = layouts_[tensor];
  const uint64_t end = offset_bytes + out.size();
  std::vector<std::vector<std::byte>> parts(spread.ranks);
  for (int owner = 0; owner < spread.ranks; ++owner) {
    const Shard& file = folder_->files.at(file_of(saver_of(layouts_[tensor], owner)));
    const uint64_t begin = spread.before(owner, offset_bytes);
    parts[owner].resize(spread.before(owner, end) - begin);
    SPILLWAY_RETURN_IF_ERROR(io::read_exactly(
        file.fd.get(), file.data_start_bytes + file.entries[entries[owner]].offset_bytes + begin,
        parts[owner]));
  }
  std::vector<size_t> taken(spread.ranks);
  spread.each_run(offset_bytes, end, [&](int owner, uint64_t at, uint64_t length) {
    std::memcpy(&out[at - offset_bytes], &parts[owner][taken[owner]], length);
    taken[owner] += length;
  });
  return absl::OkStatus();
}

}  // namespace spillway::checkpoint
