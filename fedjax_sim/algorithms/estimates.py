"""FedVARP, EF21 and DIANA, whose clients send how their update differs from an estimate of it."""

from typing import ClassVar

from fedjax_sim.algorithms.base import Algorithm, Client, Inbox, Local, Report, Server
from fedjax_sim.core.arguments import Probability
from fedjax_sim.core.trees import Vector


class _Estimating(Algorithm):
    """A client's state is its estimate, and the server keeps the sum of p_k times those."""

    def init_server(self, params: Vector) -> Server:
        return Server(params, private=params.zeros_like())

    def init_client(self, params: Vector) -> Vector:
        return params.zeros_like()

    def client_keep(self, before: Vector, sent: Report) -> Vector:
        return before + sent.update


class FedVARP(_Estimating):
    """Stands in for an absent client by its last update y_k, which removes the variance of sampling.

    This is Algorithm 1 of Jhunjhunwala, Sharma, Nagarkatti and Joshi (UAI 2022), whose server stores every
    y_k. Here each client keeps its own and sends the change, which gives the same steps for the same bytes.
    """

    sums_updates: ClassVar[bool] = True

    def client_finish(self, local: Local, client: Client) -> Report:
        update = local.params - client.params
        return Report(update - client.state, state=update)

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        step = server.private + inbox.update
        return Server(server.params + inbox.lr * step, private=server.private + inbox.total_update)


class EF21(_Estimating):
    """Each client keeps an estimate g_k of its update, and sends the compressed difference from it.

    The server steps along the sum of p_k g_k. This is Algorithm 2 of Richtárik, Sokolov and Fatkhullin
    (NeurIPS 2021). With one local step, an update is -lr times the paper's gradient.
    """

    sums_updates: ClassVar[bool] = True

    def client_finish(self, local: Local, client: Client) -> Report:
        change = client.compress(local.params - client.params - client.state)
        return Report(change, state=client.state + change)

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        estimate = server.private + inbox.total_update
        return Server(server.params + inbox.lr * estimate, private=estimate)


class Diana(_Estimating):
    """Each client compresses its update's difference from a shift h_k, which learns that update.

    This is Algorithm 1 of Mishchenko, Gorbunov, Takáč and Richtárik (2019), with no momentum or regulariser.
    With one local step, an update is -lr times the paper's gradient.

    Args:
        alpha: the shifts' step size. It should be at most 1 / (1 + omega) for an unbiased compressor of
            relative variance omega, which for `RandomK` is its `fraction`.
    """

    alpha: Probability = 0.1

    def client_finish(self, local: Local, client: Client) -> Report:
        difference = client.compress(local.params - client.params - client.state)
        return Report(difference, state=client.state + self.alpha * difference)

    def client_keep(self, before: Vector, sent: Report) -> Vector:
        return before + self.alpha * sent.update

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        step, shift = server.private + inbox.update, server.private + self.alpha * inbox.total_update
        return Server(server.params + inbox.lr * step, private=shift)
