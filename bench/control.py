"""Two workloads from reinforcement learning, as control.h has them."""

import math
from collections.abc import Callable

import torch
from lightning.fabric import Fabric
from timing import ACTIONS, LEARNING_RATE, OBSERVATIONS
from torch import Tensor, nn
from torch.nn import functional
from workloads import Mlp


def small_policy() -> nn.Module:
    return nn.Sequential(nn.Linear(OBSERVATIONS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, ACTIONS))


def transitions(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, OBSERVATIONS + ACTIONS), torch.rand(count, OBSERVATIONS + 2)


class TwinCritics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (Mlp([OBSERVATIONS + ACTIONS, 256, 256, 1]) for _ in range(2))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(x), self.second(x)


def soft_value(actor: nn.Module, critics: nn.Module, observation: Tensor) -> Tensor:
    centre, log_spread = actor(observation).chunk(2, 1)
    log_spread = log_spread.clamp(-5, 2)
    noise = torch.randn_like(log_spread)
    action = (centre + log_spread.exp() * noise).tanh()
    log_density = -0.5 * noise.square() - log_spread - math.log(2 * math.pi) / 2 - (1 + 1e-6 - action.square()).log()
    return torch.minimum(*critics(torch.cat([observation, action], 1))) - 0.2 * log_density.sum(1, keepdim=True)


class Sac(nn.Module):
    """Each loss is a module of its own, so that DDP and torch.compile get the whole of it."""

    class CriticLoss(nn.Module):
        def __init__(self, critics: nn.Module, value_of_next: Callable[[Tensor], Tensor]) -> None:
            super().__init__()
            self.critics, self.value_of_next = critics, value_of_next

        def forward(self, data: Tensor, outcome: Tensor) -> Tensor:
            with torch.no_grad():
                following, reward, goes_on = outcome.split([OBSERVATIONS, 1, 1], 1)
                goal = reward + 0.99 * goes_on * self.value_of_next(following)
            first, second = self.critics(data)
            return functional.mse_loss(first, goal) + functional.mse_loss(second, goal)

    class ActorLoss(nn.Module):
        def __init__(self, actor: nn.Module, value_by: Callable[[nn.Module, Tensor], Tensor]) -> None:
            super().__init__()
            self.actor, self.value_by = actor, value_by

        def forward(self, data: Tensor) -> Tensor:
            return -self.value_by(self.actor, data[:, :OBSERVATIONS]).mean()

    def __init__(self, fabric: Fabric, set_up: Callable[[nn.Module], nn.Module]) -> None:
        super().__init__()
        self.fabric = fabric
        actor, critics = Mlp([OBSERVATIONS, 256, 256, 2 * ACTIONS]), TwinCritics()
        targets = fabric.to_device(TwinCritics().requires_grad_(False))
        targets.load_state_dict(critics.state_dict())
        self.critic_loss = set_up(self.CriticLoss(critics, lambda x: soft_value(actor, targets, x)))
        self.actor_loss = set_up(self.ActorLoss(actor, lambda by, x: soft_value(by, critics, x)))
        self.weights, self.target_weights = list(critics.parameters()), list(targets.parameters())
        self.for_critics = torch.optim.Adam(self.weights, LEARNING_RATE, fused=True)
        self.for_actor = torch.optim.Adam(actor.parameters(), LEARNING_RATE, fused=True)

    def update(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.critic_loss(*batch)
        self.for_critics.zero_grad()
        self.fabric.backward(loss)
        self.for_critics.step()

        for weight in self.weights:
            weight.requires_grad_(False)
        self.for_actor.zero_grad()
        self.fabric.backward(self.actor_loss(batch[0]))
        self.for_actor.step()
        for weight in self.weights:
            weight.requires_grad_(True)

        with torch.no_grad():
            torch._foreach_lerp_(self.target_weights, self.weights, 0.005)
        return loss
