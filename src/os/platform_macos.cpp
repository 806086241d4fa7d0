// Enough for one process, whose ranks are threads.

#include <crt_externs.h>
#include <fcntl.h>
#include <heddle/error.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <numeric>
#include <thread>

#include "os/platform.h"

namespace heddle::platform {
namespace {

template <class Number>
Number system_value(const char* name) {
  Number value = 0;
  std::size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

[[noreturn]] void throw_needs_linux() {
  throw UsageError(
      "[launch] On macOS, ranks cannot be processes. To run several as threads, write "
      "heddle::launch(options, [&](heddle::Fabric& fabric) { ... }).");
}

/// Where threads sleep on a word. Words that share one only wake each other early.
struct Sleepers {
  std::mutex mutex;
  std::condition_variable woken;
};

Sleepers& sleepers_on(const std::atomic<std::uint32_t>& word) {
  static auto* const kAll = new std::array<Sleepers, 61>;  // never freed: a job may be running at the exit
  return (*kAll)[reinterpret_cast<std::uintptr_t>(&word) % kAll->size()];
}

}  // namespace

void require_ranks_can_be_processes() { throw_needs_linux(); }

std::vector<int> allowed_cpus() {
  std::vector<int> cpus(std::max(1U, std::thread::hardware_concurrency()));
  std::iota(cpus.begin(), cpus.end(), 0);
  return cpus;
}

std::optional<int> cpu_quota() { return std::nullopt; }

HostMemory host_memory() {
  mach_task_basic_info_data_t task = {};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&task), &count);
  return {task.resident_size, task.resident_size_max, system_value<std::size_t>("hw.memsize")};
}

std::vector<std::string> vector_features() {
  std::vector<std::string> features;
  for (const std::string name : {"AdvSIMD", "FEAT_FP16", "FEAT_BF16", "FEAT_I8MM", "FEAT_SME"}) {
    if (system_value<int>(("hw.optional.arm." + name).c_str()) != 0) features.push_back(name);
  }
  return features;
}

void prefer_huge_pages(void* /*start*/, std::size_t /*bytes*/) {}

// Here MADV_DONTNEED is only a hint, so fresh pages are mapped over the old ones.
void discard_pages(void* start, std::size_t bytes) {
  mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
}

void keep_freed_memory(int /*largest_block_bytes*/) {}

std::string executable_path() {
  std::uint32_t size = 0;
  _NSGetExecutablePath(nullptr, &size);
  std::vector<char> path(size + 1);
  _NSGetExecutablePath(path.data(), &size);
  return path.data();
}

std::vector<std::string> command_line() { return {*_NSGetArgv(), *_NSGetArgv() + *_NSGetArgc()}; }

char** environment() { return *_NSGetEnviron(); }

void start_writeback(int /*descriptor*/, std::uint64_t /*offset*/, std::uint64_t /*bytes*/) {}

// Here fsync alone leaves the data in the drive's cache.
bool flush_to_disk(int descriptor) { return fcntl(descriptor, F_FULLFSYNC) == 0 || fsync(descriptor) == 0; }

void send_signal(pid_t process, int signal, int /*value*/) { kill(process, signal); }

// A signal carries no value here, so only its sender can be checked.
bool was_sent_with(const siginfo_t& info, int /*value*/) { return info.si_pid == getppid(); }

void signal_when_parent_ends(int /*signal*/) {}

std::optional<SocketPeer> peer_of_local_socket(int /*descriptor*/) { return std::nullopt; }

void wait_on(const std::atomic<std::uint32_t>& word, std::uint32_t value, std::chrono::milliseconds timeout) {
  Sleepers& sleepers = sleepers_on(word);
  std::unique_lock lock(sleepers.mutex);
  if (word == value) sleepers.woken.wait_for(lock, timeout);
}

void wake_all(std::atomic<std::uint32_t>& word) {
  Sleepers& sleepers = sleepers_on(word);
  const std::scoped_lock lock(sleepers.mutex);
  sleepers.woken.notify_all();
}

// Only jobs of several processes get this far.
int open_anonymous_file() { throw_needs_linux(); }
std::string path_of_descriptor(int /*descriptor*/) { throw_needs_linux(); }
std::vector<int> open_sockets() { throw_needs_linux(); }
ProcessState state_of_process(pid_t /*process*/) { throw_needs_linux(); }
bool has_debugger() { throw_needs_linux(); }
std::string host_identity() { throw_needs_linux(); }
socklen_t local_socket_address(std::string_view /*name*/, sockaddr_un& /*address*/) { throw_needs_linux(); }
void at_exit_with_status(void (* /*handler*/)(int)) { throw_needs_linux(); }

}  // namespace heddle::platform
