"""How many bytes cross the wire, from the shapes of the messages and the counts of a round."""

import dataclasses

import jax
import numpy as np

from fedjax_sim.compression.base import Codec
from fedjax_sim.core import trees
from fedjax_sim.experiment import Experiment
from fedjax_sim.stages.forms import Forms
from fedjax_sim.stages.tally import Counts, Hidden
from fedjax_sim.transport import Transport


@dataclasses.dataclass(frozen=True)
class Traffic:
    """One client's bytes in a turn.

    Attributes:
        down: the model and what the server shares.
        up: its message over a plain transport, and `whole` that message with no compression.
        numbers: how many numbers a hidden sum adds for it.
    """

    down: int
    up: int
    whole: int
    numbers: int
    transport: Transport
    edges: int

    @classmethod
    def of(cls, experiment: Experiment, forms: Forms, codec: Codec | None, votes: int) -> "Traffic":
        update, extra = forms.report.update, (forms.report.extra, forms.broadcast.statistics)
        size, itemsize = trees.count(update), np.dtype(jax.dtypes.canonicalize_dtype(float)).itemsize
        compression = experiment.compression
        up = trees.nbytes(update) if compression is None else compression.message_bytes(size, itemsize)
        numbers = size if codec is None else codec.length(size)
        sends = not experiment.algorithm._pools_data
        return cls(
            down=sends * trees.nbytes(forms.broadcast),
            up=sends * (up + trees.nbytes(extra) + votes * itemsize),
            whole=trees.nbytes((update, extra)),
            numbers=numbers + trees.count(extra) + votes,
            transport=experiment.transport,
            edges=experiment.protocol.edge_servers,
        )

    def of_one_client(self, places: int) -> tuple[float, float]:
        """Up and down, with a full cohort's share of a hidden sum's own messages."""
        if not self.transport.hides_updates:
            return self.up, self.down
        up, down = self.transport.client_bytes(places, self.numbers)
        return up, self.down + down

    def of_hidden_sums(self, hidden: Hidden) -> np.ndarray:
        """The bytes up and down, on a last axis, of the sums along the last axis of `hidden.sent`."""
        called, sent, measured = (np.asarray(leaf, np.int64) for leaf in hidden)
        own = np.stack(self.transport.traffic(self.numbers, called.ravel(), sent.ravel()), axis=-1)
        return (own.reshape(*called.shape, 2) + (measured[..., 0] << 32) + measured[..., 1]).sum(-2)

    def increments(
        self, counts: Counts, hidden: np.ndarray | None, rounds: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The byte totals' growth over so many rounds, from their counts and `of_hidden_sums`."""
        up, down = counts.uploads * self.up, counts.called * self.down
        if hidden is not None:
            up, down = hidden[..., 0], down + hidden[..., 1]
        if not self.edges:
            return {"bytes_up": up, "bytes_down": down}
        return {
            "bytes_up": up,
            "bytes_down": down,
            "edge_bytes_up": counts.edges * self.whole,
            "edge_bytes_down": rounds * (self.edges * self.down),
        }
