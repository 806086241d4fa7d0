#pragma once

#include <heddle/detail/export_call.h>

#include <filesystem>

#include "step/runtime.h"

namespace heddle::exported {

/// See `Fabric::export_model`.
void export_model(detail::Runtime& job, const std::filesystem::path& path, const detail::ExportCall& call,
                  CallSite site);

}  // namespace heddle::exported
