#pragma once

#include <heddle/detail/transfer.h>

#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle {

/// Names for the variables that `Fabric::save` writes and `Fabric::load` restores. They must outlive it.
///
/// It takes models, optimizers, schedulers, loaders, tensors, numbers, enums, strings, standard random engines, and
/// standard containers of those. A type of your own needs a member `heddle::State state()`, the line that makes it a
/// tensor tree, or LibTorch's `save(OutputArchive&)` and `load(InputArchive&)`.
class State {
 public:
  class Entry {
   public:
    template <class T>
    Entry(std::string name, T&& variable)  // NOLINT(bugprone-forwarding-reference-overload)
        : name_(std::move(name)), transfer_([target = &variable](detail::Archive& archive, const std::string& key) {
            detail::transfer(archive, key, *target);
          }) {
      static_assert(std::is_lvalue_reference_v<T>, "A State refers to variables. Put this value in one first.");
    }

   private:
    friend State;

    std::string name_;
    std::function<void(detail::Archive&, const std::string&)> transfer_;
  };

  State() = default;
  /// Throws a `UsageError` if a name is empty, holds a '/' or comes twice.
  State(std::initializer_list<Entry> entries);

  template <class T>
  State& add(std::string name, T&& variable) {
    return add(Entry(std::move(name), std::forward<T>(variable)));
  }

 private:
  friend std::vector<std::string> detail::names_in(const State& state);
  friend void detail::transfer_state(detail::Archive& archive, const std::string& key, const State& state);

  static const std::string& name_of(const Entry& entry) { return entry.name_; }
  State& add(Entry entry);
  void transfer(detail::Archive& archive, const std::string& key) const;

  std::vector<Entry> entries_;
  std::set<std::string> names_;  // empty until there are too many entries to search one by one
};

}  // namespace heddle
