#include "adapter/units.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <optional>

#include "adapter/outcome.h"
#include "adapter/text.h"

namespace softhca::adapter {
namespace {

std::optional<unsigned> unit_shift(std::string_view spelling) {
  const std::string unit = lowered(spelling);
  if (unit.empty() || unit == "b") return 0;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) return {};
  return 10 * (power + 1);
}

}  // namespace

uint64_t parse_size(std::string_view text) {
  std::string_view digits = trimmed(text);
  const bool hex = digits.starts_with("0x") || digits.starts_with("0X");
  if (hex) digits.remove_prefix(2);
  uint64_t value = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value, hex ? 16 : 10);
  const std::optional<unsigned> shift = unit_shift(trimmed(digits.substr(parsed.ptr - digits.data())));
  if (parsed.ec == std::errc::invalid_argument || !shift) {
    throw InputError(fmt::format("{} is not a whole number such as 4096, 0x1000, 64K or 32MiB", in_quotes(text)));
  }
  if (parsed.ec != std::errc() || value > UINT64_MAX >> *shift) {
    throw InputError(fmt::format("{} does not fit in 64 bits", in_quotes(text)));
  }
  return value << *shift;
}

std::string format_size(uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t power = 0;
  while (power + 1 < kUnits.size() && bytes >> (10 * (power + 1)) != 0) ++power;
  const uint64_t unit = uint64_t{1} << (10 * power);
  if (bytes % unit == 0) return fmt::format("{} {}", bytes / unit, kUnits[power]);
  // Rounded down, so that what falls short of a limit does not look equal to it.
  const uint64_t kibi_units = bytes >> (10 * (power - 1));
  return fmt::format("{}.{:02} {}", kibi_units / 1024, kibi_units % 1024 * 100 / 1024, kUnits[power]);
}

}  // namespace softhca::adapter
