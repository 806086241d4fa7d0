"""Measures the gain from each optimisation and from compile, overheads, all-reduce by size, and growth."""

import argparse
import json
import operator
import statistics
import sys
from pathlib import Path

import report
from measure import BenchError, Contender, output_of, run_rounds
from run import FP32, SUPERVISED, WORKLOADS, contenders, describe_machine, positive
from turns import take_turns

TUNINGS = ["allocator", "products", "attention", "convolution", "batch_norm", "max_pool", "adam"]
PASSES = [
    "channels_last",
    "sibling_products",
    "direct_kernels",
    "winograd",
    "fusion",
    "into_buckets",
    "in_place",
    "arena",
]
TABLES = ["gains", "passes", "buckets", "drift", "shapes", "all_reduce", "growth"]
GROWTH = {"mlp": "mlp", "mlp_parameters_x10": "10x the parameters", "mlp_samples_x10": "10x the samples"}


def ratios_table(title: str, commands: dict[str, list[str]], workloads: list[str], turns: int) -> str:
    """Each command's time over the first's."""
    body = []
    for workload in workloads:
        times = take_turns(
            {name: [*command, f"--turns={turns}", workload] for name, command in commands.items()}, turns
        )
        own = times.pop(next(iter(commands)))
        ratios = {name: statistics.median(map(operator.truediv, each, own)) for name, each in times.items()}
        body.append({"": workload} | {name: f"{ratio:.2f}x" for name, ratio in ratios.items()})
    return report.markdown(f"{title}, on 1 rank: the median of {turns} turns", body)


def without_each(command: list[str], names: list[str]) -> dict[str, list[str]]:
    return {report.HEDDLE: command} | {name: ["env", f"HEDDLE_TUNE_OFF={name}", *command] for name in names}


def gains_table(binary: Path, workloads: list[str], tunings: list[str], turns: int) -> str:
    commands = without_each([str(binary)], [name for name in tunings if name in TUNINGS])
    commands["TensorDataset"] = [str(binary), "--by-rows"]
    commands["all of `tune`"] = ["env", "HEDDLE_TUNE=0", str(binary)]
    commands["Heddle altogether"] = [str(binary), "--plain"]
    return ratios_table("Time of a step without each", commands, workloads, turns)


def passes_table(binary: Path, workloads: list[str], tunings: list[str], turns: int) -> str:
    compiled = [str(binary), "--compile"]
    commands = without_each(compiled, [name for name in tunings if name in PASSES and name != "into_buckets"])
    commands["all passes"] = ["env", f"HEDDLE_TUNE_OFF={','.join(PASSES)}", *compiled]
    commands["`compile`"] = [str(binary)]
    return ratios_table("Time of a compiled step without each", commands, workloads, turns)


def buckets_table(binary: Path, workloads: list[str], rounds: int) -> str:
    commands = without_each([str(binary), "--compile", "--devices", "2"], ["into_buckets"])
    samples = run_rounds([Contender(name, 2, command) for name, command in commands.items()], workloads, rounds)
    ratios = {}
    for row in report.step_time_rows(samples, {}):
        ratios[row.label] = (
            f"{statistics.median(map(operator.truediv, row.values['into_buckets'], row.values[report.HEDDLE])):.2f}x"
        )
    return report.markdown("Time of a compiled step without `into_buckets`, on 2 ranks", [ratios])


def overhead(binary: Path, setting: str, *arguments: str) -> dict[str, float]:
    output = output_of(["env", setting, str(binary.with_name("overhead_bench")), *arguments])
    figures: dict[str, float] = json.loads(output.splitlines()[-1])
    return figures


def drift_table(binary: Path, workloads: list[str]) -> str:
    runs = {name: overhead(binary, "HEDDLE_DEVICES=2", "drift", name) for name in workloads}
    body = [
        {"": "Steps"} | {name: f"{run['steps']:,}" for name, run in runs.items()},
        {"": "Share"} | {name: f"{run['share']:.2%}" for name, run in runs.items()},
    ]
    return report.markdown("The check for drift, as a share of a run on 2 ranks", body)


def shapes_table(binary: Path) -> str:
    tuned, plain = (overhead(binary, f"HEDDLE_TUNE={on}", "shapes") for on in (1, 0))
    body = [
        {
            "": label,
            "Tuned": f"{tuned[key]:.0f}",
            "Not": f"{plain[key]:.0f}",
            "Ratio": f"{tuned[key] / plain[key]:.2f}x",
        }
        for key, label in {"peak_rss_mb": "Peak RSS, MB", "ms_per_step": "ms per step"}.items()
    ]
    return report.markdown("An MLP on batches of 256 to 2,047 rows, with and without `tune`", body)


def all_reduce_table(binary: Path) -> str:
    def measure(backend: str) -> list[dict[str, float]]:
        output = output_of(
            ["env", "HEDDLE_DEVICES=2", f"HEDDLE_BACKEND={backend}", str(binary.with_name("machine_bench"))]
        )
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    body = [
        {
            "KiB": f"{own['kibibytes']:,}",
            "Shared memory": report.summarize([own["all_reduce"]]),
            "Gloo": report.summarize([gloo["all_reduce"]]),
            "One pass": report.summarize([own["one_pass"]]),
        }
        for own, gloo in zip(measure("shm"), measure("gloo"), strict=True)
    ]
    return report.markdown("Microseconds per `all_reduce` on 2 ranks", body)


def growth_table(binary: Path, rounds: int) -> str:
    field = [each for each in contenders(binary, "cpu", 1, FP32) if each.name != report.TORCH_COMPILE]
    rows = []
    for workload, label in GROWTH.items():
        samples = run_rounds(field, [workload], rounds)  # A process of its own, for the sake of its peak.
        rows.append(report.make_row(f"{label}: ms per step", samples, lambda s: s.ms_per_step, None))
        rows.append(report.make_row(f"{label}: peak RSS, MB", samples, lambda s: s.peak_rss_mb, None))
    return report.table("Growth, on 1 rank", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the heddle_bench program")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="for the gains")
    parser.add_argument("--tunings", nargs="+", choices=TUNINGS + PASSES, default=TUNINGS + PASSES, help="default: all")
    parser.add_argument("--turns", type=positive, default=11, help="for the gains; default: 11")
    parser.add_argument("--rounds", type=positive, default=3, help="for buckets and growth; default: 3")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="default: all")
    args = parser.parse_args()
    binary = args.binary.resolve()
    supervised = [name for name in args.workloads if name in SUPERVISED]
    tables = {
        "gains": lambda: gains_table(binary, supervised, args.tunings, args.turns),
        "passes": lambda: passes_table(binary, args.workloads, args.tunings, args.turns),
        "buckets": lambda: buckets_table(binary, supervised, args.rounds),
        "drift": lambda: drift_table(binary, supervised),
        "shapes": lambda: shapes_table(binary),
        "all_reduce": lambda: all_reduce_table(binary),
        "growth": lambda: growth_table(binary, args.rounds),
    }
    print(f"{describe_machine()}; {args.rounds} interleaved round(s).")
    for name in args.tables:
        print(f"\n{tables[name]()}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
