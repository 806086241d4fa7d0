#include <gtest/gtest.h>

#include <map>
#include <span>
#include <string>

#include "launch/spawn.h"
#include "os/environment.h"
#include "support/host_device.h"
#include "support/job.h"
#include "support/overrun.h"

namespace heddle::testing {
namespace {

std::map<std::string, std::string>& flags() {
  static std::map<std::string, std::string> values = {{"--ranks", "1"},
                                                      {"--strategy", "auto"},
                                                      {"--accelerator", "cpu"},
                                                      {"--tensor_parallel", "1"},
                                                      {"--ranks_per_device", "1"},
                                                      {"--shard_size", ""},
                                                      {"--node", ""},
                                                      {"--port", ""},
                                                      {"--tests", ""},
                                                      {"--limit", ""}};
  return values;
}

int number_flag(const std::string& name) { return std::stoi(flags().at(name)); }

int ranks_per_node() { return number_flag("--ranks") * number_flag("--ranks_per_device"); }

JobKind job_kind() {
  const int nodes = flags().at("--node").empty() ? 1 : 2;
  return {.ranks = nodes * ranks_per_node(),
          .nodes = nodes,
          .tensor_parallel = number_flag("--tensor_parallel"),
          .strategy = flags().at("--strategy"),
          .accelerator = flags().at("--accelerator")};
}

/// Known before `launch`, which may be where the rank is stuck.
int own_rank() {
  return inheritance() ? inheritance()->rank : parse_integer(flags().at("--node")).value_or(0) * ranks_per_node();
}

}  // namespace

Options job_options(Precision precision) {
  const auto node = parse_integer(flags().at("--node"));
  return {.accelerator = flags().at("--accelerator"),
          .devices = flags().at("--ranks"),
          .strategy = flags().at("--strategy"),
          .precision = precision,
          .num_nodes = node ? std::optional(2) : std::nullopt,
          .tensor_parallel = number_flag("--tensor_parallel"),
          .timeout = std::chrono::seconds(60),
          .shard_size = parse_integer(flags().at("--shard_size")),
          .node_rank = node,
          .main_address = node ? "127.0.0.1" : "",
          .main_port = parse_integer(flags().at("--port")),
          .ranks_per_device = number_flag("--ranks_per_device"),
          .tf32 = false};
}

}  // namespace heddle::testing

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using heddle::testing::flags;
  testing::InitGoogleTest(&argc, argv);
  for (const std::string argument : std::span(argv, argc).subspan(1)) {
    const std::size_t equals = argument.find('=');
    flags().at(argument.substr(0, equals)) = argument.substr(equals + 1);
  }
  // GoogleTest's own filter runs what it names, whatever that needs.
  if (GTEST_FLAG_GET(filter) == "*")
    GTEST_FLAG_SET(filter, filter_for(heddle::testing::job_kind(), flags().at("--tests")));
  if (const auto limit = heddle::parse_integer(flags().at("--limit")))
    heddle::testing::report_overrun_after(std::chrono::seconds(*limit), heddle::testing::own_rank());
  if (flags().at("--accelerator") == "hostdev") heddle::testing::register_host_device();
  const int status = RUN_ALL_TESTS();
  heddle::testing::host_device::finish();
  // A filter that matches nothing must not pass.
  return testing::UnitTest::GetInstance()->test_to_run_count() > 0 ? status : 1;
}
