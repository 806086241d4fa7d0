#include "logging/profile.h"

#include <heddle/error.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "comm/shared_outcome.h"
#include "device/memory.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr std::int64_t kTracedSteps = 1000;
constexpr double kMib = 1 << 20;
// In the order of `Phase`.
constexpr std::array<std::string_view, kPhases> kNames = {"other",         "data",      "forward",   "backward",
                                                          "communication", "optimizer", "overlapped"};
constexpr std::array kColumns = {Phase::kData,      Phase::kForward, Phase::kBackward,  Phase::kCommunication,
                                 Phase::kOptimizer, Phase::kOther,   Phase::kOverlapped};
constexpr std::string_view kEnding = "\n]\n";

std::size_t index_of(Phase phase) { return static_cast<std::size_t>(phase); }

std::string fixed(double number, int digits = 3) { return concat(std::fixed, std::setprecision(digits), number); }

double to_thousandths(double number) { return std::round(number * 1e3) / 1e3; }

using TraceEvent = nlohmann::ordered_json;

/// One line of Chrome's trace format, with a space after each separator.
std::string line_of(const char* type, std::string_view name, int process, const TraceEvent& fields) {
  TraceEvent event = {{"ph", type}, {"name", name}, {"pid", process}};
  event.update(fields);
  std::string line = event.dump(/*indent=*/0);
  std::ranges::replace(line, '\n', ' ');
  return line;
}

/// Each rank is a process in the trace.
void add_event(std::ostream& trace, const char* type, std::string_view name, int rank, const TraceEvent& fields) {
  trace << ",\n" << line_of(type, name, rank + 1, fields);
}

}  // namespace

std::optional<std::filesystem::path> requested_trace() {
  std::string value = read_variable("HEDDLE_PROFILE").value_or("0");
  if (value == "0") return std::nullopt;
  if (value == "1") return "heddle-trace.json";
  if (value.ends_with(".json")) return value;
  throw UsageError(concat("[options] HEDDLE_PROFILE is \"", value, "\". It takes 0, 1 or the path of a .json file."));
}

Profile::Profile(std::filesystem::path trace, Group& world)
    : path_(std::move(trace)), device_(world.context().device), timeline_(world.context().timeline) {
  const auto failure = share_outcome(world, {"launch, starting the trace"}, [&] {
    if (world.rank() != 0) return;
    sums_.resize(world.size());
    trace_.open(path_);
    trace_ << '[' << line_of("M", "trace", 0, {{"args", TraceEvent::object()}});
    for (int rank = 0; rank < world.size(); ++rank) {
      const auto name = [&](const char* what, int thread, const std::string& text) {
        add_event(trace_, "M", what, rank, {{"tid", thread}, {"args", {{"name", text}}}});
      };
      name("process_name", 1, concat("rank ", rank));
      name("thread_name", 1, "loop");
      name("thread_name", 2, "communication");
    }
    end_trace();
  });
  if (failure) std::rethrow_exception(failure);
  timeline_->restart();  // all ranks have just met, which sets their clocks alike
}

Profile::~Profile() {
  if (!sums_.empty()) notice(table());
}

void Profile::end_step(Group& world, CallSite site) {
  const Timeline::Recording timeline = timeline_->take();
  const Memory memory = keeps_memory_figures(device_) ? memory_of(device_) : Memory();
  const Figures figures{timeline.totals, timeline.now, static_cast<double>(memory.allocated) / kMib,
                        static_cast<double>(memory.peak) / kMib};
  std::string message(reinterpret_cast<const char*>(&figures), sizeof(figures));
  if (++steps_ <= kTracedSteps) {
    for (const Timeline::Span& span : timeline.spans)
      message.append(reinterpret_cast<const char*>(&span), sizeof(span));
  }
  world.agree({"backward, with HEDDLE_PROFILE", site});
  const std::vector<std::string> messages = world.all_gather(message);
  for (int rank = 0; rank < std::ssize(sums_); ++rank) take_in(rank, messages[rank]);
  if (!sums_.empty() && steps_ <= kTracedSteps) end_trace();
  world.agree({"backward, with HEDDLE_PROFILE", site});  // or the others' next step would seem to wait for rank 0's
  timeline_->take();                                     // none of this counts
}

void Profile::take_in(int rank, const std::string& message) {
  Figures figures{};
  std::memcpy(&figures, message.data(), sizeof(figures));
  Figures& sums = sums_[rank];
  sums.peak_mib = std::max(sums.peak_mib, figures.peak_mib);
  for (std::size_t phase = 0; steps_ > 1 && phase < kPhases; ++phase)
    sums.microseconds[phase] += figures.microseconds[phase];
  if (steps_ > kTracedSteps) return;

  for (std::size_t at = sizeof(figures); at < message.size(); at += sizeof(Timeline::Span)) {
    Timeline::Span span{};
    std::memcpy(&span, &message[at], sizeof(span));
    add_event(trace_, "X", kNames[index_of(span.phase)], rank,
              {{"tid", span.phase == Phase::kOverlapped ? 2 : 1},
               {"ts", to_thousandths(span.begin)},
               {"dur", to_thousandths(span.end - span.begin)}});
  }
  const TraceEvent memory = {{"allocated", to_thousandths(figures.allocated_mib)},
                             {"peak", to_thousandths(figures.peak_mib)}};
  add_event(trace_, "C", "MiB", rank, {{"ts", to_thousandths(figures.now)}, {"args", memory}});
}

/// The file is whole JSON after every step, so a job that is killed leaves one too.
void Profile::end_trace() {
  trace_ << kEnding << std::flush;
  trace_.seekp(-std::ssize(kEnding), std::ios::cur);
  if (!trace_) platform::throw_system_error(concat("write the trace ", path_, " (HEDDLE_PROFILE)"));
}

std::string Profile::table() const {
  if (steps_ < 2) return "HEDDLE_PROFILE has no step to show: a step runs from one synced backward pass to the next.";
  const auto cell = [](const auto& text, std::string_view heading) {
    return concat(std::setw(std::max<int>(heading.size(), 8) + 2), text);
  };
  std::string text =
      concat("Milliseconds per step, over ", steps_ - 1, " steps. The trace is in ", path_.string(), ".\nrank");
  text += cell("step", "step");
  for (const Phase phase : kColumns) text += cell(kNames[index_of(phase)], kNames[index_of(phase)]);
  text += cell("peak MiB", "peak MiB");
  for (int rank = 0; rank < std::ssize(sums_); ++rank) {
    std::string cells;
    double whole = 0;
    for (const Phase phase : kColumns) {
      const double milliseconds = sums_[rank].microseconds[index_of(phase)] / 1e3 / static_cast<double>(steps_ - 1);
      if (phase != Phase::kOverlapped) whole += milliseconds;
      cells += cell(fixed(milliseconds), kNames[index_of(phase)]);
    }
    text += concat('\n', std::setw(4), rank, cell(fixed(whole), "step"), cells,
                   cell(fixed(sums_[rank].peak_mib, 1), "peak MiB"));
  }
  return text;
}

}  // namespace heddle
