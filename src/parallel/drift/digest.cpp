#include "parallel/drift/digest.h"

#include "base/hash.h"
#include "checkpoint/format/checksum.h"

namespace heddle {

Sampling Sampling::at(std::int64_t count) {
  constexpr std::int64_t kSampledElements = 4096;
  return count <= 2 ? Sampling() : Sampling{kSampledElements, mix(0, count)};
}

std::uint64_t digest_of(const at::Tensor& tensor, Sampling sampling) {
  at::Tensor values = tensor.detach();
  if (values.is_sparse()) {
    values = values.coalesce();
    return mix(digest_of(values.indices(), sampling), digest_of(values.values(), sampling));
  }
  if (values.is_mkldnn()) values = values.to_dense();
  if (values.layout() != at::kStrided) values = values.values();  // of a compressed layout
  if (!values.is_non_overlapping_and_dense()) values = values.contiguous();
  const std::int64_t count = values.numel();
  if (count <= sampling.elements) {
    values = values.as_strided({count}, {1});
  } else {
    constexpr std::int64_t kRuns = 16;
    const std::int64_t length = sampling.elements / kRuns;
    const auto shift = static_cast<std::int64_t>(sampling.salt % ((count / kRuns) - length + 1));
    values = values.as_strided({kRuns, length}, {count / kRuns, 1}, values.storage_offset() + shift).contiguous();
  }
  values = values.cpu().resolve_conj().resolve_neg();
  return checkpoint::checksum_of({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace heddle
