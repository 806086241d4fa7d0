#include <heddle/error.h>
#include <heddle/lr.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/text.h"

namespace heddle::lr {
namespace {

void require_steps(const char* schedule, std::int64_t steps, std::int64_t least) {
  if (steps < least)
    throw UsageError(concat("[lr::", schedule, "] It needs ", least, " or more steps, not ", steps, "."));
}

/// Half a cosine wave, as `share` goes from 0 to 1.
double ease(double from, double to, double share) {
  return to + ((from - to) * (1 + std::cos(std::numbers::pi * share)) / 2);
}

double share_of(std::int64_t step, std::int64_t steps) {
  return static_cast<double>(step) / static_cast<double>(steps);
}

}  // namespace

Schedule linear(std::int64_t steps, double start_factor, double end_factor) {
  require_steps("linear", steps, 1);
  return [=](std::int64_t step) { return std::lerp(start_factor, end_factor, share_of(std::min(step, steps), steps)); };
}

Schedule cosine(std::int64_t steps, double min_rate) {
  require_steps("cosine", steps, 1);
  Schedule schedule;
  schedule.rate = [=](std::int64_t step, double base) { return ease(base, min_rate, share_of(step, steps)); };
  return schedule;
}

Schedule warm_up(std::int64_t steps, const Schedule& then) {
  require_steps("warm_up", steps, 0);
  const auto later = [steps](std::int64_t step) { return std::max<std::int64_t>(step - steps, 0); };
  Schedule schedule;
  schedule.rate = [=, rate = then.rate](std::int64_t step, double base) {
    return std::min(share_of(step + 1, steps + 1), 1.0) * rate(later(step), base);
  };
  if (then.momentum)
    schedule.momentum = [=, momentum = then.momentum](std::int64_t step) { return momentum(later(step)); };
  return schedule;
}

Schedule one_cycle(std::int64_t steps, const OneCycleOptions& options) {
  require_steps("one_cycle", steps, 1);
  if (!(options.pct_start >= 0 && options.pct_start <= 1 && options.div_factor > 0 && options.final_div_factor > 0))
    throw UsageError("[lr::one_cycle] pct_start must be from 0 to 1, and both div factors above 0.");
  const auto last = static_cast<double>(steps - 1);
  const double turn = (options.pct_start * static_cast<double>(steps)) - 1;
  const auto cycle = [=](std::int64_t step, double first, double at_turn, double final) {
    const double now = std::min(static_cast<double>(step), last);
    if (now <= turn) return turn > 0 ? ease(first, at_turn, now / turn) : at_turn;
    return ease(at_turn, final, (now - turn) / (last - turn));
  };
  Schedule schedule = [=](std::int64_t step) {
    return cycle(step, 1 / options.div_factor, 1, 1 / options.div_factor / options.final_div_factor);
  };
  if (options.cycle_momentum) {
    schedule.momentum = [=](std::int64_t step) {
      return cycle(step, options.max_momentum, options.base_momentum, options.max_momentum);
    };
  }
  return schedule;
}

}  // namespace heddle::lr
