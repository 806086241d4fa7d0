#include <fcntl.h>
#include <heddle/error.h>
#include <linux/futex.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/text.h"
#include "os/cgroup.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle::platform {

void require_ranks_can_be_processes() {}

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 8> mask = {};  // one cpu_set_t stops at 1,024 CPUs
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) throw_system_error("read the CPU affinity");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < std::ssize(mask) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<int> cpu_quota() { return cgroup_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"); }

HostMemory host_memory() {
  HostMemory memory{0, 0, static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))};
  memory.total =
      std::min(memory.total, cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup").value_or(memory.total));
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    std::size_t* field = word == "VmRSS:" ? &memory.resident : word == "VmHWM:" ? &memory.peak_resident : nullptr;
    if (field != nullptr && status >> *field) *field *= 1024;
  }
  return memory;
}

std::vector<std::string> vector_features() {
  constexpr std::array kFamilies = {"avx", "amx", "fma", "f16c", "sse4", "asimd", "sve", "sme", "bf16", "i8mm"};
  std::ifstream description("/proc/cpuinfo");
  std::string line;
  while (std::getline(description, line) && !line.starts_with("flags") && !line.starts_with("Features")) {
  }
  std::vector<std::string> features;
  std::istringstream words(line);
  for (std::string word; words >> word;) {
    const auto is_its_family = [&](const char* family) { return word.starts_with(family); };
    if (word != "smep" && std::ranges::any_of(kFamilies, is_its_family)) features.push_back(word);
  }
  return features;
}

void prefer_huge_pages(void* start, std::size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

void discard_pages(void* start, std::size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

void keep_freed_memory(int largest_block_bytes) {
  for (const char* users_choice : {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"}) {
    if (read_variable(users_choice)) return;
  }
  mallopt(M_MMAP_THRESHOLD, largest_block_bytes);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
}

std::string executable_path() {
  // The real name reads better in ps, but a rebuild may have replaced that file since this process started.
  const char* self = "/proc/self/exe";
  std::error_code error;
  const auto named = std::filesystem::read_symlink(self, error);
  return !error && std::filesystem::equivalent(named, self, error) ? named.string() : self;
}

std::vector<std::string> command_line() {
  std::ifstream file("/proc/self/cmdline");

  std::vector<std::string> arguments;
  for (std::string argument; std::getline(file, argument, '\0');) arguments.push_back(argument);
  return arguments;
}

char** environment() { return environ; }

int open_anonymous_file() {
  const int descriptor = memfd_create("heddle", MFD_CLOEXEC);
  if (descriptor < 0) throw_system_error("create shared memory");
  return descriptor;
}

void start_writeback(int descriptor, std::uint64_t offset, std::uint64_t bytes) {
  sync_file_range(descriptor, static_cast<off_t>(offset), static_cast<off_t>(bytes), SYNC_FILE_RANGE_WRITE);
}

bool flush_to_disk(int descriptor) { return fsync(descriptor) == 0; }

std::string path_of_descriptor(int descriptor) { return concat("/proc/", getpid(), "/fd/", descriptor); }

std::vector<int> open_sockets() {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = parse_integer(entry.path().filename().string()).value_or(-1);
    struct stat status = {};
    if (fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode)) sockets.push_back(descriptor);
  }
  return sockets;
}

void wait_on(const std::atomic<std::uint32_t>& word, std::uint32_t value, std::chrono::milliseconds timeout) {
  const timespec limit{.tv_sec = timeout.count() / 1000, .tv_nsec = timeout.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

void wake_all(std::atomic<std::uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

void send_signal(pid_t process, int signal, int value) { sigqueue(process, signal, {.sival_int = value}); }

bool was_sent_with(const siginfo_t& info, int value) {
  return info.si_code == SI_QUEUE && info.si_value.sival_int == value;
}

void signal_when_parent_ends(int signal) { prctl(PR_SET_PDEATHSIG, signal); }

ProcessState state_of_process(pid_t process) {
  std::string line;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), line, '\0');
  const std::size_t name_end = line.rfind(") ");
  // The file may also be unreadable for a lack of descriptors.
  if (name_end == std::string::npos) return kill(process, 0) == 0 ? ProcessState::kRunning : ProcessState::kDead;
  switch (line[name_end + 2]) {
    case 'T':
      return ProcessState::kStopped;
    case 't':
      return ProcessState::kHeldByDebugger;
    case 'Z':
    case 'X':
      return ProcessState::kDead;
    default:
      return ProcessState::kRunning;
  }
}

bool has_debugger() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("TracerPid:")) return line != "TracerPid:\t0";
  }
  return false;
}

std::string host_identity() {
  std::string identity;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), identity);
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net", "/proc/self/ns/user"}) {
    std::error_code not_in_this_kernel;
    identity += std::filesystem::read_symlink(space, not_in_this_kernel).string();
  }
  return concat(identity, getuid());
}

socklen_t local_socket_address(std::string_view name, sockaddr_un& address) {
  address = {};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return offsetof(sockaddr_un, sun_path) + 1 + length;
}

std::optional<SocketPeer> peer_of_local_socket(int descriptor) {
  ucred peer = {};
  socklen_t length = sizeof(peer);
  if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  if (peer.uid == static_cast<uid_t>(-1)) return std::nullopt;
  return SocketPeer{peer.pid, peer.uid};
}

void at_exit_with_status(void (*handler)(int)) {
  const auto call = [](int status, void* target) { reinterpret_cast<void (*)(int)>(target)(status & 0xff); };
  if (on_exit(call, reinterpret_cast<void*>(handler)) != 0) throw_system_error("register an exit handler");
}

}  // namespace heddle::platform
