"""How far the product of LoRA's mean factors is from the mean of the clients' products."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_sim.algorithms import Algorithm
from fedjax_sim.core import trees
from fedjax_sim.core.tracing import nonzero, sqrt
from fedjax_sim.models.frozen import by_name
from fedjax_sim.models.lora import FACTORS, FIRST, SECOND
from fedjax_sim.models.network import Weights
from fedjax_sim.protocols import Protocol, Synchronous
from fedjax_sim.round.pipeline import Exchange, Message, Stage
from fedjax_sim.round.state import Job

_NAME = "lora_error"


class LoraError(Stage):
    """Measures that distance over all adapted kernels, as a share of how far the mean product moved.

    It keeps each client's factors for the round, which are much smaller than their products.
    """

    @staticmethod
    def applies(protocol: Protocol, algorithm: Algorithm, update: Any) -> bool:
        """Whether a cohort trains factors from one model."""
        return (
            isinstance(protocol, Synchronous)
            and not algorithm.needs_each
            and not getattr(algorithm, "_has_several_models", False)
            and bool(_factors(update))
        )

    def init_server(self) -> dict[str, Any]:
        return {_NAME: jnp.zeros((), float)}

    def send(self, message: Message, job: Job, exchange: Exchange) -> Message:
        weight, weighted, _ = message.sums["drift"]
        return message._replace(rows=message.rows | {_NAME: (weight, _factors(weighted / nonzero(weight)))})

    def receive(self, message: Message, exchange: Exchange) -> tuple[Message, dict[str, Any]]:
        rows = message.rows[_NAME]
        # Under privacy a rejected message is still counted, as zero, and its factors here hold NaN.
        weights, moved = trees.select(message.rows["accepted"], rows, trees.zeros(rows))
        shares, start = weights / nonzero(weights.sum()), _factors(exchange.models.params)
        error = step = jnp.zeros((), float)
        for first in (name for name in moved if name.endswith(FIRST)):
            if (second := first.removesuffix(FIRST) + SECOND) in moved:
                a, b = (jnp.tensordot(shares, moved[name], 1) for name in (first, second))
                # The error is the covariance of the two factors over the clients.
                left, right = [shares[:, None, None] * (moved[first] - a)], [moved[second] - b]
                error += _norm_sq(left, right)
                step += _norm_sq(
                    [*left, a[None], start[first][None]], [*right, (start[second] + b)[None], b[None]]
                )
        return message, {_NAME: sqrt(error / nonzero(step))}

    def state_metrics(self, memory: dict[str, Any]) -> dict[str, jax.Array]:
        return {_NAME: memory[_NAME]}


def _factors(vector: Any) -> dict[str, Any]:
    named = by_name(Weights(getattr(vector, "tree", None)))
    return {name: leaf for name, leaf in named.items() if name.endswith(FACTORS)}


def _norm_sq(lefts: list[jax.Array], rights: list[jax.Array]) -> jax.Array:
    """The squared norm of the sum of the products of stacks of thin matrices, by the cheaper way."""
    left = jnp.concatenate(lefts).swapaxes(1, 2).reshape(-1, lefts[0].shape[1])
    right = jnp.concatenate(rights).reshape(len(left), -1)
    if len(left) < min(left.shape[1], right.shape[1]):
        return jnp.maximum(((left @ left.T) * (right @ right.T)).sum(), 0)
    return ((left.T @ right) ** 2).sum()
