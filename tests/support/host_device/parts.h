#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "support/host_device.h"

/// What the files of the test device need of each other.
namespace heddle::testing::host_device {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDeviceCount = 4;
inline constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

c10::DeviceIndex visible_devices();
const Faults& faults();

/// The current one for -1.
c10::DeviceIndex resolve_index(c10::DeviceIndex index);
c10::Stream current_stream(c10::DeviceIndex index = -1);

/// Queues a kernel. What it throws comes out of the next `synchronise`.
void launch(c10::Stream stream, std::function<void()> kernel);
/// Queues book-keeping, which is neither delayed nor counted.
void enqueue(c10::Stream stream, std::function<void()> task);
void synchronise(c10::Stream stream, bool counts = true);
/// Whether work may be running out of order, so that no memory may be given back.
bool ignores_events();

/// Whether this thread is capturing a graph. Then `launch` adds to that, and `synchronise` throws.
bool is_capturing();
/// Adds something that the host does at each replay.
void at_each_replay(std::function<void()> action);
/// Keeps memory for as long as the graph that is being captured.
void keep_for_graph(std::shared_ptr<void> memory);

/// A CPU tensor over the same memory, which it does not own.
at::Tensor cpu_alias(const at::Tensor& tensor);
bool is_pinned(const void* address);
c10::Allocator* pinned_allocator();
/// The generator that a device's own stands for.
at::Generator cpu_generator(const std::optional<at::Generator>& given);

void register_streams();
void register_memory();
void register_kernels();
void register_collectives();
void register_graphs();

}  // namespace heddle::testing::host_device
