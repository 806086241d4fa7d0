#include "state/exported/export.h"

#include <heddle/error.h>

#include <unordered_map>

#include "base/lower_case.h"
#include "checkpoint/all_ranks.h"
#include "checkpoint/folder.h"
#include "checkpoint/format/pt2/archive.h"
#include "checkpoint/format/state_dict_pickle.h"
#include "checkpoint/replace_file.h"
#include "checkpoint/source.h"
#include "compat/operator_tap.h"
#include "parallel/full_parameters.h"
#include "state/exported/program_json.h"
#include "state/exported/tracing.h"
#include "state/parameter_shard.h"
#include "state/rank_zero_file.h"

namespace heddle::exported {
namespace {

struct ModelWeights {
  std::vector<at::Tensor> tensors;
  std::vector<WrittenWeight> written;
};

ModelWeights weights_of(const torch::nn::Module& model) {
  using enum pt2::Input::Role;
  ModelWeights weights;
  std::unordered_map<TensorId, std::size_t> places;
  for (const pt2::Input::Role role : {kParameter, kBuffer}) {
    for (const auto& item : role == kParameter ? model.named_parameters() : model.named_buffers()) {
      if (!is_plain(*item)) throw UsageError(concat("[export_model] \"", item.key(), "\" is not a dense tensor."));
      const auto [place, is_new] = places.emplace(identity_of(*item), weights.tensors.size());
      if (is_new) {
        weights.tensors.push_back(*item);
        weights.written.push_back({role, {}, role == kParameter && item->requires_grad()});
      }
      weights.written[place->second].names.push_back(item.key());
    }
  }
  return weights;
}

/// A file of `torch.save` with the arguments and an empty dict of keyword arguments. AOTInductor compiles for those.
std::string sample_inputs(const Tree& arguments, const std::vector<at::Tensor>& samples) {
  using enum pt2::TreeSpec::Kind;
  std::vector<const Tree*> leaves;
  const pt2::TreeSpec both{kTuple, {}, {flattened(arguments, leaves), {kDict}}};
  std::vector<checkpoint::PickledLeaf> pickled;
  for (const Tree* leaf : leaves) {
    checkpoint::PickledLeaf& own = pickled.emplace_back();
    if (leaf->tensor.defined())
      own = checkpoint::TensorHeading{{}, checkpoint::dtype_of(leaf->tensor.scalar_type()), leaf->tensor.sizes().vec()};
    if (leaf->plain.isBool()) own = leaf->plain.toBool();
    if (leaf->plain.isInt()) own = leaf->plain.toInt();
    if (leaf->plain.isDouble()) own = leaf->plain.toDouble();
    if (leaf->plain.isString()) own = leaf->plain.toStringRef();
  }
  std::string file;
  checkpoint::write_torch_file([&](std::string_view bytes) { file += bytes; }, checkpoint::tree_pickle(both, pickled),
                               samples.size(), [&](std::size_t index) { return checkpoint::packed(samples[index]); });
  return file;
}

bool holds_pt2(const std::filesystem::path& path) {
  return pt2::is_archive(checkpoint::byte_source_of(checkpoint::File::open(path, checkpoint::File::Links::kFollow)));
}

void write_archive(const std::filesystem::path& path, const ProgramJson& texts, const std::string& samples,
                   const checkpoint::TensorValues& values) {
  const auto add_records = [&](const checkpoint::AddRecord& add) {
    add("archive_format", "pt2");
    add("archive_version", "0");
    add(pt2::kProgramRecord, texts.program);
    add(pt2::kWeightsRecord, texts.weights);
    add(pt2::kConstantsRecord, texts.constants);
    add("data/sample_inputs/model.pt", samples);
    for (std::size_t i = 0; i < texts.records.size(); ++i) add(texts.records[i], checkpoint::bytes_of(values(i)));
  };
  checkpoint::replace_file(checkpoint::resolved(path), "a .pt2 archive", holds_pt2, [&](checkpoint::File& file) {
    checkpoint::write_zip([&](std::string_view bytes) { file.append(bytes); }, add_records);
  });
}

}  // namespace

void export_model(detail::Runtime& job, const std::filesystem::path& path, const detail::ExportCall& call,
                  CallSite site) {
  refuse_if_recorded("exports a model");
  if (!job.models.contains(call.model)) throw UsageError("[export_model] Another Fabric set this model up.");
  Group& world = *job.mesh.world;
  const Call collective{"export_model", site};
  const auto turn = job.take_turn();
  world.agree({concat("export_model to ", path), site});
  if (in_lower_case(path.extension()) != ".pt2")
    throw UsageError(concat("[export_model] The name of ", path.string(), " must end in .pt2, as Python expects."));

  ModelWeights weights = weights_of(call.model);
  TracedCall traced;
  ProgramJson texts;
  const auto trace = [&] {
    traced = trace_call(job, call, weights.tensors);
    for (std::size_t i = 0; i < traced.traced.constants.size(); ++i)
      weights.written.push_back({pt2::Input::Role::kConstant, {concat("lifted_tensor_", i)}});
    texts = program_json(traced.traced.graph, weights.written, call.arguments, traced.result);
  };
  // Divided layers have to be joined. Sharded weights are gathered as in any forward pass.
  if (job.mesh.tensor->size() > 1) {
    with_full_parameters(job.models, call.model, trace, site);
  } else {
    checkpoint::run_on_all_ranks(world, collective, trace);
  }
  if (traced.traced.cuts_gradients && world.rank() == 0) {
    notice(concat("[export_model] The model calls a custom autograd function. ", path.string(),
                  " has its forward pass alone, so no gradient will pass through it there."));
  }

  std::vector<NamedShard> shards;
  for (std::size_t i = 0; i < weights.tensors.size(); ++i) {
    auto& [name, shard] = shards.emplace_back(weights.written[i].names[0], shard_of(weights.tensors[i]));
    if (weights.written[i].role == pt2::Input::Role::kBuffer) shard.value_check = checkpoint::ValueCheck::kNoNan;
  }
  write_on_rank_zero(job, path, shards, collective, [&](const checkpoint::TensorValues& values) {
    write_archive(path, texts, sample_inputs(call.arguments, traced.samples), [&](std::size_t index) {
      return index < shards.size() ? values(index) : checkpoint::packed(traced.traced.constants[index - shards.size()]);
    });
  });
}

}  // namespace heddle::exported
