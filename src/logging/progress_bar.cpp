#include "logging/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <iomanip>

#include "base/text.h"
#include "os/environment.h"

namespace heddle::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kTerminalInterval = 100ms;
constexpr auto kPlainInterval = 10s;
constexpr std::size_t kMostBarWidth = 30;
constexpr std::string_view kWipe = "\r\x1b[K";

std::atomic<bool> is_on_screen = false;

void write_out(std::string_view text) {
  std::fflush(stdout);  // what the program printed earlier belongs above
  std::fwrite(text.data(), 1, text.size(), stderr);
}

std::size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_text(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  const auto two_digits = [](std::int64_t number) { return concat(':', std::setfill('0'), std::setw(2), number); };
  if (whole < 3600) return concat(whole / 60, two_digits(whole % 60));
  return concat(whole / 3600, two_digits(whole / 60 % 60), two_digits(whole % 60));
}

std::string pace_text(const ProgressFigures& figures) {
  if (figures.timed == 0 || figures.seconds <= 0) return {};
  const double rate = static_cast<double>(figures.timed) / figures.seconds;
  const auto tenths = [](double number) { return concat(std::fixed, std::setprecision(number < 100 ? 1 : 0), number); };
  const std::string pace = rate >= 1 ? concat("  ", tenths(rate), "/s  ") : concat("  ", tenths(1 / rate), " s each  ");
  const auto [done, total] = figures.extent;
  if (!total || done >= *total) return pace + "in " + clock_text(figures.seconds);
  return pace + clock_text(static_cast<double>(*total - done) / rate) + " left";
}

}  // namespace

std::string progress_line(const ProgressFigures& figures, std::optional<std::size_t> width) {
  const auto [done, total] = figures.extent;
  const std::string label = figures.label.empty() ? "" : figures.label + "  ";
  const auto share_of = [&](std::size_t whole) {
    return figures.extent.total > 0U ? std::min(whole, whole * figures.extent.done / *figures.extent.total) : whole;
  };
  std::string text = total ? concat(done, '/', *total, "  ", share_of(100), '%') : concat(done);
  text += pace_text(figures);
  for (const auto& [name, value] : figures.metrics) text += concat("  ", name, ' ', std::setprecision(4), value);

  // Writing to the last column would wrap the line. Counting bytes is safe: a text never has more columns than bytes.
  const std::size_t room = width ? *width - 1 : std::string::npos;
  if (const std::size_t used = label.size() + text.size() + 3; width && total && used + 5 <= room) {
    const std::size_t cells = std::min(kMostBarWidth, (room - used) / 5 * 5);
    text = concat('[', std::string(share_of(cells), '#'), std::string(cells - share_of(cells), '.'), "] ", text);
  }
  text.insert(0, label);
  std::ranges::replace_if(text, [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; }, ' ');
  std::size_t end = std::min(room, text.size());
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // not within a character
  return text.substr(0, end);
}

ProgressBar::ProgressBar(std::shared_ptr<const Journal> journal, std::string label, Extent extent)
    : journal_(std::move(journal)),
      figures_{std::move(label), extent, 0, 0, {}},
      on_terminal_(isatty(STDERR_FILENO) == 1 && read_variable("TERM") != "dumb") {
  if (on_terminal_) show(/*stays=*/false);
}

ProgressBar::~ProgressBar() {
  if (owner_.is_this_one()) show(/*stays=*/true);
}

void ProgressBar::advance() {
  ++figures_.extent.done;
  ++figures_.timed;
  if (Clock::now() - shown_at_ >= (on_terminal_ ? kTerminalInterval : kPlainInterval)) show(/*stays=*/!on_terminal_);
}

void ProgressBar::show(bool stays) {
  shown_at_ = Clock::now();
  figures_.seconds = std::chrono::duration<double>(shown_at_ - start_).count();
  for (const auto& [name, latest] : journal_->latest()) {
    if (latest.logged_at >= start_) figures_.metrics[name] = latest.value;
  }
  const auto width = on_terminal_ ? std::optional(terminal_width()) : std::nullopt;
  write_out(concat(on_terminal_ ? kWipe : "", progress_line(figures_, width), stays ? "\n" : ""));
  is_on_screen = !stays;
}

void ProgressBar::make_way() {
  if (is_on_screen.exchange(false)) write_out(kWipe);
}

void advance(ProgressBar& bar) { bar.advance(); }

}  // namespace heddle::detail
