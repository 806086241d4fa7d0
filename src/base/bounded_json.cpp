#include "base/bounded_json.h"

#include <cstdint>
#include <utility>
#include <vector>

#include "base/text.h"

namespace heddle {
namespace {

/// Builds values from the parser's events. The parser's own callback would take quadratic time on a large object.
class BoundedBuilder {
 public:
  BoundedBuilder(const JsonRules& rules, const TakeJson& take, Json& root) : rules_(rules), take_(take), root_(root) {}

  bool null() { return add(nullptr, count()); }
  bool boolean(bool value) { return add(value, count()); }
  bool number_integer(std::int64_t value) { return add(value, count()); }
  bool number_unsigned(std::uint64_t value) { return add(value, count()); }
  bool number_float(double value, const std::string& /*text*/) { return add(value, count()); }
  bool string(const std::string& value) { return add(value, count()); }
  static bool binary(const Json::binary_t& /*value*/) { return false; }  // JSON text has none
  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    if (rules_.is_handwritten && open_.back().value.contains(name)) {
      throw BadJson(concat("the key ", Json(name).dump(), " appears twice in one object"));
    }
    path_.back() = name;
    return true;
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    throw BadJson("its JSON is not as it should be: " + problem_in(error));
  }

 private:
  struct Container {
    Json value;
    std::size_t values_before;
  };

  /// Counts one more value, and returns how many came before it.
  std::size_t count() {
    if (values_ == rules_.most_values) throw BadJson(concat("its JSON has more than ", rules_.most_values, " values"));
    return values_++;
  }

  bool open(Json empty) {
    if (open_.size() == rules_.most_nesting) {
      throw BadJson(concat("its JSON nests deeper than ", rules_.most_nesting, " levels"));
    }
    open_.push_back({std::move(empty), count()});
    path_.emplace_back();
    return true;
  }

  bool close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    path_.pop_back();
    return add(std::move(closed.value), closed.values_before);
  }

  bool add(Json value, std::size_t values_before) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (take_ && take_(path_, value)) {
      values_ = values_before;
    } else if (open_.back().value.is_array()) {
      open_.back().value.push_back(std::move(value));
    } else {
      open_.back().value[path_.back()] = std::move(value);
    }
    return true;
  }

  const JsonRules& rules_;
  const TakeJson& take_;
  Json& root_;
  std::vector<Container> open_;
  std::vector<std::string> path_;  // the current key in each of `open_`
  std::size_t values_ = 0;
};

}  // namespace

Json parse_bounded_json(std::string_view text, const JsonRules& rules, const TakeJson& take) {
  if (text.size() > rules.most_bytes) {
    throw BadJson(concat("its JSON has ", text.size(), " bytes, and the limit is ", rules.most_bytes));
  }
  Json root;
  BoundedBuilder builder(rules, take, root);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/rules.is_handwritten);
  return root;
}

std::string problem_in(const Json::exception& error) {
  const std::string_view message = error.what();  // "[json.exception...] the problem"
  return std::string(message.substr(message.find("] ") + 2, 300));
}

}  // namespace heddle
