"""What every source of examples provides."""

import functools
from collections.abc import Hashable

from fedjax_sim.core.dataset import Dataset
from fedjax_sim.core.generator import Generator
from fedjax_sim.core.part import Part, values


class Data(Part, module="data"):
    """A source of labelled examples. Equal parts with equal stamps load equal examples."""

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return tuple(values(self))

    def load(self) -> Dataset:
        """The examples, with the data's own clients if it has any."""
        raise NotImplementedError(f"{type(self).__name__} must define load().")

    def stamp(self) -> Hashable:
        """A cheap value that changes when a file that `load` reads does, so that a caller may cache it."""
        return None

    def sample(self) -> "Data | None":
        """For a population that is not stored, the stored part of it that a model is evaluated on."""
        return None

    def sample_notes(self) -> tuple[str, ...]:
        """Sentences that tell a user what `sample` leaves out."""
        return ()

    def generator(self) -> Generator:
        """The population that `sample` stands for."""
        raise NotImplementedError(f"{type(self).__name__} has a sample, so it must define generator().")


def loaded(data: Data) -> Dataset:
    """`data.load()`, remembered for as long as its files stay as they are."""
    return _loaded(data, data.stamp())


@functools.lru_cache(maxsize=8)
def _loaded(data: Data, stamp: Hashable) -> Dataset:
    return data.load()
