#include "checkpoint/torch_file.h"

#include "checkpoint/format/state_dict.h"
#include "compat/zip_archive.h"

namespace heddle::checkpoint {
namespace {

/// The zip library is C, so nothing may be thrown through it: a short count is its failure.
class Adapter final : public ZipSource {
 public:
  explicit Adapter(const File& file) : file_(file), size_(file.size()) {}

  [[nodiscard]] std::size_t size() const override { return size_; }
  std::size_t read(std::uint64_t position, void* into, std::size_t bytes, const char* /*what*/) const override {
    try {
      file_.read(position, into, bytes);
      return bytes;
    } catch (const CheckpointError&) {
      return 0;
    }
  }

 private:
  const File& file_;
  std::size_t size_;
};

ByteRange locate(ZipReader& zip, const File& file, const std::string& name) {
  constexpr std::uint64_t kMethodOffset = 8;  // in a record's local header
  if (!zip.hasRecord(name)) malformed("it has no record \"", name, "\"");
  if (file.read(zip.getRecordHeaderOffset(name) + kMethodOffset, 2) != std::string(2, '\0')) {
    throw CheckpointError("it has been compressed since torch.save wrote it. In Python, load it and save it again");
  }
  const std::uint64_t start = zip.getRecordOffset(name);
  const std::uint64_t bytes = zip.getRecordSize(name);
  if (start > file.size() || bytes > file.size() - start) malformed("record \"", name, "\" reaches past its end");
  return {start, start + bytes};
}

}  // namespace

std::map<std::string, StoredTensors> read_torch_file(const File& file) try {
  ZipReader zip(std::make_shared<Adapter>(file));
  if (zip.hasRecord("constants.pkl")) {
    throw CheckpointError(
        "it is TorchScript, as C++'s torch::save writes. Read it with torch::load, inside fabric.with_full_parameters");
  }
  const auto text_of_record = [&](const std::string& name) {
    const auto [start, end] = locate(zip, file, name);
    if (end - start > kMostHeaderBytes)
      malformed(name, " has ", end - start, " bytes, and the limit is ", kMostHeaderBytes);
    return file.read(start, end - start);
  };
  if (zip.hasRecord("byteorder") && text_of_record("byteorder") != "little") throw CheckpointError("it is big-endian");
  return parse_state_dicts(text_of_record("data.pkl"),
                           [&](const std::string& key) { return locate(zip, file, "data/" + key); });
} catch (const c10::Error& error) {
  const std::string_view message = error.what_without_backtrace();
  malformed("it is not a whole zip archive (", message.substr(0, message.find(". ")), ")");
}

void write_torch_file(File& file, std::span<const TensorHeading> tensors,
                      const std::function<at::Tensor(std::size_t)>& values) {
  // The writer's destructor would end the process after a failed write. So failures are hidden from it and thrown
  // later.
  std::exception_ptr failure;
  ZipWriter zip([&](const void* bytes, std::size_t count) {
    try {
      if (!failure) file.append({static_cast<const char*>(bytes), count});
    } catch (const CheckpointError&) {
      failure = std::current_exception();
    }
    return count;
  });
  const auto write = [&](const std::string& name, std::string_view bytes) {
    zip.writeRecord(name, bytes.data(), bytes.size());
  };
  write("data.pkl", state_dict_pickle(tensors));
  write("byteorder", "little");
  for (std::size_t index = 0; index < tensors.size() && !failure; ++index)
    write(concat("data/", index), bytes_of(values(index)));
  zip.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace heddle::checkpoint
