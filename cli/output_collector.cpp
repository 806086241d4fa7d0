#include "output_collector.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/text.h"
#include "os/descriptor.h"
#include "os/platform.h"

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::array kTargets = {STDOUT_FILENO, STDERR_FILENO};
constexpr std::size_t kLongestLine = std::size_t{1} << 20;
// At a terminal, an unfinished line that has stood this long is a prompt or a progress bar.
constexpr auto kPromptDelay = 200ms;

bool are_one_file(int first, int second) {
  struct stat a = {};
  struct stat b = {};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

}  // namespace

OutputCollector::OutputCollector(std::filesystem::path log_folder)
    : log_folder_(std::move(log_folder)), streams_share_a_file_(are_one_file(kTargets[0], kTargets[1])) {
  if (log_folder_.empty()) return;
  std::filesystem::create_directories(log_folder_);
  if (access(log_folder_.c_str(), W_OK) != 0) heddle::platform::throw_system_error("write to " + log_folder_.string());
}

void OutputCollector::add(heddle::OutputEnds pipes, std::optional<int> rank) {
  ranks_.push_back({{Stream{std::move(pipes[0])}, Stream{std::move(pipes[1])}}});
  if (rank) open_log(ranks_.back(), *rank);
}

void OutputCollector::name_first_rank(int rank) { open_log(ranks_.front(), rank); }

void OutputCollector::open_log(Rank& rank, int number) const {
  if (log_folder_.empty() || rank.log) return;
  const std::filesystem::path path = log_folder_ / heddle::concat("rank-", number, ".log");
  rank.log = heddle::Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!rank.log) heddle::platform::throw_system_error("open " + path.string());
  heddle::write_all(rank.log.get(), std::exchange(rank.awaiting_log, {}));
}

bool OutputCollector::collect(const heddle::Descriptor& also, std::chrono::milliseconds patience) {
  std::vector<pollfd> pipes;
  for (const Rank& rank : ranks_) {
    for (const Stream& stream : rank.streams) pipes.push_back({stream.pipe.get(), POLLIN, 0});
  }
  pipes.push_back({also.get(), POLLIN, 0});
  const int ready = poll(pipes.data(), pipes.size(), static_cast<int>(patience.count()));

  auto pipe = pipes.begin();
  for (Rank& rank : ranks_) {
    for (std::size_t index = 0; index < rank.streams.size(); ++index) {
      const Stream& stream = rank.streams[index];
      if ((pipe++)->revents != 0) read(rank, index);
      if (stream.unfinished_line.empty()) continue;
      const bool is_prompt = Clock::now() - stream.last_read > kPromptDelay && isatty(kTargets[index]) != 0;
      if (is_prompt || !stream.pipe || stream.unfinished_line.size() > kLongestLine) {
        pass_on(rank, index, stream.unfinished_line.size());
      }
    }
  }
  return ready > 0;
}

void OutputCollector::read(Rank& rank, std::size_t stream) {
  Stream& source = rank.streams[stream];
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(source.pipe.get(), buffer.data(), buffer.size());
  if (count == 0 || (count < 0 && errno != EINTR)) source.pipe = {};
  if (count <= 0) return;
  source.unfinished_line.append(buffer.data(), count);
  source.last_read = Clock::now();
  const std::size_t line_end = source.unfinished_line.find_last_of("\n\r");
  if (line_end != std::string::npos) pass_on(rank, stream, line_end + 1);
}

void OutputCollector::pass_on(Rank& rank, std::size_t stream, std::size_t bytes) {
  std::string& pending = rank.streams[stream].unfinished_line;
  const std::string_view text(pending.data(), bytes);
  write(stream, text, &rank);
  if (rank.log) {
    heddle::write_all(rank.log.get(), text);
  } else if (!log_folder_.empty()) {
    rank.awaiting_log += text;
    if (rank.awaiting_log.size() > kLongestLine) open_log(rank, 0);
  }
  pending.erase(0, bytes);
}

void OutputCollector::write(std::size_t stream, std::string_view text, const void* author) {
  if (text.empty()) return;
  const void*& open_line = open_line_[streams_share_a_file_ ? 0 : stream];
  if (open_line != nullptr && open_line != author) heddle::write_all(kTargets[stream], "\n");
  heddle::write_all(kTargets[stream], text);  // unchecked: a full disk must not end the training
  open_line = text.ends_with('\n') ? nullptr : author;
}

bool OutputCollector::has_open_pipes() const {
  return std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.streams[0].pipe || rank.streams[1].pipe; });
}

void OutputCollector::finish(const std::string& last_words) {
  for (Rank& rank : ranks_) {
    for (std::size_t index = 0; index < rank.streams.size(); ++index) {
      pass_on(rank, index, rank.streams[index].unfinished_line.size());
    }
    open_log(rank, 0);
    if (rank.log) heddle::write_all(rank.log.get(), last_words);
  }
  write(1, last_words, this);
  ranks_.clear();
}
