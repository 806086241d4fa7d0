#include "checkpoint/torch_file.h"

#include "checkpoint/format/state_dict_pickle.h"
#include "compat/zip_archive.h"

namespace heddle::checkpoint {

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
