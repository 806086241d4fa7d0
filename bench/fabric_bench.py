"""Times training steps through Lightning Fabric and prints a line of JSON per workload, as heddle_bench does."""

import argparse
import json
from collections.abc import Callable, Iterator

import control
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from timing import LEARNING_RATE, OBSERVATIONS, SCHEDULES, Timer, peak_rss_mb
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from workloads import WORKLOADS, GptBlock

Batch = tuple[Tensor, Tensor]


class WithLoss(nn.Module):
    """Lets torch.compile fuse the loss too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(data).flatten(0, -2), target.flatten())


class Peer:
    """Fabric at its fastest: batches by one index, fused Adam, and gradients that view DDP's buckets."""

    def __init__(self, fabric: Fabric, *, compiles: bool, channels_last: bool, turns: int) -> None:
        self.fabric, self.compiles, self.channels_last = fabric, compiles, channels_last
        self.timer = Timer(turns, fabric.is_global_zero)

    def prepared(self, network: nn.Module) -> nn.Module:
        if self.channels_last:
            network = network.to(memory_format=torch.channels_last)
        mode = "reduce-overhead" if self.fabric.device.type == "cuda" else None
        return torch.compile(network, mode=mode, dynamic=False) if self.compiles else network

    def set_up(self, network: nn.Module) -> nn.Module:
        return self.fabric.setup_module(self.prepared(network))

    def time_training(self, name: str, step: Callable[[Batch], Tensor], samples: Batch) -> dict[str, float]:
        fabric, schedule = self.fabric, SCHEDULES[name]
        data, target = (
            fabric.to_device(each[fabric.global_rank :: fabric.world_size].contiguous()) for each in samples
        )
        if self.channels_last:
            data = data.contiguous(memory_format=torch.channels_last)

        def batches() -> Iterator[Batch]:
            for rows in torch.randperm(len(data), device=data.device).split(schedule.batch_size):
                yield data[rows], target[rows]

        return self.timer.time_steps(step, batches, schedule.epochs, Tensor.item)

    def run_supervised(self, name: str) -> tuple[nn.Module, dict[str, float]]:
        model = self.set_up(WithLoss(WORKLOADS[name].network()))
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

        def step(batch: Batch) -> Tensor:
            optimizer.zero_grad()
            loss = model(*batch)
            self.fabric.backward(loss)
            optimizer.step()
            return loss

        samples = WORKLOADS[name].samples(SCHEDULES[name].samples_per_rank * self.fabric.world_size)
        return model, self.time_training(name, step, samples)

    def run_sac(self) -> tuple[nn.Module, dict[str, float]]:
        sac = control.Sac(self.fabric, self.set_up)
        samples = control.transitions(SCHEDULES["sac"].samples_per_rank * self.fabric.world_size)
        return sac, self.time_training("sac", sac.update, samples)

    def run_policy(self) -> tuple[nn.Module, dict[str, float]]:
        """Without Fabric's wrapper, which inference does not need."""
        device, schedule = self.fabric.device, SCHEDULES["policy"]
        policy = self.prepared(control.small_policy().to(device))
        observations = list(torch.randn(schedule.samples_per_rank, 1, OBSERVATIONS))
        with torch.inference_mode(), self.fabric.autocast():
            return policy, self.timer.time_steps(
                lambda x: policy(x.to(device)).cpu(), lambda: observations, schedule.epochs, lambda y: float(y.sum())
            )

    def run(self, name: str) -> dict[str, float]:
        torch.manual_seed(0)
        model, times = (
            self.run_sac() if name == "sac" else self.run_policy() if name == "policy" else self.run_supervised(name)
        )
        peak = self.fabric.strategy.all_reduce(torch.tensor(peak_rss_mb(), device=self.fabric.device), reduce_op="max")
        return times | {
            "ranks": self.fabric.world_size,
            "threads": torch.get_num_threads(),
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "peak_rss_mb": float(peak),
        }


def shard_blocks(network: nn.Module, mesh: DeviceMesh) -> nn.Module:
    for unit in [*(module for module in network.modules() if isinstance(module, GptBlock)), network]:
        fully_shard(unit, mesh=mesh["data_parallel"])
    return network


def strategy_for(args: argparse.Namespace) -> Strategy | str:
    ranks = args.devices * args.num_nodes
    if args.fsdp2:
        return ModelParallelStrategy(shard_blocks, data_parallel_size=ranks, tensor_parallel_size=1)
    return "auto" if ranks == 1 else DDPStrategy(gradient_as_bucket_view=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=SCHEDULES, help="run in this order")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--compile", action="store_true", help='use torch.compile; on CUDA, with "reduce-overhead"')
    parser.add_argument("--channels-last", action="store_true", help="for the convolutional workloads")
    parser.add_argument("--fsdp2", action="store_true", help="shard each of the gpt workload's blocks")
    parser.add_argument("--turns", type=int, default=0, help="for turns.py")
    args = parser.parse_args()

    fabric = Fabric(
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.num_nodes,
        strategy=strategy_for(args),
        precision=args.precision,
    )
    fabric.launch()
    peer = Peer(fabric, compiles=args.compile, channels_last=args.channels_last, turns=args.turns)
    for name in args.workloads:
        result = {"workload": name, **peer.run(name)}
        if fabric.is_global_zero:
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
