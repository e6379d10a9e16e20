#include "engine/config/setting_table.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/time/time.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/config/size_text.h"
#include "core/machine.h"
#include "core/status.h"
#include "io/spill_space.h"
#include "spillway/config_file.h"
#include "tier/device/device_tier.h"

namespace spillway {
namespace {

using Form = Setting::Form;
using Values = std::vector<std::string>;

// How the values of one type are read and written. A `read` may give nothing, for the default.
template <typename T>
struct Codec {
  Form form;
  std::function<absl::StatusOr<std::optional<T>>(const std::string&, const Config&)> read;
  std::function<std::string(const T&)> write;
};

absl::Status is_not(const std::string& text, const std::string& what) {
  return absl::InvalidArgumentError("'" + text + "' is not " + what);
}

// What a share is of. Nothing where the setting has no meaning.
using Whole = absl::StatusOr<std::optional<uint64_t>> (*)(const Config&);

absl::StatusOr<std::optional<uint64_t>> of_memory(const Config& /*config*/) {
  return total_memory_bytes();
}

absl::StatusOr<std::optional<uint64_t>> of_host_budget(const Config& config) {
  if (const auto cap = config.host_budget ? config.host_budget : config.host_limit)
    return cap->count();
  return absl::InvalidArgumentError("a share is of host_budget or host_limit; set one of them too");
}

absl::StatusOr<std::optional<uint64_t>> of_free_disk(const Config& config) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto space,
                            io::SpillSpace::open(config.spill_dirs, io::kAlignment, 0));
  return space->free_bytes();
}

absl::StatusOr<std::optional<uint64_t>> of_card(const Config& /*config*/) {
  const absl::StatusOr<tier::Card> card = tier::open_card(0);
  if (absl::IsUnavailable(card.status())) return std::nullopt;
  SPILLWAY_RETURN_IF_ERROR(card.status());
  return card->bytes;
}

Codec<Bytes> size(Whole whole = nullptr) {
  const auto read = [whole](const std::string& text,
                            const Config& config) -> absl::StatusOr<std::optional<Bytes>> {
    const std::optional<Quantity> share = parse_quantity(text);
    if (whole == nullptr || !share || share->unit != "%") return parse_bytes(text);
    if (share->number > 100) return is_not(text, "a share from 0% to 100%");
    SPILLWAY_ASSIGN_OR_RETURN(const std::optional<uint64_t> all, whole(config));
    if (!all) return std::nullopt;
    return Bytes(static_cast<uint64_t>(static_cast<double>(*all) * share->number / 100));
  };
  return {Form::kString, read, exact_text};
}

Codec<double> share() {
  const auto read = [](const std::string& text,
                       const Config& /*config*/) -> absl::StatusOr<std::optional<double>> {
    const std::optional<Quantity> given = parse_quantity(text);
    if (given && given->unit.empty() && given->number <= 1) return given->number;
    if (given && given->unit == "%" && given->number <= 100) return given->number / 100;
    return is_not(text, "a share such as 0.9 or 90%");
  };
  return {Form::kLiteral, read, [](double value) { return absl::StrCat(value); }};
}

Codec<int> count() {
  const auto read = [](const std::string& text,
                       const Config& /*config*/) -> absl::StatusOr<std::optional<int>> {
    const std::optional<Quantity> given = parse_quantity(text);
    if (given && given->unit.empty() && given->number >= 1 && given->number <= INT32_MAX &&
        given->number == std::floor(given->number)) {
      return static_cast<int>(given->number);
    }
    return is_not(text, "a whole number above 0");
  };
  return {Form::kLiteral, read, [](int value) { return absl::StrCat(value); }};
}

Codec<std::chrono::milliseconds> duration() {
  using Milliseconds = std::chrono::milliseconds;
  const auto read = [](const std::string& text,
                       const Config& /*config*/) -> absl::StatusOr<std::optional<Milliseconds>> {
    const std::optional<Quantity> given = parse_quantity(text);
    const Quantity time = given.value_or(Quantity{.unit = "none"});
    const std::string symbol =
        absl::StrReplaceAll(time.unit.empty() ? "s" : time.unit, {{"sec", "s"}, {"min", "m"}});
    if (absl::Duration unit; absl::ParseDuration("1" + symbol, &unit)) {
      const double count = absl::ToDoubleMilliseconds(unit) * time.number;
      if (count < 0x1p62) return Milliseconds(std::llround(count));
    }
    return is_not(text, "a time such as 500ms, 30s or 2min");
  };
  return {Form::kString, read,
          [](Milliseconds value) { return absl::StrCat(value.count(), "ms"); }};
}

Codec<bool> flag() {
  const auto read = [](const std::string& text,
                       const Config& /*config*/) -> absl::StatusOr<std::optional<bool>> {
    const std::string word = absl::AsciiStrToLower(text);
    bool value = word == "on";
    if (value || word == "off" || absl::SimpleAtob(word, &value)) return value;
    return is_not(text, "true or false");
  };
  return {Form::kLiteral, read, [](bool value) { return value ? "true" : "false"; }};
}

template <typename T>
Codec<T> choice(const std::vector<std::pair<std::string, T>>& options) {
  const auto read = [options](const std::string& text,
                              const Config& /*config*/) -> absl::StatusOr<std::optional<T>> {
    Values words;
    for (const auto& [word, value] : options) {
      if (absl::AsciiStrToLower(text) == word) return value;
      words.push_back(word);
    }
    return is_not(text, "one of " + absl::StrJoin(words, ", "));
  };
  const auto write = [options](T value) {
    const auto found = std::ranges::find(options, value, &std::pair<std::string, T>::second);
    return found == options.end() ? std::string("invalid") : found->first;
  };
  return {Form::kString, read, write};
}

Codec<std::filesystem::path> path() {
  return {Form::kPath,
          [](const std::string& text, const Config& /*config*/) {
            return std::optional<std::filesystem::path>(text);
          },
          [](const std::filesystem::path& value) { return value.string(); }};
}

// `field` gives a T, or an optional one, of a Config.
template <typename T, typename Field>
Setting setting(std::string name, const Codec<T>& codec, Field field) {
  const auto set = [codec, field](Config& config, std::span<const std::string> values) {
    std::optional<T> value;
    if (!values.empty()) {
      SPILLWAY_ASSIGN_OR_RETURN(value, codec.read(values[0], config));
    }
    Config defaults;
    std::invoke(field, config) = std::invoke(field, defaults);
    // NOLINTNEXTLINE(bugprone-optional-value-conversion): only some fields are optional.
    if (value) std::invoke(field, config) = *value;
    return absl::OkStatus();
  };
  const auto get = [codec, field](Config config) {
    Config defaults;
    const std::optional<T> value = std::invoke(field, config);
    const bool is_default = value == std::optional<T>(std::invoke(field, defaults));
    return is_default ? Values{} : Values{codec.write(*value)};
  };
  return {std::move(name), codec.form, set, get};
}

template <typename Member>
auto of_thresholds(Member Thresholds::* member) {
  return [member](Config& config) -> Member& { return config.thresholds.*member; };
}

std::vector<Setting> make_settings() {
  std::vector<Setting> settings = {
      {"spill_dirs", Form::kPaths,
       [](Config& config, std::span<const std::string> values) {
         config.spill_dirs.assign(values.begin(), values.end());
         return absl::OkStatus();
       },
       [](const Config& config) {
         return Values(config.spill_dirs.begin(), config.spill_dirs.end());
       }},
      setting("host_budget", size(of_memory), &Config::host_budget),
      setting("host_limit", size(of_memory), &Config::host_limit),
      setting("device_budget", size(of_card), &Config::device_budget),
      setting("device_limit", size(of_card), &Config::device_limit),
      setting("disk_budget", size(of_free_disk), &Config::disk_budget),
      setting(
          "state",
          choice<StateFormat>({{"exact", StateFormat::kExact}, {"compact", StateFormat::kCompact}}),
          &Config::state),
      setting("accumulate_in_fp32", flag(), &Config::accumulate_in_fp32),
      setting("log_length", count(), &Config::log_length),
      setting("update_ahead", flag(), &Config::update_ahead),
      setting("quiet", flag(), &Config::quiet),
      setting("spill_activations", flag(), &Config::spill_activations),
      setting("tile_size", size(), &Config::tile_size),
      setting("chunk_size", size(), &Config::chunk_size),
      setting("io_backend",
              choice<IoBackend>({{"auto", IoBackend::kAuto},
                                 {"io_uring", IoBackend::kIoUring},
                                 {"threads", IoBackend::kThreads}}),
              &Config::io_backend),
      setting("queue_depth", count(), &Config::queue_depth),
      setting("threads", count(), &Config::threads),
      setting("io_timeout", duration(), &Config::io_timeout),
      setting("trace", path(), &Config::trace),
      setting("thresholds.min_spill_size", size(), of_thresholds(&Thresholds::min_spill_size)),
      setting("thresholds.prefetch_depth", size(of_host_budget),
              of_thresholds(&Thresholds::prefetch_depth)),
      setting("thresholds.device_prefetch_depth", size(of_card),
              of_thresholds(&Thresholds::device_prefetch_depth)),
  };
  for (const auto& [name, mark] :
       {std::pair("low", &Watermarks::low), {"high", &Watermarks::high}}) {
    settings.push_back(setting(
        std::string("thresholds.host.") + name, share(),
        [member = mark](Config& config) -> double& { return config.thresholds.host.*member; }));
  }
  for (const Role role : kRoles) {
    settings.push_back(
        setting("thresholds.lowest_tier." + absl::StrReplaceAll(to_string(role), {{" ", "_"}}),
                choice<Tier>({{"host", Tier::kHost}, {"disk", Tier::kDisk}}),
                [role](Config& config) -> Tier& { return config.thresholds.lowest_tier[role]; }));
  }
  return settings;
}

std::string letters_of(const std::string& name) {
  std::string letters = absl::AsciiStrToLower(name);
  std::erase_if(letters, [](char c) { return !absl::ascii_isalnum(c); });
  return letters;
}

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = std::exchange(diagonal, row[j]) + (letter == b[j - 1] ? 0 : 1);
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string Setting::variable() const {
  return "SPILLWAY_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{".", "_"}}));
}

std::span<const Setting> all_settings() {
  static const auto* const settings = new std::vector(make_settings());
  return *settings;
}

NearSetting nearest_setting(const std::string& name) {
  const std::string given = letters_of(name);
  NearSetting nearest{nullptr, SIZE_MAX};
  for (const Setting& each : all_settings()) {
    for (const size_t from : {size_t{0}, each.name.find('.') + 1}) {
      const size_t distance = edit_distance(given, letters_of(each.name.substr(from)));
      if (distance < nearest.distance) nearest = {&each, distance};
    }
  }
  return nearest;
}

}  // namespace spillway
