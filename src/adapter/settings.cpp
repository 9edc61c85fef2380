#include "adapter/settings.h"

#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 8
// The parser asserts on some malformed text that it goes on to report properly.
#define TOML_ASSERT(condition) static_assert(true)

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <map>

#include "adapter/outcome.h"
#include "adapter/text.h"

namespace softhca::adapter {
namespace {

// The parser limits the nesting of values, but recurses without limit on the parts of a dotted key.
constexpr ptrdiff_t kMaxDotsInLine = 256;

toml::table parse(std::string_view text, std::string_view source) {
  if (text.size() > kMaxProfileBytes) {
    throw InputError(fmt::format("{}: a profile is at most {} KiB", source, kMaxProfileBytes / 1024));
  }
  size_t number = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    if (std::count(line.begin(), line.end(), '.') > kMaxDotsInLine) {
      throw InputError(fmt::format("{}:{}: nested too deeply: more than {} dots", source, number, kMaxDotsInLine));
    }
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw InputError(fmt::format("{}:{}: not valid TOML: {}", source, error.source().begin.line, error.description()));
  }
}

std::string scalar_text(const toml::node& node, const Setting& setting) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  throw InputError(fmt::format("{}: {} {}", setting.where, in_quotes(setting.key),
                               node.is_table() ? "is a table, but a profile has only top-level keys"
                                               : "needs a whole number, true, false, or text in quotes"));
}

std::string node_text(const toml::node& node, const Setting& setting) {
  const toml::array* list = node.as_array();
  if (list == nullptr) return scalar_text(node, setting);
  std::vector<std::string> items;
  for (const toml::node& item : *list) items.push_back(scalar_text(item, setting));
  return fmt::to_string(fmt::join(items, ","));
}

std::string comment_of(std::string_view line) {
  const size_t hash = line.find('#');
  return hash == std::string_view::npos ? "" : std::string(trimmed(line.substr(hash + 1)));
}

std::vector<Setting> flatten(const toml::table& table, std::string_view text, std::string_view source) {
  std::map<toml::source_position, std::pair<std::string_view, const toml::node*>> in_order;
  for (const auto& entry : table) in_order[entry.first.source().begin] = {entry.first.str(), &entry.second};

  const std::vector<std::string_view> lines = split(text, '\n');
  std::vector<Setting> settings;
  for (const auto& entry : in_order) {
    const toml::node& node = *entry.second.second;
    Setting setting{.key = std::string(entry.second.first), .where = fmt::format("{}:{}", source, entry.first.line)};
    setting.value = node_text(node, setting);
    const size_t last_line = node.source().end.line - 1;
    if (last_line < lines.size()) setting.comment = comment_of(lines[last_line]);
    settings.push_back(std::move(setting));
  }
  return settings;
}

}  // namespace

const Setting* find_setting(const std::vector<Setting>& settings, std::string_view key) {
  const auto found = std::find_if(settings.begin(), settings.end(), [&](const Setting& s) { return s.key == key; });
  return found == settings.end() ? nullptr : &*found;
}

std::vector<Setting> read_settings(std::string_view toml, std::string_view source) {
  return flatten(parse(toml, source), toml, source);
}

std::vector<std::vector<Setting>> read_setting_lists(std::string_view toml_array, std::string_view source) {
  const toml::table document = parse(fmt::format("list = {}", toml_array), source);
  const toml::array* list = document.get_as<toml::array>("list");
  if (list == nullptr || !list->is_array_of_tables() || document.size() != 1) {
    throw InputError(fmt::format("{} is not a list of tables", source));
  }
  std::vector<std::vector<Setting>> lists;
  for (const toml::node& table : *list) lists.push_back(flatten(*table.as_table(), "", source));
  return lists;
}

}  // namespace softhca::adapter
