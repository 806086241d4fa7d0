#include "checkpoint/torch_file.h"

#include "compat/zip_archive.h"

namespace heddle::checkpoint {

void write_zip(const AppendBytes& append, const std::function<void(const AddRecord&)>& add_records) {
  // The writer's destructor would end the process after a failed write. So failures are hidden from it and thrown
  // later.
  std::exception_ptr failure;
  ZipWriter zip([&](const void* bytes, std::size_t count) {
    try {
      if (!failure) append({static_cast<const char*>(bytes), count});
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    return count;
  });
  const AddRecord add = [&](const std::string& name, std::string_view bytes) {
    zip.writeRecord(name, bytes.data(), bytes.size());
    if (failure) std::rethrow_exception(failure);
  };
  add_records(add);
  add("byteorder", "little");
  zip.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
}

void write_torch_file(const AppendBytes& append, std::string_view pickle, std::size_t tensors,
                      const TensorValues& values) {
  write_zip(append, [&](const AddRecord& add) {
    add("data.pkl", pickle);
    for (std::size_t index = 0; index < tensors; ++index) add(concat("data/", index), bytes_of(values(index)));
  });
}

}  // namespace heddle::checkpoint
