#include <cmath>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>

#include "checkpoint/folders.h"
#include "support/failures.h"
#include "support/training.h"

// Plays seeded random sequences of calls through Heddle and on a plain model. All ranks draw the same sequence.
namespace heddle::testing {
namespace {

/// A stem, two branches that a pass may take in either order or leave out, and a head.
struct ForkedNet : torch::nn::Module {
  static constexpr int kPaths = 5;
  /// Sees the input at depth 0, the stem's output at 1, the head's input at 2, and its output at 3.
  using Visitor = std::function<void(int depth, const torch::Tensor&)>;
  static constexpr int kDepths = 4;

  explicit ForkedNet(std::uint64_t seed) {
    torch::manual_seed(seed);
    stem = register_module("stem", torch::nn::Linear(6, 7));
    left = register_module("left", torch::nn::Linear(7, 7));
    right = register_module("right", torch::nn::Linear(7, 7));
    head = register_module("head", torch::nn::Linear(7, 3));
    gain = register_buffer("gain", torch::rand({7}) + 0.5);
  }

  torch::Tensor forward(const torch::Tensor& input, int path, const Visitor& visit) {
    const auto visited = [&](int depth, const torch::Tensor& x) {
      if (visit) visit(depth, x);
      return x;
    };
    // The buffer is copied because backward overwrites it with rank 0's while other graphs are open.
    torch::Tensor x = visited(1, stem(visited(0, input)).tanh() * gain.clone());
    if (path == 0 || path == 1) x = left(x).tanh();
    if (path == 0 || path == 2 || path == 3) x = right(x).tanh();
    if (path == 3) x = left(x).tanh();
    return visited(3, head(visited(2, x)));
  }

  torch::nn::Linear stem = nullptr, left = nullptr, right = nullptr, head = nullptr;
  torch::Tensor gain;
};

class SequencePlayer {
 public:
  /// The low bits of the seed choose the buckets, the optimizer and the response to a NaN loss.
  explicit SequencePlayer(unsigned seed)
      : random_(seed),
        one_bucket_(seed % 4 == 3),
        stops_(seed % 2 == (seed / 4) % 2),
        fabric_([&] {
          Options options = job_options("64-true");  // so that rounding stays far below any mistake
          options.non_finite_loss = std::string(stops_ ? "stop" : "skip");
          return launch(options);
        }()),
        model_(fabric_.setup(ForkedNet(1), one_bucket_ ? ModuleOptions{} : kSmallBuckets)) {
    plain_.to(torch::kDouble);
    const bool adam = (seed / 2) % 2 == (seed / 8) % 2;
    if (adam) {
      // A large epsilon, so that rounding in a gradient near zero is not blown up to a whole step.
      make_optimizers<torch::optim::Adam>(torch::optim::AdamOptions(0.02).eps(1e-3));
    } else {
      make_optimizers<torch::optim::SGD>(torch::optim::SGDOptions(0.05).momentum(0.8).weight_decay(0.01));
    }
    history_ = c10::str("seed ", seed, " (", one_bucket_ ? "one bucket" : "small buckets", adam ? ", Adam" : ", SGD",
                        stops_ ? ", stop" : ", skip", ") on rank ", fabric_.global_rank(), ", after the calls:");
  }

  /// Plays every call as often as its count says, in a random order.
  void play() {
    struct Card {
      const char* name;
      void (SequencePlayer::*call)();
      int count;
    };
    using Self = SequencePlayer;
    std::vector<Card> deck;
    for (const Card& card : std::initializer_list<Card>{{"forward", &Self::forward, 2},
                                                        {"autograd::grad", &Self::autograd_grad, 3},
                                                        {"evaluate on one rank", &Self::evaluate_alone, 2},
                                                        {"backward", &Self::backward, 2},
                                                        {"accumulate", &Self::accumulate, 2},
                                                        {"clip", &Self::clip, 1},
                                                        {"step", &Self::step, 3},
                                                        {"zero_grad", &Self::zero_grad, 2},
                                                        {"steady steps", &Self::steady_steps, 3},
                                                        {"step on different paths", &Self::step_on_different_paths, 2},
                                                        {"NaN loss", &Self::non_finite_loss, 1},
                                                        {"throw in forward", &Self::throw_in_forward, 1},
                                                        {"throw in backward", &Self::throw_in_backward, 2},
                                                        {"save", &Self::save, 1},
                                                        {"load", &Self::load, 1},
                                                        {"copy_weights", &Self::copy_weights, 1},
                                                        {"with_full_parameters", &Self::edit_full_parameters, 1},
                                                        {"freeze", &Self::freeze, 2},
                                                        {"add_param_group", &Self::add_group, 1}}) {
      deck.insert(deck.end(), card.count, card);
    }
    try {
      for (; !deck.empty(); deck.pop_back()) {
        std::swap(deck[draw(std::ssize(deck))], deck.back());  // std::shuffle differs between standard libraries
        note("\n  ", deck.back().name);
        (this->*deck.back().call)();
        compare_outputs();
      }
      note("\n  the end");
      check(all_near(weights_of(fabric_, model_), plain_.parameters(), kTolerance));
      check(all_near(model_->buffers(), plain_.buffers(), kTolerance));
    } catch (...) {
      ADD_FAILURE() << "an exception ended " << history_;
      throw;
    }
  }

 private:
  static constexpr double kTolerance = 1e-9;
  using Paths = std::vector<int>;  // one for each rank
  using States = std::map<void*, std::unique_ptr<torch::optim::OptimizerParamState>>;

  /// A forward pass on both sides. The plain loss is the mean of all ranks' losses.
  struct Pass {
    torch::Tensor input, loss, plain_input, plain_loss;
  };

  struct Saved {
    std::vector<torch::Tensor> values;
    States states;
    std::size_t groups;
  };

  // The calls.

  void forward() { open_pass_ = run_forward(draw_paths()); }

  void autograd_grad() {
    const Pass pass = open_pass_ ? *open_pass_ : run_forward(draw_paths());
    const auto slope = torch::autograd::grad({pass.loss}, {pass.input}, {}, /*retain_graph=*/true)[0];
    const auto plain_slope = torch::autograd::grad({pass.plain_loss}, {pass.plain_input}, {}, /*retain_graph=*/true)[0];
    outputs_.emplace_back(slope, plain_slope.chunk(ranks())[fabric_.global_rank()] * ranks());
  }

  /// No collective follows, so the other ranks serve this one's gathers from whatever they do next.
  void evaluate_alone() {
    const bool here = draw_rank();
    const int path = draw(ForkedNet::kPaths);
    note(", path ", path);
    if (!here) return;
    const torch::NoGradGuard no_grad;
    const torch::Tensor input = joined_batch(fabric_, batches_).data.to(torch::kDouble);
    outputs_.emplace_back(model_(fabric_.to_device(input), path, nullptr), plain_.forward(input, path, nullptr));
  }

  void backward() { run_backward(take_pass(), /*sync=*/true); }
  void accumulate() { run_backward(take_pass(), /*sync=*/false); }

  void clip() {
    if (unsynced_) backward();
    const torch::Tensor norm = fabric_.clip_gradients(*optimizer_, {.max_norm = 0.2});
    std::vector<torch::Tensor> optimized;
    for (const auto& group : plain_optimizer_->param_groups()) {
      optimized.insert(optimized.end(), group.params().begin(), group.params().end());
    }
    const double plain_norm = torch::nn::utils::clip_grad_norm_(optimized, 0.2);
    if (!non_finite_) outputs_.emplace_back(norm, torch::scalar_tensor(plain_norm, torch::kDouble));
  }

  void step() {
    if (unsynced_) backward();
    open_pass_.reset();
    optimizer_->step();
    if (!non_finite_) plain_optimizer_->step();
  }

  void zero_grad() {
    const bool set_to_none = draw(2) == 0;
    // NaNs must also go from the parameters that the optimizer may be given later.
    const bool on_model = draw(2) == 0 || non_finite_;
    note(on_model ? " of the model" : " of the optimizer", set_to_none ? "" : ", in place");
    if (on_model) return zero_model_gradients(set_to_none);
    optimizer_->zero_grad(set_to_none);
    plain_optimizer_->zero_grad(set_to_none);
  }

  /// Enough equal steps for the ranks to learn their order of transfers, which the next call then leaves.
  void steady_steps() {
    const int count = 3 + draw(2);
    const bool clips = draw(2) == 0;
    const bool accumulates = draw(4) == 0;
    note(" x", count, clips ? ", clipped" : "", accumulates ? ", of two passes" : "");
    const Paths paths = draw_paths();
    for (int i = 0; i < count; ++i) {
      zero_model_gradients(/*set_to_none=*/true);
      if (accumulates) run_backward(run_forward(paths), /*sync=*/false);
      run_backward(run_forward(paths), /*sync=*/true);
      if (clips) clip();
      step();
    }
  }

  void step_on_different_paths() {
    Paths paths(ranks());
    for (int& path : paths) path = draw(ForkedNet::kPaths);
    note(", paths ", c10::Join(" ", paths));
    zero_model_gradients(/*set_to_none=*/true);
    run_backward(run_forward(paths), /*sync=*/true);
    step();
  }

  /// The gradients stay, so steps are skipped until a later call discards them.
  void non_finite_loss() {
    Pass pass = take_pass();
    if (draw_rank()) pass.loss = pass.loss * NAN;
    const auto nan_backward = [&] { run_backward(pass, /*sync=*/true); };
    if (stops_) {
      check(reports_non_finite_loss(fabric_, nan_backward, [&] { backward(); }));
    } else {
      nan_backward();
    }
    non_finite_ = true;
  }

  void throw_in_forward() {
    const int failing_depth = draw(ForkedNet::kDepths);
    note(" at depth ", failing_depth);
    if (!draw_rank()) return;
    const auto fail = [&](int depth, const torch::Tensor&) {
      if (depth == failing_depth) C10_THROW_ERROR(OutOfMemoryError, out_of_memory_text(fabric_));
    };
    const torch::Tensor input = own_rows(fabric_, joined_batch(fabric_, batches_).data);
    check(runs_out_of_memory(fabric_, [&] { std::ignore = model_(input, 0, fail); }));
  }

  void throw_in_backward() {
    const bool everywhere = draw(3) == 0;
    const int first_depth = draw(ForkedNet::kDepths);
    note(" at depth ", first_depth, everywhere ? " plus the rank, on every rank" : "");
    const bool here = everywhere || draw_rank();
    const int failing_depth = (first_depth + (everywhere ? fabric_.global_rank() : 0)) % ForkedNet::kDepths;
    const Paths paths = draw_paths();
    const auto fail = [&](int depth, const torch::Tensor& x) {
      if (here && depth == failing_depth) run_out_of_memory_at(fabric_, x);
    };
    // With one bucket the other ranks notice nothing: they wait in the pass that follows for this rank's retry.
    if (here || !one_bucket_) {
      const torch::Tensor loss = run_forward(paths, fail).loss;
      --batches_;
      const auto attempt = [&] { fabric_.backward(loss); };
      check(here ? runs_out_of_memory(fabric_, attempt) : throws<CommunicationError>(attempt, {}));
    }
    zero_model_gradients(/*set_to_none=*/true);
    if (one_bucket_) run_backward(run_forward(paths), /*sync=*/true);
  }

  void save() {
    if (unsynced_) backward();
    fabric_.save(folder_ / "checkpoint", {{"model", model_}, {"optimizer", *optimizer_}});
    saved_ = Saved{{}, {}, plain_optimizer_->param_groups().size()};
    for (const torch::Tensor& value : values_of(plain_)) saved_->values.push_back(value.clone());
    for (const auto& [key, state] : plain_optimizer_->state()) saved_->states[key] = deep_copy(*state);
  }

  void load() {
    if (!saved_) {
      note(", after a save and a step");
      save();
      step_on_different_paths();
    }
    open_pass_.reset();
    assign_to_plain(saved_->values);
    if (saved_->groups != plain_optimizer_->param_groups().size()) {
      note(" of the model alone");
      fabric_.load(folder_ / "checkpoint", {{"model", model_}}, {.partial = true});
      return;
    }
    fabric_.load(folder_ / "checkpoint", {{"model", model_}, {"optimizer", *optimizer_}});
    plain_optimizer_->state().clear();
    for (const auto& [key, state] : saved_->states) plain_optimizer_->state()[key] = deep_copy(*state);
  }

  void copy_weights() {
    open_pass_.reset();
    const auto source = std::make_shared<ForkedNet>(2 + draw(100));
    source->to(torch::kDouble);
    fabric_.copy_weights(source, model_);
    assign_to_plain(values_of(*source));
  }

  /// Only this call and the end read the weights, because the scope would hide stale copies of them.
  void edit_full_parameters() {
    open_pass_.reset();
    const int index = draw(8);
    note(", halving parameter ", index);
    fabric_.with_full_parameters(model_, [&] {
      check(all_near(model_->parameters(), plain_.parameters(), kTolerance));
      if (fabric_.is_global_zero()) model_->parameters()[index].detach().mul_(0.5);
    });
    plain_.parameters()[index].detach().mul_(0.5);
  }

  /// Freezes or thaws one layer. The head always learns.
  void freeze() {
    open_pass_.reset();
    const int layer = draw(3);
    const bool learns = !plain_.parameters()[2 * layer].requires_grad();
    note(learns ? ", undone for layer " : " layer ", layer);
    for (const int index : {2 * layer, (2 * layer) + 1}) {
      model_->parameters()[index].set_requires_grad(learns);
      plain_.parameters()[index].set_requires_grad(learns);
    }
  }

  void add_group() {
    optimizer_->add_param_group(model_.unwrap()->right->parameters());
    plain_optimizer_->add_param_group(plain_.right->parameters());
  }

  // What the calls share.

  /// The right branch is left for `add_group`.
  template <class O, class Settings>
  void make_optimizers(const Settings& settings) {
    const auto first_group = [](const ForkedNet& net) {
      return std::vector{net.stem->weight, net.stem->bias,   net.left->weight,
                         net.left->bias,   net.head->weight, net.head->bias};
    };
    optimizer_ = std::make_unique<Optimizer<O>>(fabric_.setup(O(first_group(*model_.unwrap()), settings)));
    plain_optimizer_ = std::make_unique<O>(first_group(plain_), settings);
  }

  Pass run_forward(const Paths& paths, const ForkedNet::Visitor& visit = nullptr) {
    const Batch joined = joined_batch(fabric_, batches_++);
    Pass pass;
    pass.plain_input = joined.data.to(torch::kDouble).requires_grad_();
    std::vector<torch::Tensor> plain_outputs = pass.plain_input.chunk(ranks());
    for (int rank = 0; rank < ranks(); ++rank) {
      plain_outputs[rank] = plain_.forward(plain_outputs[rank], paths[rank], nullptr);
    }
    pass.plain_loss = torch::nn::functional::cross_entropy(torch::cat(plain_outputs), joined.target);

    pass.input = own_rows(fabric_, joined.data.to(torch::kDouble)).clone().requires_grad_();
    const torch::Tensor output = model_(pass.input, paths[fabric_.global_rank()], visit);
    pass.loss = torch::nn::functional::cross_entropy(output, own_rows(fabric_, joined.target));
    outputs_.emplace_back(output.detach(), plain_outputs[fabric_.global_rank()].detach());
    return pass;
  }

  /// The pass that an earlier `forward` left open, or a new one.
  Pass take_pass() { return open_pass_ ? *std::exchange(open_pass_, std::nullopt) : run_forward(draw_paths()); }

  void run_backward(const Pass& pass, bool sync) {
    pass.plain_loss.backward();
    unsynced_ = !sync;
    fabric_.backward(pass.loss, {.sync = sync});
  }

  void zero_model_gradients(bool set_to_none) {
    model_->zero_grad(set_to_none);
    plain_.zero_grad(set_to_none);
    non_finite_ = false;
    if (set_to_none) unsynced_ = false;
  }

  static std::vector<torch::Tensor> values_of(const ForkedNet& net) {
    std::vector<torch::Tensor> values = {net.gain};
    for (const torch::Tensor& parameter : net.parameters()) values.push_back(parameter.detach());
    return values;
  }

  void assign_to_plain(const std::vector<torch::Tensor>& values) {
    const std::vector<torch::Tensor> targets = values_of(plain_);
    for (std::size_t i = 0; i < targets.size(); ++i) targets[i].copy_(values[i]);
  }

  static States::mapped_type deep_copy(const torch::optim::OptimizerParamState& state) {
    auto copy = state.clone();
    if (auto* adam = dynamic_cast<torch::optim::AdamParamState*>(copy.get())) {
      adam->exp_avg(adam->exp_avg().clone()).exp_avg_sq(adam->exp_avg_sq().clone());
    } else {
      auto& sgd = dynamic_cast<torch::optim::SGDParamState&>(*copy);
      sgd.momentum_buffer(sgd.momentum_buffer().clone());
    }
    return copy;
  }

  [[nodiscard]] int ranks() const { return fabric_.world_size(); }
  int draw(std::int64_t choices) { return static_cast<int>(random_() % choices); }

  /// Whether it drew this rank.
  bool draw_rank() {
    const int rank = draw(ranks());
    note(", on rank ", rank);
    return rank == fabric_.global_rank();
  }

  /// Mostly the path through every layer on all ranks. Otherwise one rank, or every rank, takes another.
  Paths draw_paths() {
    Paths paths(ranks());
    const int kind = draw(5);
    const int other_path = 1 + draw(ForkedNet::kPaths - 1);
    if (kind == 0) paths[draw(ranks())] = other_path;
    if (kind == 1) paths.assign(ranks(), other_path);
    note(", paths ", c10::Join(" ", paths));
    return paths;
  }

  template <class... Parts>
  void note(const Parts&... parts) {
    history_ += c10::str(parts...);
  }

  /// Reports a sequence's first failure. The rank plays on, because the others have not seen it.
  void check(const ::testing::AssertionResult& result) {
    if (!result && !std::exchange(failed_, true)) ADD_FAILURE() << result.message() << '\n' << history_;
  }

  /// Only between calls, so that a device's streams can run late throughout a run of steps.
  void compare_outputs() {
    for (const auto& [actual, expected] : std::exchange(outputs_, {})) check(near(actual, expected, kTolerance));
  }

  std::mt19937 random_;
  bool one_bucket_;
  bool stops_;
  Fabric fabric_;
  Module<ForkedNet> model_;
  ForkedNet plain_{1};
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::unique_ptr<torch::optim::Optimizer> plain_optimizer_;
  SharedFolder folder_{fabric_};

  int batches_ = 0;
  std::optional<Pass> open_pass_;
  std::optional<Saved> saved_;
  bool unsynced_ = false;                                         // a step needs a synced backward first
  bool non_finite_ = false;                                       // the gradients hold those of a NaN loss
  std::vector<std::pair<torch::Tensor, torch::Tensor>> outputs_;  // actual and expected
  std::string history_;
  bool failed_ = false;
};

TEST(RandomSequences, OfCallsMatchAPlainModel) {
  const unsigned count = std::getenv("HEDDLE_SOAK") != nullptr ? 200 : 4;
  // Each job plays other seeds, and the same ones at every run.
  const auto fabric = launch_job();
  const std::string job = c10::str(fabric.strategy(), fabric.device().type());
  const unsigned first = 4 * (std::accumulate(job.begin(), job.end(), 0U) + (1001 * fabric.world_size()));
  for (unsigned seed = first; seed < first + count; ++seed) SequencePlayer(seed).play();
}

}  // namespace
}  // namespace heddle::testing
