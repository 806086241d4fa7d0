#include "step/compile/collectives.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "comm/value_collectives.h"

namespace heddle::compile {

void record_collective(graph::Recorder& recorder, std::string name, const std::shared_ptr<Group>& group,
                       detail::Leaves& leaves, const std::function<void(Group&, detail::Leaves&)>& collective) {
  std::vector<at::Tensor> tensors;
  for (const detail::Leaf& leaf : leaves.values) {
    if (!std::holds_alternative<at::Tensor>(leaf))
      recorder.refuse("makes a collective call on a number or a string, as RunningMean::value does");
    tensors.push_back(std::get<at::Tensor>(leaf));
  }
  const auto in_group = [collective, keys = leaves.keys](Group& members, graph::Invocation& call) {
    const ThreadGate::Collective turn(members.gate());
    detail::Leaves own{{call.arguments.begin(), call.arguments.end()}, keys};
    collective(members, own);
    for (const detail::Leaf& leaf : own.values) call.results.push_back(std::get<at::Tensor>(leaf));
  };
  const auto alone = [in_group](graph::Invocation& call) {
    Group one;
    in_group(one, call);
  };
  const auto run = [in_group, group](graph::Invocation& call) { in_group(*group, call); };
  std::ranges::copy(recorder.call({std::move(name), run, alone}, std::move(tensors)), leaves.values.begin());
}

at::Tensor record_all_gather(graph::Recorder& recorder, const std::shared_ptr<Group>& group, const at::Tensor& tensor,
                             CallSite site) {
  const auto run = [group, site](graph::Invocation& call) {
    const ThreadGate::Collective turn(group->gate());
    call.results = {all_gather(*group, call.arguments[0], site)};
  };
  const auto stand_in = [ranks = group->size()](graph::Invocation& call) {
    call.results = {at::stack(std::vector(ranks, call.arguments[0].detach()))};
  };
  return recorder.call({"fabric.all_gather", run, stand_in}, {tensor})[0];
}

}  // namespace heddle::compile
