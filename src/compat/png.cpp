#include "compat/png.h"

#include <cstddef>
#include <memory>
#include <new>

extern "C" {
void* tdefl_write_image_to_png_file_in_memory(const void* pixels, int width, int height, int channels,
                                              std::size_t* size);
void mz_free(void* memory);
}

namespace heddle {

std::string encode_png(const at::Tensor& pixels) {
  std::size_t size = 0;
  const std::unique_ptr<void, decltype(&mz_free)> file(
      tdefl_write_image_to_png_file_in_memory(pixels.const_data_ptr(), static_cast<int>(pixels.size(1)),
                                              static_cast<int>(pixels.size(0)), static_cast<int>(pixels.size(2)),
                                              &size),
      &mz_free);
  if (!file) throw std::bad_alloc();
  return {static_cast<const char*>(file.get()), size};
}

}  // namespace heddle
