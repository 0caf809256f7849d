"""What every contender does, and what the peers share. Needs only NumPy."""

import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from benchmarks.workloads import Data, Workload

# Each layer's kernel and bias in turn, laid out as in Flax: (in, out), or (height, width, in, out).
Weights = list[np.ndarray]


class Job(NamedTuple):
    """A workload with its data, the weights to start from, and a seed for cohorts and batches."""

    workload: Workload
    data: Data
    weights: Weights
    seed: int


class Timing(NamedTuple):
    """Seconds, and the model that the work ended with."""

    seconds: float
    weights: Weights


class Platform(NamedTuple):
    """What a trial runs on. `kind` is "cpu", "gpu" or "tpu"."""

    kind: str
    device: str
    library: str


class Trial(NamedTuple):
    """Work to time. The first `run` has its imports done and its data in memory, and does all the rest."""

    run: Callable[..., Any]
    score: Callable[[Any], Any]
    platform: Platform


class Trainer:
    """Making one is part of the time to the first result. `packages` are those whose versions matter."""

    packages: ClassVar[tuple[str, ...]]

    def __init__(self, job: Job) -> None:
        self.workload, self.data, self.start, self.seed = job

    def train(self, rounds: int) -> Weights:
        """The model after so many rounds from the start, on the host."""
        raise NotImplementedError

    def time_round(self, rounds: int, extra_rounds: int | None) -> Timing:
        """The time of a round, and the model after `rounds`.

        `extra_rounds` is for a contender whose every call has a fixed cost, which must be taken off.
        """
        seconds, weights = self.time_call(rounds)
        return Timing(seconds / rounds, weights)

    def time_call(self, rounds: int) -> Timing:
        began = time.perf_counter()
        weights = self.train(rounds)
        return Timing(time.perf_counter() - began, weights)

    def cohorts(self, rounds: int) -> Iterator[list[int]]:
        """Uniform cohorts in which nobody comes twice until all have come.

        One pass over unequal clients is then exactly the mean work, which a few independent draws are not.
        """
        rng, size = np.random.default_rng(self.seed), self.workload.cohort
        waiting: list[int] = []
        for _ in range(rounds):
            if len(waiting) < size:
                waiting = rng.permutation(self.workload.num_clients).tolist()
            yield waiting[:size]
            del waiting[:size]

    def by_client(self, array: np.ndarray) -> list[np.ndarray]:
        """A view of each client's rows."""
        return np.split(array, self.data.offsets[1:-1])
