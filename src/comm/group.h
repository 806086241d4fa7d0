#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "comm/agreement.h"
#include "comm/thread_gate.h"
#include "comm/transport.h"

namespace heddle {
namespace detail {  // because public headers hold pointers to it

/// A transport, with the agreement that must come before its transfers. Several groups may share one agreement, whose
/// ranks then all make the same transfers, each in its own group.
class Group : public Transport {
 public:
  /// For one rank.
  Group() = default;
  /// Collective.
  Group(const CommContext& context, const std::string& name, std::vector<int> members,
        std::shared_ptr<Agreement> agreement)
      : Transport(context, name, std::move(members), agreement->monitor(), WaitMonitor::Kind::kTransfer),
        agreement_(std::move(agreement)) {}

  [[nodiscard]] Agreement& agreement() const { return *agreement_; }
  [[nodiscard]] ThreadGate* gate() const { return context().gate.get(); }

  void agree(const Call& call) const {
    if (size() > 1) agreement_->agree(call);
  }

 private:
  std::shared_ptr<Agreement> agreement_ = std::make_shared<Agreement>();
};

}  // namespace detail

using detail::Group;

}  // namespace heddle
