#include "graph/undo_log.h"

#include <cstring>
#include <mutex>

#include "compat/storage.h"

namespace heddle::graph {

at::Tensor state_of(const at::Generator& generator) {
  const std::scoped_lock lock(at::Generator(generator).mutex());
  return generator.get_state();
}

void set_state(const at::Generator& generator, const at::Tensor& state) {
  at::Generator handle = generator;
  const std::scoped_lock lock(handle.mutex());
  handle.set_state(state);
}

void UndoLog::add(const c10::Storage& storage) {
  // A write through a raw pointer comes unannounced, so it can be undone only where a copy was made beforehand.
  constexpr std::size_t kMostCopiedOnSuspicion = std::size_t{128} << 20;
  Memory& memory = memory_.emplace_back(Memory{storage});
  if (!storage.device().is_cpu() || bytes_copied_ + storage.nbytes() > kMostCopiedOnSuspicion) return;
  bytes_copied_ += storage.nbytes();
  memory.copy = whole_of(storage).clone();
}

void UndoLog::before_write(std::size_t index, c10::ScalarType dtype) {
  Memory& memory = memory_[index];
  if (!memory.copy.defined()) memory.copy = whole_of(memory.storage).clone();
  memory.written_as = dtype;
}

void UndoLog::add(const at::Generator& generator) { generators_.emplace_back(generator, state_of(generator)); }

bool UndoLog::adopt_if_dropped(std::size_t index) {
  Memory& memory = memory_[index];
  if (memory.storage.use_count() > 1) return false;
  if (is_borrowed(memory.storage) && memory.storage.device().is_cpu() && !memory.copy.defined()) {
    memory.storage = {};
  } else if (is_borrowed(memory.storage) && memory.copy.defined()) {
    memory.storage = memory.copy.clone().storage();
  }
  return true;
}

bool UndoLog::undo(Evidence& evidence) const {
  for (const auto& [generator, state] : generators_) set_state(generator, state);
  bool all_writes_were_seen = true;
  for (const Memory& memory : memory_) {
    if (!memory.copy.defined() || memory.copy.numel() == 0) continue;
    if (memory.written_as) {
      evidence.note(whole_of(memory.storage, *memory.written_as));
    } else {
      if (std::memcmp(memory.storage.data(), memory.copy.const_data_ptr(), memory.copy.nbytes()) == 0) continue;
      all_writes_were_seen = false;
    }
    whole_of(memory.storage).narrow(0, 0, memory.copy.numel()).copy_(memory.copy);
  }
  return all_writes_were_seen;
}

}  // namespace heddle::graph
