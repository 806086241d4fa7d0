"""Compares Heddle with plain LibTorch, Fabric, torch.compile and JAX, prints Markdown tables, and draws a chart.

Run it on an idle machine, with a Python that has lightning and the PyTorch release that the binary was built with.
"""

import argparse
import json
import os
import platform
import re
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import chart
import report
from measure import BenchError, Contender, Sample, check_same_models, output_of, run_rounds, samples_in
from timing import SCHEDULES
from turns import Player, take_turns

# Smallest first, as the first gives the start-up time and memory.
SUPERVISED = ["iris", "mlp", "gpt", "resnet50", "gru", "convnet", "embeddings"]
TRAINED = [*SUPERVISED, "sac"]
WORKLOADS = [*TRAINED, "policy"]
CONVOLUTIONAL = ["resnet50", "convnet"]
FP32 = "32-true"
VECTORS = {"amx_bf16": "AVX-512 and AMX", "avx512f": "AVX-512", "avx2": "AVX2"}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the heddle_bench program")
    parser.add_argument("--jax", type=Path, help="a Python that has jax and optax; without it JAX is left out")
    parser.add_argument("--accelerator", default="cpu", help="default: cpu, the only one with a plain loop")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    parser.add_argument("--ranks", nargs="+", type=positive, default=[1, 2], help="default: 1 2")
    parser.add_argument("--precision", default=FP32, help=f"default: {FP32}, the only one with a plain loop")
    parser.add_argument("--rounds", type=positive, default=3, help="for start-up and memory; default: 3")
    parser.add_argument("--turns", type=positive, default=11, help="for the time of a step; default: 11")
    parser.add_argument("--chart", type=Path, help="the SVG file to draw; default: beside the binary")
    return parser.parse_args()


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError as error:
        raise BenchError(f"{sys.executable} has no {package} package. Install it, or use ./dev bench.") from error


def common_libtorch_version(binary: Path) -> str:
    ours = output_of([str(binary), "--libtorch-version"]).strip()
    theirs = installed_version("torch")
    if re.split(r"\D", ours)[:3] != re.split(r"\D", theirs)[:3]:  # Ignores suffixes such as +cpu.
        raise BenchError(
            f"{binary} was built with LibTorch {ours}, but {sys.executable} has PyTorch {theirs}. "
            "Use one release for both, or the comparison would be between their kernels."
        )
    return ours


def generation_of(vendor: str, family: int, model: int, flags: str) -> str:
    """A virtual machine often hides it from the CPU's name."""
    if vendor == "AuthenticAMD" and family == 23:
        return "Zen 2" if model >= 0x30 else "Zen 1"
    if vendor == "AuthenticAMD" and family in (25, 26):
        return "Zen 5" if family == 26 else "Zen 4" if "avx512f" in flags else "Zen 3"
    widest = next((name for flag, name in VECTORS.items() if flag in flags.split()), "no AVX2")
    return f"family {family}, model {model}, {widest}"


def describe_machine() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = platform.machine()
    if "vendor_id" in fields:
        generation = generation_of(
            fields["vendor_id"], int(fields["cpu family"]), int(fields["model"]), fields["flags"]
        )
        name = f"{fields['model name']} ({generation})"
    return f"{name}, {len(os.sched_getaffinity(0))} logical CPUs"


def contenders(binary: Path, accelerator: str, ranks: int, precision: str, jax: Path | None = None) -> list[Contender]:
    options = ["--accelerator", accelerator, "--devices", str(ranks), "--precision", precision]
    heddle = [str(binary), *options]
    fabric = [sys.executable, str(Path(__file__).with_name("fabric_bench.py")), *options]
    only = None if ranks == 1 else TRAINED
    field = [
        Contender(report.HEDDLE, ranks, heddle, only),
        Contender(report.COMPILED, ranks, [*heddle, "--compile"], only),
        Contender(report.FABRIC, ranks, fabric, only),
        Contender(report.CHANNELS_LAST, ranks, [*fabric, "--channels-last"], CONVOLUTIONAL),
    ]
    if ranks > 1:
        return field
    # torch.compile does not trace nn.GRU.
    field.append(Contender(report.TORCH_COMPILE, 1, [*fabric, "--compile"], set(WORKLOADS) - {"gru"}))
    if precision != FP32 or accelerator != "cpu":
        return field
    field.append(Contender(report.PLAIN, 1, [str(binary), "--plain"], set(SCHEDULES) - {"sac", "policy"}))
    if jax is not None:
        command = [str(jax), str(Path(__file__).with_name("jax_bench.py"))]
        field.append(Contender(report.JAX, 1, command, set(WORKLOADS) - {"resnet50"}))
        field.append(Contender(report.JAX_INLINE, 1, [*command, "--inline"], ["iris", "mlp", "sac", "policy"]))
    return field


def run_in_turns(field: list[Contender], workload: str, turns: int) -> list[Sample]:
    """A sample for each turn of each contender. Only its time per step counts."""
    playing = {each.name: each for each in field if each.runs(workload)}
    ends: dict[str, Sample] = {}

    def finish(name: str, player: Player) -> None:
        (ends[name],) = samples_in(player.finish(), playing[name], [workload], 0)

    print(f"{workload}, {field[0].ranks} rank(s)", file=sys.stderr)
    commands = {name: [*each.command, f"--turns={turns}", workload] for name, each in playing.items()}
    times = take_turns(commands, turns, finish) if commands else {}
    check_same_models(list(ends.values()))
    return [replace(ends[name], ms_per_step=time) for name, own in times.items() for time in own]


def arithmetic_floors(binary: Path, workloads: list[str], precision: str) -> tuple[float, dict[str, float]]:
    """The GFLOP/s of a large product on all cores, and the milliseconds of one rank's step at that rate."""
    command = ["env", f"HEDDLE_PRECISION={precision}", str(binary.with_name("machine_bench"))]
    gflops = max(json.loads(output_of(command))["gflops"] for _ in range(3))
    flops = output_of([str(binary), "--flops", *workloads]).split()
    return gflops, {name: float(count) / gflops / 1e6 for name, count in zip(workloads, flops, strict=True)}


def main() -> None:
    args = parse_arguments()
    binary = args.binary.resolve()
    versions = f"LibTorch {common_libtorch_version(binary)}, Lightning {installed_version('lightning')}"
    if args.jax is not None:
        versions += ", JAX " + output_of([str(args.jax), "-c", "import jax; print(jax.__version__)"]).strip()

    workloads = [name for name in WORKLOADS if name in args.workloads]
    starts: list[Sample] = []
    samples: list[Sample] = []
    for ranks in sorted(set(args.ranks)):
        field = contenders(binary, args.accelerator, ranks, args.precision, args.jax)
        starting = [each for each in field if each.name not in (report.TORCH_COMPILE, report.JAX_INLINE)]
        starts += run_rounds(starting, workloads[:1], args.rounds)
        samples += [sample for name in workloads for sample in run_in_turns(field, name, args.turns)]

    setting = f"{describe_machine()}; {versions}; {args.accelerator}, {args.precision}."
    heading = (
        f"{setting}\nMedians of {args.turns} turn(s), or of {args.rounds} round(s) for start-up, ± half their range. "
        "A ratio is the median of the turns' ratios to the best peer."
    )
    floors: dict[str, float] = {}
    # machine_bench multiplies fp32 matrices, under autocast if the precision has it.
    if args.accelerator == "cpu" and (args.precision == FP32 or args.precision.endswith("-mixed")):
        gflops, floors = arithmetic_floors(binary, workloads, args.precision)
        heading += f"\nThe floor is a step's arithmetic at {gflops:.0f} GFLOP/s, the rate of a large matrix product."
    print(heading, *report.tables(samples, starts, f"{args.accelerator} {args.precision}", floors), sep="\n\n")

    path = args.chart or binary.with_name("benchmark.svg")
    path.write_text(chart.draw(samples, setting), encoding="utf-8")
    print(f"The chart is in {path}.", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
