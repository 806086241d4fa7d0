#include "base/json.h"

#include <gtest/gtest.h>

#include <limits>

namespace heddle::testing {
namespace {

using Strings = std::vector<std::string>;

TEST(UnitJson, WritesEachByteAsOneLatin1CharacterOnOneLine) {
  EXPECT_EQ(encode_json(Strings{"a\"\n", "\xff\x80", ""}), R"(["a\"\n","\u00ff\u0080",""])");
  EXPECT_EQ(encode_json(std::vector{3, -1}), "[3,-1]");
}

TEST(UnitJson, KeepsEveryByteAndTheLargestNumber) {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  EXPECT_EQ(decode_json<Strings>(encode_json(Strings{bytes})), Strings{bytes});
  using Digests = std::map<std::string, std::uint64_t>;
  const Digests digests = {{bytes, std::numeric_limits<std::uint64_t>::max()}, {"", 0}};
  EXPECT_EQ(decode_json<Digests>(encode_json(digests)), digests);
}

TEST(UnitJson, RefusesTextOfAnotherShape) {
  for (const char* text : {"", "[", "{}", "[1]", "[[]]", R"(["\u0100"])", R"(["a"] x)"})
    EXPECT_EQ(decode_json<Strings>(text), std::nullopt) << text;
  for (const char* text : {"[2147483648]", "[-2147483649]", "[1.5]", R"(["1"])"})
    EXPECT_EQ(decode_json<std::vector<int>>(text), std::nullopt) << text;
  EXPECT_EQ(decode_json<Strings>(std::string(100000, '[') + std::string(100000, ']')), std::nullopt);
}

}  // namespace
}  // namespace heddle::testing
