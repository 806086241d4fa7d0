#include "checkpoint/format/manifest.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <optional>
#include <utility>

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/contents_json.h"
#include "checkpoint/format/pack.h"

namespace heddle::checkpoint {
namespace {

constexpr std::string_view kFormatName = "heddle-checkpoint";
constexpr std::string_view kBeforeChecksum = R"({"checksum":")";
constexpr std::size_t kChecksumEnd = kBeforeChecksum.size() + 16;

int int_of(const Json& json) {
  if (count_of(json) > std::numeric_limits<int>::max()) malformed("the number ", count_of(json), " is too large");
  return json.get<int>();
}

/// The value of one of the fields that every version has at its start.
std::optional<std::int64_t> number_in_head(std::string_view text, std::string_view field) {
  const std::string_view head = text.substr(0, kManifestHeadBytes);
  const std::string label = concat('"', field, "\":");
  const std::size_t at = head.find(label);
  if (at == std::string_view::npos) return std::nullopt;
  std::int64_t number = 0;
  const auto read = std::from_chars(head.data() + at + label.size(), head.data() + head.size(), number);
  // Its successor must be one that `count_of` takes.
  return read.ec == std::errc() && number >= 0 && number < std::int64_t{1} << 62 ? std::optional(number) : std::nullopt;
}

/// Moves the contents into `manifest` as they are parsed, and returns the rest. There may be millions of entries, which
/// as JSON values would take several times the memory.
Json parse_contents_into(Manifest& manifest, std::string_view text) {
  Contents own;
  return parse_object(text, kMostManifestBytes, [&](std::span<const std::string> path, const Json& value) {
    if (path[0] == "common") return path.size() == 3 && add_entry(manifest.common, path[1], path[2], value);
    if (path[0] != "ranks") return false;
    if (path.size() != 2) return path.size() == 4 && add_entry(own, path[2], path[3], value);
    manifest.by_rank[int_of(value.at("rank"))] = std::exchange(own, {});
    return true;
  });
}

void read_fields_into(Manifest& manifest, const Json& root) {
  manifest.saved_at = count_of(root.at("saved_at"));
  if (root.contains("sequence")) manifest.sequence = count_of(root.at("sequence"));
  manifest.world_size = int_of(root.at("world_size"));
  manifest.tensor_parallel = int_of(root.at("tensor_parallel"));
  for (const Json& entry : array_of(root.at("files"))) {
    DataFile file{entry.at("name").get<std::string>(), static_cast<std::uint64_t>(count_of(entry.at("bytes")))};
    require_plain_name(file.name);
    for (const Json& digits : array_of(entry.at("checksums")))
      file.checksums.push_back(from_hex(digits.get<std::string>()));
    if (file.checksums.size() != (file.bytes + kBlockBytes - 1) / kBlockBytes) {
      malformed("it has the wrong number of checksums for ", file.name);
    }
    manifest.files.push_back(std::move(file));
  }
  for (const Json& key : array_of(root.at("models"))) manifest.models.insert(key.get<std::string>());
}

void require_whole(const std::string& key, const StoredTensor& tensor, std::span<const DataFile> files) {
  std::uint64_t left = elements_of(tensor.shape);
  for (const StoredPart& part : tensor.parts) {
    bool fits = part.file < files.size() && part.shape.size() == tensor.shape.size() &&
                part.offset.size() == tensor.shape.size() && elements_of(part.shape) <= left;
    for (std::size_t dim = 0; fits && dim < tensor.shape.size(); ++dim) {
      fits = part.offset[dim] <= tensor.shape[dim] - part.shape[dim];
    }
    if (!fits) malformed("a part of tensor \"", key, "\" does not fit it");
    require_within(key, part, *tensor.dtype, files[part.file].bytes);
    left -= elements_of(part.shape);
  }
  if (left > 0) malformed("a part of tensor \"", key, "\" is missing");
}

void merge_into(Contents& contents, Contents share, std::size_t first_file) {
  for (auto& [key, tensor] : share.tensors) {
    StoredTensor& whole =
        contents.tensors.try_emplace(key, StoredTensor{tensor.dtype, tensor.shape, {}, tensor.was_on_accelerator})
            .first->second;
    if (whole.dtype != tensor.dtype || whole.shape != tensor.shape)
      malformed("the ranks differ on tensor \"", key, "\"");
    for (StoredPart& part : tensor.parts) {
      part.file += first_file;
      whole.parts.push_back(std::move(part));
    }
  }
  contents.values.merge(share.values);
  contents.aliases.merge(share.aliases);
  contents.absent.merge(share.absent);
}

}  // namespace

bool looks_like_manifest(std::string_view text) {
  return text.substr(0, kManifestHeadBytes).find(kFormatName) != std::string_view::npos;
}

std::optional<SaveOrder> save_order_in(std::string_view head) {
  const auto saved_at = number_in_head(head, "saved_at");
  if (!saved_at) return std::nullopt;
  return SaveOrder{number_in_head(head, "sequence").value_or(0), *saved_at};
}

int format_version_of(const Manifest& manifest) {
  const auto has_pack = [](const Contents& contents) {
    const auto first = contents.tensors.lower_bound(std::string(kPackPrefix));
    return first != contents.tensors.end() && first->first.starts_with(kPackPrefix);
  };
  const bool some_rank_has =
      std::ranges::any_of(manifest.by_rank, [&](const auto& own) { return has_pack(own.second); });
  return has_pack(manifest.common) || some_rank_has ? 2 : 1;
}

std::string manifest_text(const Manifest& manifest) {
  Json files = Json::array();
  for (const DataFile& file : manifest.files) {
    std::vector<std::string> checksums(file.checksums.size());
    std::ranges::transform(file.checksums, checksums.begin(), to_hex);
    files.push_back({{"name", file.name}, {"bytes", file.bytes}, {"checksums", checksums}});
  }
  std::string text =
      concat(kBeforeChecksum, to_hex(0), R"(","format":")", kFormatName, R"(","version":)", format_version_of(manifest),
             ",\n\"saved_at\":", manifest.saved_at, ",\"sequence\":", manifest.sequence,
             ",\"world_size\":", manifest.world_size, ",\"tensor_parallel\":", manifest.tensor_parallel,
             ",\n\"files\":", files.dump(), ",\n\"models\":", Json(manifest.models).dump(), ",\n\"common\":{");
  append_fields(text, manifest.common);
  text += "},\n\"ranks\":[";
  for (const auto& [rank, contents] : manifest.by_rank) {
    text += concat(text.ends_with('[') ? "" : ",", "{\"rank\":", rank, ',');
    append_fields(text, contents);
    text += '}';
  }
  text += "]}\n";
  text.replace(kBeforeChecksum.size(), 16, to_hex(checksum_of(std::string_view(text).substr(kChecksumEnd))));
  return text;
}

Manifest parse_manifest(std::string_view text) {
  const bool intact = text.starts_with(kBeforeChecksum) && text.size() > kChecksumEnd &&
                      text.substr(kBeforeChecksum.size(), 16) == to_hex(checksum_of(text.substr(kChecksumEnd)));
  if (const auto version = number_in_head(text, "version"); looks_like_manifest(text) && version > kFormatVersion) {
    const std::string problem =
        concat("it has format version ", *version, ", and this Heddle reads up to version ", kFormatVersion);
    if (intact) throw CheckpointError(problem + ". Use a newer Heddle");
    malformed(problem, ". Its checksum is wrong too");
  }
  return reading_json([&] {
    if (!looks_like_manifest(text)) {
      parse_object(text);  // which may have more to say
      malformed("it is not the manifest of a Heddle checkpoint");
    }
    // Before the contents are parsed, because only the text's size limits them.
    if (!intact) malformed("it does not match its checksum, so it is damaged or was edited");
    Manifest manifest = parse_partial_manifest(text);
    require_whole(manifest);
    return manifest;
  });
}

Manifest parse_partial_manifest(std::string_view text) {
  return reading_json([&] {
    Manifest manifest;
    read_fields_into(manifest, parse_contents_into(manifest, text));
    return manifest;
  });
}

void require_whole(const Manifest& manifest) {
  std::uint64_t room = 0;
  for (const DataFile& file : manifest.files) room += file.bytes;
  const auto check = [&](const Contents& contents) {
    for (const auto& [key, tensor] : contents.tensors) {
      require_whole(key, tensor, manifest.files);
      if (tensor.bytes() > room) malformed("its tensors are larger than its files");
      room -= tensor.bytes();
    }
    for (const auto& [alias, key] : contents.aliases) {
      if (!contents.tensors.contains(key) && !manifest.common.tensors.contains(key)) {
        malformed("\"", alias, "\" stands for tensor \"", key, "\", which is missing");
      }
    }
  };
  check(manifest.common);
  for (const auto& own : manifest.by_rank) check(own.second);
}

void merge_into(Manifest& manifest, Manifest share) {
  merge_into(manifest.common, std::move(share.common), manifest.files.size());
  for (auto& [rank, own] : share.by_rank) merge_into(manifest.by_rank[rank], std::move(own), manifest.files.size());
  std::ranges::move(share.files, std::back_inserter(manifest.files));
}

Contents contents_for(const Manifest& manifest, int rank) {
  Contents contents = manifest.common;
  if (const auto found = manifest.by_rank.find(rank); found != manifest.by_rank.end()) {
    Contents own = found->second;
    const auto take_unless_replaced = [&](auto& common, auto& into) {
      std::erase_if(common, [&](const auto& entry) {
        const std::string& key = entry.first;
        return own.absent.contains(key) || own.tensors.contains(key) || own.values.contains(key) ||
               own.aliases.contains(key);
      });
      into.merge(common);
    };
    take_unless_replaced(contents.tensors, own.tensors);
    take_unless_replaced(contents.values, own.values);
    take_unless_replaced(contents.aliases, own.aliases);
    contents = std::move(own);
  }
  for (const auto& [alias, key] : contents.aliases) {
    if (const auto tensor = contents.tensors.find(key); tensor != contents.tensors.end()) {
      contents.tensors.emplace(alias, tensor->second);
    }
  }
  return contents;
}

}  // namespace heddle::checkpoint
