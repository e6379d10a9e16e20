#include "core/config/size_text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <cmath>

#include "spillway/config_file.h"

namespace spillway {
namespace {

constexpr std::string_view kPrefixes = "KMGTP";

std::optional<double> bytes_in_unit(const std::string& unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t prefix = kPrefixes.find(absl::ascii_toupper(unit[0]));
  const std::string rest = unit.substr(1);
  if (prefix == std::string::npos ||
      !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000 : 1024, prefix + 1);
}

}  // namespace

std::optional<Quantity> parse_quantity(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t end = lower.find_last_of("0123456789.") + 1;
  const std::string digits = lower.substr(0, end);
  Quantity quantity{.unit = std::string(absl::StripAsciiWhitespace(lower.substr(end)))};
  if (digits.find_first_not_of("0123456789.e+-") != std::string::npos ||
      !absl::SimpleAtod(digits, &quantity.number) || !std::isfinite(quantity.number) ||
      std::signbit(quantity.number)) {
    return std::nullopt;
  }
  return quantity;
}

std::string exact_text(Bytes bytes) {
  uint64_t count = bytes.count();
  size_t prefixes = 0;
  for (; count > 0 && count % 1024 == 0 && prefixes < kPrefixes.size(); count /= 1024) ++prefixes;
  return std::to_string(count) + (prefixes == 0 ? "" : kPrefixes[prefixes - 1] + std::string("iB"));
}

absl::StatusOr<Bytes> parse_bytes(const std::string& text) {
  const auto refuse = [&](const char* why) {
    return absl::InvalidArgumentError("'" + text + "' " + why);
  };
  const std::optional<Quantity> quantity = parse_quantity(text);
  const std::optional<double> unit = quantity ? bytes_in_unit(quantity->unit) : std::nullopt;
  if (!unit) return refuse("is not a size; write one such as 8GiB, 500 MB, 1.5G or 1e9");
  const double bytes = quantity->number * *unit;
  if (bytes >= 0x1p63) return refuse("is too large a size");
  if (*unit == 1 && bytes != std::floor(bytes)) {
    return refuse(
        "is not a whole number of bytes; add a unit such as GiB, or write a share as 80%");
  }
  return Bytes(std::llround(bytes));
}

}  // namespace spillway
