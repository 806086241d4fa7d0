#pragma once

#include <caffe2/serialize/inline_container.h>

/// The zip container of `torch.save`. LibTorch exports these classes, but they are not part of its documented API.
namespace heddle {

using ZipReader = caffe2::serialize::PyTorchStreamReader;
using ZipWriter = caffe2::serialize::PyTorchStreamWriter;
/// Where a `ZipReader` gets its bytes.
using ZipSource = caffe2::serialize::ReadAdapterInterface;

}  // namespace heddle
