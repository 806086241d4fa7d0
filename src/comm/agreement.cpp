#include "comm/agreement.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <heddle/error.h>

#include <algorithm>

#include "base/hash.h"
#include "cluster/waits.h"
#include "comm/thread_gate.h"

namespace heddle {

Agreement::Agreement(const CommContext& context, const std::string& name, const std::vector<int>& members,
                     std::shared_ptr<WorkQueue> queue)
    : queue_(std::move(queue)),
      monitor_(members.size() > 1 ? std::make_shared<WaitMonitor>(context, name, members, queue_) : nullptr),
      control_(context, name + "/rounds", members, monitor_, WaitMonitor::Kind::kRound) {
  constexpr std::int64_t kNoticeBytes = sizeof(Notice);
  const c10::InferenceMode writable_anywhere(false);
  own_bytes_ = at::zeros({kNoticeBytes}, at::kByte);
  all_bytes_ = at::zeros({kNoticeBytes * size()}, at::kByte);
  notices_ = {static_cast<const Notice*>(all_bytes_.data_ptr()), members.size()};
}

void Agreement::catch_up() {
  queue_->drain();
  if (inner_) inner_->catch_up();
  for (RoundListener* listener : listeners_) listener->catch_up();
}

std::vector<Facts> Agreement::agree(const Call& call, const Facts& facts) {
  if (size() == 1) return {};
  agree_as(call, call, facts);
  std::vector<Facts> all(size());
  std::ranges::transform(notices_, all.begin(), &Notice::facts);
  return all;
}

void Agreement::agree_as(const Call& call, const Call& compared, const Facts& facts) {
  if (size() == 1) return;
  catch_up();
  // The inner round has one name for all wider calls. A mismatch of those is then found here, and told to every rank.
  if (agrees_in_inner_) inner_->agree_as(call, {"a wider group's call"}, {});

  Notice own{.call = fingerprint(compared.what), .facts = facts};
  if (compared.same_site) own.call = mix(own.call ^ fingerprint(compared.site.file), compared.site.line);
  own.call |= 1;
  if (const ThreadGate* gate = control_.context().gate.get()) {
    own.is_guest = gate->in_guest_forward();
    own.with_gradients = gate->in_forward_with_gradients();
  }
  monitor_->set_call(call);
  RoundResult result = RoundResult::kUndecided;
  while (result == RoundResult::kUndecided) result = take_round(own);
  if (result == RoundResult::kDisagreed) throw_disagreement(call);
  if (!control_.context().in_background) control_.context().board->forget_error();
}

void Agreement::meet() { take_round({}); }

RoundResult Agreement::take_round(Notice own) {
  for (RoundListener* listener : listeners_) listener->before_round(own);
  own.transfers = monitor_->transfers();
  *static_cast<Notice*>(own_bytes_.data_ptr()) = own;
  control_.all_gather(all_bytes_, own_bytes_);

  const auto [fewest, most] = std::ranges::minmax_element(notices_, {}, &Notice::transfers);
  if (fewest->transfers != most->transfers) monitor_->throw_out_of_step(control_.members()[fewest - notices_.begin()]);
  const RoundResult result = judge(own);
  for (RoundListener* listener : listeners_) listener->after_round(notices_, result);
  const bool all_called = std::ranges::all_of(notices_, &Notice::call);
  if (result == RoundResult::kUndecided && all_called && own.is_guest) ThreadGate::refuse_forward();
  return result;
}

RoundResult Agreement::judge(const Notice& own) const {
  if (!std::ranges::all_of(notices_, &Notice::call)) return RoundResult::kUndecided;
  const auto all_alike = [&](auto field) {
    return std::ranges::all_of(notices_, [&](const Notice& notice) { return notice.*field == own.*field; });
  };
  const bool same_call = all_alike(&Notice::call);
  // A second thread's forward has met another rank's training. It gives way, and the other ranks try again.
  if (!all_alike(&Notice::is_guest) && !(same_call && all_alike(&Notice::with_gradients)))
    return RoundResult::kUndecided;
  return same_call ? RoundResult::kAgreed : RoundResult::kDisagreed;
}

void Agreement::throw_disagreement(const Call& call) {
  std::string message =
      "[collective] The ranks made different calls:" +
      list_by_text(control_.members(), control_.all_gather(call.text())) +
      "\nEvery rank must make the same collective calls in the same order, with the same shapes and dtypes.";
  if (call.same_site) message += " To match calls on different lines, pass them one heddle::CallSite.";
  control_.context().board->note_error(message);
  throw CommunicationError(message);
}

}  // namespace heddle
