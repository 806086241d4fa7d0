"""Times each step as one jitted function in JAX, on one device, and prints a line of JSON per workload."""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax_models as models
import numpy as np
import optax
from jax import Array
from jax_models import Model, Weights
from timing import ACTIONS, CONTEXT, ITEMS, LEARNING_RATE, OBSERVATIONS, SCHEDULES, VOCABULARY, Timer, peak_rss_mb

random = np.random.default_rng(0)
adam = optax.adam(LEARNING_RATE)

# A model, the shape of a sample, how many values an integer sample can take, and the shape and classes of its label.
SUPERVISED: dict[str, tuple[Model, list[int], int | None, list[int], int]] = {
    "iris": (models.mlp(32, 16, 3), [4], None, [], 3),
    "mlp": (models.mlp(256, 128, 10), [784], None, [], 10),
    "gpt": (models.gpt, [CONTEXT], VOCABULARY, [CONTEXT], VOCABULARY),
    "gru": (models.gru, [CONTEXT], VOCABULARY, [CONTEXT], VOCABULARY),
    "convnet": (models.convnet, [28, 28, 1], None, [], 10),
    "embeddings": (models.recommender, [16], ITEMS, [], 2),
}


def draw(shape: list[int], limit: int | None = None) -> Any:
    return random.standard_normal(shape, np.float32) if limit is None else random.integers(0, limit, shape, np.int32)


def first_weights(model: Model, sample: Any) -> list[Array]:
    weights = Weights()
    with jax.ensure_compile_time_eval():
        jax.eval_shape(lambda x: model(weights, x), sample)
    return weights.arrays


def descend(loss_of: Callable[[list[Array]], Array], learner: tuple[list[Array], Any]) -> tuple[Array, Any]:
    """A learner is some weights and Adam's state for them."""
    weights, moments = learner
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    changes, moments = adam.update(gradients, moments)
    return loss, (optax.apply_updates(weights, changes), moments)


def time_training(
    timer: Timer, name: str, update: Callable[..., tuple[Array, Any]], state: Any, *columns: Any
) -> dict[str, float]:
    jitted = jax.jit(update, donate_argnums=0)

    def step(rows: Any) -> Array:
        nonlocal state
        loss, state = jitted(state, *(column[rows] for column in columns))
        return loss

    def batches() -> Iterator[Any]:
        return iter(random.permutation(len(columns[0])).reshape(-1, SCHEDULES[name].batch_size))

    return timer.time_steps(
        step, batches, SCHEDULES[name].epochs, lambda loss: float(jax.block_until_ready((loss, state))[0])
    )


def run_supervised(timer: Timer, name: str) -> tuple[list[Array], dict[str, float]]:
    model, shape, limit, label_shape, classes = SUPERVISED[name]
    count = SCHEDULES[name].samples_per_rank
    data, labels = draw([count, *shape], limit), draw([count, *label_shape], classes)
    weights = first_weights(model, data[:2])

    def update(learner: Any, x: Array, y: Array) -> tuple[Array, Any]:
        return descend(
            lambda own: optax.softmax_cross_entropy_with_integer_labels(model(Weights(own), x), y).mean(), learner
        )

    return weights, time_training(timer, name, update, (weights, adam.init(weights)), data, labels)


def soft_value(actor: list[Array], critics: list[Array], observation: Array, noise: Array) -> Array:
    centre, log_spread = jnp.split(models.actor(Weights(actor), observation), 2, 1)
    log_spread = log_spread.clip(-5, 2)
    action = jnp.tanh(centre + jnp.exp(log_spread) * noise)
    log_density = -0.5 * noise**2 - log_spread - math.log(2 * math.pi) / 2 - jnp.log(1 + 1e-6 - action**2)
    values = models.twin_critics(Weights(critics), jnp.concatenate([observation, action], 1))
    return values.min(0) - 0.2 * log_density.sum(1, keepdims=True)


def update_sac(state: Any, data: Array, outcome: Array) -> tuple[Array, Any]:
    actor, critics, targets, key = state
    key, for_noise = jax.random.split(key)
    noise = jax.random.normal(for_noise, (2, len(data), ACTIONS))
    following, reward, goes_on = jnp.split(outcome, [OBSERVATIONS, OBSERVATIONS + 1], 1)
    goal = reward + 0.99 * goes_on * soft_value(actor[0], targets, following, noise[0])
    loss, critics = descend(lambda own: 2 * ((models.twin_critics(Weights(own), data) - goal) ** 2).mean(), critics)
    _, actor = descend(lambda own: -soft_value(own, critics[0], data[:, :OBSERVATIONS], noise[1]).mean(), actor)
    return loss, (actor, critics, optax.incremental_update(critics[0], targets, 0.005), key)


def run_sac(timer: Timer) -> tuple[list[Array], dict[str, float]]:
    count = SCHEDULES["sac"].samples_per_rank
    data, outcomes = draw([count, OBSERVATIONS + ACTIONS]), random.random([count, OBSERVATIONS + 2], np.float32)
    actor, critics = first_weights(models.actor, data[:, :OBSERVATIONS]), first_weights(models.twin_critics, data)
    state = (
        (actor, adam.init(actor)),
        (critics, adam.init(critics)),
        [jnp.copy(each) for each in critics],
        jax.random.PRNGKey(0),
    )
    return actor + critics, time_training(timer, "sac", update_sac, state, data, outcomes)


def run_policy(timer: Timer) -> tuple[list[Array], dict[str, float]]:
    schedule = SCHEDULES["policy"]
    observations = list(draw([schedule.samples_per_rank, 1, OBSERVATIONS]))
    weights = first_weights(models.small_policy, observations[0])
    act = jax.jit(lambda own, x: models.small_policy(Weights(own), x))
    return weights, timer.time_steps(
        lambda x: np.asarray(act(weights, x)), lambda: observations, schedule.epochs, np.sum
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*SUPERVISED, "sac", "policy"], help="run in this order")
    parser.add_argument("--inline", action="store_true", help="run on the calling thread, which suits small steps")
    parser.add_argument("--turns", type=int, default=0, help="for turns.py")
    args = parser.parse_args()
    timer = Timer(args.turns)
    jax.config.update("jax_cpu_enable_async_dispatch", not args.inline)
    for name in args.workloads:
        weights, times = (
            run_sac(timer) if name == "sac" else run_policy(timer) if name == "policy" else run_supervised(timer, name)
        )
        sizes = {"ranks": 1, "threads": len(os.sched_getaffinity(0)), "parameters": sum(each.size for each in weights)}
        print(json.dumps({"workload": name, **sizes, **times, "peak_rss_mb": peak_rss_mb()}), flush=True)


if __name__ == "__main__":
    main()
