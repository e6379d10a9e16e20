// Applies settings that are given as text: one by name, a file of them, or the environment's.

#include "spillway/config_file.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "core/notice.h"
#include "core/paths.h"
#include "core/status.h"
#include "engine/config/setting_table.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t kLargestConfigBytes = Bytes::mib(1).count();
constexpr size_t kTypoLetters = 3;
// The JSON library reads these comments. It reads neither those after '#' nor trailing commas.
constexpr const char* kComment = R"(//[^\n]*|/\*(?:[^*]|\*+[^*/])*(?:\*+/)?)";

absl::StatusOr<const Setting*> find_setting(const std::string& name) {
  const auto found = std::ranges::find(all_settings(), name, &Setting::name);
  if (found != all_settings().end()) return &*found;
  const std::string shown = name.substr(0, 100);
  return absl::InvalidArgumentError(absl::StrCat("there is no setting '", shown,
                                                 "'; did you mean '",
                                                 nearest_setting(shown).setting->name, "'?"));
}

absl::Status assign(Config& config, const Setting& setting, std::vector<std::string> values,
                    const fs::path& base = {}) {
  if (values.size() == 1 && absl::AsciiStrToLower(values[0]) == "auto") values.clear();
  if (setting.form == Setting::Form::kPath || setting.form == Setting::Form::kPaths) {
    std::erase(values, "");
    for (std::string& value : values) value = (base / expand_home(value)).string();
  }
  return setting.set(config, values);
}

absl::Status assign_text(Config& config, const Setting& setting, const std::string& text) {
  if (setting.form != Setting::Form::kPaths) return assign(config, setting, {text});
  return assign(config, setting, absl::StrSplit(text, ':'));
}

// Removes what matches `unwanted` outside strings and comments, but for its first group.
std::string without(const std::string& unwanted, const std::string& text) {
  // The default matcher recurses for each character, so a long comment would overflow the stack.
  const std::regex pattern(
      absl::StrCat(R"(("(?:[^"\\]|\\.)*"?|)", kComment, R"(|[\[{]\s*,)|)", unwanted),
      std::regex::ECMAScript | std::regex_constants::__polynomial);
  return std::regex_replace(text, pattern, "$1$2");
}

absl::StatusOr<Json> read_document(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return absl::InvalidArgumentError("it is a folder");
  std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, "it cannot be opened");
  std::string text(kLargestConfigBytes + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kLargestConfigBytes) return absl::InvalidArgumentError("it has over 1 MiB");
  if (absl::StripAsciiWhitespace(text).empty()) {
    return absl::InvalidArgumentError("it is empty; write {} for no settings");
  }

  std::vector<std::set<std::string>> keys;  // of each open object
  std::optional<std::string> twice;
  const auto watch = [&](int /*depth*/, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key &&
        !keys.back().insert(parsed.get<std::string>()).second) {
      twice = parsed.get<std::string>();
    }
    return true;
  };
  try {
    text = without(R"(,((?:\s|//[^\n]*\n|/\*(?:[^*]|\*+[^*/])*\*+/)*[\]}]))",
                   without("#[^\n]*()", text));
    Json document = Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (twice) return absl::InvalidArgumentError("'" + *twice + "' is given twice");
    if (document.is_object()) return document;
    return absl::InvalidArgumentError(R"(it must be an object, such as {"host_budget": "8GiB"})");
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("it has to be JSON, saved as UTF-8 and not UTF-16: ",
                     std::string(error.what()).substr(0, 300)));
  }
}

using Given = std::map<const Setting*, std::vector<std::string>>;

absl::StatusOr<std::vector<std::string>> values_of(const Setting& setting, const Json& value) {
  if (value.is_null()) return std::vector<std::string>();
  if (value.is_string()) return std::vector{value.get<std::string>()};
  const bool paths = setting.form == Setting::Form::kPaths;
  if (paths && value.is_array() && std::ranges::all_of(value, &Json::is_string)) {
    return value.get<std::vector<std::string>>();
  }
  if (value.is_primitive() && !paths && setting.form != Setting::Form::kPath) {
    return std::vector{value.dump()};
  }
  return absl::InvalidArgumentError(absl::StrCat(setting.name, " takes ",
                                                 paths ? "a list of folders" : "one value",
                                                 ", not this ", value.type_name()));
}

absl::Status collect(const Json& object, const std::string& prefix, Given& given) {
  for (const auto& item : object.items()) {
    const std::string name = prefix + item.key();
    const auto is_within = [&](const Setting& each) { return each.name.starts_with(name + "."); };
    if (const auto inner = std::ranges::find_if(all_settings(), is_within);
        inner != all_settings().end()) {
      if (item.value().is_null()) continue;
      if (!item.value().is_object()) {
        return absl::InvalidArgumentError(name + " takes an object of settings, such as " +
                                          inner->name);
      }
      SPILLWAY_RETURN_IF_ERROR(collect(item.value(), name + ".", given));
      continue;
    }
    SPILLWAY_ASSIGN_OR_RETURN(const Setting* const setting, find_setting(name));
    if (given.contains(setting)) return absl::InvalidArgumentError("'" + name + "' is given twice");
    SPILLWAY_ASSIGN_OR_RETURN(given[setting], values_of(*setting, item.value()));
  }
  return absl::OkStatus();
}

absl::Status apply_file(const fs::path& path, Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(const Json document, read_document(path));
  Given given;  // in the order of the table
  SPILLWAY_RETURN_IF_ERROR(collect(document, "", given));
  for (const auto& [setting, values] : given) {
    SPILLWAY_RETURN_IF_ERROR(
        annotate(assign(config, *setting, values, path.parent_path()), setting->name));
  }
  return absl::OkStatus();
}

// Other programs may have variables that begin alike, so only a likely slip is mentioned.
void notice_misspelt_variables() {
  const std::string prefix = "SPILLWAY_";
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with(prefix)) continue;
    const std::string name(text.substr(0, text.find('=')));
    const auto [setting, distance] = nearest_setting(name.substr(prefix.size()));
    if (name != setting->variable() &&
        distance <= std::min(kTypoLetters, setting->name.size() / 4)) {
      notice(absl::StrCat(name, " is ignored; did you mean ", setting->variable(), "?"));
    }
  }
}

}  // namespace

absl::Status set_setting(Config& config, const std::string& name, const std::string& value) {
  SPILLWAY_ASSIGN_OR_RETURN(const Setting* const setting, find_setting(name));
  return annotate(assign_text(config, *setting, value), name);
}

absl::StatusOr<Config> load_config(const fs::path& path, Config base) {
  SPILLWAY_RETURN_IF_ERROR(
      annotate(apply_file(expand_home(path), base), "the config '" + path.string() + "'"));
  return base;
}

absl::StatusOr<Config> with_environment(Config base) {
  if (const char* const file = std::getenv("SPILLWAY_CONFIG"); file != nullptr && *file != '\0') {
    absl::StatusOr<Config> loaded = load_config(file, std::move(base));
    SPILLWAY_RETURN_IF_ERROR(annotate(loaded.status(), "SPILLWAY_CONFIG"));
    base = *std::move(loaded);
  }
  notice_misspelt_variables();
  for (const Setting& setting : all_settings()) {
    const char* const value = std::getenv(setting.variable().c_str());
    if (value == nullptr || *value == '\0') continue;
    SPILLWAY_RETURN_IF_ERROR(annotate(assign_text(base, setting, value), setting.variable()));
  }
  return base;
}

std::string to_json(const Config& config) {
  Json document = Json::object();
  for (const Setting& setting : all_settings()) {
    const std::vector<std::string> values = setting.get(config);
    if (values.empty()) continue;
    Json* place = &document;
    for (const auto key : absl::StrSplit(setting.name, '.')) place = &(*place)[std::string(key)];
    if (setting.form == Setting::Form::kPaths) {
      *place = values;
    } else {
      *place = setting.form == Setting::Form::kLiteral ? Json::parse(values[0], nullptr, false)
                                                       : Json(values[0]);
    }
  }
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace spillway
