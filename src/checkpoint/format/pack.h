#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/contents.h"

/// A pack is a tensor of bytes that holds many small values and tensors, as of a replay buffer. Listing each in the
/// manifest would take a hundred times their memory. docs/checkpoint-format.md has the layout.
namespace heddle::checkpoint {

/// The pack of a State's entry `x` has the key "/packs/x". The keys in it go without their "x/".
inline constexpr std::string_view kPackPrefix = "/packs/";
/// A larger tensor or string is worth a line of the manifest, and is not worth a copy.
inline constexpr std::size_t kMostPackedBytes = 4096;

struct PackedTensor {
  const Dtype* dtype;
  Shape shape;
  bool was_on_accelerator;
  std::string_view bytes;
};

/// False, with nothing added, if it is too large or its key too long.
bool add_to_pack(std::string& pack, std::string_view key, const Scalar& value);
bool add_to_pack(std::string& pack, std::string_view key, const PackedTensor& tensor);

struct PackRecord {
  std::string_view key;
  char kind;
  std::string_view payload;

  [[nodiscard]] bool is_tensor() const;
  [[nodiscard]] Scalar value() const;
  [[nodiscard]] PackedTensor tensor() const;
};

/// Finds a pack's records by key. It refers to the pack's bytes, and serves one thread at a time.
class PackIndex {
 public:
  /// Throws `Damaged` unless every record is whole and has a key of its own.
  explicit PackIndex(std::string_view pack);

  [[nodiscard]] std::size_t size() const { return positions_.size(); }
  /// The record's number, which is below `size()`.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view key) const;
  [[nodiscard]] PackRecord at(std::size_t number) const;

 private:
  struct Place {
    std::uint32_t hash;
    std::uint32_t number;
  };

  std::string_view pack_;
  std::vector<std::size_t> positions_;  // by number
  std::vector<Place> places_;           // by hash, and then by key
  mutable std::size_t last_found_ = 0;
};

}  // namespace heddle::checkpoint
