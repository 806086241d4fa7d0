#pragma once

#include <c10/util/ScopeExit.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/serialize.h>

#include "checkpoint/folders.h"
#include "fixtures.h"
#include "support/expect.h"

/// The archives of make_exported_files.py, and what Python computed with their models.
namespace heddle::testing {

using heddle::nn::ExportedModule;

inline fs::path archive_named(const std::string& name) { return fs::path(kFixtures) / "exported" / (name + ".pt2"); }

inline torch::Tensor known(const std::string& name) {
  const std::string bytes = bytes_in(fs::path(kFixtures) / "exported/known.pt");
  return torch::pickle_load({bytes.begin(), bytes.end()}).toGenericDict().at(name).toTensor();
}

/// Copies an archive, with `to` in place of each `from` in its records.
inline fs::path edited(const fs::path& archive, const fs::path& copy, const std::string& from, const std::string& to) {
  caffe2::serialize::PyTorchStreamReader reader(archive.string());
  caffe2::serialize::PyTorchStreamWriter writer(copy.string());
  int edits = 0;
  for (const std::string& name : reader.getAllRecords()) {
    const auto [data, size] = reader.getRecord(name);
    std::string bytes(static_cast<const char*>(data.get()), size);
    for (std::size_t at = bytes.find(from); at != std::string::npos; at = bytes.find(from, at + to.size()), ++edits)
      bytes.replace(at, from.size(), to);
    if (!name.starts_with(".data/")) writer.writeRecord(name, bytes.data(), bytes.size());
  }
  EXPECT_GT(edits, 0) << from;
  return copy;
}

inline std::string stderr_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  const auto end = c10::make_scope_exit([] {
    if (std::uncaught_exceptions() > 0) ::testing::internal::GetCapturedStderr();
  });
  action();
  return ::testing::internal::GetCapturedStderr();
}

}  // namespace heddle::testing
