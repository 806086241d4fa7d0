#pragma once

#include <heddle/logger.h>

#include <cstdint>
#include <string>

/// Turns what the program logs into `Media`. The checks throw a `UsageError`, and read no values.
namespace heddle {

void require_image(const std::string& name, const at::Tensor& image);
void require_histogram_values(const std::string& name, const at::Tensor& values);
void require_short_text(const std::string& name, const std::string& text);

struct ConvertedMedia {
  Media media;
  /// What the conversion could not keep, if anything. It completes a sentence that starts with the name.
  std::string loss = {};
};

ConvertedMedia image_of(const at::Tensor& image);
ConvertedMedia histogram_of(const at::Tensor& values);

/// "image", "histogram" or "text".
const char* kind_of(const Media& media);
std::size_t size_in_bytes(const Media& media);

}  // namespace heddle
