"""What every model provides."""

import flax.linen as nn

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import Part, values
from fedjax_sim.models.linen import LinenNetwork
from fedjax_sim.models.network import Need, Network


class Model(Part, module="models"):
    """A family of networks. The data decides the shape of the input and the number of outputs."""

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return tuple(values(self))

    def network(self, need: Need) -> Network:
        """The member that fits a task. Raises `InputError` if there is none."""
        return LinenNetwork(name=type(self).__name__, module=self.build(need), has_modes=False)

    def build(self, need: Need) -> nn.Module:
        """That member as a Flax module with no dropout and no statistics."""
        raise NotImplementedError

    def _require_whole_examples(self, need: Need) -> None:
        name = type(self).__name__
        if need.is_text:
            raise InputError(f"{name} takes numbers, and the data is text; use LSTM.")
        if need.at_each_place:
            raise InputError(f"{name} scores a whole example, and the task scores each pixel; use UNet.")
