#include <sys/file.h>
#include <sys/stat.h>

#include <csignal>
#include <future>
#include <thread>

#include "checkpoint/folders.h"
#include "logging/event_file.h"
#include "os/descriptor.h"
#include "process/jobs.h"
#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

using ::testing::ElementsAre;

/// "tag@step" for each summary in a folder's event files.
std::vector<std::string> events_in(const fs::path& folder) {
  std::vector<std::string> found;
  for (const std::string& name : names_in(folder)) {
    const std::string bytes = name.starts_with("events.out.tfevents.") ? bytes_in(folder / name) : "";
    for (const events::Record& record : events::records_in(bytes)) {
      if (!record.tag.empty()) found.push_back(c10::str(record.tag, '@', record.step));
    }
  }
  return found;
}

class UnitLogging : public ::testing::Test {
 protected:
  /// A job with both loggers, which has ended when this returns.
  void run(const std::function<void(Fabric&)>& work, const LoggerOptions& options = {}) const {
    auto fabric = launch_job();
    fabric.add_logger(csv_logger(scratch_.path(), options));
    fabric.add_logger(tensorboard_logger(scratch_.path(), options));
    work(fabric);
  }

  ScratchFolder scratch_;
  fs::path logs_ = scratch_.path() / "lightning_logs";
  fs::path first_ = logs_ / "version_0";
  fs::path checkpoint_ = scratch_.path() / "checkpoint";
};

TEST_F(UnitLogging, WritesFabricsLayoutWithAColumnForEachName) {
  run([](Fabric& fabric) {
    fabric.log_hyperparams({{"lr", 1e-5}, {"depth", 3}, {"warm", true}, {"note", "a \"b\"\n"}, {"decay", 2.0}});
    fabric.log("loss", torch::tensor(0.5, torch::requires_grad()), 1);
    fabric.log_dict({{"loss", NAN}, {"accuracy", 1}}, 2);
  });
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "accuracy,loss,step\n,0.5,1\n1,nan,2\n");
  EXPECT_EQ(bytes_in(first_ / "hparams.yaml"),
            "\"decay\": 2.0\n\"depth\": 3\n\"lr\": 1.0e-05\n\"note\": \"a \\\"b\\\"\\x0a\"\n\"warm\": true\n");
  EXPECT_THAT(events_in(first_), ElementsAre("_hparams_/session_start_info@0", "loss@1", "accuracy@2", "loss@2"));

  fs::create_directory(logs_ / "version_7");
  run([](Fabric& fabric) { fabric.log("loss", 1); });
  EXPECT_THAT(names_in(logs_), ElementsAre("version_0", "version_7", "version_8"));
}

TEST_F(UnitLogging, KeepsOddNamesAsTextThroughARewrite) {
  run([&](Fabric& fabric) {
    fabric.log_dict({{"=1+1", 1}, {"a,b", 2}, {"say \"x\"", 3}, {"two\nlines", 4}}, 0);
    fabric.save(checkpoint_, {});
    fabric.log("@sum", 5, 1);
  });
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"),
            "\"a,b\",\"say \"\"x\"\"\",\"two\nlines\",'=1+1,'@sum,step\n2,3,4,1,,0\n,,,,5,1\n");
}

TEST_F(UnitLogging, AResumedRunContinuesItsFolderWithoutDuplicateSteps) {
  run([&](Fabric& fabric) {
    fabric.log("loss", 1, 10);
    fabric.log("by_epoch", 1, 1);
    fabric.save(checkpoint_, {});
    for (const int step : {20, 30}) fabric.log("loss", -1, step);
    fabric.log("by_epoch", -1, 2);
  });
  std::ofstream(first_ / "metrics.csv", std::ios::app) << ",0.12";  // as a crash leaves it
  run([](Fabric& fabric) { fabric.log("of another run", 1); });
  run([&](Fabric& fabric) {
    fabric.log_hyperparams({{"lr", 0.1}});
    fabric.load(checkpoint_, {});
    fabric.log("by_epoch", 2, 2);
    fabric.log("loss", 2, 20);
  });
  EXPECT_THAT(names_in(logs_), ElementsAre("version_0", "version_1"));
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "by_epoch,loss,step\n,1,10\n1,,1\n2,,2\n,2,20\n");
  EXPECT_THAT(events_in(first_),
              ElementsAre("loss@10", "by_epoch@1", "_hparams_/session_start_info@0", "by_epoch@2", "loss@20"));
  EXPECT_EQ(bytes_in(first_ / "replaced.csv"), "name,step,value\nby_epoch,2,-1\nloss,20,-1\nloss,30,-1\n");
  const std::string replaced = bytes_in(first_ / "replaced.events");
  EXPECT_EQ(events::records_in(replaced).size(), 3);
}

TEST_F(UnitLogging, ALogOfManyBlocksLosesExactlyTheRepeatedStepsOfEachName) {
  constexpr int kSteps = 60000;  // more than a megabyte in each file
  for (const auto& make : {csv_logger, tensorboard_logger}) {
    const auto first = make(scratch_.path(), {});
    first->open("run");
    for (int step = 0; step < kSteps; ++step) first->log_metrics({{"a", 0.125}, {"b", 0.125}, {"c", 0.125}}, step);
    first->flush();
    const auto resumed = make(scratch_.path(), {});
    resumed->open("run");
    for (const auto& [name, step] : {std::pair("b", 50000), {"a", 55000}, {"new", 0}, {"b", 49999}}) {
      resumed->discard({name}, step);
      resumed->log_metrics({{name, 2}}, step);
    }
    resumed->flush();
  }
  std::string rows = "a,b,c,new,step\n";
  std::vector<std::string> events;
  for (int step = 0; step < kSteps; ++step) {
    rows += c10::str(step < 55000 ? "0.125" : "", ',', step < 49999 ? "0.125" : "", ",0.125,,", step, '\n');
    if (step < 55000) events.push_back(c10::str("a@", step));
    if (step < 49999) events.push_back(c10::str("b@", step));
    events.push_back(c10::str("c@", step));
  }
  events.insert(events.end(), {"a@55000", "new@0", "b@49999"});
  EXPECT_TRUE(bytes_in(first_ / "metrics.csv") == rows + "2,,,,55000\n,,,2,0\n,2,,,49999\n");
  EXPECT_TRUE(events_in(first_) == events);
  EXPECT_EQ(occurrences(bytes_in(first_ / "replaced.csv"), "\n"), 1 + 5000 + 10001 + 1);
  const std::string replaced = bytes_in(first_ / "replaced.events");
  EXPECT_EQ(events::records_in(replaced).size(), 5000 + 10001 + 1);
}

TEST_F(UnitLogging, DiscardsWaitForTheFlushSoThatAFileIsRewrittenOnceForAllNames) {
  const auto logger = csv_logger(scratch_.path());
  logger->open("run");
  logger->log_metrics({{"a", 1}, {"b", 1}}, 1);
  logger->flush();
  for (const char* name : {"a", "b"}) {
    logger->discard({name}, 1);
    logger->log_metrics({{name, 2}}, 1);
  }
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "a,b,step\n1,1,1\n");
  logger->flush();
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "a,b,step\n2,,1\n,2,1\n");
}

TEST_F(UnitLogging, ACsvThatASpreadsheetSavedGoesOn) {
  csv_logger(scratch_.path())->open("run");
  write_bytes(first_ / "metrics.csv", "\xEF\xBB\xBFstep,loss\r\n1,0.5\r\n\r\n2,\r\n");
  const auto logger = csv_logger(scratch_.path());
  logger->open("run");
  logger->log_metrics({{"loss", 1}}, 3);
  logger->flush();
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "loss,step\n0.5,1\n,2\n1,3\n");
}

TEST_F(UnitLogging, AFileBeyondALimitIsRefusedByNameAndLeftAsItIs) {
  const auto resume = [&] {
    for (const auto& logger : {csv_logger(scratch_.path()), tensorboard_logger(scratch_.path())}) {
      logger->open("run");
      logger->log_hyperparams({{"lr", 1}});
    }
  };
  resume();
  const std::string too_long((16 << 20) + 1, 'x');
  const std::string event_file = "events.out.tfevents.1.heddle";
  const std::vector<std::array<std::string, 3>> cases = {
      {"metrics.csv", too_long, "a line has more than 16777216 bytes"},
      {"metrics.csv", std::string(2 << 20, ','), "more than 1048576 cells"},
      {"metrics.csv", "loss,step\n\"1,1\n2,2\n", "never closed"},
      {"metrics.csv", "loss,step\n1,99999999999999999999\n", "as its step"},
      {"hparams.yaml", too_long, "more than 16777216 bytes"},
      {"hparams.yaml", std::string(100001, '\n'), "more than 100000 lines"},
      {event_file, events::scalar_record(too_long, 1, 1), "names have more than"},
      // A length of 2^40, and its masked CRC-32C.
      {event_file, std::string("\0\0\0\0\0\1\0\0\xaa\x3d\x6b\xe4", 12), "a record has more than"}};
  for (const auto& [name, bytes, cause] : cases) {
    write_bytes(first_ / name, bytes);
    EXPECT_TRUE(throws<Error>(resume, {first_ / name, cause}));
    EXPECT_TRUE(bytes_in(first_ / name) == bytes) << cause;
    fs::remove(first_ / name);
  }
  ASSERT_EQ(mkfifo((first_ / "metrics.csv").c_str(), 0600), 0);
  EXPECT_TRUE(throws<Error>(resume, {"metrics.csv", "not a regular file"}));

  write_bytes(first_ / ".heddle-run", too_long);
  resume();
  EXPECT_THAT(names_in(logs_), ElementsAre("version_0", "version_1"));
}

TEST_F(UnitLogging, AResumedRunAddsToTheHyperparameters) {
  run([&](Fabric& fabric) {
    fabric.log_hyperparams(
        {{"a\": \\x", "\"\n\\"}, {"big", 1e100}, {"depth", -3}, {"least", -INFINITY}, {"lr", 0.5}, {"warm", false}});
    fabric.save(checkpoint_, {});
  });
  std::ofstream(first_ / "hparams.yaml", std::ios::app) << "# mine\n\"list\": [1]\n";
  run([&](Fabric& fabric) {
    fabric.load(checkpoint_, {});
    fabric.log_hyperparams({{"lr", 0.25}});
  });
  EXPECT_EQ(bytes_in(first_ / "hparams.yaml"), R"("a\": \\x": "\"\x0a\\"
"big": 1.0e+100
"depth": -3
"least": -.inf
"lr": 0.25
"warm": false
)");
  EXPECT_EQ(bytes_in(first_ / "replaced.yaml"), "# mine\n\"list\": [1]\n");
  EXPECT_THAT(events_in(first_), ElementsAre("_hparams_/session_start_info@0"));
  std::string all_events;
  for (const std::string& name : names_in(first_))
    all_events += name.starts_with("events") ? bytes_in(first_ / name) : "";
  EXPECT_TRUE(contains(all_events, {"depth", "warm"}));
}

TEST_F(UnitLogging, CallsALoggerInThePromisedOrderAndRepeatsAFlushThatFailed) {
  struct Mock : Logger {
    MOCK_METHOD(void, open, (const std::string&), (override));
    MOCK_METHOD(void, log_hyperparams, ((const std::map<std::string, Hyperparam>&)), (override));
    MOCK_METHOD(void, discard, (const std::vector<std::string>&, std::int64_t), (override));
    MOCK_METHOD(void, log_metrics, ((const std::map<std::string, double>&), std::int64_t), (override));
    MOCK_METHOD(void, flush, (), (override));
  };
  namespace mock = ::testing;
  const auto logger = std::make_shared<mock::StrictMock<Mock>>();
  const mock::InSequence in_order;
  EXPECT_CALL(*logger, open(mock::Ne("")));
  EXPECT_CALL(*logger, log_hyperparams(ElementsAre(mock::Key("lr"))));
  EXPECT_CALL(*logger, discard(ElementsAre("loss"), 4));
  EXPECT_CALL(*logger, log_metrics(ElementsAre(mock::Pair("loss", 2)), 4));
  EXPECT_CALL(*logger, flush()).WillOnce(mock::Throw(Error("the disk is full"))).WillOnce(mock::Return());
  run([&](Fabric& fabric) {
    fabric.add_logger(logger);
    fabric.log_hyperparams({{"lr", 0.1}});
    fabric.log("loss", 2, 4);
    fabric.save(checkpoint_, {});
    EXPECT_TRUE(throws<Error>([&] { fabric.log_dict({}); }, {"the disk is full"}));
  });
}

TEST_F(UnitLogging, AJobThatLoadsTheCheckpointOfALiveOneLeavesItsLogAlone) {
  const auto resume_and_log = [&](Fabric& fabric) {
    fabric.load(checkpoint_, {});
    fabric.log("loss", 2);
  };
  run([&](Fabric& fabric) {
    fabric.save(checkpoint_, {});
    fabric.log("loss", 1);
  });
  const Descriptor as_the_live_job(open((first_ / ".heddle-lock").c_str(), O_WRONLY | O_CLOEXEC));
  ASSERT_EQ(flock(as_the_live_job.get(), LOCK_EX | LOCK_NB), 0);
  run(resume_and_log);
  EXPECT_THAT(names_in(logs_), ElementsAre("version_0", "version_1"));
  EXPECT_EQ(bytes_in(logs_ / "version_1/metrics.csv"), "loss,step\n2,0\n");
  const auto same_version = csv_logger(scratch_.path(), {.version = "version_0"});
  EXPECT_TRUE(throws<Error>([&] { same_version->open("run"); }, {"Another job", "version_0"}));
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "loss,step\n1,0\n");
}

TEST_F(UnitLogging, LoadingTheBestCheckpointToTestItDropsNothing) {
  run([&](Fabric& fabric) {
    fabric.save(checkpoint_, {});
    fabric.log("loss", 1, 10);
    fabric.load(checkpoint_, {});
    fabric.log("test", 2);
  });
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "loss,step,test\n1,10,\n,0,2\n");
}

TEST_F(UnitLogging, AnotherRunsLogUnderTheSameVersionIsSetAside) {
  for (const int value : {1, 2}) run([&](Fabric& fabric) { fabric.log("loss", value); }, {.name = "a", .version = "b"});
  EXPECT_EQ(bytes_in(scratch_.path() / "a/b/earlier_0/metrics.csv"), "loss,step\n1,0\n");
  EXPECT_EQ(bytes_in(scratch_.path() / "a/b/metrics.csv"), "loss,step\n2,0\n");
  EXPECT_THAT(events_in(scratch_.path() / "a/b/earlier_0"), ElementsAre("loss@0"));
}

TEST_F(UnitLogging, NamesWhatItCannotLogOrRead) {
  run([&](Fabric& fabric) {
    EXPECT_TRUE(throws<UsageError>([&] { fabric.log("loss", torch::ones({2})); }, {"\"loss\"", "Float[2]", "mean()"}));
    EXPECT_TRUE(throws<UsageError>([&] { fabric.log("step", 1); }, {"\"step\""}));
    fabric.log("loss", 1);
    fabric.save(checkpoint_, {});
    EXPECT_TRUE(
        throws<Error>([&] { fabric.add_logger(csv_logger(first_ / "metrics.csv")); }, {"Cannot write", "metrics.csv"}));
  });
  write_bytes(first_ / "metrics.csv", "loss,step\n1,2,3\n");
  run([&](Fabric& fabric) {
    fabric.load(checkpoint_, {});
    fabric.log("loss", 1);
    fabric.save(scratch_.path() / "in spite of it", {});
    EXPECT_TRUE(throws<Error>([&] { fabric.log_dict({}); }, {"metrics.csv", "row 1 has 3 cells"}));
  });
  EXPECT_TRUE(fs::exists(scratch_.path() / "in spite of it/manifest.json"));
  EXPECT_EQ(bytes_in(first_ / "metrics.csv"), "loss,step\n1,2,3\n");
}

TEST_F(UnitLogging, ALoggerThatIsStuckDoesNotHoldUpTheLoop) {
  struct Stuck : Logger {
    void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) override {
      if (step == 0) entered.set_value(), released.get_future().wait();
      sum += metrics.at("value");
    }
    std::promise<void> entered;
    std::promise<void> released;
    double sum = 0;
  };
  const auto logger = std::make_shared<Stuck>();
  run([&](Fabric& fabric) {
    fabric.add_logger(logger);
    fabric.log("value", 0, 0);
    logger->entered.get_future().wait();  // with no further call, as must be for a crash to lose little
    for (int step = 1; step <= 100; ++step) fabric.log("value", step, step);
    logger->released.set_value();
  });
  EXPECT_EQ(logger->sum, 5050);
}

TEST(ProcessLogging, KeepsItsRowsAtAnExitAndFailsTheJobIfALoggerDid) {
  const ScratchFolder scratch;
  const std::string scenario = program("heddle_scenarios");
  EXPECT_EQ(RunningProgram(with("LOGS=" + scratch.path().string(), scenario + " log-and-exit")).wait(), 0);
  EXPECT_EQ(bytes_in(scratch.path() / "lightning_logs/version_0/metrics.csv"), "rank,step\n0,7\n");
  for (const char* ranks : {"HEDDLE_DEVICES=1", "HEDDLE_DEVICES=2"}) {
    RunningProgram job(with(ranks, scenario + " logger-fails"));
    EXPECT_EQ(job.wait(), 1);
    EXPECT_EQ(occurrences(job.errors(), "the dashboard is down"), 1) << job.errors();
  }
}

TEST(ProcessLogging, WhatIsPrintedToAClosedStreamLandsInNoFile) {
  // Closed by the shell, or by the program before or after `launch`.
  const std::vector<std::pair<std::string, std::string>> ways = {
      {"", ">&-"}, {"", "2>&-"}, {"", "<&- >&- 2>&-"}, {"SCENARIO_CLOSE=before", ""}, {"SCENARIO_CLOSE=after", ""}};
  for (const int ranks : {1, 2}) {
    for (const auto& [variable, redirection] : ways) {
      SCOPED_TRACE(c10::str(ranks, " ranks, ", variable, redirection));
      const ScratchFolder scratch;
      RunningProgram job(with(c10::str("HEDDLE_DEVICES=", ranks, " LOGS=", scratch.path(), ' ', variable),
                              program("heddle_scenarios") + " log-and-print " + redirection));
      EXPECT_EQ(job.wait(), 0) << job.errors();
      EXPECT_EQ(bytes_in(scratch.path() / "lightning_logs/version_0/metrics.csv"),
                c10::str("ranks,step\n", ranks, ",0\n", ranks, ",1\n"));
      for (const fs::path& file : fs::recursive_directory_iterator(scratch.path()))
        EXPECT_EQ(occurrences(fs::is_directory(file) ? "" : bytes_in(file), "printed"), 0) << file;
    }
  }
}

TEST(ProcessLogging, AForkedChildThatReturnsFromMainLeavesTheJobAlone) {
  for (const char* options : {"HEDDLE_DEVICES=1", "HEDDLE_DEVICES=2", "HEDDLE_DEVICES=2 HEDDLE_STRATEGY=fsdp"}) {
    const ScratchFolder scratch;
    RunningProgram job(
        with(c10::str(options, " LOGS=", scratch.path()), program("heddle_scenarios") + " fork-and-return"));
    EXPECT_EQ(job.wait(), 0) << job.errors();
    EXPECT_THAT(texts_after("the child gave ", job.out()),
                ::testing::AllOf(::testing::Each("0"), ::testing::Contains("0")));
    EXPECT_EQ(bytes_in(scratch.path() / "lightning_logs/version_0/metrics.csv"), "seen,step\n1,1\n2,2\n3,3\n4,4\n");
    EXPECT_EQ(occurrences(job.errors(), "the epoch"), 1) << job.errors();
  }
}

TEST(ProcessLogging, AKilledJobResumesToALogWithEveryStepOnce) {
  const ScratchFolder scratch;
  const std::string variables = "HEDDLE_DEVICES=2 TRAINER_CHECKPOINTS=" + (scratch.path() / "saves").string() +
                                " TRAINER_LOGS=" + scratch.path().string();
  RunningProgram killed(with(variables, program("heddle_trainer")));
  killed.wait_for_output("step 30 ");
  kill(killed.pid(), SIGKILL);
  killed.wait();
  killed.wait_until_all_have_ended();
  const int steps = std::stoi(texts_after("step ", killed.out()).back()) + 25;
  EXPECT_EQ(RunningProgram(with(c10::str(variables, " TRAINER_STEPS=", steps), program("heddle_trainer"))).wait(), 0);

  std::vector<std::string> expected = {"step"};
  for (int step = 1; step <= steps; ++step) expected.push_back(std::to_string(step));
  EXPECT_EQ(texts_after(",", bytes_in(scratch.path() / "lightning_logs/version_0/metrics.csv")), expected);
}

TEST(ProcessProfile, PrintsEachRanksStepAndTracesEveryPhase) {
  const ScratchFolder scratch;
  const fs::path trace = scratch.path() / "trace.json";
  RunningProgram job(
      with("HEDDLE_DEVICES=2 TRAINER_STEPS=12 HEDDLE_PROFILE=" + trace.string(), program("heddle_trainer")));
  ASSERT_EQ(job.wait(), 0) << job.errors();
  EXPECT_TRUE(
      contains(job.errors(), {"over 11 steps", "data   forward  backward  communication  optimizer", "\n   1 "}));
  std::istringstream row(job.errors().substr(job.errors().find("\n   0 ") + 6));
  std::array<double, 7> milliseconds{};
  for (double& each : milliseconds) EXPECT_TRUE(row >> each && each > 0);
  EXPECT_NEAR(std::accumulate(milliseconds.begin() + 1, milliseconds.end(), 0.0), milliseconds[0], 0.005);

  const std::string events = bytes_in(trace);
  for (const int rank : {1, 2}) {
    for (const auto& [phase, count] : {std::pair("forward", 12), {"backward", 12}, {"optimizer", 11}, {"MiB", 12}})
      EXPECT_EQ(occurrences(events, c10::str('"', phase, R"(", "pid": )", rank)), count) << phase;
  }
  EXPECT_TRUE(events.ends_with("}\n]\n"));

  RunningProgram typo(with("HEDDLE_PROFILE=yes", program("heddle_trainer")));
  EXPECT_NE(typo.wait(), 0);
  EXPECT_TRUE(contains(typo.errors(), {"HEDDLE_PROFILE is \"yes\""}));
}

}  // namespace
}  // namespace heddle::testing
