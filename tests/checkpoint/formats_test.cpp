#include <fixtures.h>

#include "base/text.h"
#include "checkpoint/folders.h"
#include "os/platform.h"
#include "process/running_program.h"
#include "support/expect.h"
#include "support/job.h"

// Files that Python wrote, by the scripts in fixtures/, and the heddle command.
namespace heddle::testing {
namespace {

using std::string_literals::operator""s;

const fs::path kFolder = kFixtures;
const fs::path kForeign = kFolder / "foreign";

class CheckpointFormats : public ::testing::Test {
 protected:
  void expect_loads(const fs::path& path, const WeightsOptions& options = {}) {
    const auto model = make_model();
    fabric_.load_weights(path, model, options);
    const std::vector<torch::Tensor> expected = {torch::arange(6).view({2, 3}), torch::tensor({10, 11}),
                                                 torch::tensor({20, 21}), torch::tensor({30, 31})};
    EXPECT_TRUE(all_near(model->parameters(), expected, 0)) << path;
    EXPECT_TRUE(all_near(model->buffers(), {torch::tensor({40, 41}), torch::tensor({50, 51}), torch::tensor(60)}, 0))
        << path;
  }
  std::string notices_of_load(const fs::path& path, const WeightsOptions& options = {}) {
    ::testing::internal::CaptureStderr();
    EXPECT_NO_THROW(expect_loads(path, options));
    return ::testing::internal::GetCapturedStderr();
  }
  static std::string command(const std::string& arguments, int status) {
    RunningProgram program(
        concat("exec ", fs::path(platform::executable_path()).replace_filename("heddle"), " ", arguments));
    EXPECT_EQ(program.wait(), status) << arguments;
    return program.out() + program.errors();
  }
  ::testing::AssertionResult refuses(const fs::path& path, std::initializer_list<std::string> parts) {
    return throws<CheckpointError>([&] { fabric_.load_weights(path, make_model()); }, parts);
  }
  static torch::nn::Sequential make_model() {
    return torch::nn::Sequential(torch::nn::Linear(3, 2), torch::nn::BatchNorm1d(2));
  }

  Fabric fabric_ = launch_job();
  ScratchFolder scratch_;
  fs::path file_ = scratch_.path() / "file";
};

TEST_F(CheckpointFormats, ReadsWhatPythonWrote) {
  for (const char* name :
       {"state_dict.pt", "views_protocol4.pt", "fabric.ckpt", "sharded", "sharded/model.safetensors.index.json"}) {
    expect_loads(kFolder / name);
  }
  expect_loads(kFolder / "two_models.pt", {.entry = "generator"});
  EXPECT_TRUE(refuses(kFolder / "two_models.pt", {"several models", "\"critic\", \"generator\""}));
}

TEST_F(CheckpointFormats, SaysWhichWeightsItTookWhenThereAreOthers) {
  for (const auto& [name, choice] : std::map<std::string, std::string>{
           {"model_with_version_and_ema.pt", R"(took the entry "model", and not "ema")"},
           {"top_level_and_ema.pt", R"(took the top level, and not "ema")"},
           {"generator_and_its_average.pt", R"(took the entry "G", and not "G_ema")"},
           {"only_an_average.pt", "no weights but this average"},
           {"unread_model_and_teacher.pt", R"(took the entry "teacher", and not "model")"},
           {"policy_and_loss.pt", R"(took the entry "policy", and not "loss")"},
           {"generator_and_oddments.pt", R"(took the entry "generator", and not ".", "model")"},
           {"average_and_settings.pt", "no weights but this average"},
           {"upper_case_keys.pt", R"(took the entry "MODEL", and not "EMA")"}}) {
    EXPECT_TRUE(contains(notices_of_load(kForeign / name), {name, choice}));
  }
  EXPECT_EQ(notices_of_load(kForeign / "model_with_version_and_ema.pt", {.entry = "model"}), "");
  EXPECT_EQ(notices_of_load(kForeign / "top_level_and_ema.pt", {.entry = "."}), "");

  const auto average = make_model();
  fabric_.load_weights(kForeign / "top_level_and_ema.pt", average, {.entry = "ema"});
  EXPECT_TRUE(near(average->parameters()[1], torch::tensor({110, 111}), 0));

  const auto model = make_model();
  fabric_.load_weights(kFolder / "state_dict.pt", model);
  fabric_.save(file_, {{"model", model}, {"ema", average}});
  EXPECT_TRUE(contains(notices_of_load(file_), {R"(took the entry "model", and not "ema")"}));
}

TEST_F(CheckpointFormats, AsksWhenNoWeightsStandOut) {
  EXPECT_TRUE(refuses(kForeign / "top_level_and_best.pt", {"several models", R"(".", "best")"}));
  EXPECT_TRUE(refuses(kForeign / "student_with_version_and_teacher.pt", {R"("student", "teacher")"}));
  EXPECT_TRUE(refuses(kForeign / "meta_and_fast.pt", {R"("fast", "meta_params")"}));
  EXPECT_TRUE(refuses(kForeign / "listed_model_and_ema.pt", {R"("model" is not a state dict)", R"("ema")"}));
  EXPECT_TRUE(refuses(kForeign / "numpy_model_and_ema.pt", {"0.weight: it is made by numpy"}));
}

TEST_F(CheckpointFormats, PassesOverWhatIsBesideTheWeights) {
  EXPECT_EQ(notices_of_load(kFolder / "with_object.pt"), "");
  for (const char* name :
       {"objects.pt", "objects_protocol5.pt", "objects_legacy.pth", "metrics.pt", "tuple.pt", "unusual_name.pt"}) {
    EXPECT_EQ(notices_of_load(kForeign / name), "") << name;
  }
}

TEST_F(CheckpointFormats, ReadsTheLegacyFormatAndPickledModules) {
  for (const char* name : {"legacy.pth", "legacy_protocol4.pth", "module.pt", "module_legacy.pth", "no_crcs.pt"}) {
    expect_loads(kForeign / name);
  }
  const std::string legacy = bytes_in(kForeign / "legacy.pth");
  write_bytes(file_, legacy.substr(0, legacy.size() - 1));
  EXPECT_TRUE(refuses(file_, {file_, "cut short"}));
}

TEST_F(CheckpointFormats, ReadsAndReplacesAModuleThatLibTorchSaved) {
  const fs::path path = scratch_.path() / "model.pt";
  auto model = make_model();
  fabric_.load_weights(kFolder / "state_dict.pt", model);
  model->push_back(torch::nn::ReLU());
  torch::save(model, path);
  expect_loads(path);
  fabric_.save_weights(path, model);
  EXPECT_THAT(bytes_in(path), ::testing::Not(::testing::HasSubstr("constants.pkl")));
  expect_loads(path);

  const auto is_kept = [&] {
    return throws<CheckpointError>([&] { fabric_.save_weights(path, model); }, {"overwrite"});
  };
  torch::optim::Adam optimizer(model->parameters());
  model->forward(torch::eye(3)).sum().backward();
  optimizer.step();
  torch::save(optimizer, path);
  EXPECT_TRUE(refuses(path, {"only an optimizer's state"}));
  EXPECT_TRUE(is_kept());
  torch::save(torch::ones(3), path);
  EXPECT_TRUE(is_kept());
  for (const char* name : {"module.pt", "objects.pt", "top_level_and_ema.pt"}) {
    write_bytes(path, bytes_in(kForeign / name));
    EXPECT_TRUE(is_kept()) << name;
  }
}

TEST_F(CheckpointFormats, FindsTheWeightsInOtherProgramsFolders) {
  const auto model = make_model();
  fabric_.load_weights(kFolder / "state_dict.pt", model);
  for (const char* name : {"diffusers/diffusion_pytorch_model.safetensors", "site/model.safetensors",
                           "variant/diffusion_pytorch_model.fp16.safetensors", "upper/MODEL.SAFETENSORS",
                           "upper_torch/PYTORCH_MODEL.BIN", "pipeline/unet/diffusion_pytorch_model.bin"}) {
    const fs::path path = scratch_.path() / name;
    fabric_.save_weights(path, model);
    write_bytes(path.parent_path() / "manifest.json", R"({"license": "mit"})");
    expect_loads(path.parent_path());
  }

  const fs::path pipeline = scratch_.path() / "pipeline";
  write_bytes(pipeline / "model_index.json", "{}");
  fabric_.save_weights(pipeline / "vae/diffusion_pytorch_model.safetensors", make_model());
  EXPECT_TRUE(refuses(pipeline, {"several models", R"("unet", "vae")"}));
  expect_loads(pipeline, {.entry = "unet"});

  const fs::path shards = scratch_.path() / "shards";
  fs::copy(kFolder / "sharded", shards);
  fs::rename(shards / "model.safetensors.index.json", shards / "MODEL.SAFETENSORS.INDEX.JSON");
  fs::rename(shards / "model-00001-of-00002.safetensors", shards / "MODEL-00001-OF-00002.SAFETENSORS");
  expect_loads(shards);
  fs::remove(shards / "MODEL.SAFETENSORS.INDEX.JSON");
  EXPECT_TRUE(refuses(shards, {"has none of these", "model-00002-of-00002.safetensors"}));
}

TEST_F(CheckpointFormats, NamesTheCommandThatConvertsADistributedCheckpoint) {
  write_bytes(scratch_.path() / "zero_to_fp32.py", "");
  EXPECT_TRUE(refuses(scratch_.path(), {"distributed checkpoint of DeepSpeed", "zero_to_fp32.py"}));
  write_bytes(scratch_.path() / "__0_0.distcp", bytes_in(kFolder / "state_dict.pt"));
  for (const fs::path& path : {scratch_.path(), scratch_.path() / "__0_0.distcp"}) {
    EXPECT_TRUE(refuses(path, {"distributed checkpoint", concat("format_utils dcp_to_torch ", scratch_.path())}));
  }
}

TEST_F(CheckpointFormats, FindsAChangedByteInATorchFileBeforeItChangesTheModel) {
  const std::array<float, 2> variances = {50, 51};
  const std::string last_values(reinterpret_cast<const char*>(variances.data()), sizeof(variances));
  for (const std::string& place : {last_values, std::string("running_var")}) {
    std::string bytes = bytes_in(kFolder / "state_dict.pt");
    bytes.at(bytes.find(place)) ^= 1;
    write_bytes(file_, bytes);
    const auto model = make_model();
    const torch::Tensor before = model->parameters()[0].clone();
    EXPECT_TRUE(throws<CheckpointError>([&] { fabric_.load_weights(file_, model); }, {file_, "CRC"}));
    EXPECT_TRUE(near(model->parameters()[0], before, 0));
    EXPECT_TRUE(contains(command(concat("inspect ", file_), 1), {"CRC"}));
    EXPECT_TRUE(contains(command(concat("export ", file_, " ", scratch_.path() / "out.pt"), 1), {"CRC"}));
    EXPECT_FALSE(fs::exists(scratch_.path() / "out.pt"));
  }

  // A storage that takes several reads, and ends between two steps of the CRC.
  const torch::nn::Linear saved(301, 203);
  const torch::nn::Linear loaded(301, 203);
  fabric_.save_weights(scratch_.path() / "large.pt", saved);
  fabric_.load_weights(scratch_.path() / "large.pt", loaded);
  EXPECT_TRUE(all_near(loaded->parameters(), saved->parameters(), 0));
}

TEST_F(CheckpointFormats, ATensorThatItCannotReadFailsOnlyIfItIsWanted) {
  for (const char* name : {"odd_tensors.pt", "odd_tensors.safetensors"}) {
    const fs::path path = kForeign / name;
    expect_loads(path, {.strict = false});
    expect_loads(path, {.rename = [](const std::string& key) { return key.starts_with("odd.") ? "" : key; }});
    const auto as_bias = [](const std::string& key) { return key == "odd.scale" ? "bias" : ""; };
    EXPECT_TRUE(
        throws<CheckpointError>([&] { fabric_.load_weights(path, torch::nn::Linear(2, 2), {.rename = as_bias}); },
                                {name, "bias: Heddle lacks its dtype"}));
    EXPECT_TRUE(contains(command(concat("inspect ", path), 0), {"odd.scale", "unreadable"}));
    EXPECT_TRUE(contains(command(concat("export ", path, " ", scratch_.path() / "out.pt"), 1), {name, "\"odd."}));
  }
}

TEST_F(CheckpointFormats, ReadsConjugateAndNegativeViews) {
  torch::nn::Module model;
  const torch::Tensor conjugate = model.register_buffer("conjugate", torch::zeros(1, torch::kComplexFloat));
  const torch::Tensor negative = model.register_buffer("negative", torch::zeros(1));
  fabric_.load_weights(kForeign / "lazy_views.pt", model);
  EXPECT_TRUE(near(torch::view_as_real(conjugate), torch::tensor({{1, -2}}), 0));
  EXPECT_TRUE(near(negative, torch::tensor({-2}), 0));
}

TEST_F(CheckpointFormats, WritesComplex128ToSafetensorsAsPairs) {
  const fs::path path = scratch_.path() / "complex.safetensors";
  torch::nn::Module model;
  const torch::Tensor pairs = torch::arange(6, torch::kDouble).view({3, 2});
  const torch::Tensor values = model.register_buffer("values", torch::view_as_complex(pairs.clone()));
  fabric_.save_weights(path, model);
  fabric_.save(file_, {{"model", model}});
  for (const fs::path& written : {path, data_file_in(file_)}) {
    EXPECT_TRUE(contains(bytes_in(written), {R"("dtype":"F64","shape":[3,2])"}));
    EXPECT_THAT(bytes_in(written), ::testing::Not(::testing::HasSubstr("C128")));
  }
  for (const fs::path& written : {path, file_}) {
    values.zero_();
    fabric_.load_weights(written, model);
    EXPECT_TRUE(near(torch::view_as_real(values), pairs, 0));
  }
  EXPECT_TRUE(
      contains(command(concat("export ", file_, " ", scratch_.path() / "out.safetensors"), 1), {"complex128", ".pt"}));
}

TEST_F(CheckpointFormats, RefusesFilesBeyondItsLimitsByName) {
  const auto repeated = [](std::string_view piece, std::size_t count) {
    std::string text;
    while (count-- > 0) text += piece;
    return text;
  };
  const std::string legacy = bytes_in(kForeign / "legacy.pth");
  const std::string preamble = legacy.substr(0, legacy.find("\x80\x02"
                                                            "ccollections"));
  // 30 dicts, each of which holds the one before it twice.
  std::string tree = "}X\1\0\0\0wctorch._utils\n_rebuild_tensor_v2\n)Rsq\0"s;
  tree += repeated("}X\1\0\0\0ah\0sX\1\0\0\0bh\0sq\0"s, 30);
  std::string names;
  for (int i = 0; i <= 1 << 19; ++i) names += concat('"', i, R"(":"a",)");

  const std::vector<std::array<std::string, 3>> cases = {
      {"index.json", R"({"metadata":[)" + repeated("[],", 2'200'000), "more than 2097152 values"},
      {"index.json", R"({"weight_map":{)" + names, "more than 524288 tensors"},
      {"index.json", R"({"weight_map":)" + repeated("[", 20'000), "deeper than 32"},
      {"index.json", R"({"weight_map":{"a":")" + repeated("a", 256) + R"("}})", "the limit is 255"},
      {"lists.pth", preamble + repeated("]", 4'200'000), "more than 4194304"},
      {"marks.pth", preamble + repeated("(", 17'000'000), "more than 16777216"},
      {"tree.pth", preamble + tree + ".].", "repeats itself"}};
  for (const auto& [name, bytes, cause] : cases) {
    write_bytes(scratch_.path() / name, bytes);
    EXPECT_TRUE(refuses(scratch_.path() / name, {name, cause}));
  }
}

TEST_F(CheckpointFormats, RenamesAndTransposesOnTheWayIn) {
  const torch::nn::Linear layer(torch::nn::LinearOptions(2, 3).bias(false));
  const auto rename = [](const std::string& name) { return name == "0.weight" ? "weight" : ""; };
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric_.load_weights(kFolder / "sharded", layer, {.rename = rename}); },
                                      {"weight: Float[2, 3] in the file, Float[3, 2] here"}));
  fabric_.load_weights(kFolder / "sharded", layer, {.rename = rename, .transpose = [](const auto&) { return true; }});
  EXPECT_TRUE(near(layer->weight, torch::arange(6).view({2, 3}).t(), 0));
  EXPECT_TRUE(throws<CheckpointError>(
      [&] { fabric_.load_weights(kFolder / "sharded", layer, {.rename = [](const auto&) { return "weight"; }}); },
      {"so is another"}));

  // Larger than the buffer that converts.
  const torch::nn::Linear wide(1500, 1100);
  torch::nn::Linear tall(1100, 1500);
  tall->to(torch::kDouble);
  fabric_.save_weights(scratch_.path() / "wide.safetensors", wide);
  const Mismatches left_out =
      fabric_.load_weights(scratch_.path() / "wide.safetensors", tall,
                           {.strict = false, .transpose = [](const auto& name) { return name == "weight"; }});
  EXPECT_TRUE(near(tall->weight, wide->weight.t(), 0));
  EXPECT_THAT(left_out.misshapen, ::testing::ElementsAre(::testing::StartsWith("bias:")));
}

TEST_F(CheckpointFormats, SaysWhatIsWrongWithAFileThatItCannotRead) {
  const auto safetensors = [](const std::string& header, std::uint64_t length = 0) {
    length = length > 0 ? length : header.size();
    return std::string(reinterpret_cast<const char*>(&length), 8) + header + "12345678";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "neither a safetensors file"},
      {"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"},
      {std::string(257, ' ') + "ustar", "tar archive"},
      {bytes_in(kFolder / "state_dict.pt").substr(0, 900), "not a whole zip"},
      {safetensors("{}", 1ULL << 40), "the limit is"},
      {safetensors("{}", 500), "cut short"},
      {safetensors("{}"), "tensors end at"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,12]}})"), "past the end"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})"), "its shape needs 12"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,8]}})"),
       "no tensor can have"},
      {safetensors(R"({"0.bias":{"dtype":"F31","shape":[2],"data_offsets":[0,8]}})"), "lacks its dtype, F31"}};
  for (const auto& [bytes, cause] : cases) {
    write_bytes(file_, bytes);
    EXPECT_TRUE(refuses(file_, {file_, cause}));
  }
  EXPECT_TRUE(refuses(scratch_.path(), {"has none of these"}));
  write_bytes(scratch_.path() / "model.safetensors.index.json", R"({"weight_map": {"0.weight": "../elsewhere"}})");
  EXPECT_TRUE(refuses(scratch_.path(), {"not a file in its own folder"}));
  write_bytes(scratch_.path() / "model.safetensors.index.json", R"({"weight_map": {"0.weight": "link"}})");
  fs::create_symlink(kFolder / "state_dict.pt", scratch_.path() / "link");
  EXPECT_TRUE(refuses(scratch_.path(), {"leads out"}));
}

TEST_F(CheckpointFormats, TheCommandInspectsAndExports) {
  const auto model = make_model();
  fabric_.load_weights(kFolder / "state_dict.pt", model);
  int step = 41;
  fabric_.save(file_, {{"net", model}, {"step", step}});
  expect_loads(file_);
  EXPECT_TRUE(contains(command(concat("inspect ", file_), 0),
                       {"format 1", "net/0.weight", "F32 [2, 3]  24 B", "= 41", "Checksums: ok"}));
  for (const char* name : {"out.pt", "out.safetensors"}) {
    command(concat("export ", file_, " ", scratch_.path() / name), 0);
    expect_loads(scratch_.path() / name);
  }
  EXPECT_TRUE(contains(command(concat("export ", file_, " ", scratch_.path() / "out.pt"), 1), {"exists"}));
  EXPECT_TRUE(contains(command(concat("inspect ", scratch_.path() / "out.pt"), 0),
                       {"1.running_var", "7 tensors", "Checksums: ok"}));
  EXPECT_TRUE(contains(
      command(concat("export ", kForeign / "model_with_version_and_ema.pt", " ", scratch_.path() / "chosen.pt"), 0),
      {R"(took the entry "model", and not "ema")", "not a tensor: version"}));
  expect_loads(scratch_.path() / "chosen.pt");
  fs::resize_file(data_file_in(file_), 10);
  EXPECT_TRUE(contains(command(concat("inspect ", file_), 1), {data_file_in(file_), "Checksums: FAILED"}));
  EXPECT_TRUE(contains(command(concat("export ", file_, " ", scratch_.path() / "other.pt"), 1), {"damaged"}));
}

}  // namespace
}  // namespace heddle::testing
