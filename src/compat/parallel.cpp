#include "compat/parallel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace heddle {

std::int64_t threads_for(std::int64_t work, std::int64_t least) {
  const std::int64_t most = work / std::max<std::int64_t>(least, 1);
  return most < 2 ? 1 : std::min<std::int64_t>(most, at::get_num_threads());
}

void in_parallel(std::int64_t count, std::int64_t grain, c10::function_ref<void(std::int64_t, std::int64_t)> work) {
  const std::int64_t parts = threads_for(count, grain);
  if (parts == 1) return work(0, count);
  // A loop over a tensor of one byte for each part, whose addresses say which parts a thread has got.
  const at::TensorBase bytes = at::detail::empty_cpu({parts}, at::kByte);
  const auto* start = static_cast<const char*>(bytes.const_data_ptr());
  const auto loop = [&](char** data, const std::int64_t* /*strides*/, std::int64_t length, std::int64_t /*lines*/) {
    const std::int64_t part = data[0] - start;
    work(count * part / parts, count * (part + length) / parts);
  };
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(loop, /*grain_size=*/1);
}

void in_pieces(std::int64_t count, std::int64_t threads, std::int64_t piece,
               c10::function_ref<void(std::int64_t, std::int64_t)> work) {
  if (threads == 1 || count <= threads * piece) return in_parallel(count, count / threads, work);
  struct alignas(64) Part {
    std::atomic<std::int64_t> done = 0;
  };
  std::vector<Part> parts(threads);
  in_parallel(threads, 1, [&](std::int64_t own, std::int64_t /*end*/) {
    for (std::int64_t turn = 0; turn < threads; ++turn) {
      const std::int64_t part = (own + turn) % threads;
      const std::int64_t start = count * part / threads;
      const std::int64_t end = count * (part + 1) / threads;
      const auto take = [&] { return start + parts[part].done.fetch_add(piece, std::memory_order_relaxed); };
      for (std::int64_t first = take(); first < end; first = take()) work(first, std::min(first + piece, end));
    }
  });
}

}  // namespace heddle
