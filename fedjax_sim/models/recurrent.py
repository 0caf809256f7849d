"""A model for sequences."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_sim.core.arguments import Count
from fedjax_sim.core.errors import InputError
from fedjax_sim.models.base import Model
from fedjax_sim.models.network import Need


class LSTM(Model):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997) over text, tokens or a series of numbers.

    Args:
        embedding: the width of a token's vector.
        hidden: the width of each layer.
    """

    embedding: Count = 64
    hidden: tuple[Count, ...] | Count = (128,)

    def build(self, need: Need) -> nn.Module:
        if len(need.example) > 2 or (need.at_each_place and not need.is_text):
            raise InputError(
                "LSTM reads text, or examples of the shape (steps,) or (steps, features), and these are "
                f"images of the shape {need.example}; use CNN, or UNet for masks."
            )
        return Recurrent(
            self.embedding, self.hidden if isinstance(self.hidden, tuple) else (self.hidden,), need
        )


class Recurrent(nn.Module):
    embedding: int
    hidden: tuple[int, ...]
    need: Need

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        need = self.need
        if need.tokens is None:
            states = x.reshape(*x.shape[:2], -1)
        else:
            states = nn.Embed(need.tokens, self.embedding, name="embedding")(x)
        for layer, width in enumerate(self.hidden):
            states = Gates(width, name=f"lstm_{layer}")(states)
        if not need.at_each_place:
            last = jnp.maximum((x != 0).sum(1) - 1, 0) if need.is_text else -1
            states = states[jnp.arange(len(x)), last]
        return nn.Dense(need.outputs, name="output")(states)


class Gates(nn.Module):
    """One layer. The inputs' share of all four gates is one product over the whole sequence."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        given = nn.Dense(4 * self.width, name="input")(x.swapaxes(0, 1))
        recurrent = self.param("recurrent", nn.initializers.lecun_normal(), (self.width, 4 * self.width))

        def step(carry: tuple[jax.Array, jax.Array], now: jax.Array) -> tuple[tuple, jax.Array]:
            cell, state = carry
            write, forget, new, show = jnp.split(now + state @ recurrent, 4, -1)
            # The 1 lets a fresh layer remember (Gers, Schmidhuber and Cummins, 2000).
            cell = nn.sigmoid(forget + 1) * cell + nn.sigmoid(write) * nn.tanh(new)
            state = nn.sigmoid(show) * nn.tanh(cell)
            return (cell, state), state

        zero = jnp.zeros((len(x), self.width), jnp.result_type(given, recurrent))
        return jax.lax.scan(step, (zero, zero), given)[1].swapaxes(0, 1)
