#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <mutex>
#include <vector>

#include "support/host_device/parts.h"

namespace heddle::testing {
namespace host_device {
namespace {

// CPU kernels accept only CPU generators, so a device's generator owns one.
class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex index, at::Generator cpu = at::detail::createCPUGenerator())
      : GeneratorImpl(c10::Device(kType, index), kDeviceKeys), cpu_(std::move(cpu)) {}

  static c10::DeviceType device_type() { return kType; }
  const at::Generator& cpu() const { return cpu_; }

  void set_current_seed(uint64_t seed) override { cpu_.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu_.current_seed(); }
  uint64_t seed() override { return cpu_.seed(); }
  void set_offset(uint64_t offset) override { cpu_.set_offset(offset); }
  uint64_t get_offset() const override { return cpu_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { cpu_.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu_.unsafeGetGeneratorImpl()->get_state(); }

 private:
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(device().index(), cpu_.clone()); }

  at::Generator cpu_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  Hooks() {
    for (c10::DeviceIndex index = 0; index < kDeviceCount; ++index) generators_.push_back(getNewGenerator(index));
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return visible_devices(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators_[resolve_index(index)];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(resolve_index(index));
  }

 private:
  std::vector<at::Generator> generators_;
};

}  // namespace

at::Generator cpu_generator(const std::optional<at::Generator>& given) {
  return at::get_generator_or_default<DeviceGenerator>(given, at::globalContext().defaultGenerator(kType))->cpu();
}

}  // namespace host_device

void register_host_device() {
  static std::once_flag once;
  std::call_once(once, [] {
    // LibTorch keeps the objects that these register until the process ends.
    c10::register_privateuse1_backend("hostdev");
    host_device::register_memory();
    host_device::register_streams();
    at::RegisterPrivateUse1HooksInterface(new host_device::Hooks);
    host_device::register_kernels();
    host_device::register_collectives();
    host_device::register_graphs();
  });
}

}  // namespace heddle::testing
