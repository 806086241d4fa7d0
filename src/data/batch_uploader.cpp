#include "data/batch_uploader.h"

#include <c10/core/StreamGuard.h>
#include <heddle/data_loader.h>

#include "device/copy.h"

namespace heddle::detail {
namespace {

struct PendingUpload {
  AnyBatch batch;
  std::vector<at::Tensor> copies = {};
  Event arrival = {};
};

}  // namespace

AnyBatch BatchUploader::start(AnyBatch batch) const {
  if (!stream_ || !batch) return batch;
  const c10::StreamGuard on_the_side(*stream_);
  auto started = std::make_shared<PendingUpload>(PendingUpload{std::move(batch)});
  map_tensors_(started->batch, [&](const at::Tensor& tensor) {
    return can_upload(tensor, device_) ? started->copies.emplace_back(upload(tensor, device_)) : tensor;
  });
  started->arrival = Event(device_);
  return started;
}

AnyBatch BatchUploader::finish(AnyBatch started) const {
  if (!started) return nullptr;
  AnyBatch batch = std::move(started);
  if (stream_) {
    const auto on_its_way = std::static_pointer_cast<PendingUpload>(batch);
    on_its_way->arrival.await();
    for (const at::Tensor& copy : on_its_way->copies) keep_for_current_stream(copy);
    batch = on_its_way->batch;
  }
  map_tensors_(batch, [&](const at::Tensor& tensor) { return move_to(tensor, device_); });
  return batch;
}

at::Tensor move_to(const at::Tensor& tensor, c10::Device device) { return upload(tensor, device); }

}  // namespace heddle::detail
