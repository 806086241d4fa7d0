#pragma once

#include <heddle/logger.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <variant>

#include "device/copy.h"
#include "launch/background_task.h"
#include "logging/media.h"

namespace heddle {

/// Carries logged values from the loop to the loggers, on a thread of its own. Thread-safe.
class Journal {
 public:
  struct Latest {
    double value;
    std::chrono::steady_clock::time_point logged_at;
  };

  Journal(c10::Device device, std::shared_ptr<TaskList> tasks) : device_(device), tasks_(std::move(tasks)) {}
  /// Delivers what is left. A logger's error at that point fails the job.
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  void add(std::shared_ptr<Logger> logger);
  /// Throws a `UsageError` if `name` has been used for another kind. TensorBoard would show only the first.
  void require_one_kind(const std::string& name, std::string_view kind);
  /// Throws as `throw_any_error` does.
  void log(const std::map<std::string, Metric>& metrics, std::int64_t step);
  /// The same. It waits for the loggers if they have fallen far behind.
  void log_media(const std::string& name, ConvertedMedia converted, std::int64_t step);
  void log_hyperparams(const std::map<std::string, Hyperparam>& values);
  /// Waits until the loggers have it all. Their errors are kept for the next `log`, so that none aborts a `save`.
  void flush();
  /// Throws what a logger has thrown since the last call.
  void throw_any_error();

  /// What tells this run's log folders from the others.
  [[nodiscard]] std::string run_id() const;
  /// Goes on with that run, unless this one has a log already. The steps that follow may be ones that were logged.
  void resume(const std::string& run_id);

  /// Each name's newest value that has reached the host.
  [[nodiscard]] std::map<std::string, Latest> latest() const;

 private:
  struct Row {
    std::vector<std::pair<std::string, std::variant<double, Readback>>> values;
    std::int64_t step;
    std::chrono::steady_clock::time_point logged_at;
    /// By name. A row that has it has no values.
    std::optional<std::pair<std::string, Media>> media = {};
  };
  /// A row whose values have reached the host.
  struct Delivery {
    std::map<std::string, double> numbers;
    std::int64_t step;
    std::optional<std::pair<std::string, Media>> media;
    bool is_taken = false;
  };
  struct Subscriber {
    std::shared_ptr<Logger> logger;
    std::set<std::string> names_seen = {};
    bool lacks_hyperparams = true;
    bool is_open = false;
    bool needs_flush = false;
  };

  void start_thread();
  void deliver(bool everything);
  void deliver_to(Subscriber& subscriber, std::vector<Delivery>& rows);
  void warn_once(const std::string& topic, const std::string& text);
  void warn_of_untaken(const std::string& name, const Media& media);

  c10::Device device_;
  std::shared_ptr<TaskList> tasks_;
  mutable std::mutex mutex_;  // never held for long
  std::deque<Row> rows_;
  std::size_t waiting_media_bytes_ = 0;
  std::map<std::string, std::string> kinds_;
  std::set<std::string> warned_of_;
  std::map<std::string, Latest> latest_;
  std::map<std::string, Hyperparam> new_hyperparams_;
  std::exception_ptr error_;
  bool is_closing_ = false;
  std::condition_variable closing_;
  std::thread thread_;

  mutable std::mutex delivery_mutex_;  // taken first
  std::vector<Subscriber> subscribers_;
  std::map<std::string, Hyperparam> hyperparams_;
  std::string run_id_;
  bool has_a_log_ = false;

  std::optional<BackgroundTask> task_;  // last, because its destructor flushes
};

}  // namespace heddle
