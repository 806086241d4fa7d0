"""Takes LoRA steps through Lightning Fabric and PEFT, in turns, as lora_bench does."""

import argparse
import signal
import sys
import time
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.nn import functional

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from finetune_export import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name at huggingface.co")
    parser.add_argument("--lora", type=int, required=True, help="the adapters' rank")
    parser.add_argument("--batch", type=int, nargs=2, required=True, help="sequences, and tokens in each")
    parser.add_argument("--compile", action="store_true", help="give each block to torch.compile")
    arguments = parser.parse_args()

    network = load_model(arguments.model, "float32", arguments.lora)
    for module in network.modules():
        if arguments.compile and type(module).__name__ in network._no_split_modules:
            module.compile(dynamic=False)
    fabric = Fabric(accelerator="cpu", devices=1)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    model, optimizer = fabric.setup(network, torch.optim.AdamW(trained, 1e-4, fused=True))
    tokens = torch.randint(1000, (arguments.batch[0], arguments.batch[1] + 1))
    while True:
        start = time.perf_counter()
        optimizer.zero_grad()
        ids = tokens[:, :-1].contiguous()
        loss = functional.cross_entropy(
            model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.flatten(0, 1), tokens[:, 1:].flatten()
        )
        fabric.backward(loss)
        optimizer.step()
        if not loss.isfinite():
            raise RuntimeError("the loss is not finite")
        print(time.perf_counter() - start, flush=True)
        signal.raise_signal(signal.SIGSTOP)


if __name__ == "__main__":
    main()
