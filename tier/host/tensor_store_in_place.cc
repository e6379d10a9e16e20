// The part of TensorStore for buffers whose bytes stay in source files until they are written.

#include <algorithm>

#include "core/status.h"
#include "tier/host/tensor_store.h"

namespace spillway::tier {
namespace {

// Leaves the runs of a pack that are not those of the tenant at that place.
void erase_tenant(SourceRuns& runs, uint64_t at_bytes, uint64_t bytes) {
  std::erase_if(runs, [&](const SourceRun& run) {
    return run.at_bytes < at_bytes + bytes && at_bytes < run.at_bytes + run.bytes();
  });
}

// A pack can be read only while all of its files are intact.
bool may_be_joined(const std::shared_ptr<const SourceRuns>& runs) {
  absl::flat_hash_set<const SourceFile*> checked;
  return !runs || std::ranges::all_of(*runs, [&](const SourceRun& run) {
    return !checked.insert(run.range.file.get()).second || run.range.file->check_unchanged().ok();
  });
}

}  // namespace

BufferPtr TensorStore::make_in_place(Role role, const NamePtr& name,
                                     std::span<const SourceRun> runs) {
  const uint64_t bytes = runs.back().at_bytes + runs.back().bytes();
  // A pack that is in use takes no more tenants, and a new family has none of those.
  for (Family family = in_place_family_;; family = ++in_place_family_) {
    BufferPtr buffer = make_buffer(role, bytes, name, family);
    buffer->only_read_ = true;
    if (!buffer->packed()) {
      back_chunks(*buffer, runs);
      return buffer;
    }
    const uint64_t start = buffer->place_.offset_bytes;
    Chunk& pack = buffer->pack_->chunk;
    const bool joined =
        may_be_joined(cache_->runs_of(pack)) && cache_->edit_runs(pack, [&](SourceRuns& all) {
          erase_tenant(all, start, bytes);
          for (const SourceRun& run : runs) all.emplace_back(run).at_bytes += start;
        });
    buffer->untouched_ = !joined;
    if (joined) return buffer;
  }
}

void TensorStore::back_chunks(Buffer& buffer, std::span<const SourceRun> runs) {
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  std::vector<SourceRuns> by_chunk(buffer.chunks_.size());
  for (SourceRun rest : runs) {
    while (rest.range.elements > 0) {
      SourceRun& part = by_chunk[rest.at_bytes / chunk_bytes].emplace_back(rest);
      part.at_bytes %= chunk_bytes;
      part.range.elements =
          std::min(rest.range.elements, (chunk_bytes - part.at_bytes) / rest.width);
      rest.range.offset_bytes += part.range.elements * size_of(rest.range.dtype);
      rest.range.elements -= part.range.elements;
      rest.at_bytes += part.bytes();
    }
  }
  for (size_t i = 0; i < by_chunk.size(); ++i)
    cache_->edit_runs(buffer.chunks_[i], [&](SourceRuns& all) { all = std::move(by_chunk[i]); });
}

void TensorStore::leave_pack_in_place(const Buffer& buffer) {
  cache_->edit_runs(buffer.pack_->chunk, [&](SourceRuns& all) {
    erase_tenant(all, buffer.place_.offset_bytes, buffer.bytes_);
  });
}

bool TensorStore::count_writer(Buffer& buffer, int change) {
  return buffer.is_in_place() && cache_->count_writer(buffer.chunks_of(0, buffer.bytes_), change);
}

absl::Status TensorStore::make_writable(Buffer& buffer) {
  if (buffer.only_read_ && count_writer(buffer, 1)) {
    if (absl::Status status = reserve(); !status.ok()) {
      count_writer(buffer, -1);
      return status;
    }
  }
  buffer.only_read_ = false;
  return absl::OkStatus();
}

}  // namespace spillway::tier
