"""Training across parties that hold different columns."""

from typing import ClassVar

from fedjax_sim.algorithms.baselines import Pooled
from fedjax_sim.core.arguments import NonNegative, Positive


class VerticalSGD(Pooled):
    """SGD on a Vertical task. The parties add their outputs by secret shares, and get the sum's gradient.

    A round is `local_epochs` passes over the shared rows, or `local_steps` steps, and every step is an
    exchange. Each party's optimiser keeps its state between rounds.

    Args:
        noise: the standard deviation of the Gaussian noise on each number of a row's gradient, as the label
            holder sends it. It blurs the labels, and gives no epsilon.
        bound: outputs are clipped to this size, and counted in the metric `clipped_values`.
        messages: False adds the same integers inside the compiled loop. True draws and exchanges the shares
            on the host. Both give the same bits and count the same bytes.
    """

    _splits_columns: ClassVar[bool] = True

    noise: NonNegative = 0.0
    bound: Positive = 1024.0
    messages: bool = False

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return *super()._read_by_host, "bound"
