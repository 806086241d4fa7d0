#include "checkpoint/format/record.h"

#include <algorithm>
#include <array>

// LibTorch does not export its CRC-32, and with zlib's every user of the static library would have to link zlib.
namespace heddle::checkpoint {
namespace {

constexpr std::size_t kCrcStepBytes = 16;
constexpr std::uint32_t kPolynomial = 0xedb88320;

/// Entry [n][b] is the remainder of byte b followed by n zero bytes, so that one step can take many bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<std::uint32_t, 256>, kCrcStepBytes> tables = {};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1) * kPolynomial);
      table[byte] = remainder;
    }
  }
  return tables;
}();

/// Of two polynomials, modulo the CRC's. The highest bit stands for 1.
std::uint32_t polynomial_product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = (b >> 1) ^ ((b & 1) * kPolynomial)) product ^= (a >> 31) * b;
  return product;
}

}  // namespace

std::uint32_t extend_crc(std::uint32_t crc, std::string_view bytes) {
  const auto byte = [&](std::size_t index) { return static_cast<std::uint8_t>(bytes[index]); };
  for (crc = ~crc; bytes.size() >= kCrcStepBytes; bytes.remove_prefix(kCrcStepBytes)) {
    std::uint32_t next = 0;
#pragma GCC unroll 16
    for (std::size_t i = kCrcStepBytes; i > 0; --i) {
      const std::uint8_t carried = i <= sizeof(crc) ? crc >> (8 * (i - 1)) : 0;
      next ^= kCrcTables[kCrcStepBytes - i][byte(i - 1) ^ carried];
    }
    crc = next;
  }
  for (std::size_t i = 0; i < bytes.size(); ++i) crc = (crc >> 8) ^ kCrcTables[0][(crc ^ byte(i)) & 0xff];
  return ~crc;
}

std::uint32_t joined_crc(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes) {
  // Each byte that follows multiplies the first by x to the 8th.
  for (std::uint32_t power = 1U << (31 - 8); second_bytes > 0; second_bytes /= 2) {
    if (second_bytes % 2 == 1) first = polynomial_product(first, power);
    power = polynomial_product(power, power);
  }
  return first ^ second;
}

void require_crc(const Record& record, std::uint32_t crc) {
  if (record.crc == 0 || crc == record.crc) return;
  malformed("bytes ", record.range.start, " to ", record.range.end, " do not match their CRC, so it is damaged");
}

void require_intact(const ByteSource& source, const Record& record) {
  constexpr std::uint64_t kStepBytes = 64 << 10;
  if (record.crc == 0) return;
  std::uint32_t crc = 0;
  for (ByteRange rest = record.range; rest.start < rest.end; rest.start += kStepBytes) {
    crc = extend_crc(crc, source.read(rest.start, std::min(kStepBytes, rest.size())));
  }
  require_crc(record, crc);
}

}  // namespace heddle::checkpoint
