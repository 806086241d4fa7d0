#pragma once

#include <heddle/progress.h>

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "logging/journal.h"
#include "os/owning_process.h"

namespace heddle::detail {

struct ProgressFigures {
  std::string label;
  Extent extent;
  /// Of `extent.done`, how many were done in `seconds`.
  std::size_t timed;
  double seconds;
  std::map<std::string, double> metrics;
};

/// "epoch 1  120/938  12%  41.3/s  0:20 left  loss 0.412". Given a terminal's width, it has a bar and fits in that.
std::string progress_line(const ProgressFigures& figures, std::optional<std::size_t> width);

/// One loop's progress on stderr. Its last line stays when it is destroyed.
class ProgressBar {
 public:
  ProgressBar(std::shared_ptr<const Journal> journal, std::string label, Extent extent);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void advance();
  /// Wipes any bar from the terminal, for other output. The bar is drawn again at its next update.
  static void make_way();

 private:
  using Clock = std::chrono::steady_clock;

  void show(bool stays);

  std::shared_ptr<const Journal> journal_;
  ProgressFigures figures_;
  bool on_terminal_;
  OwningProcess owner_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_at_ = start_;
};

}  // namespace heddle::detail
