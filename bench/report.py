"""Turns samples into Markdown tables."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from measure import Sample

HEDDLE = "Heddle"
COMPILED = "Heddle, compiled"
PLAIN = "Plain LibTorch"
FABRIC = "Fabric"
CHANNELS_LAST = "Fabric, channels-last"
TORCH_COMPILE = "torch.compile"
JAX = "JAX"
JAX_INLINE = "JAX, inline"
PEERS = (FABRIC, CHANNELS_LAST, TORCH_COMPILE, JAX, JAX_INLINE)

# The goals for a compiled step, by device and precision, and number of ranks: how many times the fastest peer's speed.
ON_THE_CPU = {
    "iris": 4,
    "mlp": 1.8,
    "gpt": 1.25,
    "resnet50": 2,
    "gru": 1.4,
    "convnet": 1.5,
    "embeddings": 2,
    "sac": 1.5,
}
ON_A_GPU = dict.fromkeys(ON_THE_CPU, 1.0) | {"iris": 3.0, "mlp": 3.0, "sac": 3.0, "policy": 1.0}
SPEED_TARGETS = {
    ("cpu 32-true", 1): ON_THE_CPU | {"policy": 4.0},
    ("cpu 32-true", 2): ON_THE_CPU,
    ("cpu bf16-mixed", 1): {"gpt": 1.3, "resnet50": 1.3},
    ("cuda 32-true", 1): ON_A_GPU,
}
START_UP_TARGETS = {("cpu 32-true", 2): 5.0}
MEMORY_TARGETS = {("cpu 32-true", 2): 2.0}


@dataclass(frozen=True)
class Row:
    """One figure, where lower is better: each contender's value in every round."""

    label: str
    values: dict[str, list[float]]
    target: float | None
    floor: float | None = None


def make_row(label: str, samples: Sequence[Sample], figure: Callable[[Sample], float], target: float | None) -> Row:
    values: dict[str, list[float]] = {}
    for sample in samples:
        values.setdefault(sample.contender, []).append(figure(sample))
    return Row(label, values, target)


def summarize(values: Sequence[float]) -> str:
    """The median to three digits or more, and half the range as a share of it."""
    median = statistics.median(values)
    text = f"{median:.{max(0, 2 - math.floor(math.log10(median)))}f}"
    return text if len(values) == 1 else f"{text} ±{(max(values) - min(values)) / 2 / median:.0%}"


def gain(row: Row, contender: str) -> float:
    """Over the best peer. The values of one round or turn are compared, as they come from the same minute."""
    best = min((row.values[name] for name in PEERS if name in row.values), key=statistics.median)
    return statistics.median(theirs / own for theirs, own in zip(best, row.values[contender], strict=True))


def cells(row: Row) -> dict[str, str]:
    """The row's text, by column heading."""
    columns = {"": row.label} | {name: summarize(values) for name, values in row.values.items()}
    if row.floor is not None:
        columns["Floor"] = summarize([row.floor])
    ratio = gain(row, COMPILED)
    columns["As written"] = f"{gain(row, HEDDLE):.2f}x"
    columns["Compiled"] = f"{ratio:.2f}x"
    if row.target is not None:
        columns["Target"] = f"{row.target:g}x, {'met' if ratio >= row.target else '**missed**'}"
    return columns


def table(title: str, rows: Sequence[Row]) -> str:
    body = [cells(row) for row in rows]
    contenders = [name for name in ("", HEDDLE, COMPILED, PLAIN, *PEERS) if any(name in line for line in body)]
    return markdown(title, [dict.fromkeys(contenders, "") | line for line in body])


def markdown(title: str, body: Sequence[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for line in body for heading in line))
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)]]
    lines += [[line.get(heading, "") for heading in headings] for line in body]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def step_time_rows(samples: Sequence[Sample], targets: dict[str, float]) -> list[Row]:
    return [
        make_row(name, [s for s in samples if s.workload == name], lambda s: s.ms_per_step, targets.get(name))
        for name in dict.fromkeys(sample.workload for sample in samples)
    ]


def step_time_table(samples: Sequence[Sample], setting: str, ranks: int, floors: dict[str, float]) -> str:
    rows = step_time_rows(samples, SPEED_TARGETS.get((setting, ranks), {}))
    if floors:  # The ranks share the cores.
        rows = [replace(row, floor=ranks * floors[row.label]) for row in rows]
    threads = " or ".join(str(count) for count in sorted({sample.threads for sample in samples}))
    return table(f"Milliseconds per step: {ranks} rank(s) of {threads} thread(s)", rows)


def start_up_table(samples: Sequence[Sample], setting: str, ranks: int) -> str:
    workload = samples[0].workload
    # The targets are about the frameworks' own cost, which only the smallest workload isolates.
    time_target = START_UP_TARGETS.get((setting, ranks)) if workload == "iris" else None
    memory_target = MEMORY_TARGETS.get((setting, ranks)) if workload == "iris" else None
    rows = [
        make_row("Process start to first step, s", samples, lambda s: s.seconds_to_first_step, time_target),
        make_row("Peak RSS of the largest rank, MB", samples, lambda s: s.peak_rss_mb, memory_target),
    ]
    return table(f"Start-up and memory: {workload} on {ranks} rank(s)", rows)


def by_ranks(samples: Sequence[Sample]) -> dict[int, list[Sample]]:
    return {ranks: [s for s in samples if s.ranks == ranks] for ranks in sorted({s.ranks for s in samples})}


def tables(samples: Sequence[Sample], starts: Sequence[Sample], setting: str, floors: dict[str, float]) -> list[str]:
    """Step times for each number of ranks, then start-up and memory for each."""
    return [
        *(step_time_table(group, setting, ranks, floors) for ranks, group in by_ranks(samples).items()),
        *(start_up_table(group, setting, ranks) for ranks, group in by_ranks(starts).items()),
    ]
