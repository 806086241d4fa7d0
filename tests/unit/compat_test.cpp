// Each test states something that src/compat assumes about LibTorch's internals. A failure here means that this
// LibTorch has changed, not that Heddle has.

#include <torch/csrc/autograd/function_hook.h>

#include <atomic>
#include <cstdlib>
#include <set>
#include <thread>

#include "compat/autograd_graph.h"
#include "compat/bfloat16.h"
#include "compat/cpu_allocator.h"
#include "compat/dispatch.h"
#include "compat/generators.h"
#include "compat/gradient_hook.h"
#include "compat/gradient_transform.h"
#include "compat/operator_watch.h"
#include "compat/operators.h"
#include "compat/optimizer_fields.h"
#include "compat/parallel.h"
#include "compat/png.h"
#include "compat/released_storage.h"
#include "compat/saved_tensor_hooks.h"
#include "compat/tensor.h"
#include "cpu/tunings.h"
#include "parallel/parameter.h"
#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

c10::OperatorHandle aten_operator(const std::string& name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload);
}

const c10::FunctionSchema& aten_schema(const std::string& name, const char* overload = "") {
  return aten_operator(name, overload).schema();
}

/// The names of an operator's first `count` arguments, with spaces between them.
std::string argument_names(const std::string& name, std::size_t count) {
  std::string names;
  for (std::size_t i = 0; i < count; ++i) names += (i > 0 ? " " : "") + aten_schema(name).arguments().at(i).name();
  return names;
}

class OperatorNames final : public OperatorWatch {
 public:
  void before(const c10::FunctionSchema& schema, std::span<const c10::IValue> /*arguments*/) override {
    seen.push_back(schema.name());
  }
  std::vector<std::string> seen;
};

TEST(UnitCompat, LibTorchHasNoKernelOnTheBorrowedKeys) {
  // Other tests in this process may have had Heddle register its own, which the dispatcher lists by source file.
  for (const c10::DispatchKey key : {kRandomKey, kForwardKey, kInterceptKey}) {
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(key)) {
      std::istringstream state(c10::Dispatcher::singleton().findOp(name).value().dumpState());
      for (std::string line; std::getline(state, line);) {
        if (!line.starts_with(c10::toString(key))) continue;
        EXPECT_TRUE(contains(line, {"compat/dispatch.h"})) << name;
      }
    }
  }
}

TEST(UnitCompat, HeddlesCpuKernelsOverrideNoneOfLibTorchs) {
  use_kernels_of(Tunings(1U << static_cast<unsigned>(Tuning::kProducts)));  // any tuning registers them all
  use_kernels_of(Tunings());
  int rerouted = 0;
  for (const auto& name :
       c10::Dispatcher::singleton().getRegistrationsForDispatchKey(c10::DispatchKey::BackendSelect)) {
    const std::string state = c10::Dispatcher::singleton().findOp(name).value().dumpState();
    if (state.find("compat/reroute.h") == std::string::npos) continue;
    ++rerouted;
    EXPECT_EQ(state.find("BackendSelect"), state.rfind("BackendSelect")) << state;
  }
  EXPECT_EQ(rerouted, 9);
}

TEST(UnitCompat, AWatchSeesACallBeforeAutocastAndAutogradSplitIt) {
  const auto weight = torch::ones({2, 2}, torch::requires_grad());
  auto fabric = launch({.accelerator = "cpu", .devices = 1, .precision = "bf16-mixed"});
  const auto autocast = fabric.autocast();
  OperatorNames watch;
  const torch::Tensor output = torch::linear(weight, weight);
  EXPECT_THAT(watch.seen, ::testing::ElementsAre("aten::linear"));
  EXPECT_EQ(output.scalar_type(), torch::kBFloat16);
  const NoAutocastGuard no_autocast;
  EXPECT_EQ(torch::linear(weight, weight).scalar_type(), torch::kFloat);
}

TEST(UnitCompat, ViewsOfAMarkedTensorAreMarkedAndResultsAreNot) {
  std::ignore = OperatorNames();  // registers the key's fallback
  const torch::Tensor values = torch::arange(4.0);
  const torch::Tensor marked = make_marked_tensor(values.storage(), values.options(), {2, 2}, {2, 1}, 0);
  EXPECT_TRUE(is_marked(marked.t()));
  EXPECT_TRUE(is_marked(marked.detach()));
  EXPECT_FALSE(is_marked(marked + 1));
  EXPECT_EQ(marked.sum().item<float>(), 6);
}

TEST(UnitCompat, AReleasedStorageThrowsUntilItIsRefilled) {
  const torch::Tensor tensor = torch::zeros({3});
  const torch::Tensor view = tensor.narrow(0, 1, 2);
  EXPECT_EQ(storage_users(tensor), 2);
  release_storage(*storage_of(tensor), "it is released");
  EXPECT_TRUE(throws<c10::Error>([&] { view.sum(); }, {"it is released"}));
  refill_storage(*storage_of(tensor), torch::arange(3.0));
  EXPECT_EQ(view.sum().item<float>(), 3);
}

TEST(UnitCompat, AWatchedStorageReportsOneMutablePointerAndNoConstOne) {
  static int reports = 0;
  const torch::Tensor tensor = torch::ones({3});
  watch_address(*storage_of(tensor), [](c10::StorageImpl*) { ++reports; });
  const int before = reports;
  std::ignore = tensor.const_data_ptr();
  EXPECT_EQ(reports, before);
  std::ignore = tensor.data_ptr();
  std::ignore = tensor.data_ptr();
  EXPECT_EQ(reports - before, kCanWatchAddresses ? 1 : 0);
}

TEST(UnitCompat, ArgumentsThatAreReadByPositionAreWhereTheyWere) {
  EXPECT_EQ(argument_names("batch_norm", 8), "input weight bias running_mean running_var training momentum eps");
  EXPECT_EQ(argument_names("_to_copy", 2), "self dtype");
  for (const char* name : {"convolution", "_convolution"})
    EXPECT_EQ(argument_names(name, 7), "input weight bias stride padding dilation transposed");
  EXPECT_EQ(argument_names("convolution_backward", 8),
            "grad_output input weight bias_sizes stride padding dilation transposed");
  EXPECT_EQ(aten_schema("convolution_backward").arguments().back().name(), "output_mask");
  for (const char* name : {"_cudnn_rnn", "_cudnn_rnn_backward"}) EXPECT_EQ(argument_names(name, 2), "input weight");
  EXPECT_EQ(argument_names("mkldnn_rnn_layer", 3), "input weight0 weight1");
  EXPECT_EQ(argument_names("mkldnn_rnn_layer_backward", 3), "input weight1 weight2");
  for (const char* kind : {"flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"}) {
    const std::string name = std::string("_scaled_dot_product_") + kind;
    EXPECT_EQ(argument_names(name, 3), "query key value");
    EXPECT_TRUE(argument_names(name + "_backward", 4).ends_with(" query key value")) << name;
  }
}

TEST(UnitCompat, OperatorsAreRecognisedByTheirSchemas) {
  for (const char* name : {"t", "detach_", "zeros_like", "new_empty"}) EXPECT_TRUE(needs_no_values(aten_schema(name)));
  for (const char* name : {"mm", "clone", "relu_"}) EXPECT_FALSE(needs_no_values(aten_schema(name))) << name;
  for (const char* name : {"zeros", "randn", "arange"}) EXPECT_TRUE(uses_default_dtype(aten_schema(name))) << name;
  EXPECT_FALSE(uses_default_dtype(aten_schema("randint")));
  EXPECT_TRUE(takes_generator(aten_schema("uniform_")));
  EXPECT_EQ(generator_position(aten_schema("uniform_")), 3);
  for (const char* name : {"batch_norm", "native_batch_norm", "instance_norm", "cudnn_batch_norm"})
    EXPECT_EQ(std::ranges::count_if(aten_schema(name).arguments(), is_running_statistic), 2) << name;
  EXPECT_TRUE(has_fused_adam(torch::kCPU) && has_fused_adamw(torch::kCPU) && has_fused_sgd(torch::kCPU));
}

/// Gives every member a value, since LibTorch leaves undefined tensors and empty optionals out of an archive.
template <class Owner>
void expect_fields_as_serialized(Owner owner) {
  std::set<std::string> listed;
  for (const OptimizerField& field : fields_of(owner)) {
    listed.insert(field.name);
    const auto fill = []<class Value>(Value* value) {
      if constexpr (std::same_as<Value, torch::Tensor>) {
        *value = torch::ones({1});
      } else if constexpr (requires { value->has_value(); }) {
        value->emplace();
      }
    };
    std::visit(fill, field.value);
  }
  torch::serialize::OutputArchive output(std::make_shared<torch::jit::CompilationUnit>());
  owner.serialize(output);
  std::stringstream bytes;
  output.save_to(bytes);
  torch::serialize::InputArchive input;
  input.load_from(bytes);
  EXPECT_THAT(input.keys(), ::testing::UnorderedElementsAreArray(listed)) << c10::demangle_type<Owner>();
}

TEST(UnitCompat, OptimizersHaveNoFieldThatHeddleDoesNotList) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  const auto expect_each = [](const auto&... owners) { (expect_fields_as_serialized(owners), ...); };
  expect_each(SGDOptions(0.1), AdamOptions(), AdamWOptions(), AdagradOptions(), RMSpropOptions(), LBFGSOptions());
  expect_each(SGDParamState(), AdamParamState(), AdamWParamState(), AdagradParamState(), RMSpropParamState(),
              LBFGSParamState());
}

TEST(UnitCompat, OptimizersKeyTheirStateByATensorsIdentity) {
  const auto weight = torch::ones({2});
  weight.mutable_grad() = torch::ones({2});
  torch::optim::Adam optimizer({weight}, 0.1);
  optimizer.step();
  EXPECT_EQ(optimizer.state().count(identity_of(weight)), 1);
  EXPECT_NE(identity_of(weight.view({2})), identity_of(weight));
}

TEST(UnitCompat, AutogradNoticesABumpedOrSharedVersion) {
  const auto weight = torch::ones({2}, torch::requires_grad());
  const auto source = torch::ones({2});
  share_version(weight, source);
  const auto loss = (weight * weight).sum();
  const VersionWatch watch(weight);
  EXPECT_FALSE(watch.has_changed());
  bump_version(source);
  EXPECT_TRUE(watch.has_changed());
  EXPECT_EQ(version_of(weight), 1);
  EXPECT_TRUE(throws<c10::Error>([&] { loss.backward(); }, {"inplace"}));
}

TEST(UnitCompat, TheGraphListsItsLeavesAndTheOrderOfTheirFirstUse) {
  const auto early = torch::ones({1}, torch::requires_grad());
  const auto late = torch::ones({1}, torch::requires_grad());
  const auto loss = (early.exp() * late * early).sum();
  std::vector<GraphLeaf> leaves = leaves_of(loss);
  ASSERT_EQ(leaves.size(), 2);
  std::ranges::sort(leaves, {}, &GraphLeaf::first_use);
  EXPECT_TRUE(leaves[0].tensor.is_same(early) && leaves[1].tensor.is_same(late));
  EXPECT_LT(leaves[0].first_use, leaves[1].first_use);
  EXPECT_EQ(leaves[0].accumulator.get(), accumulator_of(early).get());
}

TEST(UnitCompat, AGradientTransformChangesOnlyTheGradientsThatArriveWhileItLives) {
  const auto weight = torch::ones({1}, torch::requires_grad());
  const auto loss = (weight * 8).sum();
  {
    const GradientTransform halve(accumulator_of(weight), [](const torch::Tensor& gradient) { return gradient / 2; });
    loss.backward({}, /*retain_graph=*/true);
  }
  loss.backward();
  EXPECT_EQ(weight.grad().item<float>(), 4 + 8);
}

TEST(UnitCompat, ABackwardPassIsToldFromOtherCode) {
  const auto weight = torch::ones({1}, torch::requires_grad());
  bool inside = false;
  weight.register_hook([&](const torch::Tensor& /*gradient*/) { inside = in_backward_pass(); });
  torch::autograd::grad({weight.sum()}, {weight});
  EXPECT_TRUE(inside);
  EXPECT_FALSE(in_backward_pass());
}

TEST(UnitCompat, AutogradSavesTensorsThroughTheScopesHooks) {
  struct Doubling final : SavedTensorHooks {
    void call_pack_hook(const at::Tensor& tensor) override { kept = tensor.detach(); }
    at::Tensor call_unpack_hook() override { return 2 * kept; }
    at::Tensor kept;
  };
  const auto weight = torch::ones({1}, torch::requires_grad());
  const SavedTensorScope scope([] { return std::make_unique<Doubling>(); });
  (weight * torch::full({1}, 3.0)).sum().backward();
  EXPECT_EQ(weight.grad().item<float>(), 6);
}

TEST(UnitCompat, ThreadModesCarryGradModeAndKeysToAnotherThread) {
  const torch::NoGradGuard no_grad;
  const OperatorNames watch;
  const ThreadModes modes;
  std::thread([&] {
    const ThreadModesGuard guard(modes);
    EXPECT_FALSE(torch::GradMode::is_enabled());
    EXPECT_TRUE(thread_has_key(kInterceptKey));
  }).join();
}

TEST(UnitCompat, TensorsComeFromAReplacedAllocator) {
  struct Counting final : c10::Allocator {
    c10::DataPtr allocate(std::size_t bytes) override {
      total += bytes;
      void* data = allocate_as_libtorch(bytes);
      return {data, data, &std::free, c10::kCPU};
    }
    void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
    std::size_t total = 0;
  } counting;
  c10::Allocator* before = current_cpu_allocator();
  replace_cpu_allocator(&counting);
  EXPECT_FALSE(cpu_allocator_is_default());
  torch::empty({10});
  empty_on_cpu({3}, torch::kDouble);
  replace_cpu_allocator(before);
  EXPECT_EQ(counting.total, 40 + 24);
}

TEST(UnitCompat, ParallelWorkCoversTheRangeOnceOnSeveralThreadsAndRethrows) {
  const int threads_before = torch::get_num_threads();
  torch::set_num_threads(2);
  std::vector<std::thread::id> threads(1000);
  std::atomic<std::int64_t> covered = 0;
  in_parallel(1000, 1, [&](std::int64_t first, std::int64_t end) {
    std::fill(threads.begin() + first, threads.begin() + end, std::this_thread::get_id());
    covered += end - first;
  });
  EXPECT_EQ(covered, 1000);
  EXPECT_EQ(std::ranges::count(threads, std::thread::id()), 0);
  EXPECT_NE(threads.front(), threads.back());
  const auto fail_last = [](std::int64_t /*first*/, std::int64_t end) {
    if (end == 1000) throw CheckpointError("the last part");
  };
  EXPECT_TRUE(throws<CheckpointError>([&] { in_parallel(1000, 1, fail_last); }, {"the last part"}));
  torch::set_num_threads(threads_before);
}

TEST(UnitCompat, GeneratorsFollowManualSeed) {
  torch::manual_seed(7);
  EXPECT_EQ(default_generator().current_seed(), 7);
  EXPECT_TRUE(near(torch::rand({4}, make_cpu_generator(7)), torch::rand({4}), 0));
}

TEST(UnitCompat, Bfloat16RoundsTiesToEven) {
  c10::BFloat16 value;
  store_rounded(value, 257);  // neighbours are 2 apart here
  EXPECT_EQ(static_cast<float>(value), 256);
  store_rounded(value, 259);
  EXPECT_EQ(static_cast<float>(value), 260);
}

/// Takes a tensor's post-accumulate slot, as a program would.
void count_gradients(const torch::Tensor& tensor, int& calls) {
  struct Counter final : torch::autograd::PostAccumulateGradHook {
    explicit Counter(int& target) : count(target) {}
    void operator()(const torch::Tensor& /*tensor*/) override { ++count; }
    int& count;
  };
  torch::autograd::impl::set_post_acc_grad_hooks(tensor, std::make_unique<Counter>(calls));
}

TEST(UnitCompat, TheGradientHookRunsAfterAccumulationAndGivesTheSlotBack) {
  const auto weight = torch::ones({1});
  int own_calls = 0;
  count_gradients(weight, own_calls);
  std::vector<float> seen;
  {
    const GradientHook hook(weight, [&] { seen.push_back(weight.grad().item<float>()); });
    weight.set_requires_grad(true);
    for (int pass = 0; pass < 2; ++pass) (weight * 3).sum().backward();
    torch::autograd::grad({weight.sum()}, {weight});
    EXPECT_TRUE(hook.is_installed());
  }
  weight.sum().backward();
  EXPECT_THAT(seen, ::testing::ElementsAre(3, 6));
  EXPECT_EQ(own_calls, 3);
}

TEST(UnitCompat, AReplacedGradientHookIsAnErrorAndItsParameterIsStillKnown) {
  auto fabric = launch_job();
  const torch::nn::Linear layer(2, 2);
  int calls = 0;
  {
    const auto model = fabric.setup(layer);
    const Parameter* parameter = Parameter::of(layer->bias);
    ASSERT_NE(parameter, nullptr);
    EXPECT_NO_THROW(require_listening(*parameter));
    count_gradients(layer->bias, calls);
    EXPECT_EQ(Parameter::of(layer->bias), parameter);
    EXPECT_TRUE(throws<UsageError>([&] { require_listening(*parameter); }, {"replaced", "\"bias\"", "before setup"}));
  }
  layer->bias.sum().backward();
  EXPECT_EQ(calls, 1) << "Heddle leaves a hook that is not its own";
}

TEST(UnitCompatPng, MinizWritesTheSizeAndTheColourTypeWherePngHasThem) {
  const std::string file = encode_png(torch::zeros({2, kLongestPngSide, 3}, torch::kByte));
  EXPECT_EQ(file.substr(0, 8), "\x89PNG\r\n\x1A\n");
  EXPECT_EQ(file.substr(12, 14), std::string("IHDR\0\0\xFF\xFF\0\0\0\2\x08\2", 14));
  EXPECT_LT(file.size(), 1000) << "it compresses";
}

}  // namespace
}  // namespace heddle::testing
