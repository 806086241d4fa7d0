#include "logging/journal.h"

#include <algorithm>
#include <utility>

#include "device/selection.h"
#include "logging/folder_logger.h"

namespace heddle {
namespace {

constexpr auto kDeliveryInterval = std::chrono::milliseconds(500);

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
    for (Subscriber& subscriber : subscribers_) subscriber.lacks_hyperparams |= !new_hyperparams_.empty();
    new_hyperparams_.merge(hyperparams_);
    hyperparams_ = std::exchange(new_hyperparams_, {});
  }
  std::vector<std::pair<std::map<std::string, double>, std::int64_t>> rows;
  std::map<std::string, Latest> newest;
  const auto has_arrived = [](const auto& named) {
    return !std::holds_alternative<Readback>(named.second) || std::get<Readback>(named.second).has_arrived();
  };
  for (; !taken.empty() && (everything || std::ranges::all_of(taken.front().values, has_arrived)); taken.pop_front()) {
    auto& numbers = rows.emplace_back(std::map<std::string, double>(), taken.front().step).first;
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
} catch (...) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = std::current_exception();
}

void Journal::deliver_to(Subscriber& subscriber,
                         const std::vector<std::pair<std::map<std::string, double>, std::int64_t>>& rows) {
  Logger& logger = *subscriber.logger;
  const bool sends_hyperparams = std::exchange(subscriber.lacks_hyperparams, false) && !hyperparams_.empty();
  if (rows.empty() && !sends_hyperparams && !subscriber.needs_flush) return;
  has_a_log_ = true;
  if (!subscriber.is_open) logger.open(run_id_);
  subscriber.is_open = subscriber.needs_flush = true;
  if (sends_hyperparams) logger.log_hyperparams(hyperparams_);
  for (const auto& [numbers, step] : rows) {
    std::vector<std::string> new_names;
    for (const auto& named : numbers) {
      if (subscriber.names_seen.insert(named.first).second) new_names.push_back(named.first);
    }
    if (!new_names.empty()) logger.discard(new_names, step);
    logger.log_metrics(numbers, step);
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
