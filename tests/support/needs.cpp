#include "support/needs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <stdexcept>

namespace heddle::testing {
namespace {

std::map<std::string, std::set<Need>>& declared_needs() {
  static std::map<std::string, std::set<Need>> needs;
  return needs;
}

int sharding_stage(const std::string& strategy) {
  if (strategy.starts_with("fsdp")) return 3;
  const std::size_t digit = strategy.find_first_of("123");
  return digit == std::string::npos ? 0 : strategy[digit] - '0';
}

bool meets(const JobKind& job, Need need) {
  const int stage = sharding_stage(job.strategy);
  switch (need) {
    case Need::kSeveralRanks:
      return job.ranks > 1;
    case Need::kOneNode:
      return job.nodes == 1;
    case Need::kCpu:
      return job.accelerator == "cpu";
    case Need::kAccelerator:
      return job.accelerator != "cpu";
    case Need::kTestDevice:
      return job.accelerator == "hostdev";
    case Need::kNoTestDevice:
      return job.accelerator != "hostdev";
    case Need::kNoCuda:
      return job.accelerator != "cuda";
    case Need::kNoOffload:
      return !job.strategy.ends_with("offload");
    case Need::kOneStrategy:
    case Need::kWholeOptimizers:
      return stage == 0;
    case Need::kWholeGradients:
      return stage <= 1;
    case Need::kWholeParameters:
      return stage <= 2;
    case Need::kShardedState:
      return stage >= 1;
    case Need::kShardedGradients:
      return stage >= 2;
    case Need::kShardedParameters:
      return stage == 3;
    case Need::kTensorParallel:
      return job.tensor_parallel > 1;
    case Need::kWithOrWithoutTensorParallel:
      return true;
  }
  return false;
}

bool meets_all(const JobKind& job, const std::set<Need>& needs) {
  const bool can_be_divided =
      needs.contains(Need::kTensorParallel) || needs.contains(Need::kWithOrWithoutTensorParallel);
  if (job.tensor_parallel > 1 && !can_be_divided) return false;
  return std::ranges::all_of(needs, [&](Need need) { return meets(job, need); });
}

/// The names under which its needs may be declared. GoogleTest calls a test with parameters "Prefix/Suite.Test/0".
std::set<std::string> declarable_names(const ::testing::TestInfo& test) {
  const std::string suite = std::filesystem::path(test.test_suite_name()).filename();
  const std::string name = test.name();
  return {suite, suite + "." + name.substr(0, name.find('/'))};
}

bool is_for_every_rank(const ::testing::TestInfo& test) {
  return std::filesystem::path(test.file()).parent_path().filename() == "ranks" &&
         !std::string(test.test_suite_name()).starts_with("Unit");
}

}  // namespace

bool declare_needs(const char* name, std::initializer_list<Need> needs) {
  declared_needs()[name].insert(needs);
  return true;
}

std::string filter_for(const JobKind& job, const std::string& wanted) {
  std::string filter = wanted.find('-') == std::string::npos ? wanted + "-" : wanted;
  auto unused = declared_needs();
  const ::testing::UnitTest& all = *::testing::UnitTest::GetInstance();
  for (int suite = 0; suite < all.total_test_suite_count(); ++suite) {
    for (int index = 0; index < all.GetTestSuite(suite)->total_test_count(); ++index) {
      const ::testing::TestInfo& test = *all.GetTestSuite(suite)->GetTestInfo(index);
      std::set<Need> needs;
      for (const std::string& name : declarable_names(test)) {
        if (const auto found = declared_needs().find(name); found != declared_needs().end()) {
          needs.insert(found->second.begin(), found->second.end());
          unused.erase(name);
        }
      }
      if (!meets_all(job, needs) || (wanted.empty() && !is_for_every_rank(test)))
        filter += std::string(":") + test.test_suite_name() + "." + test.name();
    }
  }
  if (!unused.empty())
    throw std::invalid_argument("HEDDLE_NEEDS names " + unused.begin()->first + ", which is no suite or test.");
  return filter;
}

}  // namespace heddle::testing
