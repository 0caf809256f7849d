"""What every source of examples provides."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fedjax_sim.core.part import Part, values
from fedjax_sim.core.problem import Generator
from fedjax_sim.core.programs import code_stamp


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """The rows of each client: client k has the rows `index[offsets[k]:offsets[k + 1]]`. Both are int32."""

    index: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_owners(cls, owners: np.ndarray, num_clients: int) -> "Assignment":
        """Built from each row's client, a number below `num_clients`. A client's rows keep their order."""
        offsets = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=num_clients))])
        return cls(np.argsort(owners, kind="stable").astype(np.int32), offsets.astype(np.int32))

    @property
    def num_clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        """How many rows each client has."""
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """Each row's client."""
        owners = np.empty_like(self.index)
        owners[self.index] = np.repeat(np.arange(self.num_clients), self.sizes)
        return owners

    def rows(self, client: int) -> np.ndarray:
        """The rows of one client."""
        return self.index[self.offsets[client] : self.offsets[client + 1]]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Examples with their labels, one to a row.

    Attributes:
        x, y: the training examples. Floats in `x` keep their precision until they reach a device. Text is
            an `x` of one axis that holds `str` objects. Where there are no labels, `y` has no columns.
        x_test, y_test: the held-out examples, or None.
        classes: the label that each value of `y` stands for; `y` is then int32, from 0. None where `y`
            holds the labels themselves, such as measurements or masks.
        keeps_order: whether whole-number labels are numbered in sorted order whatever the model's width.
        clients: who holds each training example, or None where the data has no clients of its own.
        client_ids: the user's name for each client, where the data gave any.
        test_clients: who holds each test example, where the data says so. It numbers the clients as
            `clients` does, and after them those that are never seen in training.
        unseen_ids: the user's names for those last clients, if there are any.
        recipe: how new rows become examples, as dicts and lists of plain arrays; None if they already are.
        notes: sentences on what to bear in mind about this data, which reach the result.
        groups: each training row's group, such as its patient, which a split keeps whole; or None.
        stratify: whether a split takes the same share of each class.
        refit: where `recipe` was fitted, a function from a mask of the training rows to the `x`, `x_test`
            and `recipe` that come of fitting on those alone.
        is_fitted_on: that mask, if validation rows are still among the training rows.
        public, public_groups: a task's public examples, and their groups.
        places: where the training rows stood before those were taken.
        x_val, y_val, val_clients: a task's validation examples, and who holds each.
    """

    x: np.ndarray
    y: np.ndarray
    classes: tuple[Any, ...] | None
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None
    clients: Assignment | None = None
    client_ids: np.ndarray | None = None
    test_clients: Assignment | None = None
    unseen_ids: np.ndarray | None = None
    recipe: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    keeps_order: bool = False
    groups: np.ndarray | None = None
    stratify: bool = False
    refit: Callable[[np.ndarray], dict[str, Any]] | None = None
    is_fitted_on: np.ndarray | None = None
    public: np.ndarray | None = None
    public_groups: np.ndarray | None = None
    places: np.ndarray | None = None
    x_val: np.ndarray | None = None
    y_val: np.ndarray | None = None
    val_clients: Assignment | None = None

    @property
    def is_text(self) -> bool:
        return self.x.dtype.kind == "O"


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

    @property
    def _has_random_split(self) -> bool:
        """Whether its `seed` chooses the test rows, and nothing else."""
        return bool(getattr(self, "test_fraction", 0)) and type(self).generator is Data.generator

    def sample(self) -> "Data | None":
        """The stored clients that a model is evaluated on, if the population is generated; else None."""
        return None

    def sample_notes(self) -> tuple[str, ...]:
        """Sentences that tell a user what `sample` leaves out."""
        return ()

    def generator(self) -> Generator:
        """What generates the whole population, for data that has a `sample`."""
        raise NotImplementedError(f"{type(self).__name__} has a sample, so it must define generator().")


def loaded(data: Data) -> Dataset:
    """`data.load()`, remembered for as long as its files stay as they are."""
    return _loaded(data, (data.stamp(), code_stamp(data)))


@functools.lru_cache(maxsize=8)
def _loaded(data: Data, stamp: Hashable) -> Dataset:
    return data.load()
