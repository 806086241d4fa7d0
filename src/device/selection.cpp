#include "device/selection.h"

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "base/text.h"
#include "compat/device_backends.h"
#include "compat/generators.h"

namespace heddle {
namespace {

using c10::DeviceType;

// A plug-in comes first: whoever loaded one means to use it.
constexpr std::array kByPreference = {DeviceType::PrivateUse1, DeviceType::CUDA, DeviceType::XPU, DeviceType::MPS};

int count_of(DeviceType type) { return has_device_interface(type) ? device_interface(type).deviceCount() : 0; }

std::string name_of(DeviceType type) { return c10::DeviceTypeName(type, /*lower_case=*/true); }

std::string available() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // empty hides them all
  return concat("This machine has: ", list_devices(),
                visible != nullptr ? concat(" (CUDA_VISIBLE_DEVICES=\"", visible, "\")") : "", ".");
}

bool matches(Accelerator accelerator, DeviceType type) {
  if (accelerator == "auto") return true;
  if (accelerator == "gpu") return type != DeviceType::PrivateUse1;
  if (accelerator == "privateuseone") return type == DeviceType::PrivateUse1;
  return accelerator.name() == name_of(type);
}

std::string why_absent(Accelerator accelerator, bool built_in) {
  if (accelerator == "tpu") {
    return "LibTorch has no TPU backend of its own, as torch_xla needs Python, and no plug-in has registered one named "
           "\"tpu\"";
  }
  if (built_in) return "no such device is visible, or its driver is missing or too old";
  if (std::ranges::none_of(kByPreference, has_device_interface)) {
    return "this LibTorch is CPU-only, or the linker has dropped its library for that device";
  }
  return "this build of LibTorch has no backend for it";
}

DeviceType select_type(Accelerator accelerator) {
  bool built_in = false;
  for (const DeviceType type : kByPreference) {
    if (!matches(accelerator, type)) continue;
    if (count_of(type) > 0) return type;
    built_in = built_in || has_device_interface(type);
  }
  if (accelerator == "auto" || accelerator == "cpu") return DeviceType::CPU;
  throw UsageError(concat("[launch] accelerator \"", accelerator,
                          "\" is not available: ", why_absent(accelerator, built_in), ". ", available()));
}

}  // namespace

std::string list_devices() {
  std::string text = "cpu";
  for (const DeviceType type : kByPreference) {
    if (count_of(type) > 0) text += concat(", ", name_of(type), " x ", count_of(type));
  }
  return text;
}

std::vector<c10::Device> select_devices(Accelerator accelerator, const Devices& devices, int ranks_per_device) {
  if (ranks_per_device < 1) throw UsageError("[launch] ranks_per_device must be at least 1.");
  const DeviceType type = select_type(accelerator);
  if (type == DeviceType::CPU) {
    if (!devices.ids().empty()) {
      throw UsageError(
          concat("[launch] devices = \"", devices, "\" lists ids, but on the CPU it is a number of ranks."));
    }
    return {static_cast<std::size_t>(devices.count().value_or(1) * ranks_per_device), c10::Device(type)};
  }
  std::vector<int> ids(devices.ids().begin(), devices.ids().end());
  if (ids.empty()) {
    ids.resize(devices.count().value_or(count_of(type)));
    std::iota(ids.begin(), ids.end(), 0);
  }
  std::vector<c10::Device> selected;
  for (const int id : ids) {
    if (id >= count_of(type)) {
      throw UsageError(concat("[launch] devices = ", devices, " needs ", name_of(type), ":", id, ". ", available()));
    }
    selected.insert(selected.end(), ranks_per_device, c10::Device(type, static_cast<c10::DeviceIndex>(id)));
  }
  return selected;
}

void make_current(c10::Device device) {
  if (!device.is_cpu()) device_interface(device.type()).setDevice(device);
}

void adopt_device(c10::Device device) noexcept try {
  make_current(device);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
}

void prepare_device(c10::Device device) {
  if (!device.is_cpu()) at::globalContext().lazyInitDevice(device.type());
  make_current(device);
}

void seed_generators(c10::Device device, std::uint64_t seed) {
  for (const c10::Device each : {c10::Device(DeviceType::CPU), device}) {
    at::Generator generator = default_generator(each);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

}  // namespace heddle
