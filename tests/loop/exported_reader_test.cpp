#include "checkpoint/format/pt2/expression.h"
#include "compat/operator_watch.h"
#include "loop/exported_files.h"
#include "support/notices.h"

namespace heddle::testing::exported_reader {
namespace {

using ::testing::ElementsAre;
using torch::Tensor;
using Rest = std::tuple<Tensor, Tensor, std::int64_t, std::optional<Tensor>, Tensor>;

struct DrawCounter final : OperatorWatch {
  void before(const c10::FunctionSchema& schema, std::span<const c10::IValue> /*arguments*/) override {
    count += schema.name() == "aten::dropout" || schema.name() == "aten::scaled_dot_product_attention" ? 1 : 0;
  }
  std::int64_t count = 0;
};

Tensor longs(c10::IntArrayRef sizes) { return torch::ones(sizes, torch::kLong); }

auto call_regions(ExportedModule& model, const Tensor& x, const Tensor& odd, const Tensor& pairs) {
  const auto more = std::tuple(odd, std::vector{pairs});
  return model.forward<std::pair<Tensor, Rest>>(x, more, 5, torch::eye(x.size(0), 4, torch::kBool));
}

TEST(ExportedFiles, KeepPythonsTreeClassesTiesAndFrozenParameters) {
  for (const char* name : {"language-2.11", "language-2.16"}) {
    const auto model = std::make_shared<ExportedModule>(archive_named(name));
    const auto parameters = model->named_parameters();
    EXPECT_THAT(parameters.keys(),
                ElementsAre("embed.weight", "blocks.0.norm.weight", "blocks.0.qkv.weight", "blocks.0.qkv.bias",
                            "blocks.0.out.weight", "blocks.0.out.bias", "blocks.1.norm.weight", "blocks.1.qkv.weight",
                            "blocks.1.qkv.bias", "blocks.1.out.weight", "blocks.1.out.bias"));
    EXPECT_FALSE(parameters["blocks.0.norm.weight"].requires_grad());
    EXPECT_TRUE(parameters["blocks.1.norm.weight"].requires_grad());
    const auto modules = model->named_modules();
    EXPECT_TRUE(modules["head"]->parameters()[0].is_same(parameters["embed.weight"]));
    EXPECT_EQ(model->name(), "Language");
    EXPECT_EQ(modules["blocks.1"]->name(), "Block");
    EXPECT_EQ(modules["blocks.1.drop"]->name(), "Dropout");
    EXPECT_TRUE(model->buffers().empty()) << "no state dict has a buffer that is not persistent";

    model->eval();
    const Tensor ids = known("language.ids");
    const Tensor mask = known("language.mask");
    EXPECT_TRUE(near(model->forward(ids, mask), known("language.logits")));
    using Outputs = std::map<std::string, Tensor>;
    EXPECT_TRUE(near(model->forward<Outputs>(ids.slice(0, 0, 1), mask.slice(0, 0, 1)).at("logits"),
                     known("language.logits").slice(0, 0, 1)));
  }
}

TEST(ExportedFiles, RunRegionsBranchesAndArithmeticAsPythonsModelDoes) {
  for (const char* name : {"regions-2.11", "regions-2.16"}) {
    ExportedModule model(archive_named(name));
    for (const std::string call : {"0", "1"}) {
      const auto of_call = [&](const char* what) { return known(c10::str("regions.", what, call)); };
      model.zero_grad();
      const auto [out, rest] = call_regions(model, of_call("x"), of_call("odd"), of_call("pairs"));
      out.sum().backward();
      const auto& [best, sum, product, nothing, mean] = rest;
      EXPECT_TRUE(all_near({out, best, sum, mean},
                           {of_call("out"), of_call("best"), of_call("odd").sum(), of_call("mean")}, 1e-4));
      EXPECT_EQ(product, of_call("x").size(0) * 5);
      EXPECT_FALSE(nothing);
      EXPECT_TRUE(near(model.named_parameters()["linear.weight"].grad(), of_call("gradient"), 1e-3));
    }
    EXPECT_TRUE(all_near(model.buffers(), {known("regions.total"), known("regions.scale")}));
  }
}

TEST(ExportedFiles, RefuseInputsOutsideTheExportAndNameThem) {
  ExportedModule language(archive_named("language-2.16"));
  const auto refuses = [&](const auto& call, std::initializer_list<std::string> parts) {
    return throws<UsageError>([&] { call(); }, parts);
  };
  EXPECT_TRUE(refuses([&] { language.forward(longs({2, 401}), longs({2, 401})); },
                      {"language-2.16.pt2", "dimension 1 of \"ids\" is 401", "at most 400"}));
  EXPECT_TRUE(refuses([&] { language.forward(longs({2, 5}), longs({3, 5})); },
                      {"dimension 0 of \"mask\" is 3", "must be 2", "\"ids\""}));
  EXPECT_TRUE(
      refuses([&] { language.forward(longs({5}), longs({5})); }, {"\"ids\" has the shape [5]", "2 dimensions"}));
  EXPECT_TRUE(
      refuses([&] { language.forward(torch::ones({2, 5}), longs({2, 5})); }, {"\"ids\" is Float[2, 5]", "Long"}));
  EXPECT_TRUE(refuses([&] { language.forward(longs({2, 5})); }, {"given 1", "ids, mask"}));

  ExportedModule convnet(archive_named("convnet"));
  EXPECT_TRUE(refuses([&] { convnet.forward(torch::ones({2, 3, 9, 9})); },
                      {"dimension 1 of \"images\" is 3", "fixed it at 2", "dynamic_shapes"}));

  ExportedModule regions(archive_named("regions-2.16"));
  const auto with_rows = [&](std::int64_t rows, std::int64_t odd) {
    call_regions(regions, torch::ones({rows, 4}), torch::ones({odd}), torch::ones({2 * rows, 4}));
  };
  EXPECT_TRUE(refuses([&] { with_rows(2, 5); }, {"\"x\" is 2", "at least 3"}));
  EXPECT_TRUE(refuses([&] { with_rows(4, 8); }, {"\"more.odd\" is 8", "must be 9"}));
  const Tensor x = torch::ones({3, 4});
  const auto more = std::tuple(torch::ones({7}), std::vector{torch::ones({6, 4})});
  const Tensor mask = torch::eye(3, 4, torch::kBool);
  EXPECT_TRUE(refuses([&] { regions.forward(x, more, 5, false, mask); }, {"\"halves\" is False", "fixed it at True"}));
  EXPECT_TRUE(refuses([&] { regions.forward(x, x, 5, mask); }, {"\"more\" is Tensor", "odd, pairs"}));
  EXPECT_TRUE(
      refuses([&] { regions.forward(x, more, 5, true, mask); }, {"returns {out: Tensor, rest: (", "std::tuple"}));
}

TEST(ExportedFiles, CheckTheExportsConditionsOrSayThatTheyCannot) {
  const ScratchFolder folder;
  const auto with_guard = [&](const std::string& guard) {
    return edited(archive_named("adapted"), folder.path() / "a.pt2", R"("guards_code": [)",
                  R"("guards_code": [")" + guard + '"');
  };
  ExportedModule model(with_guard("(L['x'].size()[0] % 3) == 1 and not max(L['x'].size()[0], 5) >= 2**3"));
  EXPECT_EQ(model.forward(torch::ones({7, 6})).size(0), 7);
  for (const std::int64_t rows : {6, 10}) {
    EXPECT_TRUE(throws<UsageError>([&] { model.forward(torch::ones({rows, 6})); },
                                   {c10::str("dimension 0 of \"x\" is ", rows), "only if (L['x']"}));
  }
  const fs::path odd = with_guard("__import__('os').getpid()");
  EXPECT_TRUE(is_one_notice(stderr_of([&] { ExportedModule{odd}; }), {"__import__", "cannot check"}));
}

TEST(ExportedFiles, DoArithmeticAsPythonDoes) {
  const auto value_of = [](const char* text) {
    return checkpoint::pt2::Expression(text, [](const auto&) { return 0; }).evaluate({});
  };
  using checkpoint::pt2::Number;
  for (const auto& [text, expected] : std::initializer_list<std::pair<const char*, Number>>{
           {"-7 // 2", std::int64_t{-4}},
           {"-7 % 3", std::int64_t{2}},
           {"7 % -3", std::int64_t{-2}},
           {"-2**2 + 2**3**2", std::int64_t{508}},
           {"10 - 3 - 2", std::int64_t{5}},
           {"7 / 2", 3.5},
           {"math.floor(2.5e-1 * 10)", std::int64_t{2}},
           {"round(2.5)", std::int64_t{2}},
           {"1 << 4 | 3", std::int64_t{19}},
           {"1 > 2 or 3 != 4", true},
           {"Add(Mul(Integer(-2), Integer(3)), FloorDiv(Integer(9), Integer(2)))", std::int64_t{-2}}}) {
    EXPECT_EQ(value_of(text), expected) << text;
  }
  EXPECT_FALSE(value_of("1 // 0"));
  EXPECT_FALSE(value_of("2**64"));
}

TEST(ExportedFiles, UseRunningStatisticsAfterEvalAndLeaveThemAlone) {
  for (const char* name : {"convnet", "convnet-decomposed"}) {
    ExportedModule model(archive_named(name));
    torch::optim::SGD optimizer(model.parameters(), 0.5);
    const std::string said = stderr_of([&] {
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        const Tensor loss = torch::cross_entropy_loss(model.forward(known("convnet.images")), known("convnet.targets"));
        EXPECT_TRUE(near(loss, known("convnet.losses")[step])) << name;
        loss.backward();
        optimizer.step();
      }
      model.eval();
      EXPECT_TRUE(near(model.forward(known("convnet.images")), known("convnet.logits"))) << name;
      model.train();
      model.named_children()["norm"]->eval();
      EXPECT_TRUE(near(model.forward(known("convnet.images").slice(0, 0, 1)), known("convnet.logits").slice(0, 0, 1)));
    });
    EXPECT_TRUE(name == std::string("convnet") ? ::testing::AssertionResult(said.empty())
                                               : is_one_notice(said, {"run_decompositions"}));
    EXPECT_TRUE(near(model.named_buffers()["norm.running_mean"], known("convnet.running_mean")));
    EXPECT_EQ(model.named_buffers()["norm.num_batches_tracked"].item<int>(), 3);
  }
}

TEST(ExportedFiles, WarnOnceOfWhatEvalLeavesOn) {
  ExportedModule model(archive_named("noisy"));
  const std::string said = stderr_of([&] {
    for (int time = 0; time < 2; ++time) {
      model.eval();
      EXPECT_TRUE(near(model.forward<std::vector<Tensor>>(known("noisy.x"))[0], known("noisy.states")));
    }
  });
  EXPECT_TRUE(is_one_notice(said, {"noisy.pt2", "aten::randn_like"}));
  EXPECT_THAT(said, ::testing::Not(::testing::HasSubstr("gru")));
  ExportedModule writer(archive_named("regions-2.16"));
  EXPECT_TRUE(is_one_notice(stderr_of([&] { writer.eval(); }), {"writes to scale", "writes to total"}));
}

TEST(ExportedFiles, SayOnceThatTheyWereExportedInEvalModeWhenTheyAreTrained) {
  ExportedModule model(archive_named("convnet-eval"));
  const auto call_twice = [&] {
    for (int time = 0; time < 2; ++time) model.forward(known("convnet.images"));
  };
  {
    const torch::NoGradGuard no_grad;
    EXPECT_EQ(stderr_of(call_twice), "");
  }
  EXPECT_TRUE(is_one_notice(stderr_of(call_twice), {"convnet-eval.pt2", "eval mode", "model.train()"}));
}

TEST(ExportedFiles, RecomputeTheNamedClassesAndGiveTheSameGradients) {
  std::vector<std::vector<Tensor>> gradients;
  std::vector<std::int64_t> draws;
  for (const auto& classes : {std::vector<std::string>(), {"Block", "RmsNorm"}}) {
    ExportedModule model(archive_named("language-2.16"), {.recompute = classes});
    torch::manual_seed(1);
    DrawCounter counter;
    const Tensor loss = model.forward(known("language.ids"), known("language.mask")).square().mean();
    loss.backward();
    draws.push_back(counter.count);
    gradients.emplace_back();
    for (const Tensor& parameter : model.parameters()) {
      if (parameter.requires_grad()) gradients.back().push_back(parameter.grad());
    }
  }
  EXPECT_TRUE(all_near(gradients[1], gradients[0], 0));
  EXPECT_THAT(draws, ElementsAre(4, 8)) << "backward repeats the two dropouts of each block, once";
  EXPECT_TRUE(throws<UsageError>([] { ExportedModule(archive_named("language-2.16"), {.recompute = {"Blok"}}); },
                                 {"\"Blok\"", "Block, Dropout"}));
}

TEST(ExportedFiles, TakeOtherStridesAndRecomputeBlocksThatWriteToTheirInputs) {
  for (const char* name : {"idioms", "idioms-decomposed"}) {
    for (const auto& classes : {std::vector<std::string>(), {"InPlace"}}) {
      ExportedModule model(archive_named(name), {.recompute = classes});
      Tensor result;
      stderr_of([&] { result = model.forward(known("idioms.x").t().contiguous().t()); });
      result.square().sum().backward();
      EXPECT_TRUE(all_near({result, model.parameters()[0].grad()}, {known("idioms.result"), known("idioms.gradient")}))
          << name;
      EXPECT_EQ(model.named_buffers()["twice.norm.num_batches_tracked"].item<int>(), 2);
      EXPECT_TRUE(is_one_notice(stderr_of([&] { model.eval(); }), {"still writes to queue."}));
    }
  }
}

TEST(ExportedFiles, FillWithTheLargestNumberThatFitsAndLeaveFp32Alone) {
  for (const std::string precision : {"16-true", "16-mixed", "bf16-true", "bf16-mixed"}) {
    const auto model = launch_job(precision).setup(ExportedModule(archive_named("idioms")));
    EXPECT_TRUE(near(model(known("idioms.x")), known("idioms.result"), 0.04)) << precision;
  }
}

TEST(ExportedFiles, AreRefusedWithTheCause) {
  const ScratchFolder folder;
  const auto refuses = [&](const std::string& from, const std::string& to, std::initializer_list<std::string> parts) {
    const fs::path path = edited(archive_named("convnet"), folder.path() / "bad.pt2", from, to);
    return throws<CheckpointError>([&] { ExportedModule{path}; }, parts);
  };
  EXPECT_TRUE(
      refuses("aten.relu_.default", "mylib.relu.default", {"bad.pt2", "torch.ops.mylib.relu.default", "lacks"}));
  EXPECT_TRUE(refuses("torch.ops.aten.relu_.default", "os.system", {"os.system"}));
  EXPECT_TRUE(refuses("aten.relu_.default", "aten.from_file.default", {"aten.from_file", "files"}));
  EXPECT_TRUE(refuses(R"("major": 8)", R"("major": 9)", {"schema is version 9.20", "8.20"}));
  EXPECT_TRUE(refuses(R"("use_pickle": false)", R"("use_pickle": true)", {"conv.weight", "pickle"}));
  EXPECT_TRUE(refuses(R"({"as_int": 18})", R"({"as_int": 19})", {"conv.weight", "past the end"}));
  EXPECT_TRUE(refuses(R"("name": "stride")", R"("name": "step")", {"aten.conv2d", "step"}));
  EXPECT_TRUE(refuses(R"({"as_float": 0.1})", R"({"as_string": "x"})", {"batch_norm", "momentum"}));
  EXPECT_TRUE(refuses(R"({"as_float": 0.1})", R"({"as_future": 1})", {"as_future", "batch_norm"}));

  const fs::path newer =
      edited(archive_named("convnet"), folder.path() / "new.pt2", R"("minor": 20)", R"("minor": 99)");
  EXPECT_EQ(ExportedModule(newer).parameters().size(), 6U);
  for (const auto& [from, to] : {std::pair("as_float", "as_future"), {"relu_", "future"}}) {
    const fs::path path = edited(newer, folder.path() / "bad.pt2", from, to);
    EXPECT_TRUE(throws<CheckpointError>([&] { ExportedModule{path}; }, {"future", "schema is version 8.99"}));
  }
}

TEST(ExportedFiles, AreRefusedIfDamagedOrOfAnotherKind) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "file.pt2";
  const auto refuses = [&](std::initializer_list<std::string> parts) {
    return throws<CheckpointError>([&] { ExportedModule{path}; }, parts);
  };
  EXPECT_TRUE(refuses({"file.pt2"}));
  std::string bytes = bytes_in(archive_named("convnet"));
  write_bytes(path, bytes.substr(0, bytes.size() / 2));
  EXPECT_TRUE(refuses({"file.pt2", "cut short"}));
  const Tensor weight = ExportedModule(archive_named("convnet")).parameters()[0];
  bytes[bytes.find(std::string(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes()))] ^= 1;
  write_bytes(path, bytes);
  EXPECT_TRUE(refuses({"file.pt2", "CRC"}));
  torch::jit::Module("Script").save(path);
  EXPECT_TRUE(refuses({"TorchScript", "ScriptModule"}));
  write_bytes(path, bytes_in(fs::path(kFixtures) / "state_dict.pt"));
  EXPECT_TRUE(refuses({"torch.save", "load_weights"}));

  EXPECT_TRUE(
      throws<CheckpointError>([] { heddle::nn::ScriptModule{archive_named("convnet")}; }, {".pt2", "ExportedModule"}));
  EXPECT_TRUE(
      throws<CheckpointError>([] { launch_job().load_weights(archive_named("convnet"), torch::nn::Linear(1, 1)); },
                              {".pt2", "ExportedModule"}));
}

TEST(ExportedFiles, AScriptWarnsIfEvalCannotReachItsDropout) {
  const auto notices_for = [](const std::string& mode) {
    torch::jit::Module script("Net");
    script.register_attribute("training", c10::BoolType::get(), true);
    script.define("def forward(self, x):\n  return torch.dropout(x, 0.5, " + mode + ")\n");
    heddle::nn::ScriptModule model(script);
    return stderr_of([&] { model.eval(), model.eval(); });
  };
  EXPECT_TRUE(is_one_notice(notices_for("True"), {"aten::dropout", "ExportedModule"}));
  EXPECT_EQ(notices_for("self.training"), "");
}

}  // namespace
}  // namespace heddle::testing::exported_reader
