#include "os/tripwire.h"

#include <sys/mman.h>
#include <unistd.h>

namespace heddle {

Tripwire::Tripwire(void* address, std::size_t size)
    : address_(address), size_(size), pages_((size / static_cast<std::size_t>(sysconf(_SC_PAGESIZE))) + 1) {}

Tripwire::~Tripwire() { munmap(address_, size_); }

std::unique_ptr<Tripwire> Tripwire::create(std::size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) return nullptr;
  std::unique_ptr<Tripwire> tripwire(new Tripwire(address, bytes));
  // Some sandboxes call every page resident, and mlockall makes them so.
  return tripwire->was_read() ? nullptr : std::move(tripwire);
}

bool Tripwire::was_read() {
  if (mincore(address_, size_, pages_.data()) != 0) return true;
  unsigned resident = 0;
  for (const auto page : pages_) resident |= page & 1U;
  return resident != 0;
}

}  // namespace heddle
