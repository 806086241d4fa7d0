#include "comm/transfer_scheduler.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>
#include <set>

#include "base/hash.h"

namespace heddle {
namespace {

enum Occasion : std::uint8_t { kAfterStep = 1, kBackward, kForward, kEvaluation };

/// The proposal of a backward pass without gathers. Its order is the buckets', and needs no memory.
constexpr std::uint64_t kEveryBucketInTurn = 2;
/// Bounds what a loop of forward passes without any call can make a rank remember.
constexpr std::size_t kLongestOrder = std::size_t{1} << 16;

std::int64_t code_of_bucket(std::size_t position) { return -static_cast<std::int64_t>(position); }

}  // namespace

TransferScheduler::TransferScheduler(std::shared_ptr<Group> data, std::shared_ptr<Group> shard, bool replays)
    : data_(std::move(data)), agreement_(data_->agreement()), units_(std::move(shard)), replays_(replays) {
  agreement_.add_listener(*this);
}

TransferScheduler::~TransferScheduler() {
  agreement_.remove_listener(*this);
  if (!backward_ || !backward_->abandoned) return;
  try {
    // The rest of that pass will never be played, and the other ranks may be waiting for it.
    agreement_.monitor()->fail(
        concat("rank ", data_->members()[data_->rank()], " threw: ", backward_->abandoned->second));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): their wait then ends at the timeout
  }
}

at::Tensor TransferScheduler::gather(const UnitShard& unit, GatherHint hint) {
  if (units_.group().size() == 1) return units_.gather(unit);
  catch_up();
  agreement_.monitor()->set_call({"the gather of " + unit.name});
  const auto withdraw = c10::make_scope_exit([this] {
    wanted_unit_ = 0;
    arrived_.reset();
    withdraw_proposal();
  });
  if (!backward_ && (!recording_ || hint.follows_evaluation)) {
    end_recording();
    play_until({});
    recording_ = {mix(mix(hint.with_gradients ? kForward : kEvaluation, last_path_), unit.id)};
    propose(recording_->occasion, kForward);
  }
  if (recording_ && hint.is_warming_up) recording_->is_typical = false;
  record(unit.id);

  if (auto whole = play_until(unit.id)) return *whole;
  wanted_unit_ = unit.id;
  agreement_.meet();
  return arrived_.defined() ? arrived_ : play_until(unit.id).value();  // a proposal includes this gather
}

void TransferScheduler::agree_on_step(const Call& call) {
  if (units_.group().size() == 1) return;
  agreement_.catch_up();
  last_path_ = mix(last_path_, kAfterStep);  // so that each of several optimizers has an occasion of its own
  const auto withdraw = c10::make_scope_exit([this] { withdraw_proposal(); });
  propose(last_path_, kAfterStep);
  agreement_.agree(call);
  recording_ = {last_path_, proposal_was_taken_};
}

bool TransferScheduler::agree_on_backward(const Call& call, std::uint64_t order) {
  if (agreement_.size() == 1) return true;
  agreement_.catch_up();
  const std::uint64_t occasion = mix(kBackward, order);
  const bool gathers = units_.has_ever_had_units() && units_.group().size() > 1;
  const auto withdraw = c10::make_scope_exit([this] { withdraw_proposal(); });
  if (gathers) {
    propose(occasion, kBackward);
  } else if (replays_ && !had_call_in_backward_) {
    // Not if the last pass had a call inside it, which makes a replay send the remaining buckets twice.
    proposal_ = kEveryBucketInTurn;
  }
  had_call_in_backward_ = false;
  const std::vector<Facts> orders = agreement_.agree(call, {static_cast<std::int64_t>(order)});
  if (gathers) recording_ = {occasion, proposal_was_taken_};
  return std::ranges::count(orders, orders.front()) == std::ssize(orders);
}

void TransferScheduler::open_buckets(std::size_t count, SendBucket send) {
  backward_ = {std::move(send), count};
  const bool in_turn = agreement_.size() == 1 || (proposal_was_taken_ && committed_.empty());
  // The order was learnt when the ranks' buckets merged to another list, so it does not fit this one.
  const auto is_unknown_bucket = [&](const Transfer& next) { return next.code <= code_of_bucket(count); };
  if (std::ranges::any_of(committed_, is_unknown_bucket)) {
    committed_.clear();
    if (recording_) recording_->is_replay = false;
  }
  for (std::size_t position = 0; in_turn && position < count; ++position)
    committed_.push_back({code_of_bucket(position), nullptr});
}

TransferScheduler::Backward& TransferScheduler::open_backward() {
  if (!backward_) throw CommunicationError("[backward] The ranks made different calls during this backward pass.");
  return *backward_;
}

void TransferScheduler::send_buckets(std::size_t count) {
  Backward& pass = open_backward();
  while (pass.ready < count) record(code_of_bucket(pass.ready++));
  pass.is_held_up = false;
  while (pass.sent < pass.ready && !pass.is_held_up) {
    if (!play_until(code_of_bucket(pass.sent)) && pass.sent < pass.ready) agreement_.meet();
  }
}

std::vector<Facts> TransferScheduler::end_backward(const Call& call, const Facts& facts, std::uint64_t path) {
  if (!is_ending_backward_) agreement_.catch_up();
  const auto leave =
      c10::make_scope_exit([this, was = std::exchange(is_ending_backward_, true)] { is_ending_backward_ = was; });
  last_path_ = path;
  std::vector<Facts> all = agreement_.agree(call, facts);
  const std::optional<Backward> pass = std::exchange(backward_, std::nullopt);
  if (!pass || !pass->failed_anywhere) return all;

  const std::vector<std::string> causes = data_->all_gather(pass->abandoned ? "threw: " + pass->abandoned->second : "");
  if (pass->abandoned) return all;
  const auto cause = std::ranges::find_if_not(causes, &std::string::empty);
  const std::string text = concat("[backward] rank ", data_->members()[cause - causes.begin()], " ", *cause,
                                  "\nThe gradients of this pass are incomplete on every rank. Call zero_grad first if ",
                                  "the loop goes on.");
  data_->context().board->note_error(text);
  throw CommunicationError(text);
}

void TransferScheduler::abandon_backward(const Call& end, std::string cause, SendBucket send_zeros) {
  recording_.reset();
  if (agreement_.size() == 1) {
    backward_.reset();
    committed_.clear();
  }
  if (!backward_ || backward_->abandoned) return;
  backward_->send = std::move(send_zeros);
  backward_->ready = backward_->sent = backward_->count;
  backward_->abandoned = {end, std::move(cause)};
}

void TransferScheduler::catch_up() {
  if (!backward_ || !backward_->abandoned || is_ending_backward_) return;
  is_ending_backward_ = true;
  const auto leave = c10::make_scope_exit([this] { is_ending_backward_ = false; });
  try {
    end_backward(Call(backward_->abandoned->first), {}, 0);
  } catch (const CommunicationError&) {
    if (backward_) throw;
    // The others were in a call inside the pass. The disagreement has ended it for them too.
  }
}

void TransferScheduler::before_round(Notice& own) {
  if (own.call != 0 && backward_ && !is_ending_backward_) had_call_in_backward_ = true;
  play_until({});
  own.replay = proposal_;
  own.wanted_unit = wanted_unit_;
  if (!backward_) return;
  own.backward_failed = backward_->abandoned.has_value();
  own.is_guest = own.is_guest && !own.backward_failed;  // whichever thread catches up does so for the job
  own.buckets_sent = static_cast<std::int32_t>(backward_->sent);
  own.buckets_ready = static_cast<std::int32_t>(backward_->ready);
}

void TransferScheduler::after_round(std::span<const Notice> all, RoundResult result) {
  proposal_was_taken_ = proposal_ != 0 && result != RoundResult::kDisagreed &&
                        std::ranges::all_of(all, [&](const Notice& notice) { return notice.replay == proposal_; });
  if (result == RoundResult::kDisagreed) {
    backward_.reset();
  } else if (proposal_was_taken_) {
    committed_ = std::move(proposed_);
    is_replay_unstarted_ = result == RoundResult::kAgreed;
    if (recording_ && result == RoundResult::kUndecided) recording_->is_replay = true;
  } else {
    commit_to_requests(all);
    if (wanted_unit_ != 0) arrived_ = play_until(wanted_unit_).value();
    play_until({});
  }
  if (result != RoundResult::kUndecided) end_recording();
}

void TransferScheduler::commit_to_requests(std::span<const Notice> all) {
  if (backward_) {
    const std::int32_t first = std::ranges::min(all, {}, &Notice::buckets_sent).buckets_sent;
    const std::int32_t end = std::ranges::min(all, {}, &Notice::buckets_ready).buckets_ready;
    for (std::int32_t position = first; position < end; ++position) committed_.push_back({-position, nullptr});
    backward_->is_held_up =
        std::ranges::any_of(all, [&](const Notice& notice) { return notice.call != 0 && notice.buckets_ready == end; });
    backward_->failed_anywhere = std::ranges::any_of(all, &Notice::backward_failed);
  }
  // Every shard group gathers what any has asked for, so that all data ranks count the same transfers.
  std::set<std::int64_t> wanted;
  for (const Notice& notice : all) {
    if (notice.wanted_unit != 0) wanted.insert(notice.wanted_unit);
  }
  for (const std::int64_t id : wanted) {
    auto unit = units_.find(id);
    if (!unit) {
      const std::string advice = " has dropped. Keep it until a barrier.";
      agreement_.monitor()->fail(concat("it needs a model that rank ", data_->members()[data_->rank()], advice));
      throw UsageError("[fsdp] Another rank still uses a model that this rank" + advice);
    }
    committed_.push_back({id, std::move(unit)});
  }
}

void TransferScheduler::withdraw_proposal() {
  proposal_ = 0;
  proposed_.clear();
}

void TransferScheduler::propose(std::uint64_t occasion, std::uint64_t kind) {
  const OrderMemory::Order* order = replays_ ? memory_.predict(occasion) : nullptr;
  if (order == nullptr || order->empty()) return;
  std::uint64_t print = kind;
  for (const std::int64_t code : *order) {
    // The list keeps the shard, so it can be played even if the program drops the model.
    proposed_.push_back({code, code > 0 ? units_.find(code) : nullptr});
    if (code > 0 && !proposed_.back().unit) return proposed_.clear();
    print = mix(print, code);
  }
  proposal_ = print | 1;
}

void TransferScheduler::record(std::int64_t code) {
  if (recording_ && recording_->wanted.size() < kLongestOrder) recording_->wanted.push_back(code);
}

void TransferScheduler::end_recording() {
  auto recording = std::exchange(recording_, std::nullopt);
  if (!recording || !recording->is_typical) return;
  memory_.learn(recording->occasion, std::move(recording->wanted),
                recording->is_replay ? std::nullopt : std::optional(std::move(recording->played)));
}

std::optional<at::Tensor> TransferScheduler::play_until(std::optional<std::int64_t> code) {
  if (std::exchange(is_replay_unstarted_, false) && !committed_.empty())
    agreement_.monitor()->require_present(units_.group().members());
  while (!committed_.empty()) {
    const Transfer& next = committed_.front();
    at::Tensor whole;
    if (next.unit) {
      whole = units_.gather(*next.unit);
    } else {
      Backward& pass = open_backward();
      const auto position = static_cast<std::size_t>(-next.code);
      const bool ready = position < pass.ready && position <= pass.sent;
      pass.send(position, ready);
      if (ready && position == pass.sent) ++pass.sent;
    }
    if (recording_ && recording_->played.size() < kLongestOrder) recording_->played.push_back(next.code);
    // The transfer is removed only after it has run, so that one which failed to allocate is retried.
    const bool found = next.code == code;
    committed_.pop_front();
    if (found) return whole;
  }
  return std::nullopt;
}

}  // namespace heddle
