#include "checkpoint/format/pickle.h"

#include <algorithm>
#include <charconv>

namespace heddle::checkpoint {
namespace {

using Kind = PickleValue::Kind;
using Ids = std::vector<std::uint32_t>;

/// A value's id is the index of its node, or this bit plus a small integer, which needs no node.
constexpr std::uint32_t kSmallInteger = std::uint32_t{1} << 31;
/// The one node of `Kind::kOther`.
constexpr std::uint32_t kOtherId = 0;

/// By their names in Python's pickletools. Protocol 0 has further ones, but cannot refer to a storage.
enum Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kInt = 'I',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kLong = 'L',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kObj = 'o',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kExt1 = 0x82,
  kExt2 = 0x83,
  kExt4 = 0x84,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96
};

[[noreturn]] void broken_pickle() { malformed("its pickle is cut short or damaged"); }

[[noreturn]] void pickle_too_large(std::size_t limit, std::string_view unit) {
  malformed("its pickle has more than ", limit, ' ', unit,
            ", which is the limit. In Python, save model.state_dict() to a file of its own");
}

/// Reads a range of a file in order, through a buffer.
class Cursor {
 public:
  Cursor(const ByteSource& source, ByteRange range) : source_(source), rest_(range) {}

  [[nodiscard]] std::uint64_t position() const { return rest_.start; }

  void skip(std::uint64_t count) {
    if (count > rest_.size()) broken_pickle();
    rest_.start += count;
    unread_.remove_prefix(std::min<std::uint64_t>(count, unread_.size()));
  }

  /// At most `Pickle::kLongestText` bytes, which last until the next call.
  std::string_view take(std::size_t count) {
    constexpr std::uint64_t kWindowBytes = 64 << 10;
    if (count > unread_.size()) unread_ = window_ = source_.read(rest_.start, std::min(kWindowBytes, rest_.size()));
    const std::string_view bytes = unread_.substr(0, count);
    skip(count);
    return bytes;
  }

  template <class Integer>
  Integer read() {
    return number_at<Integer>(take(sizeof(Integer)));
  }

  /// The start of the next line.
  std::string line() {
    std::string text;
    for (char next = read<char>(); next != '\n'; next = read<char>()) {
      if (text.size() < Pickle::kLongestText) text += next;
    }
    return text;
  }

 private:
  const ByteSource& source_;
  ByteRange rest_;
  std::string window_;
  std::string_view unread_;
};

}  // namespace

/// Python's stack machine. Each group of opcodes has a method, which returns false for the others.
class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const ByteSource& source, ByteRange range)
      : pickle_(pickle), input_(source, range), start_(range.start) {}

  void run() {
    pickle_.nodes_.emplace_back();
    for (auto opcode = input_.read<std::uint8_t>(); opcode != kStop; opcode = input_.read<std::uint8_t>()) {
      if (!push_number(opcode) && !push_text(opcode) && !build_container(opcode) && !build_object(opcode) &&
          !keep_books(opcode)) {
        malformed("its pickle is damaged, or of protocol 0: it has opcode ", int{opcode});
      }
      if (pickle_.nodes_.size() > kMostNodes) pickle_too_large(kMostNodes, "strings, containers and objects");
      if (pickle_.item_count_ + stack_.size() + marks_.size() > kMostItems) pickle_too_large(kMostItems, "items");
      if (pickle_.texts_.size() > kMostHeaderBytes) pickle_too_large(kMostHeaderBytes, "bytes of short strings");
    }
    pickle_.root_ = top();
    pickle_.end_ = input_.position();
  }

 private:
  bool push_number(std::uint8_t opcode) {
    switch (opcode) {
      case kNone:
        return push_other(0);
      case kBinFloat:
        return push_other(sizeof(double));
      case kNewTrue:
      case kNewFalse:
        return push_integer(opcode == kNewTrue ? 1 : 0);
      case kBinInt:
        return push_integer(input_.read<std::int32_t>());
      case kBinInt1:
        return push_integer(input_.read<std::uint8_t>());
      case kBinInt2:
        return push_integer(input_.read<std::uint16_t>());
      case kLong1:
        return push_long(input_.read<std::uint8_t>());
      case kLong4:
        return push_long(input_.read<std::uint32_t>());
      case kInt:
      case kLong: {
        const std::string digits = input_.line();
        std::int64_t number = 0;
        const bool fits = std::from_chars(digits.data(), digits.data() + digits.size(), number).ec == std::errc();
        return fits ? push_integer(number) : push_other(0);
      }
      default:
        return false;
    }
  }

  bool push_text(std::uint8_t opcode) {
    switch (opcode) {
      case kShortBinUnicode:
      case kShortBinString:
      case kShortBinBytes:
        return push_next_bytes(input_.read<std::uint8_t>());
      case kBinUnicode:
      case kBinString:
      case kBinBytes:
        return push_next_bytes(input_.read<std::uint32_t>());
      case kBinUnicode8:
      case kBinBytes8:
      case kByteArray8:
        return push_next_bytes(input_.read<std::uint64_t>());
      case kGlobal: {
        const std::string module = input_.line();
        return push(Kind::kGlobal, module + '.' + input_.line());
      }
      case kStackGlobal: {
        const Ids names = pop(2);
        return push(Kind::kGlobal, std::string(value(names[0]).text()).append(".").append(value(names[1]).text()));
      }
      case kExt1:
      case kExt2:
      case kExt4:
        return push_other(1 << (opcode - kExt1));  // a global that is known by a number
      default:
        return false;
    }
  }

  bool build_container(std::uint8_t opcode) {
    switch (opcode) {
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        return push(Kind::kSequence, Ids());
      case kEmptyDict:
        return push(Kind::kDict, Ids());
      case kTuple:
      case kFrozenSet:
        return push(Kind::kSequence, pop_to_mark());
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push(Kind::kSequence, pop(opcode - kTuple1 + 1));
      case kAppend:
        return append(pop(1));
      case kAppends:
      case kAddItems:
        return append(pop_to_mark());
      case kSetItem:
        return set_items(pop(2));
      case kSetItems:
        return set_items(pop_to_mark());
      default:
        return false;
    }
  }

  bool build_object(std::uint8_t opcode) {
    switch (opcode) {
      case kBinPersId:
        return push(Kind::kPersistent, pop(1));
      case kNewObjEx:
        pop(1);  // the keyword arguments
        [[fallthrough]];
      case kReduce:
      case kNewObj: {
        const Ids call = pop(2);
        if (value(call[0]).text() == "collections.OrderedDict") return push_dict_of_pairs(value(call[1])[0]);
        return push(Kind::kObject, Ids{call[0], call[1], kOtherId});
      }
      case kObj: {  // an instance of one of Python 2's old classes
        const Ids call = pop_to_mark();
        if (call.empty()) broken_pickle();
        return push(Kind::kObject, Ids{call[0], kOtherId, kOtherId});
      }
      case kBuild: {
        const std::uint32_t state = pop(1)[0];
        // A dict's attributes, such as a state dict's _metadata, are dropped.
        if (value(top()).is(Kind::kObject)) pickle_.nodes_[top()].items[2] = state;
        return true;
      }
      default:
        return false;
    }
  }

  bool keep_books(std::uint8_t opcode) {
    switch (opcode) {
      case kProto:
        input_.skip(1);
        return true;
      case kFrame:
        input_.skip(8);
        return true;
      case kMark:
        marks_.push_back(stack_.size());
        return true;
      case kPop:
        pop(1);
        return true;
      case kPopMark:
        pop_to_mark();
        return true;
      case kBinPut:
        return remember(input_.read<std::uint8_t>());
      case kLongBinPut:
        return remember(input_.read<std::uint32_t>());
      case kMemoize:
        return remember(memo_.size());
      case kBinGet:
        return recall(input_.read<std::uint8_t>());
      case kLongBinGet:
        return recall(input_.read<std::uint32_t>());
      default:
        return false;
    }
  }

  [[nodiscard]] PickleValue value(std::uint32_t id) const { return {pickle_, id}; }

  [[nodiscard]] std::uint32_t top() const {
    if (stack_.empty()) broken_pickle();
    return stack_.back();
  }

  Ids pop(std::size_t count) {
    if (count > stack_.size()) broken_pickle();
    Ids ids(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return ids;
  }

  Ids pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) broken_pickle();
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  bool push(Node node) {
    pickle_.item_count_ += node.items.size();
    stack_.push_back(pickle_.nodes_.size());
    pickle_.nodes_.push_back(std::move(node));
    return true;
  }

  bool push(Kind kind, Ids items) { return push({.kind = kind, .items = std::move(items)}); }

  bool push(Kind kind, std::string_view text) {
    const auto start = std::ssize(pickle_.texts_);
    pickle_.texts_ += text;
    return push({.kind = kind, .text_bytes = static_cast<std::uint32_t>(text.size()), .number = start});
  }

  bool push_other(std::uint64_t skipped_bytes) {
    input_.skip(skipped_bytes);
    stack_.push_back(kOtherId);
    return true;
  }

  bool push_next_bytes(std::uint64_t count) {
    return count > kLongestText ? push_other(count) : push(Kind::kText, input_.take(count));
  }

  bool push_integer(std::int64_t number) {
    if (number < 0 || number >= kSmallInteger) return push({.kind = Kind::kInteger, .number = number});
    stack_.push_back(kSmallInteger + number);
    return true;
  }

  bool push_long(std::size_t count) {
    if (count > sizeof(std::int64_t)) return push_other(count);
    const std::string_view bytes = input_.take(count);
    std::int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    bytes.copy(reinterpret_cast<char*>(&number), count);
    return push_integer(number);
  }

  /// Python 2 passed an OrderedDict its items as a list of pairs. Python 3 passes none, and sets them afterwards.
  bool push_dict_of_pairs(PickleValue pairs) {
    Ids items;
    for (std::size_t i = 0; i < pairs.size(); ++i) items.insert(items.end(), {pairs[i][0].id(), pairs[i][1].id()});
    return push(Kind::kDict, std::move(items));
  }

  bool append(const Ids& ids) {
    if (value(top()).is(Kind::kObject)) return true;  // such as a deque, whose items are not kept
    if (!value(top()).is(Kind::kSequence)) broken_pickle();
    Ids& items = pickle_.nodes_[top()].items;
    for (const std::uint32_t id : ids) {
      // Numbers matter only in a list that is short enough to be a shape.
      if (items.size() > kMostDimensions && (id == kOtherId || id >= kSmallInteger)) continue;
      items.push_back(id);
      ++pickle_.item_count_;
    }
    return true;
  }

  bool set_items(const Ids& ids) {
    // An object that takes items is a dict of some other class, such as a defaultdict.
    if (value(top()).is(Kind::kObject)) pickle_.nodes_[top()] = {.kind = Kind::kDict};
    if (!value(top()).is(Kind::kDict) || ids.size() % 2 != 0) broken_pickle();
    Ids& items = pickle_.nodes_[top()].items;
    items.insert(items.end(), ids.begin(), ids.end());
    pickle_.item_count_ += ids.size();
    return true;
  }

  bool remember(std::size_t index) {
    // Picklers count up, so a larger index would only make the table huge.
    if (index > 255 + input_.position() - start_) broken_pickle();
    if (index >= kMostItems) pickle_too_large(kMostItems, "items");
    if (index >= memo_.size()) memo_.resize(index + 1, kOtherId);
    memo_[index] = top();
    return true;
  }

  bool recall(std::size_t index) {
    if (index >= memo_.size()) broken_pickle();
    stack_.push_back(memo_[index]);
    return true;
  }

  Pickle& pickle_;
  Cursor input_;
  std::uint64_t start_;
  Ids stack_;
  Ids marks_;
  Ids memo_;
};

Pickle::Pickle(const ByteSource& source, ByteRange range) { Machine(*this, source, range).run(); }

const Pickle::Node& Pickle::node(std::uint32_t id) const { return nodes_[id >= kSmallInteger ? kOtherId : id]; }

std::vector<PickleValue> Pickle::persistent_ids() const {
  std::vector<PickleValue> ids;
  for (const Node& candidate : nodes_) {
    if (candidate.kind == Kind::kPersistent) ids.emplace_back(*this, candidate.items[0]);
  }
  return ids;
}

Kind PickleValue::kind() const { return id_ >= kSmallInteger ? Kind::kInteger : pickle_->node(id_).kind; }

std::int64_t PickleValue::integer() const {
  if (id_ >= kSmallInteger) return id_ - kSmallInteger;
  return is(Kind::kInteger) ? pickle_->node(id_).number : 0;
}

std::string_view PickleValue::text() const {
  const Pickle::Node& node = pickle_->node(id_);
  return node.text_bytes == 0 ? "" : std::string_view(pickle_->texts_).substr(node.number, node.text_bytes);
}

std::size_t PickleValue::size() const { return pickle_->node(id_).items.size(); }

PickleValue PickleValue::operator[](std::size_t index) const {
  const Ids& items = pickle_->node(id_).items;
  return {*pickle_, index < items.size() ? items[index] : kOtherId};
}

PickleValue PickleValue::find(std::string_view key) const {
  for (std::size_t i = 0; is(Kind::kDict) && i < size(); i += 2) {
    if ((*this)[i].text() == key) return (*this)[i + 1];
  }
  return {*pickle_, kOtherId};
}

PickleValue PickleValue::part_of_object(std::size_t index) const {
  return is(Kind::kObject) ? (*this)[index] : PickleValue(*pickle_, kOtherId);
}

}  // namespace heddle::checkpoint
