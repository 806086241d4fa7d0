#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

// Each test trains through Heddle on the ranks' batches, and with plain LibTorch on the joined batch.
namespace heddle::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

constexpr int kSteps = 6;

struct Parity : ::testing::TestWithParam<ModuleOptions> {
  Fabric fabric = launch_job();
  int rank = fabric.global_rank();
  int ranks = fabric.world_size();

  /// The usual loop, on both sides.
  template <class MakeModel, class MakeOptimizer>
  void expect_parity(const MakeModel& make_model, const MakeOptimizer& make_optimizer, bool set_to_none = true) {
    auto plain = make_model();
    auto plain_optimizer = make_optimizer(plain->parameters());
    auto model = fabric.setup(make_model(), GetParam());
    auto optimizer = fabric.setup(make_optimizer(model->parameters()));
    for (int step = 0; step < kSteps; ++step) {
      const Batch joined = joined_batch(fabric, step);
      plain_optimizer.zero_grad(set_to_none);
      loss_of(plain, joined).backward();
      plain_optimizer.step();
      optimizer.zero_grad(set_to_none);
      fabric.backward(loss_of(model, own_rows(fabric, joined)));
      optimizer.step();
    }
    EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
    EXPECT_FALSE(all_near(weights_of(fabric, model), make_model()->parameters(), 1e-3)) << "nothing was learned";
  }
};

INSTANTIATE_TEST_SUITE_P(, Parity, ::testing::Values(ModuleOptions{}, kSmallBuckets),
                         [](const auto& param) { return param.index == 0 ? "OneBucket" : "ManyBuckets"; });

using Tensors = std::vector<torch::Tensor>;
const auto kMlp = [] { return make_mlp(); };
const auto kSgd = [](const Tensors& p) {
  return optim::SGD(p, optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
};
const auto kAdam = [](const Tensors& p) { return optim::Adam(p, 0.01); };

TEST_P(Parity, EveryElementwiseOptimizer) {
  expect_parity(kMlp, kSgd);
  expect_parity(kMlp, kAdam);
  expect_parity(kMlp, [](const Tensors& p) { return optim::AdamW(p, optim::AdamWOptions(0.01).amsgrad(true)); });
  expect_parity(kMlp, [](const Tensors& p) { return optim::Adagrad(p, 0.05); });
  expect_parity(kMlp, [](const Tensors& p) { return optim::RMSprop(p, optim::RMSpropOptions(0.003).momentum(0.5)); });
}

TEST_P(Parity, GradientsZeroedInPlace) { expect_parity(kMlp, kSgd, /*set_to_none=*/false); }

TEST_P(Parity, ParameterGroupsAndFrozenParameters) {
  const auto partly_frozen = [] {
    auto model = make_mlp();
    model->parameters()[2].set_requires_grad(false);
    return model;
  };
  expect_parity(partly_frozen, [](const Tensors& p) {
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(Tensors{p[0], p[2], p[4]}, std::make_unique<optim::AdamWOptions>(0.02));
    groups.emplace_back(Tensors{p[1], p[3], p[5]}, std::make_unique<optim::AdamWOptions>(0.005));
    return optim::AdamW(groups);
  });
}

TEST_P(Parity, TiedParameters) {
  const auto tied = [] {
    torch::manual_seed(2);
    const nn::Linear shared(6, 6);
    const nn::Linear head(6, 3);
    return nn::Sequential(shared, nn::Tanh(), shared, nn::Tanh(), head);
  };
  expect_parity(tied, kAdam);
  expect_parity(tied, kSgd);
}

TEST_P(Parity, ChannelsLastConvolution) {
  const auto convolutional = [] {
    torch::manual_seed(3);
    nn::Conv2d convolution(nn::Conv2dOptions(3, 3, {2, 1}));
    convolution->weight.set_data(convolution->weight.detach().contiguous(torch::MemoryFormat::ChannelsLast));
    return nn::Sequential(nn::Unflatten(1, std::vector<std::int64_t>{3, 2, 1}), convolution, nn::Flatten());
  };
  expect_parity(convolutional, kAdam);
}

TEST_P(Parity, AccumulationWithAndWithoutSync) {
  auto plain = make_mlp();
  auto plain_optimizer = kSgd(plain->parameters());
  auto model = fabric.setup(make_mlp(), GetParam());
  auto optimizer = fabric.setup(kSgd(model->parameters()));
  for (int step = 0; step < kSteps; ++step) {
    plain->zero_grad();
    model->zero_grad();
    for (const int part : {0, 1, 2, 3}) {
      const Batch joined = joined_batch(fabric, (4 * step) + part);
      (loss_of(plain, joined) / 4).backward();
      fabric.backward(loss_of(model, own_rows(fabric, joined)) / 4, {.sync = part % 2 == 1});
    }
    plain_optimizer.step();
    optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_P(Parity, ClippingByNormAndByValue) {
  for (const ClipOptions& clip :
       {ClipOptions{.max_norm = 0.1}, ClipOptions{.max_value = 0.02},
        ClipOptions{.max_norm = 0.05, .norm_type = INFINITY}, ClipOptions{.max_norm = 100.0}}) {
    auto plain = make_mlp();
    auto plain_optimizer = kSgd(plain->parameters());
    auto model = fabric.setup(make_mlp(), GetParam());
    auto optimizer = fabric.setup(kSgd(model->parameters()));
    for (int step = 0; step < 3; ++step) {
      const Batch joined = joined_batch(fabric, step);
      plain_optimizer.zero_grad();
      loss_of(plain, joined).backward();
      const double norm = nn::utils::clip_grad_norm_(plain->parameters(), clip.max_norm.value_or(1e9), clip.norm_type);
      if (clip.max_value) nn::utils::clip_grad_value_(plain->parameters(), *clip.max_value);
      plain_optimizer.step();
      optimizer.zero_grad();
      fabric.backward(loss_of(model, own_rows(fabric, joined)));
      EXPECT_NEAR(fabric.clip_gradients(optimizer, clip).item<double>(), norm, 1e-5);
      optimizer.step();
    }
    EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
  }
}

struct Experts : nn::Module {
  Experts() {
    torch::manual_seed(4);
    for (int i = 0; i < 5; ++i) heads.push_back(register_module("head" + std::to_string(i), nn::Linear(6, 3)));
    trunk = register_module("trunk", nn::Linear(6, 6));
  }
  torch::Tensor forward(const torch::Tensor& x, int expert) { return heads[expert](trunk(x).tanh()); }

  std::vector<nn::Linear> heads;
  nn::Linear trunk = nullptr;
};

TEST_P(Parity, ParametersUnusedOnSomeRanksOrOnAll) {
  Experts plain;
  auto plain_optimizer = kSgd(plain.parameters());  // its weight decay would move a head that was given a zero gradient
  auto model = fabric.setup(Experts(), GetParam());
  auto optimizer = fabric.setup(kSgd(model->parameters()));
  for (int step = 0; step < kSteps; ++step) {
    plain_optimizer.zero_grad();
    optimizer.zero_grad();
    for (const int part : {0, 1}) {
      const Batch joined = joined_batch(fabric, (2 * step) + part);
      const auto expert_of = [&](int source) { return ((source * (step + 1)) + (part * step)) % 4; };  // never head 4
      for (int source = 0; source < ranks; ++source) {
        const auto output = plain.forward(joined.data.chunk(ranks)[source], expert_of(source));
        (nn::functional::cross_entropy(output, joined.target.chunk(ranks)[source]) / ranks).backward();
      }
      const Batch own = own_rows(fabric, joined);
      fabric.backward(nn::functional::cross_entropy(model(own.data, expert_of(rank)), own.target), {.sync = part == 1});
    }
    plain_optimizer.step();
    optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain.parameters()));
  EXPECT_FALSE(model.unwrap()->heads[4]->weight.grad().defined());
}

TEST_P(Parity, ParametersUnfrozenAndAddedMidway) {
  const auto train = [&](auto& model, auto& optimizer, const auto& backward) {
    for (int step = 0; step < kSteps; ++step) {
      if (step == 2) {
        model->parameters()[0].set_requires_grad(true);
        optimizer.add_param_group(Tensors{model->parameters()[0]});
      }
      optimizer.zero_grad();
      backward(joined_batch(fabric, step));
      optimizer.step();
    }
  };
  const auto frozen = [] {
    auto model = make_mlp();
    for (int i = 0; i < 4; ++i) model->parameters()[i].set_requires_grad(false);
    return model;
  };
  auto plain = frozen();
  auto plain_optimizer = kAdam(Tensors{plain->parameters()[4], plain->parameters()[5]});
  train(plain, plain_optimizer, [&](const Batch& joined) { loss_of(plain, joined).backward(); });
  auto model = fabric.setup(frozen(), GetParam());
  auto optimizer = fabric.setup(kAdam(Tensors{model->parameters()[4], model->parameters()[5]}));
  train(model, optimizer, [&](const Batch& joined) { fabric.backward(loss_of(model, own_rows(fabric, joined))); });
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_P(Parity, GanWithAGradientPenalty) {
  const auto make_generator = [] {
    torch::manual_seed(5);
    return nn::Sequential(nn::Linear(6, 6), nn::Tanh());
  };
  const auto train = [&](auto& generator, auto& critic, auto& generator_optimizer, auto& critic_optimizer,
                         const auto& rows, const auto& backward) {
    for (int step = 0; step < kSteps; ++step) {
      const auto real = rows(joined_batch(fabric, step).data).clone().requires_grad_();
      const torch::Tensor fake = generator->forward(rows(joined_batch(fabric, 100 + step).data));
      critic_optimizer.zero_grad();
      const torch::Tensor score = critic->forward(real);
      const auto slope = torch::autograd::grad({score.sum()}, {real}, {}, true, /*create_graph=*/true)[0];
      backward(slope.square().sum(1).mean() - score.mean());
      backward(critic->forward(fake.detach()).mean());
      critic_optimizer.step();
      generator_optimizer.zero_grad();
      backward(-critic->forward(fake).mean());
      generator_optimizer.step();
    }
  };
  auto plain_generator = make_generator();
  auto plain_critic = make_mlp();
  auto plain_generator_optimizer = kAdam(plain_generator->parameters());
  auto plain_critic_optimizer = kSgd(plain_critic->parameters());
  train(plain_generator, plain_critic, plain_generator_optimizer, plain_critic_optimizer, std::identity(),
        [](const torch::Tensor& loss) { loss.backward(); });

  auto generator = fabric.setup(make_generator(), GetParam());
  auto critic = fabric.setup(make_mlp(), GetParam());
  auto generator_optimizer = fabric.setup(kAdam(generator->parameters()));
  auto critic_optimizer = fabric.setup(kSgd(critic->parameters()));
  train(
      generator, critic, generator_optimizer, critic_optimizer,
      [&](const torch::Tensor& joined) { return own_rows(fabric, joined); },
      [&](const torch::Tensor& loss) { fabric.backward(loss); });
  EXPECT_TRUE(all_near(weights_of(fabric, generator), plain_generator->parameters()));
  EXPECT_TRUE(all_near(weights_of(fabric, critic), plain_critic->parameters()));
}

TEST_P(Parity, TwoModelsSharingATrunkOnOneOptimizer) {
  const auto build = [] {
    torch::manual_seed(6);
    const nn::Linear trunk(6, 6);
    const nn::Linear actor(6, 3);
    const nn::Linear critic(6, 3);
    Tensors parameters = {trunk->weight, trunk->bias, actor->weight, actor->bias, critic->weight, critic->bias};
    return std::tuple(nn::Sequential(trunk, actor), nn::Sequential(trunk, critic), parameters);
  };
  auto [plain_actor, plain_critic, plain_parameters] = build();
  auto plain_optimizer = kAdam(plain_parameters);
  auto [bare_actor, bare_critic, parameters] = build();
  auto built_first = kAdam(parameters);
  auto actor = fabric.setup(bare_actor, GetParam());
  auto critic = fabric.setup(bare_critic, GetParam());
  auto optimizer = fabric.setup(std::move(built_first));
  for (int step = 0; step < kSteps; ++step) {
    const Batch joined = joined_batch(fabric, step);
    plain_optimizer.zero_grad();
    (loss_of(plain_actor, joined) + loss_of(plain_critic, joined)).backward();
    plain_optimizer.step();
    optimizer.zero_grad();
    fabric.backward(loss_of(actor, own_rows(fabric, joined)) + loss_of(critic, own_rows(fabric, joined)));
    optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, actor), plain_actor->parameters()));
  EXPECT_TRUE(all_near(weights_of(fabric, critic), plain_critic->parameters()));
}

// Checkpointing in the old style: its backward runs a backward of its own, which the loss's graph does not show.
struct Nested : torch::autograd::Function<Nested> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x, nn::Linear* layer) {
    context->save_for_backward({x});
    context->saved_data["layer"] = reinterpret_cast<std::int64_t>(layer);
    return (*layer)(x);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const torch::AutoGradMode recording(true);
    const auto x = context->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    (*reinterpret_cast<nn::Linear*>(context->saved_data["layer"].toInt()))(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

struct Reentrant : Experts {
  torch::Tensor forward(const torch::Tensor& x) {
    const auto hidden = Nested::apply(Nested::apply(x.detach().requires_grad_(), &trunk).tanh(), &trunk);
    return heads[0](trunk(hidden)) + Nested::apply(hidden, &heads[1]);
  }
};

TEST_P(Parity, NestedBackwardPasses) {
  expect_parity([] { return std::make_shared<Reentrant>(); }, kSgd);
}

TEST_P(Parity, MaskedMeanWithUnequalOrEmptyMasks) {
  for (const int kept_elsewhere : {1, 0}) {
    auto plain = make_mlp();
    auto plain_optimizer = kSgd(plain->parameters());
    auto model = fabric.setup(make_mlp(), GetParam());
    auto optimizer = fabric.setup(kSgd(model->parameters()));
    const Batch joined = joined_batch(fabric, 0, 8);
    const auto position = torch::arange(8 * ranks);
    const auto mask = (position < 8) | (position % 8 < kept_elsewhere);

    const auto expected = plain->forward(joined.data).square().sum(1).masked_select(mask).mean();
    expected.backward();
    plain_optimizer.step();
    const auto junk = torch::zeros({8 * ranks}).masked_fill(~mask, NAN);
    const auto values = model(own_rows(fabric, joined.data)).square().sum(1) + own_rows(fabric, junk);
    const auto loss = fabric.masked_mean(values, own_rows(fabric, mask.to(torch::kFloat)));
    fabric.backward(loss);
    optimizer.step();
    EXPECT_TRUE(near(loss, expected));
    EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters(), 1e-6));
  }
}

}  // namespace
}  // namespace heddle::testing
