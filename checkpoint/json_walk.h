// Visits untrusted JSON without building a tree, which would take many times the text's memory.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace spillway::checkpoint {

struct JsonValue {
  enum class Kind { kObject, kArray, kString, kCount, kNull, kOther };
  Kind kind = Kind::kOther;
  std::string_view text;  // of a kString
  uint64_t count = 0;     // of a kCount: a whole number that is not negative
};

// The keys from the root down to a value. An array's element has an empty key.
using JsonPath = std::span<const std::string>;
using JsonVisitor = std::function<absl::Status(JsonPath, const JsonValue&)>;

// Visits each value in order, a container before its contents, and stops at the first error.
// Repeated keys and deep nesting are errors. All but the visitor's own are DataLoss.
absl::Status walk_json(std::string_view text, const JsonVisitor& visit);

// For a message: a name from a file, in quotes, escaped and cut short.
std::string quote(std::string_view name);

}  // namespace spillway::checkpoint
