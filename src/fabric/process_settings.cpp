#include "fabric/process_settings.h"

#include <ATen/Context.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/text.h"
#include "compat/generators.h"
#include "cpu/allocator.h"
#include "graph/undo_log.h"
#include "os/loaded_code.h"

namespace heddle {
namespace {

/// One of LibTorch's switches, with the host's value if a job of threads has changed it.
struct BorrowedSwitch {
  bool (*get)();
  void (*set)(bool);
  std::optional<bool> hosts = {};

  void apply(std::optional<bool> wanted, bool borrows) {
    if (!wanted) return;
    if (borrows && get() == *wanted) return;
    hosts = borrows ? std::optional(hosts.value_or(!*wanted)) : std::nullopt;
    set(*wanted);
  }

  void give_back() {
    if (const auto value = std::exchange(hosts, std::nullopt)) set(*value);
  }
};

struct ProcessSettings {
  std::mutex mutex;
  std::vector<const SettingsClaim*> claims;
  BorrowedSwitch tf32_in_products{[] { return at::globalContext().allowTF32CuBLAS(); },
                                  [](bool on) { at::globalContext().setAllowTF32CuBLAS(on); }};
  BorrowedSwitch tf32_in_cudnn{[] { return at::globalContext().allowTF32CuDNN(); },
                               [](bool on) { at::globalContext().setAllowTF32CuDNN(on); }};
  BorrowedSwitch cudnn_benchmark{[] { return at::globalContext().benchmarkCuDNN(); },
                                 [](bool on) { at::globalContext().setBenchmarkCuDNN(on); }};
  std::optional<Tunings> hosts_tunings;
  std::unordered_map<c10::Device, at::Tensor> hosts_random_states;
};

ProcessSettings& process_settings() {
  static auto* const kSettings = new ProcessSettings;  // never freed: a Fabric in a static variable may outlive it
  return *kSettings;
}

[[noreturn]] void throw_conflict(const std::string& difference) {
  throw UsageError(concat("[launch] Another job is running in this process, and ", difference,
                          ". That setting holds for the whole process. Give both jobs the same, or run them in turn."));
}

void require_same_switch(const char* name, std::optional<bool> running, std::optional<bool> wanted) {
  if (!running || !wanted || running == wanted) return;
  throw_conflict(concat(std::boolalpha, "it has ", name, " = ", *running, " where this one has ", *wanted));
}

}  // namespace

SettingsClaim::SettingsClaim(const JobPlan& plan)
    : of_threads_(plan.ranks_are == RanksAre::kThreads),
      tunings_(plan.tunings),
      tf32_(plan.options.tf32),
      cudnn_benchmark_(plan.options.cudnn_benchmark),
      accelerators_(plan.devices[0].is_cpu() ? std::vector<c10::Device>() : plan.devices),
      uses_device_backend_(plan.context.uses_device_backend && plan.ranks > 1) {
  ProcessSettings& process = process_settings();
  const std::scoped_lock lock(process.mutex);
  for (const SettingsClaim* running : process.claims) require_no_conflict_with(*running);

  keep_own_code_loaded();
  if (of_threads_) {
    for (const c10::Device device : accelerators_) {
      at::globalContext().lazyInitDevice(device.type());
      process.hosts_random_states.try_emplace(device, graph::state_of(default_generator(device)));
    }
  }
  process.tf32_in_products.apply(tf32_, of_threads_);
  process.tf32_in_cudnn.apply(tf32_, of_threads_);
  process.cudnn_benchmark.apply(cudnn_benchmark_, of_threads_);
  if (tunings_.has(Tuning::kAllocator)) install_host_allocator();
  // The ranks switch the kernels on, once they know which all their hosts have.
  process.hosts_tunings = of_threads_ ? std::optional(process.hosts_tunings.value_or(tunings_in_use())) : std::nullopt;
  process.claims.push_back(this);
}

void SettingsClaim::require_no_conflict_with(const SettingsClaim& running) const {
  if (!of_threads_ && !running.of_threads_) return;
  if (tunings_.bits() != running.tunings_.bits()) throw_conflict("its tune option or HEDDLE_TUNE_OFF is different");
  require_same_switch("tf32", running.tf32_, tf32_);
  require_same_switch("cudnn_benchmark", running.cudnn_benchmark_, cudnn_benchmark_);
  const auto shared = std::ranges::find_first_of(accelerators_, running.accelerators_);
  if (uses_device_backend_ && running.uses_device_backend_ && shared != accelerators_.end()) {
    throw UsageError(concat("[launch] Another job of several ranks in this process is using ", *shared,
                            ", and two jobs' collectives on one device can deadlock. Give each job its own devices, as "
                            "in .devices = \"2,3\", or run them in turn."));
  }
  if (shared != accelerators_.end()) {
    notice(concat("Two jobs in this process use ", *shared, ", and so share its random stream. Their draws cannot be ",
                  "repeated, and recompute would give dropout wrong gradients. Give each job its own devices."));
  }
}

SettingsClaim::~SettingsClaim() {
  ProcessSettings& process = process_settings();
  const std::scoped_lock lock(process.mutex);
  std::erase(process.claims, this);
  if (!of_threads_) return;
  for (const c10::Device device : accelerators_) {
    const auto uses_it = [&](const SettingsClaim* other) {
      return std::ranges::count(other->accelerators_, device) > 0;
    };
    if (std::ranges::any_of(process.claims, [&](auto* other) { return other->of_threads_ && uses_it(other); }))
      continue;
    const auto hosts = process.hosts_random_states.extract(device);
    if (hosts && std::ranges::none_of(process.claims, uses_it))
      graph::set_state(default_generator(device), hosts.mapped());
  }
  if (std::ranges::any_of(process.claims, &SettingsClaim::of_threads_)) return;
  for (BorrowedSwitch* each : {&process.tf32_in_products, &process.tf32_in_cudnn, &process.cudnn_benchmark})
    each->give_back();
  if (const auto tunings = std::exchange(process.hosts_tunings, std::nullopt)) use_kernels_of(*tunings);
  if (process.claims.empty()) trim_host_cache();
}

}  // namespace heddle
