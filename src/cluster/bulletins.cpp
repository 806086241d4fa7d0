#include "cluster/bulletins.h"

#include <heddle/error.h>

#include <atomic>

namespace heddle {
namespace {

using Length = std::atomic<std::size_t>;  // of the log, which follows it

/// Followed by the key and the value.
struct Record {
  std::atomic<bool> complete;
  Bulletins::Reach reach;
  std::uint32_t key_bytes;
  std::uint32_t value_bytes;
};

std::size_t record_bytes(std::size_t text_bytes) {
  return (sizeof(Record) + text_bytes + alignof(Record) - 1) / alignof(Record) * alignof(Record);
}

}  // namespace

void Bulletins::post(std::string_view key, std::string_view value, Reach reach) {
  const std::size_t bytes = record_bytes(key.size() + value.size());
  const std::size_t start = sizeof(Length) + reinterpret_cast<Length*>(memory_.data())->fetch_add(bytes);
  if (start + bytes + sizeof(Record) > memory_.size()) {
    throw Error("[launch] The job has made so many connections that there is no room to arrange another.");
  }
  auto* record = reinterpret_cast<Record*>(&memory_[start]);
  record->reach = reach;
  record->key_bytes = key.size();
  record->value_bytes = value.size();
  char* text = reinterpret_cast<char*>(record + 1);
  value.copy(text + key.copy(text, key.size()), value.size());
  record->complete = true;
}

bool Bulletins::has_room_to_spare() const { return *reinterpret_cast<Length*>(memory_.data()) < memory_.size() / 2; }

std::optional<Bulletins::Bulletin> Bulletins::next(std::size_t& cursor) const {
  const auto* record = reinterpret_cast<const Record*>(&memory_[sizeof(Length) + cursor]);
  if (!record->complete) return std::nullopt;
  cursor += record_bytes(record->key_bytes + record->value_bytes);
  const char* text = reinterpret_cast<const char*>(record + 1);
  return Bulletin{{text, record->key_bytes}, {text + record->key_bytes, record->value_bytes}, record->reach};
}

std::optional<std::string> Bulletins::find(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  while (const auto bulletin = next(indexed_)) index_[bulletin->key] = bulletin->value;
  const auto entry = index_.find(key);
  return entry == index_.end() ? std::nullopt : std::optional<std::string>(entry->second);
}

}  // namespace heddle
