#include "state/snapshot.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/all_ranks.h"
#include "checkpoint/format/checksum.h"
#include "checkpoint/format/pack.h"
#include "checkpoint/whole_tensors.h"

namespace heddle::checkpoint {
namespace {

using Digests = std::map<std::string, std::uint64_t>;

constexpr std::uint64_t kShared = 0;  // the digest of a value on which the ranks agree anyway

// This many small things are listed in the manifest before any is packed, so that an ordinary state stays in format 1,
// and that no pack is made for a handful.
constexpr std::size_t kListedInAll = 4096;
constexpr std::size_t kListedInEntry = 16;

[[noreturn]] void throw_named_twice(const std::string& key) {
  throw UsageError(concat("[save] Two things in the state are both named \"", key, "\"."));
}

Digests digests_of_rank_zero(Group& world, const Call& call, const Digests& own) {
  return decode_json<Digests>(ask_rank_zero(world, call, [&] { return encode_json(own); })).value();
}

/// Hands each tensor to the rank with the least to write so far. Every rank comes to the same result.
class WriterAssignment {
 public:
  explicit WriterAssignment(const Mesh& mesh) : mesh_(mesh), bytes_(mesh.world->size()) {}

  bool is_mine(const std::string& key, const LocalShard& shard) {
    // A rank lists only the sharded optimizer state that it holds a part of. The byte counts would then differ between
    // ranks, so such state is assigned by a hash of its key.
    const bool known_to_all = shard.kind == LocalShard::Kind::kParameter || !shard.sharded;
    const auto writer = static_cast<int>(known_to_all ? std::ranges::min_element(bytes_) - bytes_.begin()
                                                      : mix(fingerprint(key), 0) % bytes_.size());
    if (known_to_all) bytes_[writer] += elements_of(shard.shape) * c10::elementSize(shard.dtype);
    const int data_rank = writer / mesh_.tensor->size();
    // The ranks that hold the tensor's other shards, or its other tensor-parallel parts, write those.
    return (shard.divided || writer % mesh_.tensor->size() == mesh_.tensor->rank()) &&
           (shard.sharded ? data_rank / mesh_.shard->size() == mesh_.replica->rank() : data_rank == mesh_.data->rank());
  }

 private:
  const Mesh& mesh_;
  std::vector<std::uint64_t> bytes_;
};

}  // namespace

void Snapshot::claim(const std::string& key) {
  if (!keys_.insert(key).second) throw_named_twice(key);
}

std::optional<std::string_view> Snapshot::key_in_pack(const std::string& key) {
  const std::string_view entry = std::string_view(key).substr(0, key.find('/'));
  if (entry != entry_) {
    close_pack();
    entry_ = entry;
    packable_in_entry_ = 0;
  }
  ++packable_in_all_;
  if (++packable_in_entry_ <= kListedInEntry || packable_in_all_ <= kListedInAll || entry.empty()) return std::nullopt;
  return std::string_view(key).substr(entry.size() + 1);
}

bool Snapshot::pack(const std::string& key, const Scalar& value) {
  const auto name = key_in_pack(key);
  return name && add_to_pack(pack_, *name, value);
}

bool Snapshot::pack(const std::string& key, const LocalShard& shard) {
  // A model's tensors, which all have their values checked, stay where `load_weights` and Python find them.
  if (shard.kind != LocalShard::Kind::kOwn || shard.value_check != ValueCheck::kAnything) return false;
  const Dtype* dtype = dtype_of(shard.dtype);
  if (elements_of(shard.shape) * dtype->bytes > kMostPackedBytes) return false;
  const auto name = key_in_pack(key);
  if (!name) return false;
  if (shard.parts.empty()) return add_to_pack(pack_, *name, PackedTensor{dtype, shard.shape, false, {}});
  const at::Tensor& values = shard.parts.front().values;
  return add_to_pack(pack_, *name, PackedTensor{dtype, shard.shape, !values.is_cpu(), bytes_of(packed(values))});
}

void Snapshot::close_pack() {
  if (pack_.empty()) return;
  const auto bytes = std::make_shared<std::string>(std::exchange(pack_, {}));
  const PackIndex index(*bytes);  // throws now what a load would
  const std::string prefix = entry_ + '/';
  for (auto key = keys_.lower_bound(prefix); key != keys_.end() && key->starts_with(prefix); ++key) {
    if (index.find(key->substr(prefix.size()))) throw_named_twice(*key);
  }
  const at::Tensor tensor = at::from_blob(bytes->data(), {std::ssize(*bytes)}, [bytes](void* /*data*/) {}, at::kByte);
  tensors_.emplace_back(concat(kPackPrefix, entry_), whole_shard(tensor));
}

bool Snapshot::scalar(const std::string& key, Scalar& value, bool shared) {
  if (!shared && pack(key, value)) {
    ++packed_count_;
    return true;
  }
  claim(key);
  if (shared) shared_keys_.insert(key);
  plain_.values[key] = value;
  return true;
}

bool Snapshot::tensor(const std::string& key, const LocalShard& shard) {
  if (dtype_of(shard.dtype) == nullptr) note_misfit(key, concat("a file cannot hold the dtype ", shard.dtype));
  if (pack(key, shard)) {
    ++packed_count_;
    return true;
  }
  claim(key);
  tensors_.emplace_back(key, shard);
  return true;
}

void Snapshot::alias(const std::string& key, const std::string& first_key) {
  claim(key);
  plain_.aliases[key] = first_key;
}

void Snapshot::note_misfit(const std::string& key, const std::string& difference) {
  throw CheckpointError(concat("\"", key, "\" cannot be saved: ", difference, "."));
}

Digests Snapshot::digests() const {
  Digests digests;
  for (const auto& [key, value] : plain_.values) {
    const auto text = [](const auto& plain) { return concat(std::hexfloat, plain); };
    digests[key] = shared_keys_.contains(key) ? kShared : mix(checksum_of(std::visit(text, value)), value.index());
  }
  for (const auto& [key, first_key] : plain_.aliases) digests[key] = ~checksum_of(first_key);
  for (const auto& [key, shard] : tensors_) {
    if (shard.kind != LocalShard::Kind::kOwn) continue;
    std::uint64_t& digest = digests[key] = checksum_of(concat(shard.dtype, text_of(shard.shape)));
    for (const Part& part : shard.parts) digest = mix(digest, checksum_of(bytes_of(packed(part.values))));
  }
  return digests;
}

Share Snapshot::share_out(const Mesh& mesh, const Call& call) const {
  for (const auto& [key, shard] : tensors_) require_cut_for(mesh, shard, call);
  const int rank = mesh.world->rank();
  Digests own;
  if (mesh.world->size() > 1) run_on_all_ranks(*mesh.world, call, [&] { own = digests(); });
  const Digests first = digests_of_rank_zero(*mesh.world, call, own);
  const auto differs = [&](const std::string& key) {
    return rank > 0 && (!first.contains(key) || first.at(key) != own.at(key));
  };

  Share share{rank, {.world_size = mesh.world->size(), .tensor_parallel = mesh.tensor->size(), .models = models_}, {}};
  Manifest& manifest = share.manifest;
  for (const auto& [key, value] : plain_.values) {
    if (rank > 0 && !differs(key)) continue;
    (rank == 0 || shared_keys_.contains(key) ? manifest.common : manifest.by_rank[rank]).values[key] = value;
  }
  for (const auto& [key, first_key] : plain_.aliases) {
    if (rank == 0 || differs(key)) (rank == 0 ? manifest.common : manifest.by_rank[rank]).aliases[key] = first_key;
  }
  for (const auto& entry : first) {
    if (entry.second != kShared && !own.contains(entry.first)) manifest.by_rank[rank].absent.insert(entry.first);
  }

  WriterAssignment writers(mesh);
  for (const auto& [key, shard] : tensors_) {
    const bool is_own = shard.kind == LocalShard::Kind::kOwn;
    if (is_own ? rank > 0 && !differs(key) : !writers.is_mine(key, shard)) continue;
    const bool on_accelerator = is_own && !shard.parts.empty() && !shard.parts[0].values.is_cpu();
    share.tensors.push_back({key, shard, is_own && rank > 0, on_accelerator});
  }
  return share;
}

}  // namespace heddle::checkpoint
