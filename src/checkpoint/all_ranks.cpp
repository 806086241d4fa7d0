#include "checkpoint/all_ranks.h"

#include <ATen/ops/from_blob.h>
#include <heddle/error.h>

#include <filesystem>

#include "base/exception_text.h"
#include "base/text.h"
#include "comm/shared_outcome.h"

namespace heddle::checkpoint {

void run_on_all_ranks(Group& group, const Call& call, const std::function<void()>& work) {
  bool failed_here = true;
  const auto failure = share_outcome(group, call, [&] {
    work();
    failed_here = false;
  });
  if (!failure) return;
  if (!failed_here) throw CheckpointError(text_of(failure));
  try {
    std::rethrow_exception(failure);
  } catch (const std::filesystem::filesystem_error& error) {
    throw CheckpointError(
        concat("[", call.what, "] Cannot use ", error.path1().string(), ": ", error.code().message(), "."));
  } catch (const UsageError&) {
    throw;
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception&) {
    throw CheckpointError(concat("[", call.what, "] ", text_of(failure)));
  }
}

std::string ask_rank_zero(Group& group, const Call& call, const std::function<std::string()>& work) {
  std::string text;
  run_on_all_ranks(group, call, [&] {
    if (group.rank() == 0) text = work();
  });
  auto length = std::ssize(text);
  group.broadcast(at::from_blob(&length, {1}, at::kLong), 0);
  text.resize(length);
  group.broadcast(at::from_blob(text.data(), {length}, at::kByte), 0);
  return text;
}

}  // namespace heddle::checkpoint
