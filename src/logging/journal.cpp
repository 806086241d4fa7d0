#include "logging/journal.h"

#include <heddle/error.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "device/selection.h"
#include "logging/folder_logger.h"
#include "logging/log_file.h"

namespace heddle {
namespace {

constexpr auto kDeliveryInterval = std::chrono::milliseconds(500);
constexpr std::size_t kMostWaitingMediaBytes = std::size_t{256} << 20;

}  // namespace

Journal::~Journal() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  closing_.notify_one();
  thread_.join();
}

void Journal::start_thread() {
  const std::scoped_lock lock(mutex_);
  if (thread_.joinable()) return;
  if (!task_) {
    const auto finish = [this] {
      flush();
      throw_any_error();
    };
    task_.emplace(BackgroundTask::Kind::kLogging, finish, tasks_);
  }
  thread_ = std::thread([this] {
    adopt_device(device_);
    std::unique_lock waiting(mutex_);
    while (!closing_.wait_for(waiting, kDeliveryInterval, [this] { return is_closing_; })) {
      waiting.unlock();
      deliver(/*everything=*/false);
      waiting.lock();
    }
  });
}

void Journal::add(std::shared_ptr<Logger> logger) {
  if (auto* in_folder = dynamic_cast<FolderLogger*>(logger.get())) in_folder->create_root();
  start_thread();
  const std::scoped_lock lock(delivery_mutex_);
  subscribers_.push_back({std::move(logger)});
}

void Journal::require_one_kind(const std::string& name, std::string_view kind) {
  const std::scoped_lock lock(mutex_);
  const std::string& first = kinds_.try_emplace(name, kind).first->second;
  if (first == kind) return;
  throw UsageError(concat("[log] \"", name, "\" is already the name of a logged ", first, ". Give this ", kind,
                          " a name of its own."));
}

void Journal::log(const std::map<std::string, Metric>& metrics, std::int64_t step) {
  Row row{{}, step, std::chrono::steady_clock::now()};
  for (const auto& [name, metric] : metrics) {
    const auto* tensor = std::get_if<at::Tensor>(&metric.value);
    if (tensor == nullptr || tensor->is_cpu()) {
      row.values.emplace_back(name, tensor != nullptr ? tensor->item<double>() : std::get<double>(metric.value));
    } else {
      row.values.emplace_back(name, Readback(tensor->detach()));
      start_thread();
    }
  }
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, value] : row.values) {
      if (const auto* number = std::get_if<double>(&value)) latest_[name] = {*number, row.logged_at};
    }
    if (thread_.joinable() && !row.values.empty()) rows_.push_back(std::move(row));
  }
  throw_any_error();
}

void Journal::log_media(const std::string& name, ConvertedMedia converted, std::int64_t step) {
  const std::string kind = kind_of(converted.media);
  if (!converted.loss.empty()) warn_once("a loss in " + kind, concat("The ", kind, " \"", name, "\" ", converted.loss));
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) {
    lock.unlock();
    return warn_of_untaken(name, converted.media);
  }
  waiting_media_bytes_ += size_in_bytes(converted.media);
  rows_.push_back({{}, step, std::chrono::steady_clock::now(), std::pair(name, std::move(converted.media))});
  const bool must_wait = waiting_media_bytes_ > kMostWaitingMediaBytes;
  lock.unlock();
  if (must_wait) flush();
  throw_any_error();
}

void Journal::warn_once(const std::string& topic, const std::string& text) {
  std::unique_lock lock(mutex_);
  const bool is_first = warned_of_.insert(topic).second;
  lock.unlock();
  if (is_first) notice(text);
}

void Journal::warn_of_untaken(const std::string& name, const Media& media) {
  const std::string kind = kind_of(media);
  warn_once("an untaken " + kind, concat("No logger takes the ", kind, " \"", name, "\", so it is lost. Add ",
                                         "heddle::tensorboard_logger, or override log_media in a logger of your own."));
}

void Journal::log_hyperparams(const std::map<std::string, Hyperparam>& values) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, value] : values) new_hyperparams_.insert_or_assign(name, value);
}

void Journal::flush() { deliver(/*everything=*/true); }

void Journal::throw_any_error() {
  const std::scoped_lock lock(mutex_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Journal::deliver(bool everything) try {
  const std::scoped_lock delivering(delivery_mutex_);
  std::deque<Row> taken;
  {
    const std::scoped_lock lock(mutex_);
    // Hyperparameters are held back until the first row, because a `load` before it may switch to an earlier run's log.
    if (rows_.empty() && !everything) return;
    taken.swap(rows_);
    waiting_media_bytes_ = 0;
    for (Subscriber& subscriber : subscribers_) subscriber.lacks_hyperparams |= !new_hyperparams_.empty();
    new_hyperparams_.merge(hyperparams_);
    hyperparams_ = std::exchange(new_hyperparams_, {});
  }
  std::vector<Delivery> rows;
  std::map<std::string, Latest> newest;
  const auto has_arrived = [](const auto& named) {
    return !std::holds_alternative<Readback>(named.second) || std::get<Readback>(named.second).has_arrived();
  };
  for (; !taken.empty() && (everything || std::ranges::all_of(taken.front().values, has_arrived)); taken.pop_front()) {
    auto& numbers = rows.emplace_back(Delivery{{}, taken.front().step, std::move(taken.front().media)}).numbers;
    for (const auto& [name, value] : taken.front().values) {
      const auto* readback = std::get_if<Readback>(&value);
      numbers[name] = readback != nullptr ? readback->value() : std::get<double>(value);
      newest[name] = {numbers[name], taken.front().logged_at};
    }
  }
  {
    const std::scoped_lock lock(mutex_);
    rows_.insert(rows_.begin(), taken.begin(), taken.end());
    for (const auto& [name, value] : newest) {
      if (latest_[name].logged_at < value.logged_at) latest_[name] = value;
    }
  }
  std::exception_ptr error;
  for (Subscriber& subscriber : subscribers_) {
    try {
      deliver_to(subscriber, rows);
    } catch (...) {
      error = std::current_exception();  // the other loggers still get theirs
    }
  }
  if (error) std::rethrow_exception(error);
  for (const Delivery& row : rows) {
    if (row.media && !row.is_taken) warn_of_untaken(row.media->first, row.media->second);
  }
} catch (...) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = std::current_exception();
}

void Journal::deliver_to(Subscriber& subscriber, std::vector<Delivery>& rows) {
  Logger& logger = *subscriber.logger;
  const bool sends_hyperparams = std::exchange(subscriber.lacks_hyperparams, false) && !hyperparams_.empty();
  if (rows.empty() && !sends_hyperparams && !subscriber.needs_flush) return;
  has_a_log_ = true;
  if (!subscriber.is_open) lock_log_files_for(tasks_, [&] { logger.open(run_id_); });
  subscriber.is_open = subscriber.needs_flush = true;
  if (sends_hyperparams) logger.log_hyperparams(hyperparams_);
  for (auto& [numbers, step, media, is_taken] : rows) {
    std::vector<std::string> new_names;
    for (const auto& named : numbers) {
      if (subscriber.names_seen.insert(named.first).second) new_names.push_back(named.first);
    }
    if (media && subscriber.names_seen.insert(media->first).second) new_names.push_back(media->first);
    if (!new_names.empty()) logger.discard(new_names, step);
    if (media) {
      is_taken = logger.log_media(media->first, media->second, step) || is_taken;
    } else {
      logger.log_metrics(numbers, step);
    }
  }
  logger.flush();
  subscriber.needs_flush = false;
}

std::string Journal::run_id() const {
  const std::scoped_lock lock(delivery_mutex_);
  return run_id_;
}

void Journal::resume(const std::string& run_id) {
  std::unique_lock pending(mutex_);
  const bool has_rows = !rows_.empty();
  pending.unlock();
  if (has_rows) deliver(/*everything=*/true);
  const std::scoped_lock lock(delivery_mutex_);
  if (!has_a_log_) run_id_ = run_id;
  for (Subscriber& subscriber : subscribers_) subscriber.names_seen.clear();
}

std::map<std::string, Journal::Latest> Journal::latest() const {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

}  // namespace heddle
