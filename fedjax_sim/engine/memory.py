"""How much memory a run needs, and how much its devices have."""

import dataclasses
from typing import Any

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.memory import host_bytes, size

# Copies of the model that a round holds beside the lanes': the sums, the update, and the server's next state.
_ROUND_COPIES = 6
# Each place in a cohort has an id, a size, weights and a place in the queue.
_BYTES_A_PLACE = 64


@dataclasses.dataclass(frozen=True)
class Load:
    """The size of a run, known from shapes alone. Sizes are in bytes.

    Attributes:
        places: the most clients in a round.
        model, server, client_state: the parameters, all that the server keeps, and what one client keeps.
        examples: the problem's stored arrays.
        step: all the arrays that one client's gradient makes on its way.
        held: the models, queues and memories that a protocol and its stages keep.
        stack: what a round needs if it keeps every client's message.
        alone: whether the run calls the host, which a team would do once for each of its devices.
        calls_host: whether a gradient or a user's code does, which `vmap` may refuse, or repeat for padding.
        one_kernel: whether a CPU can run a client's steps as a single compiled function.
        uneven: whether some client has many times the mean client's work.
        layers: about how many of the model's layers multiply by a matrix.
    """

    places: int
    num_clients: int
    model: int
    server: int
    client_state: int
    examples: int
    step: int
    held: int
    stack: int
    alone: bool
    calls_host: bool
    one_kernel: bool
    uneven: bool
    layers: int

    @property
    def lane(self) -> int:
        return 3 * self.model + 2 * self.client_state + self.step

    def needs(self, lanes: int, shards: int, shares_examples: bool, runs: int) -> dict[str, int]:
        """What one device holds for a batch of `runs`, by cause. Examples and state are cut in `shards`."""
        each = {
            "client state": -(-self.num_clients // shards) * self.client_state,
            "the cohort": self.places * (_BYTES_A_PLACE + 3 * self.client_state),
            "the model": self.server + _ROUND_COPIES * self.model + lanes * self.lane,
            "the stack of updates": self.stack,
            "models in flight": self.held,
        }
        examples = 0 if shares_examples and shards == 1 else self.examples // shards
        return {cause: runs * nbytes for cause, nbytes in each.items()} | {"the examples": examples}


_WAYS_OUT = {
    "client state": "use fewer clients, a smaller model, no client state or error_feedback, or more hosts",
    "the cohort": "use a smaller cohort or a smaller model",
    "the model": "use a smaller model, a smaller batch_size, or fewer lanes or devices",
    "the stack of updates": "use a smaller cohort or model, or Mean() with no colluders or real messages",
    "models in flight": "use a lower concurrency, fewer tiers or edges, or a smaller model",
    "the examples": "use fewer or smaller examples, or more hosts or GPUs",
}


def device_bytes(device: Any, neighbours: int) -> int:
    """A device's memory. A CPU device has its share of the host's, with `neighbours` in use there in all."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit") or host_bytes() // neighbours


def require_room(needs: dict[str, int], room: int, devices: int) -> None:
    """Raises `InputError`, with the size needed and the ways out, unless `needs` fit in `room`."""
    if sum(needs.values()) > room:
        cause = max(needs, key=needs.__getitem__)
        where = "its device" if devices == 1 else f"each of its {devices} devices"
        raise InputError(
            f"The run needs about {size(sum(needs.values()))} on {where}, {size(needs[cause])} of it for "
            f"{cause}, and there is room for {size(room)}; {_WAYS_OUT[cause]}."
        )
