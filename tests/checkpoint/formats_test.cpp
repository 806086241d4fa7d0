#include <fixtures.h>

#include "base/text.h"
#include "checkpoint/folders.h"
#include "process/running_program.h"
#include "support/expect.h"
#include "support/job.h"

// Files that Python wrote, by fixtures/make_python_files.py, and the heddle command.
namespace heddle::testing {
namespace {

const fs::path kFolder = kFixtures;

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
  EXPECT_TRUE(refuses(kFolder / "with_object.pt", {"with_object.pt", "argparse.Namespace"}));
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
      {"\x80\x02\x8a\x0a......", "before PyTorch 1.6"},
      {bytes_in(kFolder / "state_dict.pt").substr(0, 900), "not a whole zip"},
      {safetensors("{}", 1ULL << 40), "the limit is"},
      {safetensors("{}", 500), "cut short"},
      {safetensors("{}"), "tensors end at"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,12]}})"), "past the end"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})"), "its shape needs 12"},
      {safetensors(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,8]}})"),
       "no tensor can have"},
      {safetensors(R"({"a":{"dtype":"F31","shape":[2],"data_offsets":[0,8]}})"), "unknown dtype"}};
  for (const auto& [bytes, cause] : cases) {
    write_bytes(file_, bytes);
    EXPECT_TRUE(refuses(file_, {file_, cause}));
  }
  torch::save(make_model(), file_);
  EXPECT_TRUE(refuses(file_, {"TorchScript", "torch::load"}));
  EXPECT_TRUE(refuses(scratch_.path(), {"has none of these"}));
  write_bytes(scratch_.path() / "model.safetensors.index.json", R"({"weight_map": {"0.weight": "../elsewhere"}})");
  EXPECT_TRUE(refuses(scratch_.path(), {"not a file in its own folder"}));
  write_bytes(scratch_.path() / "model.safetensors.index.json", R"({"weight_map": {"0.weight": "link"}})");
  fs::create_symlink(kFolder / "state_dict.pt", scratch_.path() / "link");
  EXPECT_TRUE(refuses(scratch_.path(), {"leads out"}));
}

TEST_F(CheckpointFormats, TheCommandInspectsAndExports) {
  const auto command = [](const std::string& arguments, int status) {
    RunningProgram program(
        concat("exec ", fs::read_symlink("/proc/self/exe").replace_filename("heddle"), " ", arguments));
    EXPECT_EQ(program.wait(), status) << arguments;
    return program.out() + program.errors();
  };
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
  EXPECT_TRUE(contains(command(concat("inspect ", scratch_.path() / "out.pt"), 0), {"1.running_var", "7 tensors"}));
  fs::resize_file(data_file_in(file_), 10);
  EXPECT_TRUE(contains(command(concat("inspect ", file_), 1), {data_file_in(file_), "Checksums: FAILED"}));
  EXPECT_TRUE(contains(command(concat("export ", file_, " ", scratch_.path() / "other.pt"), 1), {"damaged"}));
}

}  // namespace
}  // namespace heddle::testing
