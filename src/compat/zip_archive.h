#pragma once

#include <caffe2/serialize/inline_container.h>

/// The zip container of `torch.save`. LibTorch exports this class, but it is not part of its documented API.
namespace heddle {

using ZipWriter = caffe2::serialize::PyTorchStreamWriter;

}  // namespace heddle
