#pragma once

#include <heddle/detail/batch_source.h>

#include <vector>

#include "device/stream.h"

namespace heddle::detail {

/// Copies batches to the device on a stream of their own, so that the copy overlaps the step before.
class BatchUploader {
 public:
  BatchUploader(c10::Device device, BatchSource::MapTensors map_tensors)
      : device_(device), stream_(side_stream(device)), map_tensors_(map_tensors) {}

  /// Starts the copy, from any thread. Pass the result to `finish` before using it.
  [[nodiscard]] AnyBatch start(AnyBatch batch) const;
  /// Gives the batch to the calling thread's stream.
  [[nodiscard]] AnyBatch finish(AnyBatch started) const;

 private:
  c10::Device device_;
  std::optional<c10::Stream> stream_;
  BatchSource::MapTensors map_tensors_;
};

}  // namespace heddle::detail
