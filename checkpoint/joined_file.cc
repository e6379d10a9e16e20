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

// The place of each tensor in one rank's file, and that of the last with any bytes that was used.
struct JoinedFile::Index {
  const Shard* file = nullptr;
  std::map<std::string, size_t> places;
  size_t last = 0;
};

// An empty share has no place in the order of a file's data, so shared tensors go as in rank 0's.
absl::StatusOr<JoinedFile> JoinedFile::open(const Folder& folder, const std::string& name,
                                            int reader, int readers) {
  JoinedFile file(folder, name, reader, readers);
  const Shard* const own = folder.find(file.file_of(file.home()));
  if (own == nullptr) return file;
  const auto found = folder.manifest.shared.find(name);
  const std::map<std::string, SharedTensor> none;
  const auto& shared = found == folder.manifest.shared.end() ? none : found->second;
  std::vector<Index> indexes(shared.empty() ? 0 : folder.manifest.ranks);
  for (int rank = 0; Index & index : indexes) {
    index.file = folder.find(file.file_of(rank));
    if (index.file == nullptr) return absl::DataLossError(file.file_of(rank) + " is not listed");
    for (size_t i = 0; i < index.file->entries.size(); ++i)
      index.places[index.file->entries[i].tensor.name] = i;
    ++rank;
  }

  size_t next = 0;
  const auto add_shared_before = [&](size_t end) {
    for (; next < end; ++next) {
      const StoredTensor& share = indexes[0].file->entries[next].tensor;
      if (!shared.contains(share.name)) continue;
      SPILLWAY_RETURN_IF_ERROR(
          annotate(file.add_shared(share, shared.at(share.name), indexes), name));
    }
    return absl::OkStatus();
  };
  for (size_t i = 0; i < own->entries.size(); ++i) {
    const StoredTensor& tensor = own->entries[i].tensor;
    if (!shared.contains(tensor.name)) {
      file.tensors_.push_back(tensor);
      file.layouts_.push_back({BlockCyclic::whole(tensor.bytes), {i}});
    } else if (tensor.bytes > 0 && indexes[0].places.contains(tensor.name)) {
      SPILLWAY_RETURN_IF_ERROR(add_shared_before(indexes[0].places.at(tensor.name) + 1));
    }
  }
  if (!shared.empty()) SPILLWAY_RETURN_IF_ERROR(add_shared_before(indexes[0].file->entries.size()));
  return file;
}

absl::Status JoinedFile::add_shared(const StoredTensor& share, const SharedTensor& shared,
                                    std::span<Index> indexes) {
  const auto misfit = [&] {
    return absl::DataLossError("the shares of " + quote(share.name) + " do not make it up");
  };
  const auto whole = describe_tensor(share.name, share.dtype, shared.shape);
  constexpr uint64_t kMaxBlockBytes = Bytes::gib(1).count();
  if (!whole.ok() || shared.block_bytes == 0 || shared.block_bytes > kMaxBlockBytes)
    return misfit();
  tensors_.push_back(*whole);
  Layout& layout =
      layouts_.emplace_back(Layout{{whole->bytes, shared.block_bytes, folder_->manifest.ranks}});
  for (int rank = 0; auto& [file, places, last] : indexes) {
    const uint64_t bytes = layout.layout.size_at(rank++);
    const auto place = places.find(share.name);
    if (place == places.end() || file->entries[place->second].tensor.bytes != bytes)
      return misfit();
    if (bytes > 0 && place->second < std::exchange(last, place->second)) return misfit();
    layout.entries.push_back(place->second);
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
    const BlockCyclic wanted = block_bytes > 0 ? BlockCyclic{tensor.bytes, block_bytes, readers_}
                                               : BlockCyclic::whole(tensor.bytes);
    const int seat = block_bytes > 0 ? reader_ : 0;
    std::vector<TensorFileReader*> used(layout.layout.ranks);
    uint64_t taken = 0;
    SPILLWAY_RETURN_IF_ERROR(consume(tensor, [&](std::span<std::byte> out) {
      for (uint64_t length = 0; !out.empty() && taken < wanted.size_at(seat);
           taken += length, out = out.subspan(length)) {
        const uint64_t at = wanted.place_of(seat, taken);
        length = std::min({out.size(), wanted.rest_of_block(at), layout.layout.rest_of_block(at)});
        const int owner = layout.layout.owner_of(at);
        const int saver = saver_of(layout, owner);
        if (used[owner] == nullptr) used[owner] = &readers.of(saver, file_of(saver));
        used[owner]->read(layout.entries[owner], layout.layout.before(owner, at),
                          out.first(length));
      }
    }));
    for (int owner = 0; owner < layout.layout.ranks; ++owner) {
      if (used[owner] == nullptr) continue;
      SPILLWAY_RETURN_IF_ERROR(annotate(used[owner]->finish(layout.entries[owner] + 1),
                                        file_of(saver_of(layout, owner))));
    }
  }
  return absl::OkStatus();
}

absl::Status JoinedFile::read_at(size_t tensor, uint64_t offset_bytes,
                                 std::span<std::byte> out) const {
  const auto& [layout, entries] = layouts_[tensor];
  const uint64_t end = offset_bytes + out.size();
  std::vector<std::vector<std::byte>> parts(layout.ranks);
  for (int owner = 0; owner < layout.ranks; ++owner) {
    const Shard& file = folder_->files.at(file_of(saver_of(layouts_[tensor], owner)));
    const uint64_t begin = layout.before(owner, offset_bytes);
    parts[owner].resize(layout.before(owner, end) - begin);
    SPILLWAY_RETURN_IF_ERROR(io::read_exactly(
        file.fd.get(), file.data_start_bytes + file.entries[entries[owner]].offset_bytes + begin,
        parts[owner]));
  }
  std::vector<size_t> taken(layout.ranks);
  layout.each_run(offset_bytes, end, [&](int owner, uint64_t at, uint64_t length) {
    std::memcpy(&out[at - offset_bytes], &parts[owner][taken[owner]], length);
    taken[owner] += length;
  });
  return absl::OkStatus();
}

}  // namespace spillway::checkpoint
