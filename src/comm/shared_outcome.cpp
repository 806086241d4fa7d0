#include "comm/shared_outcome.h"

#include <heddle/error.h>

#include "base/exception_text.h"
#include "base/text.h"

namespace heddle {

std::exception_ptr share_outcome(Group& group, const Call& call, const std::function<void()>& work) {
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  std::vector<std::string> outcomes;
  const ThreadGate::Collective turn(group.gate());  // not for `work`, which may use other threads
  try {
    group.agree(call);
    outcomes = group.all_gather(error ? "threw: " + text_of(error) : "");
  } catch (const CommunicationError&) {
    if (error) std::rethrow_exception(error);
    throw;
  }
  for (std::size_t rank = 0; rank < outcomes.size() && !error; ++rank) {
    if (outcomes[rank].empty()) continue;
    error = std::make_exception_ptr(CommunicationError(concat("[", call.what, "] rank ", rank, " ", outcomes[rank])));
  }
  return error;
}

}  // namespace heddle
