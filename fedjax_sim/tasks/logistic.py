"""Binary logistic regression with one weight vector, as convergence papers pose it."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.arguments import NonNegative
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.problem import Problem, Team
from fedjax_sim.core.programs import code_stamp
from fedjax_sim.core.streams import Stream
from fedjax_sim.core.tracing import is_traced, on_host, unless_zero
from fedjax_sim.core.trees import Vector
from fedjax_sim.data.base import Dataset, loaded
from fedjax_sim.partitions.base import with_clients
from fedjax_sim.tasks import linear, softmax
from fedjax_sim.tasks.base import Smoothness
from fedjax_sim.tasks.examples import ExampleProblem, client_fields
from fedjax_sim.tasks.with_data import DataTask

# The optimum is solved for unless there are more than this many of both examples and features.
MAX_RANK = 5000


class LogisticProblem(ExampleProblem, kw_only=True):
    """Examples are pairs (x, y), where y is -1 or 1 and x ends in a 1 for any bias."""

    optimum: Any = None
    test: Any = None
    val: Any = None

    def init(self, stream: Stream) -> Any:
        return jnp.zeros(self.examples[0].shape[1], float)

    def losses(self, params: Any, batch: Any) -> jax.Array:
        return jax.nn.softplus(-batch[1] * (batch[0] @ params))

    def forward(self, params: Any, batch: Any, training: Any, seen: dict[Any, Any]) -> tuple[Any, Any, Any]:
        return self.losses(params, batch) + self.penalty(params), batch[0] @ params, None

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        metrics = self.objective(params, team, with_gradient=True)
        if self.optimum is not None:
            error = params - self.optimum
            excess = self.mean_over_examples(functools.partial(self._excess, error), team)
            metrics |= {"gap": excess + self.penalty(error), "distance": Vector(error).norm()}
        for name, held in {"test": self.test, "val": self.val}.items():
            if held is not None:
                count = len(held[1])
                loss, hits = team.sum_over_rows(functools.partial(self._tested, params, held), count) / count
                metrics |= {f"{name}_loss": loss, f"{name}_accuracy": hits}
        return metrics

    def _excess(self, error: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
        x = trees.take(self.examples[0], rows)
        scores = (jnp.stack([jnp.zeros(len(x)), x @ w], -1) for w in (self.optimum, error))
        return weights @ softmax.excess_loss(*scores)

    def _tested(self, params: jax.Array, held: Any, rows: jax.Array, mask: jax.Array) -> jax.Array:
        x, y = trees.take(held, rows)
        hits = (x @ params > 0) == (y > 0)
        return jnp.where(mask, jnp.stack([self.losses(params, (x, y)), hits.astype(float)]), 0).sum(1)


class Logistic(DataTask):
    """F_k(w) is the mean of log(1 + exp(-y x'w)) over client k's examples, plus l2/2 |w|^2.

    Of the data's two classes, the first in sorted order is y = -1 and the second y = 1. w starts at zero.

    Args:
        l2: the papers' lambda. Above 0, the task solves for w*, and measures `gap` and `distance`.
        bias: adds a last feature of ones, whose weight is penalised like the others.
    """

    l2: NonNegative
    bias: bool = False

    @property
    def test_metrics(self) -> list[str]:
        return ["test_accuracy"]

    def dataset(self) -> Dataset:
        """The examples, and which client holds each."""
        return _dealt(self.replace(l2=0.0), (self.stamp(), code_stamp(self)))

    def fitted(self) -> list[str]:
        return ["the features' scaling and categories"] * bool((self.dataset().recipe or {}).get("fitted"))

    def notes(self) -> tuple[str, ...]:
        note = f"There is no gap, as w* is solved for only up to {MAX_RANK:,} examples or features."
        return self.dataset().notes + (note,) * self._is_too_large

    @property
    def _is_too_large(self) -> bool:
        x = self.dataset().x
        return min(len(x), x[0].size) > MAX_RANK

    def smoothness(self) -> Smoothness:
        # The loss's second derivative is largest at w = 0, where it is 1/4 for every example.
        return linear.smoothness(
            data := self.dataset(), self._shares(data), self.bias, 1 / 4, self.l2, is_exact=True
        )

    def build(self) -> Problem:
        dealt, whole = self.dataset(), loaded(self.data)
        assert dealt.clients is not None
        # F does not depend on who holds an example, so partitions that leave the features alone share w*.
        is_whole = dealt.x is whole.x and dealt.y is whole.y and self.weights is None
        fields = client_fields(dealt.clients, watch_gradients=True, shares=self._shares(dealt))
        solved = (
            functools.partial(_solved, whole)
            if is_whole
            else functools.partial(_solved.__wrapped__, dealt, row_weights=fields["row_weights"])
        )
        is_solved = not is_traced(self.l2) and self.l2 > 0 and not self._is_too_large
        return LogisticProblem(
            **fields,
            examples=self._signed(dealt.x, dealt.y),
            test=None if dealt.x_test is None else self._signed(dealt.x_test, dealt.y_test),
            val=None if dealt.x_val is None else self._signed(dealt.x_val, dealt.y_val),
            l2=unless_zero(self.l2),
            optimum=solved(self.bias, self.l2) if is_solved else None,
        )

    def _signed(self, x: np.ndarray, y: Any) -> tuple[np.ndarray, np.ndarray]:
        return linear.features(x, self.bias), 2.0 * y - 1


def solve(x: np.ndarray, y: np.ndarray, l2: float, row_weights: Any = None) -> tuple[np.ndarray, float]:
    """w* and F*, for classes y of 0 and 1."""
    if len(x) < x.shape[1]:  # w* is a combination of the examples.
        basis, coordinates = np.linalg.qr(x.T)
        weights, least = solve(coordinates.T, y, l2, row_weights)
        return basis @ weights, least
    # Softmax regression's two vectors end as -w/2 and w/2, which halves the penalty.
    both, least = softmax.solve(x, y, 2, 2 * l2, row_weights)
    return both[:, 1] - both[:, 0], least


@functools.lru_cache(maxsize=8)
def _solved(dataset: Dataset, bias: bool, l2: float, row_weights: Any = None) -> np.ndarray:
    return solve(linear.features(dataset.x, bias), dataset.y, l2, row_weights)[0]


@functools.lru_cache(maxsize=8)
def _dealt(task: Logistic, stamp: Hashable) -> Dataset:
    data, name = task.data, type(task.data).__name__
    if data.sample() is not None:
        raise InputError(f"Logistic needs every example of {name}; use fewer clients, with stored=True.")
    with on_host():
        dataset = loaded(data)
        if dataset.x.dtype.kind in "OV":
            raise InputError(
                f"Logistic needs numbers as features, and {name} has text or dicts; use Classification."
            )
        if dataset.classes is None:
            raise InputError(f"Logistic needs two classes, and {name} has none; use Regression for numbers.")
        if len(dataset.classes) != 2:
            raise InputError(
                f"Logistic needs two classes, and {name} has {len(dataset.classes):,}, "
                f"{brief(dataset.classes)}; merge them into two, or use Classification."
            )
        try:
            return task._dealt(lambda whole: with_clients(whole, task.partition, name))
        except InputError as error:
            raise InputError(f"For Logistic on {name}: {error}") from None
