#include "checkpoint/json_walk.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

namespace spillway::checkpoint {
namespace {

using Kind = JsonValue::Kind;

constexpr size_t kMaxDepth = 32;

absl::Status syntax_error(size_t position) {
  return absl::DataLossError(absl::StrFormat("its JSON is not valid at byte %d", position));
}

class Walker final : public nlohmann::json::json_sax_t {
 public:
  explicit Walker(const JsonVisitor& visit) : visit_(visit) {}
  const absl::Status& status() const { return status_; }

  bool null() override { return emit({Kind::kNull}); }
  bool boolean(bool /*value*/) override { return emit({}); }
  bool number_integer(number_integer_t /*negative*/) override { return emit({}); }
  bool number_unsigned(number_unsigned_t value) override { return emit({Kind::kCount, {}, value}); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return emit({});
  }
  bool string(string_t& value) override { return emit({Kind::kString, value}); }
  bool binary(binary_t& /*value*/) override { return emit({}); }
  bool start_object(size_t /*size*/) override { return enter(Kind::kObject); }
  bool start_array(size_t /*size*/) override { return enter(Kind::kArray); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    path_.back() = key;
    return keys_seen_.back().insert(key).second ||
           check(absl::DataLossError("the name " + quote(key) + " appears twice"));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return check(syntax_error(position));
  }

 private:
  bool check(absl::Status status) {
    status_ = std::move(status);
    return status_.ok();
  }

  bool emit(const JsonValue& value) { return check(visit_(path_, value)); }

  bool enter(Kind kind) {
    if (path_.size() == kMaxDepth) {
      return check(absl::DataLossError(
          absl::StrFormat("its JSON is nested more than %d levels deep", kMaxDepth)));
    }
    if (!emit({kind})) return false;
    path_.emplace_back();
    keys_seen_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    keys_seen_.pop_back();
    return true;
  }

  const JsonVisitor& visit_;
  std::vector<std::string> path_;
  std::vector<std::set<std::string>> keys_seen_;
  absl::Status status_;
};

}  // namespace

absl::Status walk_json(std::string_view text, const JsonVisitor& visit) {
  // The parser would take a NUL for the end and ignore what follows.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    return syntax_error(nul + 1);
  }
  Walker walker(visit);
  nlohmann::json::sax_parse(text, &walker);
  return walker.status();
}

std::string quote(std::string_view name) {
  constexpr size_t kMaxBytes = 200;
  return absl::StrFormat("'%s%s'", absl::Utf8SafeCHexEscape(std::string(name.substr(0, kMaxBytes))),
                         name.size() > kMaxBytes ? "..." : "");
}

}  // namespace spillway::checkpoint
