#include "parallel/recompute/side_effects.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>
#include <ranges>

#include "compat/generators.h"
#include "compat/operator_watch.h"
#include "compat/operators.h"
#include "compat/released_storage.h"

namespace heddle {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

}  // namespace

class SideEffects::Recorder final : public OperatorWatch {
 public:
  explicit Recorder(SideEffects& effects) : effects_(effects) { note_device(at::kCPU); }

  void before(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) override {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isDevice()) note_device(arguments[i].toDevice());
      if (arguments[i].isGenerator()) note_generator(arguments[i].toGenerator());
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        note_device(tensor.device());
        if (tensor.requires_grad() && tensor.is_leaf() && !tensor.is_inference()) {
          effects_.weight_versions_.emplace_back(tensor);
        }
        if (is_written(schema.arguments()[i]) || is_running_statistic(schema.arguments()[i])) note_write(tensor);
      });
    }
  }

 private:
  void note_device(c10::Device device) {
    if (device.is_meta() || std::ranges::find(devices_, device) != devices_.end()) return;
    devices_.push_back(device);
    note_generator(default_generator(device));
  }

  void note_generator(const at::Generator& generator) {
    if (generator.defined() &&
        std::ranges::find(effects_.draws_, generator, &Draws::generator) == effects_.draws_.end()) {
      effects_.draws_.push_back({generator, state_of(generator)});
    }
  }

  void note_write(const at::Tensor& tensor) {
    if (tensor.requires_grad() || !tensor.has_storage()) return;  // an activation, which a repeat makes afresh
    const auto is_noted = [&](const Write& write) {
      return storage_of(write.target) == storage_of(tensor) && write.target.is_set_to(tensor);
    };
    if (std::ranges::any_of(effects_.writes_, is_noted)) return;
    const at::Tensor target = tensor.variable_data();  // so that putting values back bumps no version
    effects_.writes_.push_back({target, target.clone()});
  }

  SideEffects& effects_;
  std::vector<c10::Device> devices_;
};

void SideEffects::record(const std::function<void()>& call) {
  {
    const Recorder recorder(*this);
    call();
  }
  // Drops temporaries, which only these entries keep alive, and outputs that were empty before they were resized.
  std::vector<Write> lasting;
  for (const Write& write : writes_) {
    const auto entries = std::ranges::count_if(
        writes_, [&](const Write& w) { return storage_of(w.target) == storage_of(write.target); });
    if (std::cmp_greater(storage_users(write.target), entries) && write.value.numel() > 0) lasting.push_back(write);
  }
  writes_ = std::move(lasting);
}

bool SideEffects::weights_have_changed() const {
  return std::ranges::any_of(weight_versions_, &VersionWatch::has_changed);
}

SideEffects SideEffects::current() const {
  SideEffects now;
  for (const Draws& draws : draws_) now.draws_.push_back({draws.generator, state_of(draws.generator)});
  for (const Write& write : writes_) now.writes_.push_back({write.target, write.target.clone()});
  return now;
}

void SideEffects::restore() const {
  for (auto [generator, state] : draws_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
  // Backwards, so that where two overlap, the earlier value wins.
  for (const Write& write : writes_ | std::views::reverse) write.target.copy_(write.value);
}

void SideEffects::repeat(const std::function<void()>& call) const {
  const SideEffects now = current();
  restore();
  const auto undo = c10::make_scope_exit([&] { now.restore(); });
  call();
}

}  // namespace heddle
