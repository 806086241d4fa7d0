#include "state/restore.h"

#include <ATen/MemoryOverlap.h>

#include <array>
#include <limits>
#include <utility>

#include "checkpoint/format/foreign_tensor.h"

namespace heddle::checkpoint {
namespace {

/// A packed tensor is told from others by its address in memory.
constexpr std::size_t kNoFile = std::numeric_limits<std::size_t>::max();

const char* kind_of(const Scalar& value) {
  static constexpr std::array kKinds = {"a bool", "an integer", "an integer", "a floating-point number", "a string"};
  return kKinds.at(value.index());
}

/// False if that would change the value.
bool convert(const Scalar& saved, Scalar& into) {
  return std::visit(
      []<class From, class To>(const From& from, To& to) {
        constexpr bool kFromInteger = std::integral<From> && !std::same_as<From, bool>;
        if constexpr (std::same_as<From, To>) {
          to = from;
          return true;
        } else if constexpr (kFromInteger && std::same_as<To, double>) {
          to = static_cast<double>(from);
          return true;
        } else if constexpr (kFromInteger && std::integral<To> && !std::same_as<To, bool>) {
          to = static_cast<To>(from);
          return std::in_range<To>(from);
        }
        return false;
      },
      saved, into);
}

std::string list(const char* heading, const std::vector<std::string>& keys) {
  constexpr std::size_t kMostListed = 50;
  if (keys.empty()) return {};
  return concat("\n  ", heading, ": ", join_first(keys, kMostListed, "; "));
}

}  // namespace

void Restore::note_asked(const std::string& key) {
  if (mode == Mode::kCheck && !packs_.note_asked(key)) asked_.insert(key);
}

bool Restore::ask(const std::string& key, bool found) {
  note_asked(key);
  if (found || mode != Mode::kCheck) return found;
  if (has_value(key) || find_tensor(key) != nullptr) {
    note_misfit(key, has_value(key) ? "it was not saved as a tensor" : "it was saved as a tensor");
  } else {
    misfits_.insert(key);
    noted_.missing.push_back(key);
  }
  return false;
}

bool Restore::scalar(const std::string& key, Scalar& value, bool /*shared*/) {
  if (!ask(key, has_value(key))) return false;
  const auto record = packs_.find(key);
  const Scalar saved = record ? record->value() : source_.contents.values.at(key);
  if (convert(saved, value)) return true;
  const bool same_kind = std::string_view(kind_of(saved)) == kind_of(value);
  note_misfit(key, same_kind ? "the saved number does not fit the variable"
                             : concat(kind_of(saved), " in the file, ", kind_of(value), " here"));
  return false;
}

bool Restore::tensor(const std::string& key, const LocalShard& shard) {
  const StoredTensor* stored = find_tensor(key);
  if (!ask(key, stored != nullptr)) return false;
  if (!is_readable(*stored)) {
    note_misfit(key, stored->foreign->problem);
    return false;
  }
  const c10::ScalarType saved = scalar_type_of(*stored->dtype);
  const bool converts = saved == shard.dtype || (c10::isFloatingType(saved) && c10::isFloatingType(shard.dtype)) ||
                        (c10::isComplexType(saved) && c10::isComplexType(shard.dtype));
  if (stored->shape != shard.shape || !converts) {
    note_misfit(key,
                concat(saved, text_of(stored->shape), " in the file, ", shard.dtype, text_of(shard.shape), " here"));
    return false;
  }
  const auto record = packs_.find(key);
  for (const Part& part : shard.parts) {
    if (at::has_internal_overlap(part.values) == at::MemOverlap::Yes) {
      note_misfit(key, "its elements share memory here, as after expand()");
      return false;
    }
    if (mode == Mode::kAssign) {
      record ? copy_from_pack(record->tensor(), part) : source_.read(*stored, part);
    } else if (record) {
      origins_[device_address_of(part.values)].emplace(kNoFile, reinterpret_cast<std::uintptr_t>(record->key.data()));
    } else {
      source_.prepare(*stored, part);
      origins_[device_address_of(part.values)].emplace(stored->parts.front().file, stored->parts.front().position);
    }
  }
  return true;
}

void Restore::alias(const std::string& key, const std::string& /*first_key*/) { note_asked(key); }

void Restore::note_misfit(const std::string& key, const std::string& difference) {
  note_asked(key);
  if (mode == Mode::kCheck && misfits_.insert(key).second) noted_.misshapen.push_back(concat(key, ": ", difference));
}

bool Restore::has_misfit_under(const std::string& key) const {
  const auto next = misfits_.lower_bound(key + '/');
  return misfits_.contains(key) || (next != misfits_.end() && next->starts_with(key + '/'));
}

bool Restore::has_value(const std::string& key) const {
  const auto record = packs_.find(key);
  return record ? !record->is_tensor() : source_.contents.values.contains(key);
}

const StoredTensor* Restore::find_tensor(const std::string& key) const {
  if (const auto record = packs_.find(key)) return record->is_tensor() ? &packs_.form_of(record->tensor()) : nullptr;
  const auto found = source_.contents.tensors.find(key);
  return found != source_.contents.tensors.end() ? &found->second : nullptr;
}

bool Restore::is_contested(const at::Tensor& tensor) const {
  const auto found = origins_.find(device_address_of(tensor));
  return found != origins_.end() && found->second.size() > 1;
}

Mismatches Restore::mismatches(const std::function<bool(const std::string&)>& counts) const {
  Mismatches all = noted_;
  const auto note_extra = [&](const auto& entries) {
    for (const auto& entry : entries) {
      if (!asked_.contains(entry.first) && counts(entry.first)) all.extra.push_back(entry.first);
    }
  };
  note_extra(source_.contents.values);
  note_extra(source_.contents.tensors);
  packs_.list_unasked(all.extra);
  return all;
}

void require_no_mismatches(const Mismatches& mismatches, const fs::path& path, const std::string& remedy) {
  if (mismatches.empty()) return;
  throw CheckpointError(concat(path.string(), " does not fit the program, and nothing was loaded.",
                               list("Missing from the file", mismatches.missing),
                               list("Extra in the file", mismatches.extra), list("Misshapen", mismatches.misshapen),
                               "\n", remedy));
}

}  // namespace heddle::checkpoint
