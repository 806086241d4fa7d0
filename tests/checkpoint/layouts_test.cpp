#include "base/text.h"
#include "checkpoint/folders.h"
#include "checkpoint/local_shard.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

// A checkpoint of any layout under any other, in one job of four ranks.
namespace heddle::testing {
namespace {

template <class Embedding, class Column, class Row>
struct Net : torch::nn::Module {
  explicit Net(std::uint64_t seed) {
    torch::manual_seed(seed);
    tokens = register_module("tokens", Embedding(11, 12));
    conv = register_module("conv", torch::nn::Conv2d(torch::nn::Conv2dOptions(3, 5, 2)));
    conv->weight.set_data(conv->weight.contiguous(torch::MemoryFormat::ChannelsLast));
    up = register_module("up", Column(5, 13));
    down = register_module("down", Row(13, 7));
    gain = register_parameter("gain", torch::rand({}) + 1);
    register_parameter("gain_again", gain);
    frozen = register_parameter("frozen", torch::randn({7}), false);
    shift = register_buffer("shift", torch::randn({7}));
  }
  torch::Tensor forward(const torch::Tensor& ids) {
    const auto features = conv(tokens(ids).view({-1, 3, 2, 2})).flatten(1);
    return (down(torch::tanh(up(features))) * gain) + frozen + shift;
  }
  Embedding tokens = nullptr;
  torch::nn::Conv2d conv = nullptr;
  Column up = nullptr;
  Row down = nullptr;
  torch::Tensor gain, frozen, shift;
};
using PlainNet = Net<torch::nn::Embedding, torch::nn::Linear, torch::nn::Linear>;
using ParallelNet = Net<nn::VocabParallelEmbedding, nn::ColumnParallelLinear, nn::RowParallelLinear>;

std::vector<Options> layouts() {
  std::vector<Options> all = {{.accelerator = "cpu", .devices = 1}};
  const auto add = [&](Strategy strategy, int tensor_parallel, std::optional<int> shard_size = {}) {
    all.push_back(job_options());
    all.back().strategy = strategy;
    all.back().tensor_parallel = tensor_parallel;
    all.back().shard_size = shard_size;
  };
  add("ddp", 1), add("zero1", 1), add("zero2", 1), add("fsdp", 1), add("fsdp", 1, 2);
  add("ddp", 4), add("ddp", 2), add("zero1", 2), add("fsdp", 2);
  return all;
}

std::string name_of(const Options& layout) {
  return concat(layout.strategy, " on ", layout.devices, ", tensor ", layout.tensor_parallel, ", shard ",
                layout.shard_size.value_or(0));
}

torch::Tensor ids_of(int step) { return torch::randint(11, {12}, at::detail::createCPUGenerator(step)); }
torch::Tensor loss_on(const torch::Tensor& logits, const torch::Tensor& ids) {
  return torch::nn::functional::cross_entropy(logits, ids % 7);
}
// A large epsilon, so that rounding in a gradient near zero is not blown up to a whole step.
torch::optim::AdamOptions adam() { return torch::optim::AdamOptions(0.05).eps(1e-3); }

/// To a checkpoint it is a user's optimizer, known only by its `save` and `load`.
struct OwnAdam : torch::optim::Adam {
  using Adam::Adam;
};

template <class Adam = torch::optim::Adam>
struct Training {
  Training(const Options& layout, std::uint64_t seed, std::size_t bucket_bytes)
      : fabric(launch(layout)),
        model(fabric.setup(ParallelNet(seed), {.bucket_bytes = bucket_bytes})),
        optimizer(fabric.setup(Adam(model->parameters(), adam()), {.elementwise = true})) {}

  void train_until(int end) {
    for (; step < end; ++step) {
      const auto ids = own_rows(fabric, ids_of(step));
      optimizer.zero_grad();
      fabric.backward(loss_on(model(ids), ids));
      optimizer.step();
    }
  }

  Fabric fabric;
  Module<ParallelNet> model;
  Optimizer<Adam> optimizer;
  int step = 0;
  State state{{"model", model}, {"optimizer", optimizer}, {"step", step}};
};

template <class Adam>
void expect_training_goes_on(const std::vector<Options>& layouts) {
  PlainNet plain(1);
  torch::optim::Adam plain_optimizer(plain.parameters(), adam());
  for (int step = 0; step < 4; ++step) {
    plain_optimizer.zero_grad();
    loss_on(plain.forward(ids_of(step)), ids_of(step)).backward();
    plain_optimizer.step();
  }
  const auto job = launch_job();
  const SharedFolder folder(job);
  for (const Options& before : layouts) {
    if (before.devices != 1 || job.is_global_zero()) {
      Training<Adam> first(before, 1, 256);
      first.train_until(2);
      first.fabric.save(folder / "checkpoint", first.state);
    }
    job.barrier();
    for (const Options& after : layouts) {
      Training<Adam> second(after, 2, 1024);
      second.fabric.load(folder / "checkpoint", second.state);
      second.train_until(4);
      EXPECT_TRUE(all_near(weights_of(second.fabric, second.model), plain.parameters(), 2e-5))
          << name_of(before) << " to " << name_of(after);
    }
    job.barrier();
  }
}

TEST(CheckpointLayouts, TrainingGoesOnAsInOneProcessFromEveryLayoutUnderEveryOther) {
  expect_training_goes_on<torch::optim::Adam>(layouts());
  expect_training_goes_on<OwnAdam>({layouts()[0], layouts()[2], layouts().back()});
}

TEST(CheckpointLayouts, WeightsGoOutAndInAndAcrossBitForBit) {
  const PlainNet expected(1);
  const auto job = launch_job();
  const SharedFolder folder(job);
  auto alone = launch(layouts()[0]);
  for (const Options& layout : layouts()) {
    SCOPED_TRACE(name_of(layout));
    Training<> run(layout, 1, 256);
    for (const char* extension : {".safetensors", ".pt"}) {
      const fs::path file = folder / concat(layout.devices == 1 ? job.global_rank() : 0, extension);
      run.fabric.save_weights(file, run.model);
      const PlainNet plain(2);
      alone.load_weights(file, plain);
      EXPECT_TRUE(all_near(plain.parameters(), expected.parameters(), 0));
      Training<> other(layout, 3, 1024);
      other.fabric.load_weights(file, other.model);
      EXPECT_TRUE(all_near(weights_of(other.fabric, other.model), expected.parameters(), 0));
      EXPECT_TRUE(all_near(other.model->buffers(), expected.buffers(), 0));
    }
    const auto target = run.fabric.setup(ParallelNet(4));
    const PlainNet plain_target(5);
    run.fabric.copy_weights(run.model, target);
    run.fabric.copy_weights(target, plain_target);
    EXPECT_TRUE(all_near(plain_target.parameters(), expected.parameters(), 0));
    EXPECT_TRUE(all_near(plain_target.buffers(), expected.buffers(), 0));
    job.barrier();
  }
}

std::int64_t bytes_read_so_far() { return std::stoll(bytes_in("/proc/self/io").substr(sizeof("rchar:"))); }

TEST(CheckpointLayouts, EveryRankWritesAndNoneReadsTheWholeModelUnderFsdp) {
  constexpr std::int64_t kBytes = 8 * 1024 * 1024 * 4;
  const auto build = [] {
    torch::nn::Sequential layers;
    for (int i = 0; i < 8; ++i) layers->push_back(torch::nn::Linear(torch::nn::LinearOptions(1024, 1024).bias(false)));
    return layers;
  };
  auto replicated = launch(layouts()[1]);
  const SharedFolder folder(replicated);
  const auto whole = replicated.setup(build());
  replicated.save(folder / "checkpoint", {{"model", whole}});
  for (const std::string& name : names_in(folder / "checkpoint")) {
    if (name == "manifest.json") continue;
    EXPECT_NEAR(fs::file_size(folder / "checkpoint" / name), kBytes / 4.0, 10000);
  }

  auto sharded = launch(layouts()[4]);
  const auto model = sharded.setup(build);
  const std::int64_t before = bytes_read_so_far();
  sharded.load(folder / "checkpoint", {{"model", model}});
  // A share to verify, which is a whole number of blocks, and a quarter to keep.
  EXPECT_LT(bytes_read_so_far() - before, kBytes * 0.8);
  EXPECT_TRUE(all_near(weights_of(sharded, model), whole->parameters(), 0));
}

TEST(CheckpointLayouts, ARangeOfMemoryIsCutIntoBoxesThatHoldExactlyIt) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::int64_t> sizes(random() % 5);
    for (std::int64_t& size : sizes) size = 1 + (random() % 4);
    std::vector<std::int64_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    const auto memory = torch::arange(1, 1 + c10::multiply_integers(sizes));
    const auto tensor = memory.view(sizes).permute(order);
    const std::int64_t start = random() % memory.numel();
    const std::int64_t end = start + (random() % (memory.numel() - start + 1));
    const auto rebuilt = torch::zeros(tensor.sizes(), torch::kLong);
    for (const auto& part :
         checkpoint::parts_of_range(memory.slice(0, start, end), start, tensor.sizes(), tensor.strides())) {
      checkpoint::box_in(rebuilt, part).add_(part.values);
    }
    ASSERT_TRUE(rebuilt.equal(tensor * (tensor > start) * (tensor <= end))) << trial;
  }
}

}  // namespace
}  // namespace heddle::testing
