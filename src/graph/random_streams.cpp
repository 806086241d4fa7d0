#include "graph/random_streams.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "graph/recorder.h"
#include "graph/undo_log.h"

namespace heddle::graph {
namespace {

std::string_view bytes_of_state(const at::Tensor& state) {
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace

bool RandomStreams::follow(const at::Generator& generator) {
  if (std::ranges::find(streams_, generator, &Stream::generator) != streams_.end()) return false;
  streams_.push_back({generator, state_of(generator)});
  return true;
}

RandomStreams::Stream& RandomStreams::stream_of(const at::Generator& generator) {
  return *std::ranges::find(streams_, generator, &Stream::generator);
}

void RandomStreams::mark(Stream& stream) {
  const auto read = [generator = stream.generator](Invocation& call) { call.results = {state_of(generator)}; };
  stream.marks.push_back(recorder_.call({"get_random_state", read, read, /*is_pure=*/true})[0]);
}

void RandomStreams::record_jump(Stream& stream) {
  const at::Tensor wanted = state_of(stream.generator);
  if (bytes_of_state(wanted) == bytes_of_state(stream.expected)) return;
  // The function may come back to the state that it has left.
  set_state(stream.generator, stream.expected);
  mark(stream);
  const auto earlier = std::ranges::find(stream.marks, bytes_of_state(wanted), bytes_of_state);
  if (earlier != stream.marks.end()) {
    const auto set = [generator = stream.generator](Invocation& call) { set_state(generator, call.arguments[0]); };
    recorder_.call({"set_random_state", set, set}, {*earlier});
  } else {
    const auto set = [generator = stream.generator, wanted](Invocation&) { set_state(generator, wanted); };
    const std::string name = concat("set_random_state to number ", fingerprint(bytes_of_state(wanted)));
    recorder_.call({name, set, set});
  }
}

void RandomStreams::before_draw(const at::Generator& generator) {
  record_jump(stream_of(generator));
  mark(stream_of(generator));
}

void RandomStreams::after_draw(const at::Generator& generator) { stream_of(generator).expected = state_of(generator); }

std::vector<at::Generator> RandomStreams::finish() {
  std::vector<at::Generator> generators;
  for (Stream& stream : streams_) {
    record_jump(stream);
    generators.push_back(stream.generator);
  }
  streams_.clear();
  return generators;
}

}  // namespace heddle::graph
