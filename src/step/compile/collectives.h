#pragma once

#include <heddle/detail/leaves.h>

#include <functional>
#include <memory>
#include <string>

#include "comm/group.h"
#include "graph/recorder.h"

namespace heddle::compile {

/// Records a collective that replaces `leaves`. In a dry run it is made in a group of one.
void record_collective(graph::Recorder& recorder, std::string name, const std::shared_ptr<Group>& group,
                       detail::Leaves& leaves, const std::function<void(Group&, detail::Leaves&)>& collective);

at::Tensor record_all_gather(graph::Recorder& recorder, const std::shared_ptr<Group>& group, const at::Tensor& tensor,
                             CallSite site);

}  // namespace heddle::compile
