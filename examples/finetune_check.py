"""Loads what the finetune program saved, as any Python program would, and fails unless the held-out loss has fallen."""

import argparse
from pathlib import Path

import numpy
import peft
import torch
import transformers
from finetune_export import END_OF_PASSAGE


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, folder: Path) -> float:
    tokens = torch.from_numpy(numpy.fromfile(folder / "held_out.tokens", "<i4")).long()
    passages = [ids[None, :-1] for ids in tokens.tensor_split((tokens == END_OF_PASSAGE).nonzero()[:, 0] + 1)[:-1]]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in passages)
    return float(total / sum(ids.numel() - 1 for ids in passages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as it was given to finetune_export.py")
    parser.add_argument("folder", type=Path, help="the same")
    arguments = parser.parse_args()
    tuned = arguments.folder / "tuned"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    before = held_out_loss(model, arguments.folder)
    if (tuned / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(model, tuned)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
    after = held_out_loss(model, arguments.folder)
    print(f"In Python, the held-out loss is {before:.4f} before and {after:.4f} after.")
    if not after < before:
        raise SystemExit("It has not fallen.")


if __name__ == "__main__":
    main()
