"""Compares Heddle's strategies in time and memory on the CPU, and with Python's FSDP2. Prints Markdown tables."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import report
from measure import BenchError, Contender, output_of, run_rounds
from run import common_libtorch_version, describe_machine, positive

STRATEGIES = ["ddp", "zero1", "zero2", "fsdp"]
FSDP2 = "Python FSDP2"
MEMORY_RANKS = 4
CAP_MB = 1200
# The most that each may take, as a multiple of ddp's step.
TIME_TARGETS = {"zero1": 1.0, "zero2": 1.0, "fsdp": 1.15}


def verdict(target: str, *, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def time_table(binary: Path) -> str:
    rows = []
    for name, (ms, ratio) in measure(binary, ["strategies", "--devices", "2"]).items():
        row = {"": name, "ms per step": f"{ms:.1f}", "Over ddp": f"{ratio:.3f}x"}
        if name in TIME_TARGETS:
            row["Target"] = verdict(f"at most {TIME_TARGETS[name]:g}x", met=ratio <= TIME_TARGETS[name])
        rows.append(row)
    return report.markdown("Step time: gpt on 2 ranks", rows)


def python_table(binary: Path, rounds: int) -> str:
    heddle = [str(binary), "--accelerator", "cpu", "--devices", "2", "--strategy", "fsdp"]
    python = [sys.executable, str(Path(__file__).with_name("fabric_bench.py")), "--devices", "2", "--fsdp2"]
    samples = run_rounds([Contender("fsdp", 2, heddle), Contender(FSDP2, 2, python)], ["gpt"], rounds)
    times = report.make_row("", samples, lambda sample: sample.ms_per_step, None).values
    ratio = statistics.median(times[FSDP2]) / statistics.median(times["fsdp"])
    row = {"": "ms per step"} | {name: report.summarize(values) for name, values in times.items()}
    row["Target"] = verdict(f"{ratio:.2f}x faster, of at least 1.5x", met=ratio >= 1.5)
    return report.markdown("The same against Python", [row])


def measure(binary: Path, arguments: Sequence[str], prefix: Sequence[str] = ()) -> dict[str, Any]:
    print("memory_bench", *arguments, file=sys.stderr)
    program = str(binary.with_name("memory_bench"))
    return dict(json.loads(output_of([*prefix, program, "--accelerator", "cpu", *arguments])))


def state_arguments(strategy: str) -> list[str]:
    return ["state", "--devices", str(MEMORY_RANKS), "--strategy", strategy]


def memory_table(binary: Path) -> str:
    n = MEMORY_RANKS
    bytes_per_parameter = {"ddp": 16, "zero1": 8 + 8 / n, "zero2": 4 + 12 / n, "fsdp": 16 / n}
    rows = []
    for name in STRATEGIES:
        result = measure(binary, state_arguments(name))
        # This model's largest unit is its largest parameter.
        units = 2 * result["largest_parameter_bytes"] if name == "fsdp" else 0
        expected = bytes_per_parameter[name] * result["parameters"] + units
        excess = result["peak_bytes"] / expected - 1
        rows.append(
            {
                "": name,
                "Tensors while building": f"{result['build_bytes'] / 1e6:.0f}",
                "Tensors at the peak": f"{result['peak_bytes'] / 1e6:.0f}",
                "RSS": f"{result['peak_rss_mb']:.0f}",
                "Formula": f"{expected / 1e6:.0f}",
                "Target": verdict(f"{excess:+.1%}, within 15%", met=abs(excess) <= 0.15),
            }
        )
    return report.markdown(f"Peak MB per rank: {result['parameters'] / 1e6:.0f}M parameters, Adam, {n} ranks", rows)


def cap_table(binary: Path) -> str:
    rows = []
    for name in ("ddp", "fsdp"):
        try:
            measure(binary, state_arguments(name), prefix=["prlimit", f"--data={CAP_MB * 10**6}"])
            outcome = "trains"
        except BenchError as error:
            if "allocate memory" not in str(error) and "bad_alloc" not in str(error):
                raise
            outcome = "runs out of memory"
        rows.append({"": name, "Outcome": outcome})
    return report.markdown(f"The same, with each process capped at {CAP_MB} MB", rows)


def recompute_table(binary: Path) -> str:
    result = measure(binary, ["recompute"])
    (kept, dropped), (fast, slow) = result["activation_bytes"], result["ms_per_step"]
    figures = [
        (
            "Activations, MB",
            kept / 1e6,
            dropped / 1e6,
            f"{kept / dropped:.1f}x less, of at least 4x",
            kept >= 4 * dropped,
        ),
        ("ms per step", fast, slow, f"{slow / fast:.2f}x, of at most 1.4x", slow <= 1.4 * fast),
    ]
    rows = [
        {"": label, "Without": f"{without:.1f}", "With": f"{with_:.1f}", "Target": verdict(target, met=met)}
        for label, without, with_, target, met in figures
    ]
    return report.markdown("Recompute on every block: 12-layer GPT, 1 rank", rows)


def main() -> None:
    parts = ["time", "python", "memory", "cap", "recompute"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="heddle_bench, with memory_bench beside it")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    args = parser.parse_args()
    binary = args.binary.resolve()

    print(f"{describe_machine()}; LibTorch {common_libtorch_version(binary)}; fp32.")
    tables = {"time": time_table, "memory": memory_table, "cap": cap_table, "recompute": recompute_table}
    for part in args.parts:
        table = python_table(binary, args.rounds) if part == "python" else tables[part](binary)
        print("", table, sep="\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
