"""How the Python peers time a workload, which is how heddle_bench does."""

import math
import signal
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEARNING_RATE = 1e-3
VOCABULARY = 256
CONTEXT = 64
ITEMS = 100_000
OBSERVATIONS = 17
ACTIONS = 6


@dataclass(frozen=True)
class Schedule:
    samples_per_rank: int
    batch_size: int
    epochs: int


SCHEDULES = {
    "iris": Schedule(128, 16, 400),
    "mlp": Schedule(1024, 32, 24),
    "gpt": Schedule(64, 8, 6),
    "resnet50": Schedule(96, 32, 6),
    "gru": Schedule(64, 16, 10),
    "convnet": Schedule(256, 64, 10),
    "embeddings": Schedule(2048, 256, 10),
    "sac": Schedule(4096, 256, 10),
    "policy": Schedule(500, 1, 20),
    "mlp_parameters_x10": Schedule(1024, 32, 6),
    "mlp_samples_x10": Schedule(10240, 32, 4),
    "mlp_brief": Schedule(512, 32, 6),
}


def peak_rss_mb(process: int | str = "self") -> float:
    """Not getrusage: its figure includes the peak of the process that started this one."""
    words = Path(f"/proc/{process}/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) * 1024 / 1e6


@dataclass(frozen=True)
class Timer:
    # If not 0, it runs this many turns of a quarter of the epochs each, after one that warms up. turns.py leads them.
    turns: int = 0
    is_first_rank: bool = True

    def time_steps(
        self,
        step: Callable[[Any], Any],
        batches: Callable[[], Iterable[Any]],
        epochs: int,
        finish: Callable[[Any], float],
    ) -> dict[str, float]:
        """The median over the second half of the epochs. `finish` waits for a step, and makes its result a number."""
        first_step_at = 0.0

        def time_epoch() -> float:
            nonlocal first_step_at
            start = time.perf_counter()
            steps = 0
            for batch in batches():
                result = step(batch)
                first_step_at = first_step_at or time.time()
                steps += 1
            if not math.isfinite(finish(result)):
                raise RuntimeError("the loss is not finite")
            return 1000 * (time.perf_counter() - start) / steps

        if self.turns == 0:
            ms_per_step = statistics.median([time_epoch() for _ in range(epochs)][epochs // 2 :])
        else:
            for _ in range(self.turns + 1):
                ms_per_step = min(time_epoch() for _ in range(max(epochs // 4, 1)))
                if self.is_first_rank:
                    print(ms_per_step, flush=True)
                    signal.raise_signal(signal.SIGSTOP)
        return {"ms_per_step": ms_per_step, "first_step_at": first_step_at}
