"""The benchmark's models and data in Python. workloads.h defines the same ones for C++; change both together."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from timing import CONTEXT, ITEMS, VOCABULARY
from torch import Tensor, nn
from torch.nn import functional


class Mlp(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths[:-1]))
        self.head = nn.Linear(widths[-2], widths[-1])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = layer(x).relu()
        logits: Tensor = self.head(x)
        return logits


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        query, key, value = self.attention_in(x).view(batch, time, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).reshape(batch, time, width))
        update: Tensor = self.feed_forward(x)
        return x + update


class Gpt(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        blocks = [GptBlock(width, heads) for _ in range(depth)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.layers(self.tokens(tokens) + self.positions)
        return logits


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride=stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, outputs, 1), nn.BatchNorm2d(outputs)
        nn.init.zeros_(self.bn3.weight)
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(self.downsample(x)).relu_()


def resnet50(classes: int) -> nn.Module:
    network = nn.Sequential(convolution(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    inputs = 64
    for width, depth, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        network.append(Bottleneck(inputs, width, stride))
        inputs = 4 * width
        network.extend(Bottleneck(inputs, width, 1) for _ in range(depth - 1))
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)])


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 128)
        self.cells = nn.GRU(128, 256, batch_first=True)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.cells(self.tokens(x))[0])
        return logits


def convnet() -> nn.Module:
    network = nn.Sequential()
    for inputs, outputs in pairwise([1, 32, 64, 128]):
        network.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    return network.extend([nn.Flatten(), nn.Linear(128 * 3 * 3, 10)])


def recommender() -> nn.Module:
    return nn.Sequential(nn.Embedding(ITEMS, 64), nn.Flatten(), nn.Linear(16 * 64, 128), nn.ReLU(), nn.Linear(128, 2))


def clicks(samples: int) -> tuple[Tensor, Tensor]:
    return torch.randint(ITEMS, [samples, 16]), torch.randint(2, [samples])


def classification(input_shape: list[int], classes: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda samples: (torch.randn([samples, *input_shape]), torch.randint(classes, [samples]))


def next_token(samples: int) -> tuple[Tensor, Tensor]:
    return torch.randint(VOCABULARY, [samples, CONTEXT]), torch.randint(VOCABULARY, [samples, CONTEXT])


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    samples: Callable[[int], tuple[Tensor, Tensor]]


WORKLOADS = {
    "iris": Workload(lambda: Mlp([4, 32, 16, 3]), classification([4], 3)),
    "mlp": Workload(lambda: Mlp([784, 256, 128, 10]), classification([784], 10)),
    "gpt": Workload(lambda: Gpt(width=256, heads=4, depth=4), next_token),
    "resnet50": Workload(lambda: resnet50(10), classification([3, 32, 32], 10)),
    "gru": Workload(Recurrent, next_token),
    "convnet": Workload(convnet, classification([1, 28, 28], 10)),
    "embeddings": Workload(recommender, clicks),
    "mlp_parameters_x10": Workload(lambda: Mlp([784, 1520, 760, 10]), classification([784], 10)),
    "mlp_brief": Workload(lambda: Mlp([784, 256, 128, 10]), classification([784], 10)),
    "mlp_samples_x10": Workload(lambda: Mlp([784, 256, 128, 10]), classification([784], 10)),
}
