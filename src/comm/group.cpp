#include "comm/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <heddle/error.h>

#include <algorithm>
#include <set>
#include <span>

#include "base/exception_text.h"
#include "base/hash.h"
#include "base/text.h"
#include "cluster/job_board.h"
#include "cluster/waits.h"
#include "comm/backend_choice.h"
#include "comm/device_backend.h"
#include "comm/route.h"
#include "comm/wait_monitor.h"
#include "device/timeline.h"
#include "os/platform.h"

namespace heddle {
namespace {

/// What each rank posts in a round of `agree`.
struct Notice {
  std::uint64_t fingerprint;
  std::int64_t request;  // or 0
  std::int64_t carried_flag;
};
constexpr std::int64_t kNoticeBytes = sizeof(Notice);

}  // namespace

std::string Call::text() const { return site.line == 0 ? what : concat(what, " at ", site.file, ":", site.line); }

struct Group::Connection : Backends {
  // Kept, because `agree` runs before every collective.
  at::Tensor own_notice;
  at::Tensor all_notices;
  WaitPolicy policy;
  c10::intrusive_ptr<c10d::Backend> on_device = {};  // made on first use, which takes NCCL a while
};

Group::Group() = default;

Group::~Group() {
  if (!connection_ || !connection_->on_device) return;
  try {
    // The other ranks need this one's last kernels, unless the job is failing anyway.
    if (!broken_ && std::uncaught_exceptions() == 0 && !rendezvous_.board->failure())
      Event(rendezvous_.device).synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the driver may have gone already, at exit
  }
}

Group::Group(const Rendezvous& rendezvous, const std::string& name, std::vector<int> members, int global_rank,
             std::shared_ptr<WorkQueue> queue)
    : rendezvous_(rendezvous),
      name_(name),
      members_(std::move(members)),
      rank_(static_cast<int>(std::ranges::find(members_, global_rank) - members_.begin())),
      queue_(std::move(queue)) {
  if (size() == 1) return;
  monitor_ = std::make_unique<WaitMonitor>(rendezvous, name, members_);
  const bool core_each = std::ssize(rendezvous.board->local_ranks()) <= platform::usable_cpus();
  const WaitPolicy policy{.may_spin = [this, core_each] { return core_each && !queue_->in_background(); },
                          .check =
                              [this](std::optional<int> late, std::chrono::milliseconds waited) {
                                monitor_->check(current_, queue_->in_background(), late, waited);
                              }};
  const c10::InferenceMode writable_anywhere(false);
  const auto connect = [&] {
    connection_ = std::make_unique<Connection>(Connection{connect_backends(rendezvous, name, members_, rank_, policy),
                                                          at::empty({kNoticeBytes}, at::kByte),
                                                          at::empty({kNoticeBytes * size()}, at::kByte), policy});
  };
  transfer(connect, /*is_agreement=*/true);
}

std::shared_ptr<Group> Group::duplicate() {
  Rendezvous on_the_side = rendezvous_;
  on_the_side.on_the_side = true;
  return std::make_shared<Group>(on_the_side, concat(name_, "/copy", duplicates_++), members_, members_[rank_]);
}

template <class Start>
void Group::transfer(const Start& start, bool is_agreement) {
  if (!broken_) {
    const TimedPhase timed(rendezvous_.on_the_side || queue_->is_own_thread() ? Phase::kOverlapped
                                                                              : Phase::kCommunication);
    const WaitMonitor::Operation operation(*monitor_, is_agreement);
    try {
      start();
      return;
    } catch (const NetworkError& error) {
      broken_ = monitor_->explain(error);
    } catch (...) {
      broken_ = text_of(std::current_exception());
    }
  }
  const std::string text = concat("[collective] rank ", members_[rank_], " cannot finish ", current_.text(), ": ",
                                  *broken_, broken_->ends_with('.') || broken_->find('\n') != broken_->npos ? "" : ".");
  note_error(text);
  throw CommunicationError(text);
}

void Group::note_error(const std::string& text) const {
  if (rendezvous_.board != nullptr) rendezvous_.board->note_error(text);
}

bool Group::meet(const Call& call, const Call& compared, std::int64_t request) {
  current_ = call;
  std::uint64_t print = fingerprint(compared.what);
  if (compared.same_site) print = mix(print ^ fingerprint(compared.site.file), compared.site.line);
  *static_cast<Notice*>(connection_->own_notice.data_ptr()) = {print, request, carried_ && *carried_ ? 1 : 0};
  transfer([&] { connection_->exact->_allgather_base(connection_->all_notices, connection_->own_notice)->wait(); },
           /*is_agreement=*/true);

  std::set<std::int64_t> requests;
  bool same_call = true;
  bool flag_is_set = false;
  for (const Notice& notice : std::span(static_cast<const Notice*>(connection_->all_notices.data_ptr()), size())) {
    same_call = same_call && notice.fingerprint == print;
    flag_is_set = flag_is_set || notice.carried_flag != 0;
    if (notice.request != 0) requests.insert(notice.request);
  }
  if (requests.empty()) {
    if (!same_call) throw_disagreement(call);
    // Not in a round of requests, which the ranks meet at different points of their loops.
    carried_is_set_ = flag_is_set;
    carried_is_news_ = true;
    if (!rendezvous_.on_the_side) rendezvous_.board->forget_error();
  }
  for (const std::int64_t each : requests) {
    try {
      server_(each, each == request);
    } catch (...) {
      if (!broken_) broken_ = text_of(std::current_exception());  // the others are waiting for its transfers
      throw;
    }
  }
  return !requests.empty();
}

void Group::agree(const Call& call) { agree_as(call, call); }

void Group::agree_as(const Call& call, const Call& compared) {
  if (size() == 1) return;
  queue_->drain();
  // Under one name for all calls, so that a disagreement shows here, to every rank.
  if (inner_) inner_->agree_as(call, {"a wider group's call"});
  while (meet(call, compared, 0)) {
  }
}

bool Group::carried_flag_is_set(const Call& call) {
  if (size() == 1) return *carried_;
  queue_->drain();
  if (!carried_is_news_) agree(call);
  carried_is_news_ = false;
  return carried_is_set_;
}

void Group::request(std::int64_t request, const Call& call) {
  queue_->drain();
  if (size() == 1) return server_(request, true);
  meet(call, call, request);
}

void Group::throw_disagreement(const Call& call) {
  std::string message =
      "[collective] The ranks made different calls:" + list_by_text(members_, all_gather(call.text())) +
      "\nEvery rank must make the same collective calls in the same order, with the same shapes and dtypes.";
  if (call.same_site) message += " To match calls on different lines, pass them one heddle::CallSite.";
  note_error(message);
  throw CommunicationError(message);
}

Route Group::route_for(c10::Device device, bool gradients) {
  if (!rendezvous_.uses_device_backend || device.type() != rendezvous_.device.type()) {
    return {gradients ? *connection_->for_gradients : *connection_->exact, at::kCPU};
  }
  if (!connection_->on_device) {
    connection_->on_device =
        device_backend_of(device.type())(rendezvous_, name_ + "/device", members_, rank_, connection_->policy);
  }
  const bool rounds =
      gradients && rendezvous_.board->host_of(members_.front()) != rendezvous_.board->host_of(members_.back());
  return {*connection_->on_device, rendezvous_.device, rounds ? rendezvous_.gradient_dtype : std::nullopt};
}

void Group::all_reduce(const at::Tensor& tensor, Reduce op) {
  if (size() > 1 && tensor.numel() > 0) transfer([&] { route_for(tensor.device()).all_reduce(tensor, op); });
}

void Group::average_gradients(const at::Tensor& gradients) {
  if (size() == 1 || gradients.numel() == 0) return;
  transfer([&] { route_for(gradients.device(), /*gradients=*/true).all_reduce(gradients, Reduce::kMean); });
}

void Group::reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) {
  if (size() == 1 || own.numel() == 0) {
    own.copy_(all.view_as(own));
    return;
  }
  transfer([&] { route_for(all.device()).reduce_scatter(own, all, op); });
}

void Group::average_gradients(const at::Tensor& own, const at::Tensor& all) {
  if (size() == 1 || own.numel() == 0) return reduce_scatter(own, all, Reduce::kMean);
  transfer([&] { route_for(all.device(), /*gradients=*/true).reduce_scatter(own, all, Reduce::kMean); });
}

void Group::all_gather(const at::Tensor& all, const at::Tensor& own) {
  if (size() == 1 || own.numel() == 0) {
    if (own.numel() > 0 && !all.is_alias_of(own)) all.copy_(own.view_as(all));
    return;
  }
  transfer([&] { route_for(all.device()).all_gather(all, own); });
}

void Group::broadcast(const at::Tensor& tensor, int source) {
  if (size() > 1 && tensor.numel() > 0) transfer([&] { route_for(tensor.device()).broadcast(tensor, source); });
}

std::vector<std::string> Group::all_gather(const std::string& text) {
  auto length = static_cast<std::int64_t>(text.size());
  std::vector<std::int64_t> lengths(size());
  all_gather(at::from_blob(lengths.data(), {size()}, at::kLong), at::from_blob(&length, {1}, at::kLong));
  const std::int64_t longest = std::ranges::max(lengths);
  std::string own = text;
  own.resize(longest);
  std::string all(longest * size(), '\0');
  all_gather(at::from_blob(all.data(), {longest * size()}, at::kByte), at::from_blob(own.data(), {longest}, at::kByte));
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int rank = 0; rank < size(); ++rank) texts.push_back(all.substr(rank * longest, lengths[rank]));
  return texts;
}

}  // namespace heddle
