#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "comm/group.h"

namespace heddle {

/// Tells every rank at the same call that some rank was asked to stop. It uses the rounds that a step takes anyway.
class StopPoll final : RoundListener {
 public:
  StopPoll(std::shared_ptr<Group> world, std::function<bool()> was_asked)
      : world_(std::move(world)), was_asked_(std::move(was_asked)) {
    world_->agreement().add_listener(*this);
  }
  ~StopPoll() { world_->agreement().remove_listener(*this); }
  StopPoll(const StopPoll&) = delete;
  StopPoll& operator=(const StopPoll&) = delete;

  /// Collective. It takes a round only if there has been none since its last answer.
  bool should_stop(const Call& call) {
    if (world_->size() == 1) return was_asked_();
    world_->agreement().catch_up();
    if (!is_fresh_) world_->agree(call);
    is_fresh_ = false;
    return stops_;
  }

 private:
  void before_round(Notice& own) override { own.wants_to_stop = was_asked_(); }

  void after_round(std::span<const Notice> all, RoundResult result) override {
    // In any other round the ranks are at different points of their loops, and would stop at different steps.
    if (result != RoundResult::kAgreed) return;
    stops_ = std::ranges::any_of(all, &Notice::wants_to_stop);
    is_fresh_ = true;
  }

  std::shared_ptr<Group> world_;
  std::function<bool()> was_asked_;
  bool stops_ = false;
  bool is_fresh_ = false;
};

}  // namespace heddle
