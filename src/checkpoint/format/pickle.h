#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/byte_source.h"

namespace heddle::checkpoint {

class Pickle;

/// One value of a `Pickle`, which must outlive it. Asking for a part that it lacks gives a value of `Kind::kOther`.
class PickleValue {
 public:
  enum class Kind : std::uint8_t {
    kOther,  // None, a float, an integer beyond 64 bits, or a text beyond `Pickle::kLongestText`
    kInteger,
    kText,
    kGlobal,    // a class or a function, whose text is "module.name"
    kSequence,  // a tuple, list or set
    kDict,      // of any class; its items are key, value, key...
    kObject,    // what Python would get from a call
    kPersistent
  };

  PickleValue(const Pickle& pickle, std::uint32_t id) : pickle_(&pickle), id_(id) {}

  /// Equal for two references to one container.
  [[nodiscard]] std::uint32_t id() const { return id_; }
  [[nodiscard]] Kind kind() const;
  [[nodiscard]] bool is(Kind wanted) const { return kind() == wanted; }
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::string_view text() const;

  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] PickleValue operator[](std::size_t index) const;
  /// A dict's value. Takes linear time.
  [[nodiscard]] PickleValue find(std::string_view key) const;

  /// Of an object: the name of what is called, its arguments, and the attributes that it is then given.
  [[nodiscard]] std::string_view callee() const { return part_of_object(0).text(); }
  [[nodiscard]] PickleValue arguments() const { return part_of_object(1); }
  [[nodiscard]] PickleValue state() const { return part_of_object(2); }

 private:
  [[nodiscard]] PickleValue part_of_object(std::size_t index) const;

  const Pickle* pickle_;
  std::uint32_t id_;
};

/// A pickle of protocol 1 to 5, as data. Nothing is imported or called, so any class may appear in it.
///
/// Long texts and the numbers of long lists are not kept. A NumPy array or a history of losses beside the weights
/// therefore takes no memory, whatever its size.
class Pickle {
 public:
  /// Texts, containers and objects.
  static constexpr std::size_t kMostNodes = std::size_t{1} << 22;
  /// The items of all containers together.
  static constexpr std::size_t kMostItems = std::size_t{1} << 24;
  static constexpr std::size_t kLongestText = 1024;

  /// Reads from the start of `range` to the pickle's end.
  Pickle(const ByteSource& source, ByteRange range);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] PickleValue root() const { return {*this, root_}; }
  /// The position of the first byte after it.
  [[nodiscard]] std::uint64_t end() const { return end_; }
  [[nodiscard]] std::size_t node_count() const { return nodes_.size(); }
  [[nodiscard]] std::size_t item_count() const { return item_count_; }
  /// The ids by which it refers to things outside it.
  [[nodiscard]] std::vector<PickleValue> persistent_ids() const;

 private:
  friend class PickleValue;
  class Machine;

  struct Node {
    PickleValue::Kind kind = PickleValue::Kind::kOther;
    std::uint32_t text_bytes = 0;
    /// An integer, or where a text starts in `texts_`.
    std::int64_t number = 0;
    std::vector<std::uint32_t> items = {};
  };

  [[nodiscard]] const Node& node(std::uint32_t id) const;

  std::deque<Node> nodes_;
  std::string texts_;
  std::size_t item_count_ = 0;
  std::uint32_t root_ = 0;
  std::uint64_t end_ = 0;
};

}  // namespace heddle::checkpoint
