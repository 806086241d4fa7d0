// The direct kernels for attention, pooling, epilogues and small reductions, against LibTorch's operators.

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <atomic>

#include "compat/parallel.h"
#include "cpu/sparse_product.h"
#include "unit/passes_fixture.h"

namespace heddle::testing::passes {
namespace {

using ::testing::Not;

std::string plan_in(const std::string& text) { return text.substr(std::min(text.find("It runs as"), text.size())); }

/// NaN must be in the same places.
bool is_identical(const Tensors& actual, const Tensors& expected) {
  return std::ranges::equal(actual, expected,
                            [](const Tensor& a, const Tensor& b) { return a.allclose(b, 0, 0, true); });
}

TEST_F(UnitPasses, AttentionMatchesWithMasksCausalityAndSharedKeys) {
  for (int trial = 0; trial < 24 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    limit_product_lanes(16 >> (trial % 3));
    const auto [samples, key_heads, group] = std::array{up_to(3), up_to(3), trial % 5 == 0 ? up_to(3) : 1};
    const auto [queries, keys, width] = std::array{7 + up_to(150), up_to(200), up_to(trial % 6 == 0 ? 140 : 40)};
    std::optional<Tensor> mask;
    if (trial % 4 == 1) {
      mask = 20 * torch::randn({1, key_heads * group, queries, keys});
      mask->select(2, 5).fill_(-1e9);  // as for padding; its weights then do not sum to 1 in backward
    }
    if (trial % 4 == 2) {
      mask = torch::rand({samples, 1, queries, keys}) < 0.7;
      mask->select(2, 3).fill_(false);  // a query that may see nothing
    }
    const auto network = with_gradients([=](const Tensors& in) {
      return at::scaled_dot_product_attention(in[0].transpose(1, 2), in[1], in[2], mask, 0, trial % 4 == 0,
                                              trial % 7 == 0 ? std::optional(0.2) : std::nullopt, group > 1);
    });
    const auto draw = [&] {
      return Tensors{torch::randn({samples, queries, key_heads * group, width}),
                     torch::randn({samples, key_heads, keys, width}), torch::randn({samples, key_heads, keys, width})};
    };
    EXPECT_TRUE(contains(plan_in(expect_as_written(network, draw, 2e-5)), {"attention(", "attention backward("}));
  }
}

TEST_F(UnitPasses, ProductsApplyReluAndItsGradientExactly) {
  for (int trial = 0; trial < 30 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    limit_product_lanes(16 >> (trial % 3));
    const auto [rows, depth] = std::array{trial % 5 == 0 ? 1 : 12 + up_to(200), up_to(300)};
    const std::int64_t columns = trial % 5 == 1 ? 1 : 12 + up_to(140);
    const auto function = [](const Tensors& in) {
      const Tensor gate = in[3] * 1;
      return Tensors{torch::addmm(in[2], in[0], in[1].t()).relu(),
                     torch::threshold_backward(in[0].mm(in[1].t()), gate, 0)};
    };
    const auto integers = [](at::IntArrayRef sizes) { return torch::randint(-2, 3, sizes).to(torch::kFloat); };
    const Tensor special = torch::tensor({0.0F, -0.0F, 1.0F, -1.0F, 1e-42F, INFINITY, -INFINITY, NAN, -NAN});
    const auto specials = [&](at::IntArrayRef sizes) {
      return special.index({torch::randint(9, sizes, torch::kLong)});
    };
    // Adding 1 and taking it away leaves no subnormal addend, whose fate would depend on the order of the sums.
    const Tensors given = {integers({rows, depth}), integers({columns, depth}), specials({rows, columns}) + 1 - 1,
                           specials({rows, columns})};
    const auto compiled = fabric.compile(function, {.strict = true});
    EXPECT_TRUE(is_identical(compiled(given), function(given)));
    EXPECT_TRUE(contains(compiled.explain(), {"product and relu(", "product and relu backward("}));
  }
}

TEST_F(UnitPasses, ProductsThatPassOverZerosAreExactAndLoseNoNaN) {
  int sparse = 0;
  for (int trial = 0; trial < 36 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    limit_product_lanes(trial % 2 == 0 ? 16 : 8);
    const auto [rows, depth] = std::array{63 + up_to(230), trial % 5 == 0 ? 64 * up_to(3) : 63 + up_to(100)};
    const std::int64_t columns =
        (rows > 128 ? 0 : 128) + (trial % 7 == 0 ? 128 * up_to(4) : 127 + up_to(trial % 4 == 0 ? 400 : 150));
    const auto integers = [&](std::int64_t down, std::int64_t across) {
      const Tensor values = torch::randint(-2, 3, {down, across}).to(torch::kFloat);
      return up_to(2) == 1 ? values : values.t().contiguous().t();
    };
    const Tensors given = {integers(rows, depth), integers(depth, columns), integers(1, columns)[0],
                           integers(rows, columns).contiguous()};
    given[0].masked_fill_(torch::rand({rows, depth}) < (trial == 1 ? 1.0 : 0.5), -0.0);
    for (const float special : {INFINITY, -INFINITY, NAN}) {
      if (trial % 3 < 2) given[trial % 3][up_to(trial % 3 == 0 ? rows : depth) - 1][up_to(64) - 1] = special;
    }
    const auto function = [](const Tensors& in) {
      const Tensor gate = in[3] * 1;
      return Tensors{torch::addmm(in[2], in[0], in[1]).relu(), torch::threshold_backward(in[0].mm(in[1]), gate, 0),
                     torch::addmm(in[3], in[0], in[1])};
    };
    Tensors in_fp64;
    for (const Tensor& each : given) in_fp64.push_back(each.to(torch::kDouble));
    Tensors actual = fabric.compile(function, {.strict = true})(given);
    for (Tensor& each : actual) each = each.to(torch::kDouble);
    EXPECT_TRUE(is_identical(actual, function(in_fp64)));
    const FloatMatrix left{given[0].const_data_ptr<float>(), given[0].stride(0), given[0].stride(1)};
    sparse += suits_sparse_panels({left, {}, {}, nullptr, columns, rows, columns, depth}) ? 1 : 0;
  }
  EXPECT_EQ(sparse, product_lanes() >= 8 ? 36 : 0);
}

TEST_F(UnitPasses, AProductKeepsItsResultForOtherReadersAndWaitsForALaterGate) {
  const auto function = [](const Tensors& in) {
    const Tensor changed = in[1] * 1;
    const Tensors products = {in[0].mm(in[1]), in[1].mm(in[0]), in[0].mm(in[0]), in[1].mm(in[1]), in[0].mm(changed)};
    changed.neg_();
    return Tensors{products[0].relu() - products[0], torch::threshold_backward(products[1], changed, 0),
                   torch::threshold_backward(products[2], in[0] - 0.5, 0), products[3].t().relu(),
                   torch::threshold_backward(products[4], in[0], 0.5)};
  };
  const auto draw = [] { return Tensors{torch::randn({9, 9}), torch::randn({9, 9})}; };
  EXPECT_THAT(expect_as_written(function, draw, 1e-5), Not(HasSubstr("product and")));
}

TEST_F(UnitPasses, MaxPoolingWithChannelsLastPicksTheSamePixels) {
  for (int trial = 0; trial < 30 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const std::vector<std::int64_t> kernel = {up_to(4), up_to(4)};
    const std::vector<std::int64_t> stride = {up_to(3), up_to(3)};
    const std::vector<std::int64_t> padding = {up_to(1 + (kernel[0] / 2)) - 1, up_to(1 + (kernel[1] / 2)) - 1};
    // Few values make ties, which show in the gradient.
    const Tensor values = torch::tensor({0.0F, 1.0F, 1.0F, 2.0F, -INFINITY, -INFINITY, trial % 2 == 0 ? NAN : 3.0F});
    const Tensor choices =
        torch::randint(7, {1 + up_to(9), 3 + up_to(12), 3 + up_to(12), 15 + up_to(40)}, torch::kLong);
    const Tensors given = {values.index({choices}).permute({0, 3, 1, 2})};
    const auto function = [&](const Tensors& in) {
      const auto [maxima, places] = torch::max_pool2d_with_indices(in[0], kernel, stride, padding);
      return Tensors{
          maxima, places,
          torch::max_pool2d_with_indices_backward(places + 0.5, in[0], kernel, stride, padding, 1, false, places)};
    };
    const auto compiled = fabric.compile(function, {.strict = true});
    EXPECT_TRUE(is_identical(compiled(given), function(given)));
    const bool overlaps_much = kernel[0] * kernel[1] > 4 * stride[0] * stride[1];
    EXPECT_TRUE(
        contains(compiled.explain(), {"max-pooling(", overlaps_much ? "indices_backward" : "max-pooling backward("}));
  }
}

TEST_F(UnitPasses, SmallReductionsMatchOverAnyDimensions) {
  const auto function = [](const Tensors& in) {
    const Tensor& x = in[0];
    return Tensors{x.sum(),
                   x.mean(),
                   x.sum(-1),
                   x.mean(2, true),
                   x.mean({1, 2}),
                   x.mean(1),
                   x.mT().mean(2),
                   x.mean({0, 1, 2}),
                   x.sum(torch::kDouble),
                   x[0][0][0].mean(0),
                   torch::mse_loss(x, in[1]),
                   torch::mse_loss(x, in[1], at::Reduction::Sum),
                   torch::mse_loss(x, in[1][0]),
                   torch::mse_loss(x, in[1], at::Reduction::None)};
  };
  for (int trial = 0; trial < 8; ++trial) {
    const std::vector<std::int64_t> sizes = {up_to(3), up_to(3), up_to(trial < 4 ? 3 : 90)};
    const auto draw = [&] { return Tensors{torch::randn(sizes), torch::randn(sizes)}; };
    EXPECT_TRUE(contains(expect_as_written(function, draw, 2e-6), {"small sum", "small mean", "small mse_loss"}));
  }
}

TEST_F(UnitPasses, AnEmbeddingsGradientHasNothingOfTheMemoryThatItReuses) {
  const auto gradient =
      fabric.compile([](const Tensor& of_rows,
                        const Tensor& ids) { return torch::embedding_dense_backward(of_rows, ids, 999, -1, false); },
                     {.strict = true});
  for (int call = 0; call < 8; ++call) {
    const Tensor ids = torch::randint(999, {50}, torch::kLong);
    const Tensor expected = torch::zeros({999, 37}).index_add_(0, ids, torch::ones({50, 37}));
    Tensor actual = gradient(torch::ones({50, 37}), ids);
    EXPECT_TRUE(actual.view(torch::kInt).equal(expected.view(torch::kInt)));
    actual.select(1, call).fill_(call % 2 == 0 ? -0.0F : NAN);
  }
}

TEST(UnitParallel, PiecesCoverEachIndexOnce) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  at::set_num_threads(3);
  for (const std::int64_t count : {1, 2, 7, 1000}) {
    for (const std::int64_t threads : {1, 2, 3, 5}) {
      for (const std::int64_t piece : {1, 3, 400}) {
        std::vector<std::atomic<int>> visits(count);
        in_pieces(count, threads, piece, [&](std::int64_t first, std::int64_t end) {
          for (std::int64_t i = first; i < end; ++i) ++visits.at(i);
        });
        EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), count) << threads << " threads, pieces of " << piece;
      }
    }
  }
}

}  // namespace
}  // namespace heddle::testing::passes
