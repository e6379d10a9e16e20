// Early returns for absl::Status.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <string>
#include <utility>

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

}  // namespace spillway
