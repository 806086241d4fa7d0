// A program for the tests to run as a job: scenarios SCENARIO [RANK].
#include <heddle/heddle.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <thread>

namespace {

using heddle::Fabric;
using namespace std::chrono_literals;

void say(const auto&... parts) { std::cout << c10::str(parts..., '\n') << std::flush; }

void collectives_forever(Fabric& fabric) {
  while (true) std::ignore = fabric.all_reduce(torch::ones({100000}), heddle::Reduce::kSum);
}

void large_forever(Fabric& fabric) {
  const auto large = torch::ones({64 << 20});
  while (true) std::ignore = fabric.all_reduce(large, heddle::Reduce::kSum);
}

void sleep_forever(Fabric& /*fabric*/) { std::this_thread::sleep_for(1h); }

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

using Action = std::function<void(Fabric&)>;

/// As a program does that catches its errors in main.
Action or_exit(const Action& action) {
  return [action](Fabric& fabric) {
    try {
      action(fabric);
    } catch (const heddle::Error& error) {
      std::string text = error.what();
      std::ranges::replace(text, '\n', ' ');
      say("caught: ", text);
      std::exit(1);
    }
  };
}

Action reduce(std::int64_t size, torch::Dtype dtype = torch::kFloat, heddle::CallSite site = {"scenarios.cpp", 1}) {
  return or_exit(
      [=](Fabric& fabric) { std::ignore = fabric.all_reduce(torch::ones({size}, dtype), heddle::Reduce::kSum, site); });
}

void log_and_exit(Fabric& fabric) {
  fabric.add_logger(heddle::csv_logger(std::getenv("LOGS")));
  fabric.log("rank", fabric.global_rank(), 7);
  std::exit(0);
}

void log_and_print(Fabric& fabric) {
  const std::filesystem::path folder = std::getenv("LOGS");
  fabric.add_logger(heddle::csv_logger(folder));
  for (int step = 0; step < 2; ++step) {
    fabric.log("ranks", fabric.all_reduce(1, heddle::Reduce::kSum), step);
    fabric.save(folder / "checkpoint", {});
    // Not through std::cout, which stays silent once a write has failed.
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
      dprintf(stream, "%s printed\n", std::string(9000, '.').c_str());
  }
}

/// Forks in the middle of an epoch, with every kind of thread that a job has. The child returns from main.
void fork_and_return(Fabric& fabric) {
  const std::filesystem::path folder = std::getenv("LOGS");
  fabric.add_logger(heddle::csv_logger(folder));
  const auto model = fabric.setup(torch::nn::Linear(2, 2));
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.1));
  const auto loader =
      fabric.setup_dataloader(torch::data::datasets::TensorDataset(torch::ones({4 * fabric.world_size(), 2})),
                              torch::data::DataLoaderOptions(1).workers(2).max_jobs(1));
  int step = 0;
  for (const auto& batch : fabric.progress(loader, "the epoch")) {
    fabric.backward(model(batch.front().data).sum());
    optimizer.step();
    fabric.save(folder / "checkpoint", {{"model", model}}, {.background = true});
    ++step;
    fabric.log("seen", step, step);
    if (step != 1) continue;
    const pid_t child = fork();
    if (child == 0) return;
    int status = -1;
    waitpid(child, &status, 0);
    say("the child gave ", status);
  }
}

void log_to_a_failing_logger(Fabric& fabric) {
  struct Failing : heddle::Logger {
    void log_metrics(const std::map<std::string, double>& /*metrics*/, std::int64_t /*step*/) override {
      throw std::runtime_error("the dashboard is down");
    }
  };
  fabric.add_logger(std::make_shared<Failing>());
  fabric.log("loss", 1);
}

using Model = heddle::Module<torch::nn::LinearImpl>;

Action with_model(const std::function<void(Fabric&, Model&)>& action) {
  return or_exit([action](Fabric& fabric) {
    Model model = fabric.setup(torch::nn::Linear(2, 2));
    action(fabric, model);
    fabric.barrier();
  });
}

Action backward(double factor) {
  return with_model(
      [factor](Fabric& fabric, Model& model) { fabric.backward(model(torch::ones({2})).sum() * factor); });
}

void wait_for_a_signal(Fabric& fabric) {
  static std::atomic<bool> woken = false;
  std::signal(SIGUSR2, [](int) { woken = true; });
  say("asleep");
  while (!woken) std::this_thread::sleep_for(10ms);
  fabric.barrier();
}

/// Writes each line in many pieces, at the same time as the other ranks.
void chatter(Fabric& fabric) {
  const std::string line = "<" + std::string(40, static_cast<char>('0' + fabric.global_rank())) + ">\n";
  for (int repeat = 0; repeat < 50; ++repeat) {
    for (std::size_t start = 0; start < line.size(); start += 10) {
      std::cout << line.substr(start, 10) << std::flush;
      std::cerr << line.substr(start, 10);
      fabric.barrier();
    }
  }
}

void defy_the_stop(Fabric& fabric) {
  std::ignore = fabric.should_stop();
  fabric.barrier();  // every rank must catch signals before any says so
  say("asking");
  while (!fabric.should_stop()) std::this_thread::sleep_for(1ms);
  say("asked to stop");
  collectives_forever(fabric);
}

/// As a server does. The socket stays open, and is not marked to close on exec.
void listen_or_exit(int port) {
  const int server = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  if (bind(server, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 && listen(server, 1) == 0) return;
  std::perror("listen");
  std::exit(3);
}

struct Scenario {
  Action chosen_rank;
  Action other_ranks;
};

const std::map<std::string, Scenario>& scenarios() {
  const auto nothing = [](Fabric&) {};
  const auto barrier = [](Fabric& fabric) { fabric.barrier(); };
  const auto save = [](Fabric& fabric, Model& model) { fabric.save("checkpoint", {{"model", model}}); };
  const auto report = [](Fabric& fabric) {
    say("rank ", fabric.global_rank(), " of ", fabric.all_reduce(1, heddle::Reduce::kSum), " threads ",
        torch::get_num_threads(), " ", fabric.precision());
    fabric.out() << "only once\n";
  };
  const auto fail = [](Fabric&) { throw std::runtime_error("the sensor is unplugged"); };
  const auto swallow_errors = [](Fabric& fabric) {
    try {
      collectives_forever(fabric);
    } catch (const heddle::CommunicationError& error) {
      say("caught: ", error.what());
    }
  };
  const auto fail_late = [](Fabric&) {
    std::this_thread::sleep_for(300ms);
    std::exit(7);
  };
  const auto be_late = [](Fabric& fabric) {
    std::this_thread::sleep_for(1s);
    fabric.barrier();
  };
  const auto time_the_wait = [](Fabric& fabric) {
    const double before = cpu_seconds();
    fabric.barrier();
    say(cpu_seconds() - before < 0.25 ? "slept" : "spun");
  };
  const auto run_other_programs = [](Fabric& fabric) {
    const pid_t copy = fork();
    if (copy == 0) std::exit(9);
    waitpid(copy, nullptr, 0);
    const std::string command =
        c10::str("HEDDLE_DEVICES=2 ", std::filesystem::read_symlink("/proc/self/exe"), " report");
    say("inner job gave ", std::system(command.c_str()));  // NOLINT(bugprone-command-processor)
    fabric.barrier();
  };
  static const std::map<std::string, Scenario> kScenarios = {
      {"report", {report, report}},
      {"large-forever", {large_forever, large_forever}},
      {"forever", {collectives_forever, collectives_forever}},
      {"throw", {fail, collectives_forever}},
      {"throw-while-others-sleep", {fail, sleep_forever}},
      {"throw-while-others-catch", {fail, swallow_errors}},
      {"log-and-exit", {log_and_exit, log_and_exit}},
      {"log-and-print", {log_and_print, log_and_print}},
      {"fork-and-return", {fork_and_return, fork_and_return}},
      {"logger-fails", {log_to_a_failing_logger, log_to_a_failing_logger}},
      {"crash", {[](Fabric&) { std::raise(SIGSEGV); }, collectives_forever}},
      {"return-early", {nothing, collectives_forever}},
      {"fail-late", {fail_late, nothing}},
      {"stall", {sleep_forever, collectives_forever}},
      {"be-late", {be_late, time_the_wait}},
      {"run-other-programs", {run_other_programs, barrier}},
      {"wait-for-a-signal", {wait_for_a_signal, barrier}},
      {"chatter", {chatter, chatter}},
      {"defy-the-stop", {defy_the_stop, defy_the_stop}},
      {"other-shape", {reduce(3), reduce(2)}},
      {"other-dtype", {reduce(2, torch::kInt), reduce(2)}},
      {"other-line", {reduce(2, torch::kFloat, heddle::CallSite::current()), reduce(2)}},
      {"save-during-backward", {with_model(save), backward(1)}},
      {"leave-the-loop", {with_model([](Fabric&, Model&) {}), backward(1)}},
      {"nan-loss", {backward(NAN), backward(1)}},
  };
  return kScenarios;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const rlimit no_core_files = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  say("pid ", getpid());
  const std::string name = argv[1];
  argv[1][1] = '\0';  // as strtok would: the other ranks must still get all of it
  if (const char* folder = std::getenv("SCENARIO_FOLDER")) std::filesystem::current_path(folder);
  if (const char* lock = std::getenv("SCENARIO_LOCK"); lock != nullptr && !std::filesystem::create_directory(lock)) {
    throw std::runtime_error("another process holds the lock");
  }
  if (const char* port = std::getenv("SCENARIO_PORT")) listen_or_exit(std::stoi(port));
  if (std::getenv("SCENARIO_HOLD") != nullptr && !std::filesystem::create_directory("first")) {
    say("held ", getpid());
    std::this_thread::sleep_for(1h);
  }
  if (std::getenv("SCENARIO_IGNORE_SIGCHLD") != nullptr) std::signal(SIGCHLD, SIG_IGN);
  const auto close_output_if_asked = [](std::string_view when) {
    if (const char* asked = std::getenv("SCENARIO_CLOSE"); asked == nullptr || asked != when) return;
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
  };

  close_output_if_asked("before");
  auto fabric = heddle::launch({.accelerator = "cpu", .devices = 3});
  close_output_if_asked("after");
  say("rank ", fabric.global_rank(), " is ", getpid());
  // Not a barrier: a rank may still be in this call when a test strikes, and tests expect to find it in all_reduce.
  std::ignore = fabric.all_reduce(torch::ones({1}), heddle::Reduce::kSum);
  fabric.out() << "launched" << std::endl;  // NOLINT(performance-avoid-endl)
  const Scenario& scenario = scenarios().at(name);
  const int chosen = argc > 2 ? std::stoi(argv[2]) : 0;
  (fabric.global_rank() == chosen ? scenario.chosen_rank : scenario.other_ranks)(fabric);
}
