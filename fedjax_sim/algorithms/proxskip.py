"""ProxSkip, as its federated form Scaffnew: Mishchenko, Malinovsky, Stich and Richtárik (ICML 2022)."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from fedjax_sim.algorithms.base import Algorithm, Client, Inbox, Local, Report, Server, Step
from fedjax_sim.core.arguments import Probability
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.part import changed_values
from fedjax_sim.core.tracing import is_traced
from fedjax_sim.core.trees import Vector


class ProxSkip(Algorithm):
    """Steps along g_k - h_k, and after each step all clients average with the chance p.

    A round is one such communication. After it the paper adds p / lr (x - x_k) to h_k. Those sum to
    p / lr (x - z_k), where z_k is the first model plus all of client k's updates, which is its state here.
    The server's x is the sum of p_k z_k, so the h_k have the mean 0 whoever takes part.
    """

    sums_updates: ClassVar[bool] = True

    p: Probability = 0.2

    def check(self) -> None:
        super().check()
        fixed = {"local_epochs", "local_steps", "optimizer", *["server_lr"] * (not is_traced(self.server_lr))}
        if unused := changed_values(self).keys() & fixed:
            raise InputError(
                f"ProxSkip takes 1 / p plain steps in the mean and then averages, so it has no use for "
                f"{min(unused)}={brief(getattr(self, min(unused)))}; leave that out, and set p."
            )

    def init_client(self, params: Vector) -> Vector:
        return params

    def steps_in_round(self, client: Client) -> jax.Array:
        coin = 1 - jax.random.uniform(client.shared_key, dtype=jnp.float32).astype(float)
        return 1 + jnp.floor(jnp.log(coin) / jnp.log1p(-self.p)).astype(int)

    def client_step(self, local: Local, client: Client, step: Step) -> Local:
        return local._replace(
            params=local.params - step.lr * step.gradient + self.p * (client.params - client.state)
        )

    def client_finish(self, local: Local, client: Client) -> Report:
        update = local.params - client.params
        return Report(update, state=client.state + update)

    def client_keep(self, before: Vector, sent: Report) -> Vector:
        return before + sent.update

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        return Server(server.params + inbox.total_update)
