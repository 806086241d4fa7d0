#pragma once

#include <heddle/data_loader.h>
#include <heddle/detail/leaves.h>
#include <heddle/detail/model_pointer.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <cstring>
#include <functional>
#include <random>
#include <sstream>
#include <string>
#include <variant>

namespace heddle {

class State;

/// One walk over a variable serves both directions. `save` walks once. `load` walks twice: first to check that all of
/// it fits, changing nothing, and then to assign.
namespace detail {

class Archive;
using Scalar = std::variant<bool, std::int64_t, std::uint64_t, double, std::string>;

/// One rank's part of a sum over the ranks, which keeps its total when it is loaded on another number of them.
struct PartialSum {
  double value = 0;
};

bool is_saving(const Archive& archive);
bool is_assigning(const Archive& archive);
void note_misfit(Archive& archive, const std::string& key, const std::string& difference);
[[noreturn]] void throw_cannot_assign(const std::string& key);

/// Saves `value`, or in either walk of a load, replaces it by the saved one. False if that is missing or does not fit.
bool exchange_scalar(Archive& archive, const std::string& key, Scalar& value);
/// The same for the number of a container's elements, and for an array of numbers.
bool exchange_count(Archive& archive, const std::string& key, std::size_t& count);
bool exchange_numbers(Archive& archive, const std::string& key, at::Tensor& numbers);

void transfer_partial_sum(Archive& archive, const std::string& key, PartialSum& part);
void transfer_tensor(Archive& archive, const std::string& key, at::Tensor& tensor);
void transfer_model(Archive& archive, const std::string& key, const torch::nn::Module* model);
void transfer_optimizer(Archive& archive, const std::string& key, torch::optim::Optimizer& optimizer,
                        bool names_its_state);
void transfer_scheduler(Archive& archive, const std::string& key, torch::optim::LRScheduler& scheduler);
void transfer_scheduler(Archive& archive, const std::string& key, torch::optim::ReduceLROnPlateauScheduler& scheduler);
void transfer_loader(Archive& archive, const std::string& key, Loader& loader);
void transfer_state(Archive& archive, const std::string& key, const State& state);
std::vector<std::string> names_in(const State& state);
void transfer_serialized(Archive& archive, const std::string& key,
                         const std::function<void(torch::serialize::OutputArchive&)>& save,
                         const std::function<void(torch::serialize::InputArchive&)>& load);

template <class T>
concept Scheduler =
    std::derived_from<T, torch::optim::LRScheduler> || std::derived_from<T, torch::optim::ReduceLROnPlateauScheduler>;

template <class T>
concept NamesItsState = requires(T& value) {
  { value.state() } -> std::convertible_to<const State&>;
};

template <class T>
concept Serializable = requires(T& value, torch::serialize::OutputArchive& out, torch::serialize::InputArchive& in) {
  value.save(out);
  value.load(in);
};

/// The standard's engines and distributions, whose text is their whole state.
template <class T>
concept RandomState = (std::uniform_random_bit_generator<T> || requires { typename T::param_type; }) &&
                      requires(T& value, std::stringstream& text) { text << value, text >> value; };

template <class T>
concept NumberVector = kIsInstance<T, std::vector> && !std::same_as<T, std::vector<bool>> &&
                       std::is_arithmetic_v<typename T::value_type> &&
                       requires { c10::CppTypeToScalarType<typename T::value_type>::value; };

/// What a container can make more of. Every model's holder claims that it can.
template <class T>
concept Makeable =
    std::default_initializable<T> && !Model<T> && !kIsInstance<T, std::unique_ptr> && !kIsInstance<T, std::shared_ptr>;

template <class T>
void transfer(Archive& archive, const std::string& key, T& variable);

template <PlainLeaf T>
bool exchange_plain(Archive& archive, const std::string& key, T& value) {
  using Wide = decltype(widen(value));
  Scalar scalar(std::in_place_type<Wide>, widen(value));
  if (!exchange_scalar(archive, key, scalar)) return false;
  const Wide& wide = std::get<Wide>(scalar);
  if constexpr (std::integral<Wide>) {
    if (widen(static_cast<T>(wide)) != wide) {
      note_misfit(archive, key, std::to_string(wide) + " does not fit the variable");
      return false;
    }
  }
  value = static_cast<T>(wide);
  return true;
}

template <RandomState T>
void transfer_random_state(Archive& archive, const std::string& key, T& variable) {
  std::stringstream stream;
  stream.imbue(std::locale::classic());
  stream << variable;
  std::string text = stream.str();
  if (!exchange_plain(archive, key, text) || is_saving(archive)) return;
  stream.str(text + ' ');
  T saved = variable;
  if (!(stream >> saved)) return note_misfit(archive, key, "it is not the state of this kind of generator");
  if (is_assigning(archive)) variable = saved;
}

template <NumberVector T>
void transfer_numbers(Archive& archive, const std::string& key, T& variable) {
  using Number = typename T::value_type;
  at::Tensor numbers = at::from_blob(variable.data(), {std::ssize(variable)}, c10::CppTypeToScalarType<Number>::value);
  if (!exchange_numbers(archive, key, numbers) || !is_assigning(archive)) return;
  const auto* first = static_cast<const Number*>(numbers.const_data_ptr());
  variable.assign(first, first + numbers.numel());
}

template <class T>
void transfer_sequence(Archive& archive, const std::string& key, T& sequence) {
  using Element = typename T::value_type;
  constexpr bool kResizes = Makeable<Element> && requires { sequence.resize(0); };
  std::size_t count = std::size(sequence);
  if (!exchange_count(archive, key, count)) return;
  if constexpr (kResizes) {
    if (is_assigning(archive)) sequence.resize(count);
  } else if (count != std::size(sequence)) {
    return note_misfit(archive, key, std::to_string(count) + " elements were saved");
  }
  std::size_t index = 0;
  for (auto element = sequence.begin(); element != sequence.end() && index < count; ++element) {
    if constexpr (std::same_as<Element, bool>) {
      bool flag = *element;
      transfer(archive, key + '/' + std::to_string(index++), flag);
      *element = flag;
    } else {
      transfer(archive, key + '/' + std::to_string(index++), *element);
    }
  }
  if constexpr (kResizes) {
    for (Element stand_in{}; index < count; ++index) transfer(archive, key + '/' + std::to_string(index), stand_in);
  }
}

template <class T>
void transfer_optional(Archive& archive, const std::string& key, std::optional<T>& optional) {
  bool present = optional.has_value();
  if (!exchange_plain(archive, key, present)) return;
  if (is_assigning(archive) && !present) optional.reset();
  if (!present) return;
  if constexpr (Makeable<T>) {
    std::optional<T> stand_in;
    std::optional<T>& target = optional || is_assigning(archive) ? optional : stand_in;
    transfer(archive, key + "/0", target ? *target : target.emplace());
  } else {
    optional ? transfer(archive, key + "/0", *optional) : note_misfit(archive, key, "it was saved with a value");
  }
}

template <MapLike T>
void transfer_map(Archive& archive, const std::string& key, T& map) {
  static_assert(PlainLeaf<typename T::key_type>, "A map in a State needs numbers, enums or strings as its keys.");
  std::vector<typename T::key_type> names;
  names.reserve(map.size());
  for (const auto& item : map) names.push_back(item.first);
  std::ranges::sort(names);
  std::size_t count = names.size();
  if (!exchange_count(archive, key, count)) return;
  names.resize(count);
  T assigned;
  for (std::size_t index = 0; index < count; ++index) {
    const std::string item = key + '/' + std::to_string(index);
    typename T::key_type name = names[index];
    if (!exchange_plain(archive, item + "/key", name)) continue;
    const auto own = map.find(name);
    if (own != map.end()) {
      transfer(archive, item + "/value", own->second);
      if (is_assigning(archive)) assigned.insert(map.extract(own));
    } else if constexpr (Makeable<typename T::mapped_type>) {
      transfer(archive, item + "/value", assigned[name]);
    } else {
      note_misfit(archive, item + "/key", "the map has no such key here, and cannot make its value");
    }
  }
  if (!is_assigning(archive)) return;
  if constexpr (Makeable<typename T::mapped_type>) map.clear();
  map.merge(assigned);
}

template <class Tuple>
void transfer_fields(Archive& archive, const std::string& key, Tuple&& fields) {
  std::size_t index = 0;
  std::apply([&](auto&... field) { (transfer(archive, key + '/' + std::to_string(index++), field), ...); }, fields);
}

/// What a model, an optimizer or a scheduler has beyond its base class's state comes from its `state()`, if any.
template <class T>
void transfer_own_state(Archive& archive, const std::string& key, T* object) {
  if constexpr (NamesItsState<T>) {
    if (object != nullptr) transfer_state(archive, key + "/own", object->state());
  }
}

template <class T>
void transfer(Archive& archive, const std::string& key, T& variable) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::derived_from<Plain, torch::nn::Module>) {
    transfer_model(archive, key, &variable);
    transfer_own_state(archive, key, const_cast<Plain*>(&variable));
  } else if constexpr (Model<Plain> && !kIsInstance<Plain, std::unique_ptr>) {
    const auto model = model_pointer(variable);
    transfer_model(archive, key, model.get());
    transfer_own_state(archive, key, model.get());
  } else if constexpr (kIsInstance<Plain, DataLoader>) {
    transfer_loader(archive, key, LoaderAccess::of(variable));
  } else if constexpr (kIsInstance<Plain, std::unique_ptr> || kIsInstance<Plain, std::shared_ptr>) {
    variable ? transfer(archive, key, *variable) : note_misfit(archive, key, "the pointer is null");
  } else if constexpr (std::same_as<Plain, State>) {
    transfer_state(archive, key, variable);
  } else if constexpr (std::is_const_v<T>) {
    if (!is_saving(archive)) throw_cannot_assign(key);
    transfer(archive, key, const_cast<Plain&>(variable));  // saving only reads
  } else if constexpr (std::same_as<T, at::Tensor>) {
    transfer_tensor(archive, key, variable);
  } else if constexpr (std::same_as<T, PartialSum>) {
    transfer_partial_sum(archive, key, variable);
  } else if constexpr (PlainLeaf<T>) {
    T saved = variable;
    if (exchange_plain(archive, key, saved) && is_assigning(archive)) variable = std::move(saved);
  } else if constexpr (std::derived_from<T, torch::optim::Optimizer>) {
    transfer_optimizer(archive, key, variable, NamesItsState<T>);
    transfer_own_state(archive, key, &variable);
  } else if constexpr (Scheduler<T>) {
    transfer_scheduler(archive, key, variable);
    transfer_own_state(archive, key, &variable);
  } else if constexpr (NamesItsState<T>) {
    transfer_state(archive, key, variable.state());
  } else if constexpr (Serializable<T>) {
    transfer_serialized(archive, key, [&](auto& out) { variable.save(out); }, [&](auto& in) { variable.load(in); });
  } else if constexpr (NamesItsTensors<T>) {
    transfer_fields(archive, key, tensors(variable));
  } else if constexpr (RandomState<T>) {
    transfer_random_state(archive, key, variable);
  } else if constexpr (ExampleLike<T>) {
    transfer(archive, key + "/data", variable.data);
    if constexpr (!std::is_void_v<typename T::TargetType>) transfer(archive, key + "/target", variable.target);
  } else if constexpr (kIsInstance<T, torch::OrderedDict>) {
    for (auto& item : variable) transfer(archive, key + '/' + c10::str(item.key()), item.value());
  } else if constexpr (kIsInstance<T, std::optional>) {
    transfer_optional(archive, key, variable);
  } else if constexpr (MapLike<T>) {
    transfer_map(archive, key, variable);
  } else if constexpr (NumberVector<T>) {
    transfer_numbers(archive, key, variable);
  } else if constexpr (SequenceLike<T>) {
    transfer_sequence(archive, key, variable);
  } else if constexpr (TupleLike<T>) {
    transfer_fields(archive, key, variable);
  } else {
    static_assert(sizeof(T) == 0,
                  "A State cannot save this type. Give it a member that names its fields: "
                  "heddle::State state() { return {{\"count\", count}, {\"sum\", sum}}; }");
  }
}

}  // namespace detail
}  // namespace heddle
