"""What is known of the clients' objectives F_k, and the two families of tasks that have it in closed form."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.problem import Listed
from fedjax_sim.core.streams import Stream
from fedjax_sim.tasks import Task
from fedjax_sim.tasks.quadratic import FLAT, LEVEL, QuadraticProblem, spectral_norms

Kind = Literal["exact", "upper bound", "estimate", "given"]

# The second derivative of log(1 + x^2) is largest at 0, and smallest where x^2 = 3.
_MOST_CURVATURE, _LEAST_CURVATURE = 2.0, -0.25
_RESOLUTION = 1e-7


class Known(NamedTuple):
    """A number, or one for each client, with its kind and a note on where it holds."""

    value: Any
    kind: Kind
    note: str = ""

    def map(self, function: Callable[[Any], Any]) -> "Known":
        """A function of the value, with the same kind and note."""
        return self._replace(value=function(self.value))


class Unknown(Exception):
    """A constant cannot be had. The message is the cause and the fix, and follows "... is not known, as"."""


class Objectives:
    """Properties of a task's F_k, each computed on demand. One that cannot be had raises `Unknown`.

    Each is an array with an entry for each client, or one number for all. A population that stores nothing
    for its clients has a single entry: the extreme of a curvature, and the mean of anything else.

    Attributes:
        shares: p_k, or 1 for the single entry.
        sizes: n_k.
        scales: N p_k, which `scale_losses` multiplies F_k by.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.problem: Any = task.problem()
        population = self.problem.population
        self.num_clients: int = population.num_clients
        if isinstance(population, Listed):
            self.shares, self.sizes = np.asarray(population.shares), np.asarray(population.sizes)
        else:
            self.shares, self.sizes = np.ones(1), np.array([round(population.mean_size())])
        self.scales = len(self.shares) * self.shares

    @property
    def is_balanced(self) -> bool:
        """Whether all p_k are equal."""
        return bool(np.allclose(self.scales, 1, rtol=1e-9, atol=0))

    @property
    def has_random_model(self) -> bool:
        """Whether a batch's gradient is random in training, as under dropout."""
        return False

    @functools.cached_property
    def dim(self) -> int:
        """The number of parameters."""
        return trees.count(jax.eval_shape(lambda: self.problem.init(Stream.of(0))))

    def smoothness(self) -> Known:
        """The largest absolute eigenvalue that F_k's Hessian has anywhere."""
        return self._known_smoothness("L").map(lambda found: found.each)

    def pooled_smoothness(self) -> Known:
        """The same for F."""
        return self._known_smoothness("L_pooled").map(lambda found: found.pooled)

    @functools.cached_property
    def _smoothness(self) -> Any:
        return self.task.smoothness()

    def _known_smoothness(self, name: str) -> Known:
        if self._smoothness is None:
            raise self._no_formula(name)
        return Known(self._smoothness, "exact" if self._smoothness.is_exact else "upper bound")

    def hessian_distances(self, scales: np.ndarray) -> Known:
        """The largest norm that the Hessian of scale_k F_k - F has anywhere."""
        raise self._no_formula("hessian_dissimilarity")

    def curvature(self) -> Known:
        """The smallest eigenvalue that F_k's Hessian has anywhere."""
        raise self._no_formula("mu")

    def least(self) -> Known:
        """F*."""
        raise self._no_formula("F_star")

    def excess(self) -> Known:
        """F_k(w*) - F_k*."""
        raise self._no_formula("Gamma")

    def gradients(self) -> Known:
        """The pair of |grad F_k|^2 and |grad F|^2, at one point."""
        raise NotImplementedError

    def gradients_at_optimum(self) -> Known:
        """|grad F_k(w*)|^2."""
        return self.gradients().map(lambda pair: pair[0])

    def example_variance(self) -> Known:
        """The variance of the gradient of one of the client's examples, drawn uniformly."""
        return Known(0.0, "exact")

    def _no_formula(self, name: str) -> Unknown:
        return Unknown(
            f"no formula gives it for this {type(self.task).__name__} task; if you have it, pass "
            f"known={{{name!r}: ...}}"
        )


class Chunk(NamedTuple):
    """Consecutive clients, in the eigenbases of their Hessians.

    Attributes:
        ids: the clients' numbers.
        values: each Hessian's eigenvalues.
        vectors: its eigenvectors as columns, or None where Hessians are diagonal.
        gradients: grad F_k(w*), in that basis.
    """

    ids: np.ndarray
    values: np.ndarray
    vectors: np.ndarray | None
    gradients: np.ndarray


def chunks(problem: QuadraticProblem) -> Iterator[Chunk]:
    """Every client once, in float64, in pieces whose memory does not grow with the population."""
    for ids, hessians, optima, *linear in problem.pieces():
        errors, slopes = problem.optimum - optima, sum(linear, np.zeros_like(optima))
        values, vectors = hessians, None
        if hessians.ndim == 3:
            values, vectors = np.linalg.eigh(hessians)
            errors, slopes = (np.einsum("kij,ki->kj", vectors, each) for each in (errors, slopes))
            # A singular Hessian's zero comes out as rounding noise of either sign, and so may a slope there.
            values[abs(values) < FLAT * abs(values).max(1, keepdims=True)] = 0
            slopes[(values == 0) & (abs(slopes) < LEVEL * abs(slopes).max(1, keepdims=True))] = 0
        yield Chunk(ids, values, vectors, values * errors + slopes)


class _ExactObjectives(Objectives):
    """Objectives in closed form. `_rows` has their smoothness, curvature, excess and |grad F_k(w*)|^2."""

    _rows: Any

    def smoothness(self) -> Known:
        return Known(self._rows[0], "exact")

    def curvature(self) -> Known:
        return Known(self._rows[1], "exact")

    def excess(self) -> Known:
        return Known(self._rows[2], "exact")

    def gradients(self) -> Known:
        return Known((self._rows[3], 0.0), "exact", "at w*")


class QuadraticObjectives(_ExactObjectives):
    """Quadratics, whose constants are exact."""

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        pieces = map(_rows_of, chunks(self.problem))
        if len(self.shares) == self.num_clients:
            return np.concatenate(list(pieces), axis=1)
        each = np.array([[piece[0].max(), piece[1].min(), *piece[2:].sum(1)] for piece in pieces])
        return np.array([each[:, 0].max(), each[:, 1].min(), *each[:, 2:].sum(0) / self.num_clients])[:, None]

    def least(self) -> Known:
        return Known(self.problem.least, "exact")

    def hessian_distances(self, scales: np.ndarray) -> Known:
        scales = np.broadcast_to(scales, self.num_clients)
        each = (
            spectral_norms((scales[ids] * hessians.T).T - self.problem.hessian)
            for ids, hessians, *_ in self.problem.pieces()
        )
        is_listed = len(self.shares) == self.num_clients
        return Known(np.concatenate(list(each)) if is_listed else np.array([max(map(np.max, each))]), "exact")


def _rows_of(chunk: Chunk) -> np.ndarray:
    values, squares = chunk.values, chunk.gradients**2
    is_unbounded = ((values < 0) | ((values == 0) & (squares > 0))).any(1)
    excess = np.where(is_unbounded, np.inf, (squares / np.where(values > 0, values, 1)).sum(1) / 2)
    return np.stack([abs(values).max(1), values.min(1), excess, squares.sum(1)])


class CauchyObjectives(_ExactObjectives):
    """The `Nonconvex` task. It is a sum over coordinates, so its global minimum can be found."""

    @functools.cached_property
    def _rows(self) -> tuple[Any, ...]:
        centers = np.asarray(self.problem.examples, np.float64)
        errors = np.array([_global_minimiser(column) for column in centers.T]) - centers
        gradients = 2 * errors / (1 + errors**2)
        return _MOST_CURVATURE, _LEAST_CURVATURE, np.log1p(errors**2).sum(1), (gradients**2).sum(1)

    def least(self) -> Known:
        return Known(self.excess().value.mean(), "exact")


def _global_minimiser(centers: np.ndarray) -> float:
    """Branch and bound: halve every interval that may still hold the minimum of mean log(1 + (w - c)^2)."""

    def values(points: np.ndarray, slack: float) -> np.ndarray:
        return np.array([np.log1p(np.maximum(abs(w - centers) - slack, 0) ** 2).mean() for w in points])

    middles, radius = np.array([(centers.min() + centers.max()) / 2]), np.ptp(centers) / 2
    while radius > max(_RESOLUTION, 1e-15 * abs(middles).max()):
        radius /= 2
        middles = np.concatenate([middles - radius, middles + radius])
        found = values(middles, 0)
        # Two lower bounds: smoothness around a stationary point, and each term's own least on the interval.
        lower = np.maximum(found - _MOST_CURVATURE / 2 * radius**2, values(middles, radius))
        middles = middles[lower <= found.min()]
    return float(middles[values(middles, 0).argmin()])
