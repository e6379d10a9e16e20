#include "tier/disk/source_read.h"

#include <algorithm>
#include <bit>

#include "core/checksum.h"
#include "core/status.h"

namespace spillway::tier {

io::Request SourceRead::next_request(const Backing& backing, std::span<std::byte> blocks) {
  const SourceRun& run = (*backing.runs)[run_];
  const uint64_t width = size_of(run.range.dtype);
  read_ = {*run.range.file, run.range.offset_bytes + done_elements_ * width,
           std::min((run.range.elements - done_elements_) * width, io::kMostUnalignedBytes),
           blocks};
  return read_.request;
}

bool SourceRead::take(const Backing& backing, std::span<std::byte> memory) {
  const SourceRun& run = (*backing.runs)[run_];
  const std::span<const std::byte> stored = read_.result;
  const uint64_t elements = stored.size() / size_of(run.range.dtype);
  const std::span<std::byte> place =
      memory.subspan(run.at_bytes + done_elements_ * run.width, elements * run.width);
  checksum_ = std::rotl(checksum_, 1) ^ checksum(stored);
  if (run.convert != nullptr) {
    run.convert(stored.data(), place);
  } else {
    std::ranges::copy(stored, place.begin());
  }
  done_elements_ += elements;
  if (done_elements_ < run.range.elements) return false;
  done_elements_ = 0;
  return ++run_ == backing.runs->size();
}

absl::Status SourceRead::finish(Backing& backing, const absl::Status& status) const {
  if (status.ok() && backing.checksum == checksum_) return status;
  const auto blame = [](const SourceRun& run, const absl::Status& error) {
    return annotate(error, "cannot read " + run.range.file->path().string());
  };
  const SourceFile* checked = nullptr;
  for (const SourceRun& run : *backing.runs) {
    if (std::exchange(checked, run.range.file.get()) == run.range.file.get()) continue;
    SPILLWAY_RETURN_IF_ERROR(blame(run, checked->check_unchanged()));
  }
  if (!status.ok()) return blame((*backing.runs)[run_], status);
  if (backing.checksum) {
    return blame(backing.runs->front(),
                 absl::DataLossError("a block differs from what was read there before, so the file "
                                     "has changed or its drive is failing; check the file"));
  }
  backing.checksum = checksum_;
  return status;
}

}  // namespace spillway::tier
