#include "checkpoint/format/pack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>

namespace heddle::checkpoint {
namespace {

// The kinds of records: one for each alternative of `Scalar`, and two for tensors.
constexpr std::string_view kValueKinds = "biufs";
constexpr char kHostTensor = 't';
constexpr char kAcceleratorTensor = 'a';

using NameLength = std::uint8_t;
using PackedSize = std::uint16_t;

template <class Number>
void put_number(std::string& bytes, Number number) {
  bytes.append(std::bit_cast<std::array<char, sizeof(Number)>>(number).data(), sizeof(Number));
}

template <class Length>
void put_text(std::string& bytes, std::string_view text) {
  put_number(bytes, static_cast<Length>(text.size()));
  bytes += text;
}

bool put_record(std::string& pack, std::string_view key, char kind, std::string_view payload) {
  if (key.size() > std::numeric_limits<NameLength>::max()) return false;
  put_text<NameLength>(pack, key);
  pack += kind;
  put_text<PackedSize>(pack, payload);
  return true;
}

std::uint32_t hash_of_key(std::string_view key) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>()(key));
}

/// Takes fields from the front of some bytes.
struct PackCursor {
  std::string_view rest;

  std::string_view bytes(std::size_t count) {
    if (count > rest.size()) malformed("a record of a pack is cut short");
    const std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  }

  template <class Number>
  Number number() {
    Number value{};
    const std::string_view field = bytes(sizeof(value));
    std::memcpy(&value, field.data(), field.size());
    return value;
  }

  template <class Length>
  std::string_view text() {
    return bytes(number<Length>());
  }

  PackRecord record() { return {text<NameLength>(), number<char>(), text<PackedSize>()}; }
};

}  // namespace

bool add_to_pack(std::string& pack, std::string_view key, const Scalar& value) {
  const auto add = [&]<class Plain>(const Plain& plain) {
    if constexpr (std::is_same_v<Plain, std::string>) {
      return plain.size() <= kMostPackedBytes && put_record(pack, key, kValueKinds[value.index()], plain);
    } else {
      std::string payload;
      put_number(payload, plain);
      return put_record(pack, key, kValueKinds[value.index()], payload);
    }
  };
  return std::visit(add, value);
}

bool add_to_pack(std::string& pack, std::string_view key, const PackedTensor& tensor) {
  if (tensor.bytes.size() > kMostPackedBytes || tensor.shape.size() > kMostDimensions) return false;
  std::string payload;
  put_text<NameLength>(payload, tensor.dtype->name);
  put_number(payload, static_cast<std::uint8_t>(tensor.shape.size()));
  for (const std::int64_t size : tensor.shape) {
    if (size > std::numeric_limits<PackedSize>::max()) return false;  // an empty tensor's may be
    put_number(payload, static_cast<PackedSize>(size));
  }
  payload += tensor.bytes;
  return put_record(pack, key, tensor.was_on_accelerator ? kAcceleratorTensor : kHostTensor, payload);
}

bool PackRecord::is_tensor() const { return kind == kHostTensor || kind == kAcceleratorTensor; }

Scalar PackRecord::value() const {
  PackCursor cursor{payload};
  switch (kind) {
    case 'b':
      return cursor.number<std::uint8_t>() != 0;
    case 'i':
      return cursor.number<std::int64_t>();
    case 'u':
      return cursor.number<std::uint64_t>();
    case 'f':
      return cursor.number<double>();
    case 's':
      return std::string(payload);
    default:
      malformed("\"", key, "\" in a pack is of an unknown kind");
  }
}

PackedTensor PackRecord::tensor() const {
  PackCursor cursor{payload};
  const Dtype& dtype = dtype_named(cursor.text<NameLength>());
  Shape shape(cursor.number<std::uint8_t>());
  for (std::int64_t& size : shape) size = cursor.number<PackedSize>();
  if (cursor.rest.size() != elements_of(shape) * dtype.bytes)
    malformed("\"", key, "\" in a pack does not have the bytes that its shape needs");
  return {&dtype, std::move(shape), kind == kAcceleratorTensor, cursor.rest};
}

PackIndex::PackIndex(std::string_view pack) : pack_(pack) {
  std::size_t count = 0;
  for (PackCursor cursor{pack}; !cursor.rest.empty(); ++count) {
    const PackRecord record = cursor.record();
    record.is_tensor() ? void(record.tensor()) : void(record.value());
  }
  if (count > std::numeric_limits<std::uint32_t>::max()) malformed("a pack has more than 2^32 - 1 records");
  positions_.reserve(count);
  places_.reserve(count);
  for (PackCursor cursor{pack}; !cursor.rest.empty();) {
    positions_.push_back(pack.size() - cursor.rest.size());
    places_.push_back({hash_of_key(cursor.record().key), static_cast<std::uint32_t>(places_.size())});
  }
  const auto precedes = [&](const Place& left, const Place& right) {
    return left.hash != right.hash ? left.hash < right.hash : at(left.number).key < at(right.number).key;
  };
  std::ranges::sort(places_, precedes);
  const auto repeated = std::ranges::adjacent_find(places_, std::not_fn(precedes));
  if (repeated != places_.end()) malformed("two things in a pack are both named \"", at(repeated->number).key, "\"");
}

std::optional<std::size_t> PackIndex::find(std::string_view key) const {
  // A load mostly asks in the order of the save, and a search in a large pack misses the cache at every step.
  for (std::size_t number = last_found_; number < std::min(last_found_ + 2, size()); ++number) {
    if (at(number).key == key) return last_found_ = number;
  }
  const std::uint32_t hash = hash_of_key(key);
  const auto found = std::ranges::partition_point(
      places_, [&](const Place& place) { return place.hash != hash ? place.hash < hash : at(place.number).key < key; });
  if (found == places_.end() || at(found->number).key != key) return std::nullopt;
  return last_found_ = found->number;
}

PackRecord PackIndex::at(std::size_t number) const { return PackCursor{pack_.substr(positions_.at(number))}.record(); }

}  // namespace heddle::checkpoint
