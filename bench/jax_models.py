"""The benchmark's models in JAX. Each is a function that takes its weights from a `Weights`, in order."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import ACTIONS, CONTEXT, ITEMS, VOCABULARY


class Weights:
    """Hands out the given arrays in turn, and makes new ones when those run out."""

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self.arrays = list(arrays)
        self.used = 0

    def next(self, *shape: int, fill: float | None = None) -> Array:
        if self.used == len(self.arrays):
            draws = np.random.default_rng(self.used).standard_normal(shape, np.float32)
            self.arrays.append(
                jnp.array(draws / math.sqrt(math.prod(shape[:-1])) if fill is None else draws * 0 + fill)
            )
        self.used += 1
        return self.arrays[self.used - 1]

    def linear(self, x: Array, width: int) -> Array:
        return x @ self.next(x.shape[-1], width) + self.next(width, fill=0)

    def normalised(self, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
        width = x.shape[-1]
        return jax.nn.standardize(x, axes) * self.next(width, fill=1) + self.next(width, fill=0)


Model = Callable[[Weights, Array], Array]


def mlp(*widths: int, activation: Callable[[Array], Array] = jax.nn.relu) -> Model:
    def model(weights: Weights, x: Array) -> Array:
        for width in widths[:-1]:
            x = activation(weights.linear(x, width))
        return weights.linear(x, widths[-1])

    return model


def gpt(weights: Weights, tokens: Array) -> Array:
    width, heads = 256, 4
    x = weights.next(VOCABULARY, width)[tokens] + weights.next(CONTEXT, width)
    for _ in range(4):
        joined = weights.linear(weights.normalised(x), 3 * width).reshape(len(x), CONTEXT, 3 * heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(joined, 3, 2), is_causal=True)
        x += weights.linear(attended.reshape(x.shape), width)
        x += weights.linear(jax.nn.gelu(weights.linear(weights.normalised(x), 4 * width), approximate=False), width)
    return weights.linear(weights.normalised(x), VOCABULARY)


def gru(weights: Weights, tokens: Array) -> Array:
    width = 256
    inputs = weights.linear(weights.next(VOCABULARY, 128)[tokens.T], 3 * width)
    recurrent, bias = weights.next(width, 3 * width), weights.next(3 * width, fill=0)

    def advance(state: Array, given: Array) -> tuple[Array, Array]:
        own = state @ recurrent + bias
        reset, update = jnp.split(jax.nn.sigmoid(given[:, : 2 * width] + own[:, : 2 * width]), 2, 1)
        candidate = jnp.tanh(given[:, 2 * width :] + reset * own[:, 2 * width :])
        state = candidate + update * (state - candidate)
        return state, state

    _, states = lax.scan(advance, jnp.zeros((len(tokens), width)), inputs)
    return weights.linear(states, VOCABULARY).swapaxes(0, 1)


def convnet(weights: Weights, x: Array) -> Array:
    for filters in (32, 64, 128):
        kernel = weights.next(3, 3, x.shape[-1], filters)
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(weights.normalised(x + weights.next(filters, fill=0), (0, 1, 2)))
        half = x.shape[1] // 2  # Pooling by a reshape has a far faster gradient than reduce_window.
        x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, filters).max((2, 4))
    return weights.linear(x.reshape(len(x), -1), 10)


def recommender(weights: Weights, items: Array) -> Array:
    return mlp(128, 2)(weights, weights.next(ITEMS, 64)[items].reshape(len(items), -1))


def twin_critics(weights: Weights, x: Array) -> Array:
    return jnp.stack([mlp(256, 256, 1)(weights, x) for _ in range(2)])


actor = mlp(256, 256, 2 * ACTIONS)
small_policy = mlp(64, 64, ACTIONS, activation=jnp.tanh)
