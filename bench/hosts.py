"""Compares Heddle with Fabric's DDP and FSDP2 on test hosts whose links have a delay, and prints a Markdown table."""

import argparse
import os
import statistics
import sys
from pathlib import Path

from measure import BenchError, Contender, run_rounds
from report import markdown, summarize
from run import common_libtorch_version, describe_machine, installed_version, positive

HOSTS = 4
WORKLOADS = ["mlp_brief", "gpt"]
# Each of Heddle's strategies, with the name and the flags of its peer.
PEERS = {"ddp": ("Fabric DDP", []), "fsdp": ("Fabric FSDP2", ["--fsdp2"])}


def contenders(binary: Path, delay: float) -> list[Contender]:
    folder = Path(__file__).parent
    on_hosts = [sys.executable, str(folder / "delayed_hosts.py"), "--hosts", str(HOSTS), "--delay", str(delay)]
    fabric = [*on_hosts, sys.executable, str(folder / "fabric_bench.py"), "--num-nodes", str(HOSTS)]
    field = []
    for strategy, (peer, flags) in PEERS.items():
        heddle = [*on_hosts, str(binary), "--accelerator", "cpu", "--strategy", strategy]
        field += [Contender(f"Heddle {strategy}", HOSTS, heddle), Contender(peer, HOSTS, [*fabric, *flags])]
    return field


def rows_at(binary: Path, delay: float, rounds: int) -> list[dict[str, str]]:
    samples = run_rounds(contenders(binary, delay), WORKLOADS, rounds)
    rows = []
    for workload in WORKLOADS:
        row = {"": f"{workload.removesuffix('_brief')}, {delay:g} ms"}
        for strategy, (peer, _) in PEERS.items():
            names = (f"Heddle {strategy}", peer)
            times = [[s.ms_per_step for s in samples if (s.contender, s.workload) == (n, workload)] for n in names]
            ratio = statistics.median(times[1]) / statistics.median(times[0])
            row |= dict(zip(names, map(summarize, times), strict=True))
            row[f"{strategy}: gain"] = f"{ratio:.2f}x" + ("" if ratio >= 1 else ", **missed**")
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the heddle_bench program")
    parser.add_argument("--delays", nargs="+", type=float, default=[0.25, 5], help="one way, in ms; default: 0.25 5")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    args = parser.parse_args()
    if os.geteuid() != 0:
        raise BenchError("the test hosts are network namespaces, which need root")
    binary = args.binary.resolve()
    versions = f"LibTorch {common_libtorch_version(binary)}, Lightning {installed_version('lightning')}"
    rows = [row for delay in args.delays for row in rows_at(binary, delay, args.rounds)]
    print(f"{describe_machine()}; {versions}.\nMedians of {args.rounds} interleaved round(s), ± half their range.\n")
    print(markdown(f"Milliseconds per step: {HOSTS} hosts of 1 rank, by workload and delay", rows))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
