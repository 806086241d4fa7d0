#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <heddle/error.h>
#include <heddle/recompute.h>

#include "base/describe.h"
#include "base/text.h"
#include "compat/saved_tensor_hooks.h"
#include "compat/tensor.h"
#include "parallel/recompute/side_effects.h"
#include "parallel/sync_batch_norm.h"
#include "precision/default_dtype.h"

namespace heddle::detail {
namespace {

[[noreturn]] void throw_not_repeatable(const std::string& symptom) {
  throw UsageError(concat("[recompute] The call did not repeat itself in backward: ", symptom, ". It must depend only ",
                          "on its arguments, unchanged weights and LibTorch's random generators."));
}

/// One call of `recompute`. The graph that the call built owns it.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(Replay replay, const std::vector<at::Tensor>& inputs) : replay_(std::move(replay)) {
    // Saved as autograd would, so that an enclosing recompute drops them too.
    for (const at::Tensor& input : inputs)
      inputs_.push_back({{input.detach(), /*is_output=*/false}, input.requires_grad()});
  }

  void run_first(const std::function<void()>& forward) {
    const SavedTensorScope dropping([this] { return std::make_unique<Drop>(shared_from_this()); });
    effects_.record(forward);
    collected_ = 0;
  }

 private:
  struct Input {
    SavedTensor value;
    bool requires_grad;
  };

  struct Saved {
    std::string description;

    at::Tensor recomputed = {};
    std::uint32_t recomputed_version = 0;
  };

  /// Ends a replay once it has made the last tensor that backward needs. It is no std::exception, so that the model's
  /// own handlers let it pass.
  struct StopReplay {};

  /// In forward: forgets a tensor, and has it made again when backward asks.
  struct Drop final : SavedTensorHooks {
    explicit Drop(std::shared_ptr<Frame> owner) : frame(std::move(owner)) {}
    void call_pack_hook(const at::Tensor& tensor) override { index = frame->note(tensor); }
    at::Tensor call_unpack_hook() override { return frame->take(index); }
    std::shared_ptr<Frame> frame;
    std::size_t index = 0;
  };

  /// In a replay: hands each tensor to the frame.
  struct Collect final : SavedTensorHooks {
    explicit Collect(Frame& owner) : frame(owner) {}
    void call_pack_hook(const at::Tensor& tensor) override { frame.collect(kept = tensor.detach()); }
    at::Tensor call_unpack_hook() override { return kept; }
    Frame& frame;
    at::Tensor kept;
  };

  std::size_t note(const at::Tensor& tensor) {
    saved_.push_back({describe(tensor)});
    return saved_.size() - 1;
  }

  void collect(const at::Tensor& tensor) {
    if (collected_ == saved_.size()) throw StopReplay();
    Saved& saved = saved_[collected_++];
    if (describe(tensor) != saved.description) {
      throw_not_repeatable(concat("it made ", describe(tensor), " in place of ", saved.description));
    }
    saved.recomputed = tensor;
    saved.recomputed_version = version_of(tensor);
    if (collected_ == saved_.size()) throw StopReplay();
  }

  at::Tensor take(std::size_t index) {
    if (!saved_[index].recomputed.defined()) replay();
    Saved& saved = saved_[index];
    if (version_of(saved.recomputed) != saved.recomputed_version) {
      throw UsageError(
          concat("[recompute] A tensor ", saved.description, " that backward needs was changed in place."));
    }
    return std::exchange(saved.recomputed, {});
  }

  void replay() {
    if (collected_ == kStillRunning) {
      throw UsageError(
          "[recompute] The call takes a gradient of its own results. Take it outside the recomputed part.");
    }
    if (effects_.weights_have_changed()) throw_not_repeatable("a weight has changed since forward");
    std::vector<at::Tensor> inputs;
    inputs.reserve(inputs_.size());
    for (const Input& input : inputs_)
      inputs.push_back(input.value.unpack().detach().set_requires_grad(input.requires_grad));

    const ThreadModesGuard as_in_forward(thread_state_);
    const auto restore = c10::make_scope_exit([dtype = exchange_thread_default_dtype(default_dtype_),
                                               group = exchange_batch_norm_group(batch_norm_group_),
                                               caching = at::autocast::is_autocast_cache_enabled()] {
      exchange_thread_default_dtype(dtype);
      exchange_batch_norm_group(group);
      at::autocast::set_autocast_cache_enabled(caching);
    });
    at::autocast::set_autocast_cache_enabled(false);  // no forward scope is open to clear the cache afterwards
    collected_ = 0;
    effects_.repeat([&] {
      const SavedTensorScope collecting([this] { return std::make_unique<Collect>(*this); });
      try {
        replay_(inputs);
      } catch (const StopReplay&) {
        return;
      }
      throw_not_repeatable(concat("it saved ", collected_, " tensors, not ", saved_.size()));
    });
  }

  static constexpr std::size_t kStillRunning = -1;

  Replay replay_;
  std::vector<Input> inputs_;
  ThreadModes thread_state_;
  std::optional<c10::ScalarType> default_dtype_ = thread_default_dtype();
  std::shared_ptr<Group> batch_norm_group_ = batch_norm_group();
  SideEffects effects_;
  std::vector<Saved> saved_;
  std::size_t collected_ = kStillRunning;
};

}  // namespace

void run_recomputed(const std::function<void()>& forward, Replay replay, const std::vector<at::Tensor>& inputs) {
  if (!at::GradMode::is_enabled()) return forward();
  std::make_shared<Frame>(std::move(replay), inputs)->run_first(forward);
}

const at::Tensor& stand_in_tensor() {
  static const at::Tensor kEmpty = at::empty({0}, at::kLong);
  return kEmpty;
}

}  // namespace heddle::detail
