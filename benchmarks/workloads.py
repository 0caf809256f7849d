"""The workloads: FedAvg with plain SGD in float32. Needs only NumPy, so every contender can import it."""

import dataclasses
import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

CLASSES = 10


class Data(NamedTuple):
    """Client k holds the rows from offsets[k] up to offsets[k + 1]."""

    x: np.ndarray
    y: np.ndarray
    offsets: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)


@dataclasses.dataclass(frozen=True)
class Workload:
    """`size` is each client's number of examples, or None for heavy-tailed sizes.

    `signal` is the length of each class's centre. The CNN needs a stronger one to learn within a few rounds.
    """

    model: Literal["linear", "mlp", "cnn"]
    example_shape: tuple[int, ...]
    num_clients: int
    size: int | None
    cohort: int
    epochs: int
    batch_size: int
    lr: float
    heterogeneity: float = 0.5
    signal: float = 2.5

    def data(self) -> Data:
        """Normal features around a centre for each class, moved by an offset for each client."""
        if self.size is None:
            drawn = np.random.default_rng(0).lognormal(4, 2, self.num_clients)
            sizes = np.minimum(drawn.astype(int) + 50, 5000)
        else:
            sizes = np.full(self.num_clients, self.size)
        rng, dim = np.random.default_rng(1), int(np.prod(self.example_shape))
        y = rng.integers(CLASSES, size=sizes.sum(), dtype=np.int32)
        x = rng.standard_normal((len(y), dim), np.float32)
        x += (rng.standard_normal((CLASSES, dim), np.float32) * np.float32(self.signal / dim**0.5))[y]
        x += np.repeat(self.heterogeneity * rng.standard_normal((len(sizes), dim), np.float32), sizes, axis=0)
        return Data(x.reshape(-1, *self.example_shape), y, np.concatenate([[0], np.cumsum(sizes)]))

    def first_weights(self) -> list[np.ndarray]:
        """Each layer's kernel and bias, with the shapes and the scale that fedjax_sim's model starts with."""
        shapes: list[tuple[int, ...]]
        if self.model == "cnn":
            height, width, channels = self.example_shape
            flat = (height // 4) * (width // 4) * 64
            shapes = [(5, 5, channels, 32), (5, 5, 32, 64), (flat, 512), (512, CLASSES)]
        else:
            widths = [*self.example_shape, *((200, 200) if self.model == "mlp" else ()), CLASSES]
            shapes = list(itertools.pairwise(widths))
        rng, weights = np.random.default_rng(2), []
        for shape in shapes:
            scale = 0 if self.model == "linear" else math.prod(shape[:-1]) ** -0.5
            weights += [scale * rng.standard_normal(shape, np.float32), np.zeros(shape[-1], np.float32)]
        return weights


WORKLOADS = {
    "W1": Workload("linear", (60,), 1000, 50, cohort=100, epochs=5, batch_size=10, lr=0.01),
    "W2": Workload("linear", (60,), 1000, None, cohort=100, epochs=1, batch_size=10, lr=0.01),
    "W3": Workload("mlp", (784,), 100, 600, cohort=10, epochs=1, batch_size=10, lr=0.01),
    "W4": Workload("cnn", (28, 28, 1), 100, 600, cohort=10, epochs=1, batch_size=50, lr=0.01, signal=15),
}


@dataclasses.dataclass(frozen=True)
class Grid:
    """A sweep: `base` run for `rounds` rounds at each number of epochs, level of heterogeneity and seed."""

    base: Workload
    epochs: tuple[int, ...]
    heterogeneities: tuple[float, ...]
    seeds: int
    rounds: int


W5 = Grid(WORKLOADS["W1"], epochs=(1, 2, 5, 10), heterogeneities=(0.1, 0.5, 1.0), seeds=4, rounds=50)


@dataclasses.dataclass(frozen=True)
class TheoryGrid:
    """FedAvg on noisy random quadratics, at each step size, number of steps, heterogeneity and seed."""

    lrs: tuple[float, ...]
    steps: tuple[int, ...]
    heterogeneities: tuple[float, ...]
    seeds: int
    rounds: int
    eval_every: int = 10
    num_clients: int = 100
    dim: int = 10
    cohort: int = 10
    noise: float = 1.0


@dataclasses.dataclass(frozen=True)
class TuningGrid:
    """`base` at each step size, with one seed. It must be linear, with equal clients and whole batches."""

    base: Workload
    lrs: tuple[float, ...]
    rounds: int


S1 = TheoryGrid(
    lrs=tuple(np.geomspace(2**-1, 2**-8.5, 16).tolist()),
    steps=(1, 4, 16, 64),
    heterogeneities=(0.01, 0.1, 1.0, 10.0),
    seeds=8,
    rounds=1000,
)
S2 = TuningGrid(WORKLOADS["W1"], lrs=tuple(np.geomspace(2**-1, 2**-8.75, 32).tolist()), rounds=100)
# Forms that only show that a benchmark runs.
QUICK_S1 = dataclasses.replace(S1, lrs=S1.lrs[:2], steps=(4,), seeds=2, rounds=20)
QUICK_S2 = dataclasses.replace(S2, lrs=S2.lrs[-4:], rounds=2)
