// A plain C server that trains through a plug-in, and checks that it is as it was afterwards: host PLUGIN.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "host.c:%d: %s is false\n", __LINE__, #condition), _exit(1)))

enum { kLaunches = 200 };

// Null unless a sanitizer has replaced malloc.
size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

static double (*train)(const char* strategy, int steps, int fails, void (*in_each_step)(void));
static int (*threads_of_caller)(void);
static int server;
static struct sockaddr_in server_address;
static volatile sig_atomic_t signals_handled;

static void on_signal(int number) {
  (void)number;
  ++signals_handled;
}

static int entries_in(const char* path) {
  DIR* folder = opendir(path);
  CHECK(folder != NULL);
  int count = 0;
  while (readdir(folder) != NULL) ++count;
  closedir(folder);
  return count - 2;
}

/// A thread that has been joined may stay in the kernel's list for a moment.
static int threads_once_down_to(int expected) {
  for (int look = 0; look < 500 && entries_in("/proc/self/task") > expected; ++look) usleep(10000);
  return entries_in("/proc/self/task");
}

static long heap_bytes(void) {
  if (__sanitizer_get_current_allocated_bytes != NULL) return (long)__sanitizer_get_current_allocated_bytes();
  const struct mallinfo2 heap = mallinfo2();
  return (long)(heap.uordblks + heap.hblkhd);
}

static long mapped_bytes(void) {
  FILE* figures = fopen("/proc/self/statm", "r");
  long pages = 0;
  CHECK(figures != NULL && fscanf(figures, "%ld", &pages) == 1);
  fclose(figures);
  return pages * sysconf(_SC_PAGESIZE);
}

/// What no job may change, even while it runs.
struct Settings {
  void (*handlers[NSIG])(int);
  char is_blocked[NSIG];
  unsigned long environment;
  char folder[4096];
};

static void read_settings(struct Settings* settings) {
  memset(settings, 0, sizeof(*settings));
  sigset_t blocked;
  pthread_sigmask(SIG_SETMASK, NULL, &blocked);
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0) settings->handlers[number] = action.sa_handler;
    settings->is_blocked[number] = sigismember(&blocked, number) == 1;
  }
  for (char** variable = environ; *variable != NULL; ++variable) {
    for (const char* letter = *variable; *letter != '\0'; ++letter)
      settings->environment = (31 * settings->environment) + (unsigned char)*letter;
  }
  CHECK(getcwd(settings->folder, sizeof(settings->folder)) != NULL);
}

static struct Settings usual;

static void check_the_host(void) {
  struct Settings now;
  read_settings(&now);
  CHECK(memcmp(&now, &usual, sizeof(now)) == 0);
  CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);

  const int handled_before = signals_handled;
  raise(SIGTERM);
  raise(SIGUSR1);
  CHECK(signals_handled == handled_before + 2);

  const int client = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(connect(client, (struct sockaddr*)&server_address, sizeof(server_address)) == 0);
  const int connection = accept(server, NULL, NULL);
  char letter = 0;
  CHECK(write(client, "h", 1) == 1 && read(connection, &letter, 1) == 1 && letter == 'h');
  close(connection);
  close(client);
}

static void start_serving(void) {
  server = socket(AF_INET, SOCK_STREAM, 0);
  server_address.sin_family = AF_INET;
  server_address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof(server_address);
  CHECK(bind(server, (struct sockaddr*)&server_address, length) == 0 && listen(server, 4) == 0);
  CHECK(getsockname(server, (struct sockaddr*)&server_address, &length) == 0);
  signal(SIGTERM, on_signal);
  signal(SIGUSR1, on_signal);
  signal(SIGINT, on_signal);
}

/// One in ten fails.
static void launch_briefly(int times) {
  static const char* const kStrategies[] = {"ddp", "zero2", "fsdp"};
  for (int launch = 0; launch < times; ++launch) {
    const int fails = launch % 10 == 9;
    const double error = train(kStrategies[launch % 3], 2, fails, NULL);
    CHECK(fails ? error == -1 : error >= 0);
  }
}

static void* do_nothing(void* argument) { return argument; }

int main(int argc, char** argv) {
  CHECK(argc == 2);
  start_serving();
  // With a program's first thread, ThreadSanitizer starts a thread of its own.
  pthread_t first_thread;
  CHECK(pthread_create(&first_thread, NULL, do_nothing, NULL) == 0 && pthread_join(first_thread, NULL) == 0);
  void* plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (plugin == NULL) fprintf(stderr, "%s\n", dlerror());
  CHECK(plugin != NULL);
  *(void**)&train = dlsym(plugin, "plugin_train");
  *(void**)&threads_of_caller = dlsym(plugin, "plugin_threads_of_caller");
  CHECK(train != NULL && threads_of_caller != NULL);
  const int cpu_threads = threads_of_caller();
  read_settings(&usual);
  const int threads = entries_in("/proc/self/task");
  const int descriptors = entries_in("/proc/self/fd");

  // The signals that the check raises are the host's. A job that took them would stop at once, far from the plane.
  const double first_error = train("ddp", 60, 0, check_the_host);
  const double second_error = train("fsdp", 60, 0, check_the_host);
  printf("errors of the fitted planes: %g and %g\n", first_error, second_error);
  CHECK(first_error >= 0 && first_error < 1e-3 && second_error >= 0 && second_error < 1e-3);
  check_the_host();
  CHECK(threads_of_caller() == cpu_threads);
  CHECK(threads_once_down_to(threads) == threads);
  CHECK(entries_in("/proc/self/fd") == descriptors);

  launch_briefly(30);  // LibTorch and the C library fill their caches
  const long heap = heap_bytes();
  const long mapped = mapped_bytes();
  launch_briefly(kLaunches);
  const long heap_growth = heap_bytes() - heap;
  const long mapped_growth = mapped_bytes() - mapped;
  printf("after %d launches: %+ld bytes of heap, %+ld bytes mapped\n", kLaunches, heap_growth, mapped_growth);
  fflush(stdout);
  CHECK(threads_once_down_to(threads) == threads);
  CHECK(entries_in("/proc/self/fd") == descriptors);
  CHECK(heap_growth < kLaunches * 3 * 32);      // less than malloc's smallest block for each rank
  CHECK(mapped_growth < kLaunches * 1000000L);  // a stack, a board or a group's memory would each be more
  check_the_host();

  // LibTorch has kept the plug-in's kernels and allocator, so its code must stay.
  CHECK(dlclose(plugin) == 0);
  CHECK(train("ddp", 2, 0, NULL) >= 0);
  return 0;
}
