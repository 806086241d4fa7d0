#pragma once

#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Everything that POSIX does not cover.
namespace heddle::platform {

/// Throws an `Error` that gives `errno`'s text.
[[noreturn]] void throw_system_error(std::string_view action);

/// Throws a `UsageError` on a platform that cannot run ranks as processes.
void require_ranks_can_be_processes();

/// The numbers of the CPUs that this process may run on, in rising order.
std::vector<int> allowed_cpus();
/// How many CPUs' worth of time a cgroup gives this process and the others in it.
std::optional<int> cpu_quota();

struct HostMemory {
  std::size_t resident;
  std::size_t peak_resident;
  /// The host's, or the limit of this process's cgroup.
  std::size_t total;
};
HostMemory host_memory();

/// The CPU's extensions that matter to training, by the kernel's names: "avx2", "amx_bf16", "sve".
std::vector<std::string> vector_features();

/// Asks for huge pages behind a mapping, which take fewer faults and TLB entries.
void prefer_huge_pages(void* start, std::size_t bytes);

/// Gives the system whole pages of a private, anonymous mapping. They read as zeros when next used.
void discard_pages(void* start, std::size_t bytes);

/// Stops malloc from giving the kernel back, at every step, memory that the next step will fault in again.
/// Larger blocks than `largest_block_bytes`, which may be 32 MiB at most, go back at once and fragment nothing.
void keep_freed_memory(int largest_block_bytes);

std::string executable_path();
/// Empty if it cannot be read.
std::vector<std::string> command_line();
char** environment();

/// Opens a file in memory that has no name, so that nothing is left of it however the processes end.
int open_anonymous_file();

/// Starts writing a range of a file to disk without waiting, so that a later `flush_to_disk` has less left to do.
void start_writeback(int descriptor, std::uint64_t offset, std::uint64_t bytes);
/// `fsync`, or whatever it takes to reach the medium. False, with `errno` set, on failure.
bool flush_to_disk(int descriptor);

/// A path by which this user's other processes can open one of this process's descriptors.
std::string path_of_descriptor(int descriptor);

/// The descriptors of this process that are sockets.
std::vector<int> open_sockets();

/// Sleeps while `word` holds `value`. May return early. Where ranks can be processes, it may be in shared memory.
void wait_on(const std::atomic<std::uint32_t>& word, std::uint32_t value, std::chrono::milliseconds timeout);
void wake_all(std::atomic<std::uint32_t>& word);

/// The handler finds `value` in its `siginfo_t`, where the system can pass one.
void send_signal(pid_t process, int signal, int value);
/// Whether the parent process sent a signal with `send_signal` and `value`. Safe in a handler.
bool was_sent_with(const siginfo_t& info, int value);

/// Asks the kernel to send this process `signal` when the thread that started it ends.
void signal_when_parent_ends(int signal);

enum class ProcessState : std::uint8_t { kRunning, kStopped, kHeldByDebugger, kDead };
ProcessState state_of_process(pid_t process);
bool has_debugger();

/// A text that two processes have in common exactly if they can open each other's descriptors and share a network.
std::string host_identity();

/// Fills in the address of a socket on this host that has no file, and returns its length.
socklen_t local_socket_address(std::string_view name, sockaddr_un& address);

struct SocketPeer {
  pid_t process;
  uid_t user;
};
/// Who made the other end of a local socket. Empty for any other descriptor.
std::optional<SocketPeer> peer_of_local_socket(int descriptor);

/// Like `atexit`, but the handler learns the exit status.
void at_exit_with_status(void (*handler)(int status));

}  // namespace heddle::platform
