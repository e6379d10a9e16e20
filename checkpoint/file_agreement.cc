#include "checkpoint/file_agreement.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <thread>

#include "checkpoint/durable.h"

namespace spillway::checkpoint {
namespace {

class NoteFolder {
 public:
  using Clock = std::chrono::steady_clock;

  NoteFolder(std::filesystem::path path, std::optional<Staging> own, const RankGroup& group,
             std::chrono::milliseconds patience, std::function<absl::Status()> check)
      : path_(std::move(path)),
        own_(std::move(own)),
        rank_(group.rank),
        ranks_(group.ranks),
        patience_(patience),
        check_(std::move(check)) {}

  // The first rank removes the folder, once the others have said that they have read all of it.
  ~NoteFolder() {
    if (round_ > 0 && !broken_ && post(std::string()).ok() && own_) await_all("end").IgnoreError();
  }
  NoteFolder(const NoteFolder&) = delete;
  NoteFolder& operator=(const NoteFolder&) = delete;

  absl::StatusOr<std::vector<std::string>> agree(const std::string& what,
                                                 const absl::StatusOr<std::string>& own) {
    broken_ = true;
    absl::Status met = post(own);
    if (met.ok()) met = await_all(what);
    SPILLWAY_RETURN_IF_ERROR(met.ok() || own.ok() ? met : own.status());
    std::vector<std::string> notes(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      SPILLWAY_ASSIGN_OR_RETURN(notes[rank], read_json_text(path_ / name_of(rank)));
    }
    broken_ = false;
    return results_of(std::move(notes));
  }

 private:
  std::string name_of(int rank) const { return absl::StrCat(round_, "-", rank); }

  // A note appears whole.
  absl::Status post(const absl::StatusOr<std::string>& own) {
    ++round_;
    const std::filesystem::path draft = path_ / (name_of(rank_) + "-draft");
    SPILLWAY_RETURN_IF_ERROR(write_text_file(draft, note_of(own)));
    std::error_code error;
    std::filesystem::rename(draft, path_ / name_of(rank_), error);
    return absl::ErrnoToStatus(error.value(), "cannot leave a note in '" + path_.string() + "'");
  }

  absl::Status await_all(const std::string& what) {
    const Clock::time_point start = Clock::now();
    const Clock::time_point deadline = start + patience_ + 10 * (start - last_met_);
    for (int rank = 0; rank < ranks_;) {
      const absl::Status trouble = check_();
      const std::vector<std::string> names = names_in(path_);
      while (rank < ranks_ && std::ranges::binary_search(names, name_of(rank))) ++rank;
      if (rank == ranks_) break;
      SPILLWAY_RETURN_IF_ERROR(trouble);
      if (names.empty() || Clock::now() > deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat("rank ", rank, " has not come to ", what, "; it may have died"));
      }
      std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - start) / 8,
                                                              std::chrono::milliseconds(1),
                                                              std::chrono::milliseconds(200)));
    }
    last_met_ = Clock::now();
    return absl::OkStatus();
  }

  const std::filesystem::path path_;
  const std::optional<Staging> own_;  // on the first rank
  const int rank_;
  const int ranks_;
  const std::chrono::milliseconds patience_;
  const std::function<absl::Status()> check_;
  int round_ = 0;
  bool broken_ = false;
  Clock::time_point last_met_ = Clock::now();
};

}  // namespace

absl::StatusOr<RankGroup> agree_through_files(const std::filesystem::path& parent,
                                              const RankGroup& group,
                                              std::chrono::milliseconds patience,
                                              std::function<absl::Status()> check) {
  if (group.ranks == 1) return RankGroup{};
  std::optional<Staging> own;
  const auto make = [&]() -> absl::StatusOr<std::string> {
    if (group.rank > 0) return std::string();
    SPILLWAY_ASSIGN_OR_RETURN(Staging made, Staging::create(parent));
    return own.emplace(std::move(made)).path().filename().string();
  };
  SPILLWAY_ASSIGN_OR_RETURN(const auto names, group.agree("save without waiting", make()));
  const auto folder = std::make_shared<NoteFolder>(parent / names[0], std::move(own), group,
                                                   patience, std::move(check));
  return RankGroup{group.rank, group.ranks, std::bind_front(&NoteFolder::agree, folder)};
}

}  // namespace spillway::checkpoint
