"""Compares a LoRA step with that of Fabric and PEFT, and measures loading under fsdp. Prints Markdown tables."""

import argparse
import json
import statistics
import sys
from pathlib import Path

import report
from measure import BenchError, output_of
from run import common_libtorch_version, describe_machine, positive
from timing import peak_rss_mb
from turns import take_turns

PEER = "Fabric with PEFT"
LOADING_RANKS = 4


def step_table(heddle: list[str], arguments: argparse.Namespace) -> str:
    batch = ["--batch", *map(str, arguments.batch)]
    rank = json.loads((arguments.folder / "tuned/adapter_config.json").read_text())["r"]
    peer = [sys.executable, str(Path(__file__).with_name("peft_bench.py")), arguments.model, f"--lora={rank}", *batch]
    commands = {
        report.HEDDLE: [*heddle, "--devices=1", *batch],
        report.COMPILED: [*heddle, "--devices=1", *batch, "--compile"],
        PEER: peer,
        f"{PEER} and torch.compile": [*peer, "--compile"],
    }
    peaks: dict[str, float] = {}
    times = take_turns(
        commands, arguments.turns, lambda name, player: peaks.update({name: peak_rss_mb(player.process.pid)})
    )
    rows = [
        {
            "": name,
            "ms per step": report.summarize([1000 * seconds for seconds in own]),
            f"Speed over {PEER}": f"{statistics.median(p / s for p, s in zip(times[PEER], own, strict=True)):.2f}x",
            "Peak MB": f"{peaks[name]:.0f}",
        }
        for name, own in times.items()
    ]
    return report.markdown(f"A LoRA step on {arguments.batch[0]} sequences of {arguments.batch[1]} tokens", rows)


def loading_table(heddle: list[str]) -> str:
    model, idle, peak = map(float, output_of([*heddle, f"--devices={LOADING_RANKS}", "--strategy=fsdp"]).split())
    row = {"": "MB", "The model": f"{model:.0f}", "A rank before loading": f"{idle:.0f}", "Its peak": f"{peak:.0f}"}
    row["Loading, as a share of the model"] = f"{(peak - idle) / model:.2f}"
    return report.markdown(f"Loading under fsdp on {LOADING_RANKS} ranks", [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the heddle_bench program")
    parser.add_argument("--model", required=True, help="its name at huggingface.co")
    parser.add_argument("--folder", type=Path, required=True, help="where finetune_export.py has exported it")
    parser.add_argument("--batch", type=positive, nargs=2, default=[2, 96], help="default: 2 96, the example's")
    parser.add_argument("--turns", type=positive, default=9, help="default: 9")
    arguments = parser.parse_args()
    print(f"{arguments.model}; {describe_machine()}; LibTorch {common_libtorch_version(arguments.binary)}\n")
    blocks = (arguments.folder / "blocks.txt").read_text().split()
    heddle = [str(arguments.binary.with_name("lora_bench")), str(arguments.folder / "model.pt2"), "--blocks", *blocks]
    heddle.append("--accelerator=cpu")
    print(loading_table(heddle), step_table(heddle, arguments), sep="\n\n")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
