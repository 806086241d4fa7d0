#include "base/bounded_json.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/text.h"

namespace heddle::testing {
namespace {

using ::testing::HasSubstr;

std::string refusal_of(std::string_view text, const JsonRules& rules) {
  try {
    parse_bounded_json(text, rules);
  } catch (const BadJson& error) {
    return error.what();
  }
  return "";
}

TEST(UnitBoundedJson, GivesWhatTheLibraryParses) {
  const char* text = R"({"a": [1, -2, 0.5, null, true, "[\"{"], "b": {"c": {}, "c": []}, "": 18446744073709551615})";
  EXPECT_EQ(parse_bounded_json(text, {.most_bytes = 1000}).dump(), Json::parse(text).dump());
}

TEST(UnitBoundedJson, EachLimitAdmitsItsValueAndNoMore) {
  const char* text = "[[1],[]]";
  EXPECT_EQ(refusal_of(text, {.most_bytes = 8, .most_values = 4, .most_nesting = 2}), "");
  EXPECT_THAT(refusal_of(text, {.most_bytes = 7}), HasSubstr("has 8 bytes, and the limit is 7"));
  EXPECT_THAT(refusal_of(text, {.most_bytes = 8, .most_values = 3}), HasSubstr("more than 3 values"));
  EXPECT_THAT(refusal_of(text, {.most_bytes = 8, .most_nesting = 1}), HasSubstr("deeper than 1 levels"));
}

TEST(UnitBoundedJson, OnlyAHandwrittenFileMayHaveCommentsAndItMayNotRepeatAKey) {
  const JsonRules handwritten{.most_bytes = 100, .most_nesting = 1, .is_handwritten = true};
  EXPECT_EQ(refusal_of("{ // [[[ \" \n}", handwritten), "");
  EXPECT_THAT(refusal_of("{\n// \n}", {.most_bytes = 100}), HasSubstr("line 2"));
  EXPECT_THAT(refusal_of(R"({"a": 1, "a": 2})", handwritten), HasSubstr("\"a\" appears twice"));
}

TEST(UnitBoundedJson, ValuesThatAreTakenDoNotCount) {
  std::vector<std::string> taken;
  const auto take = [&](std::span<const std::string> path, const Json& value) {
    if (path.size() == 2) taken.push_back(concat(join(path, "/"), '=', value.dump()));
    return path.size() == 2;
  };
  const Json rest =
      parse_bounded_json(R"({"a": {"x": [1], "y": [2]}, "b": [3, 4]})", {.most_bytes = 100, .most_values = 4}, take);
  EXPECT_EQ(rest.dump(), R"({"a":{},"b":[]})");
  EXPECT_THAT(taken, ::testing::ElementsAre("a/x=[1]", "a/y=[2]", "b/=3", "b/=4"));
}

}  // namespace
}  // namespace heddle::testing
