#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/shm_channel.h"

namespace heddle {

/// A c10d backend for contiguous CPU tensors on one host. Each call has finished when it returns.
c10::intrusive_ptr<c10d::Backend> make_shm_backend(std::shared_ptr<SharedMemory> memory, int rank, int size,
                                                   WaitPolicy policy);

}  // namespace heddle
