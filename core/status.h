// Early returns for absl::Status.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <string>
#include <utility>
#include <vector>

#define SPILLWAY_RETURN_IF_ERROR(expression)                             \
  do {                                                                   \
    if (absl::Status early_ = (expression); !early_.ok()) return early_; \
  } while (false)

// SPILLWAY_ASSIGN_OR_RETURN(auto file, open(path));
#define SPILLWAY_ASSIGN_OR_RETURN(target, expression) \
  SPILLWAY_ASSIGN_OR_RETURN_AS(SPILLWAY_JOIN(result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define SPILLWAY_ASSIGN_OR_RETURN_AS(result, target, expression) \
  auto result = (expression);                                    \
  if (!result.ok()) return std::move(result).status();           \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define SPILLWAY_JOIN(a, b) SPILLWAY_JOIN_EXPANDED(a, b)
#define SPILLWAY_JOIN_EXPANDED(a, b) a##b

namespace spillway {

inline absl::Status status_of(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& status_of(const absl::StatusOr<T>& result) {
  return result.status();
}

// A result that has nothing to say but whether it succeeded, for those who exchange texts.
inline absl::StatusOr<std::string> empty_note(const absl::Status& status) {
  return status.ok() ? absl::StatusOr<std::string>(std::string()) : status;
}

// The same error, with "<context>: " in front of its message.
inline absl::Status annotate(const absl::Status& status, const std::string& context) {
  if (status.ok()) return status;
  return {status.code(), context + ": " + std::string(status.message())};
}

// A result or its error as a text, which one rank can send to the others.
inline std::string note_of(const absl::StatusOr<std::string>& result) {
  return static_cast<char>(result.status().code()) +
         (result.ok() ? *result : std::string(result.status().message()));
}

// The results in the notes of all ranks, or the first error among them.
inline absl::StatusOr<std::vector<std::string>> results_of(std::vector<std::string> notes) {
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    const auto code = static_cast<absl::StatusCode>(notes[rank].at(0));
    notes[rank].erase(0, 1);
    SPILLWAY_RETURN_IF_ERROR(annotate({code, notes[rank]}, "on rank " + std::to_string(rank)));
  }
  return notes;
}

}  // namespace spillway
