"""The exact mean curve of a linear algorithm on quadratics, and where it ends.

The mean m and the covariance C of the state follow m <- A m + b and C <- A C A' + S(C, m) + B B', where A, b
and B B' are means over cohorts, and S is what the choice of cohort adds.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import untraced
from fedjax_sim.experiment import Experiment
from fedjax_sim.results.metrics import Metrics
from fedjax_sim.results.result import Result
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.theory.inputs import in_float64, one_cell, require_experiment
from fedjax_sim.theory.round_maps import LinearRound, RoundMap

# The most multiplications that the recursion may take: about a minute's.
MAX_WORK = 10**12
# A direction is conserved if a round moves it this much less than others.
_CONSERVED = 1e-11
_SOLVED = 1e-11
_LR_DIGITS, _LR_STRIDE, _LR_RANGE = 1e-9, 1.25, 1e9


class Expected:
    """The means of a run over all seeds. Pass it to `plot("gap", overlay=)`, or print it.

    Attributes:
        metrics: `round`, and the means of `gap`, `distance_sq` and `train_loss` there.
        params: the mean of the last model.
    """

    label, x, y = "exact mean", "round", "gap"

    def __init__(self, round_: LinearRound, metrics: Metrics, params: np.ndarray, steady: RoundMap) -> None:
        self._round, self.metrics, self.params, self._first_map = round_, metrics, params, steady

    @property
    def xs(self) -> np.ndarray:
        """The rounds."""
        return self.metrics["round"]

    @property
    def ys(self) -> np.ndarray:
        """The mean gaps."""
        return self.metrics["gap"]

    @property
    def rate(self) -> float:
        """The factor by which a late round shrinks the mean model's distance from its limit, at worst."""
        return self._settling.rate

    @property
    def floor(self) -> float:
        """The mean gap in the limit, which is infinite if the run blows up."""
        return sum(self.floor_terms.values())

    @property
    def floor_terms(self) -> dict[str, float]:
        """The parts of `floor`: the mean model's `drift`, and the variance from `noise` and `sampling`."""
        return dict(self._floor_terms)

    @property
    def max_lr(self) -> float:
        """The step size at which the stable range around this experiment's ends, or that below it."""
        return self._max_lr

    @functools.cached_property
    def _settling(self) -> "_Settling":
        if not self._round.is_steady:
            raise InputError(
                "This experiment's rounds differ, as under a schedule, so it has no one rate, floor or "
                "stable step size; give fixed step sizes, or read metrics."
            )
        return _Settling(self._first_map)

    @functools.cached_property
    def _floor_terms(self) -> dict[str, float]:
        settling, problem = self._settling, self._round.problem
        if not settling.is_stable:
            if settling.is_neutral:
                raise InputError(
                    "The model never settles, as its rate is 1: some direction has no curvature, or the step "
                    "size is 0 or the largest that is stable; read metrics."
                )
            return dict.fromkeys(("drift", "noise", "sampling"), math.inf)
        mean, dim = settling.limit(self._round.start), len(problem.optimum)
        error, kicks = mean[:dim] - problem.optimum, self._first_map.spread @ np.append(mean, 1)
        noise, sampling = (
            settling.covariance(added)[:dim, :dim] for added in (self._first_map.noise, kicks.T @ kicks)
        )
        squares = {"drift": np.outer(error, error), "noise": noise, "sampling": sampling}
        return {name: max(0.0, _gap(problem, square)) for name, square in squares.items()}

    @functools.cached_property
    def _max_lr(self) -> float:
        def is_stable(lr: float) -> bool:
            return _Settling(next(self._round.maps(lr))).is_stable

        # A rate of 1 does not tell a step that is too short to show from one that is too long.
        low = high = first = (
            1.0 if self._settling.is_neutral else cast(float, self._round.experiment.algorithm.lr)
        )
        with in_float64():
            goes_up = is_stable(first)
            while goes_up == is_stable(high if goes_up else low):
                low, high = (high, high * _LR_STRIDE) if goes_up else (low / 2, low)
                if not 1 / _LR_RANGE < high / first < _LR_RANGE:
                    return math.inf if goes_up else 0.0
            while high - low > _LR_DIGITS * high:
                middle = (low + high) / 2
                low, high = (middle, high) if is_stable(middle) else (low, middle)
        return low

    def __repr__(self) -> str:
        return f"Expected(gap {self.ys[-1]:.6g} at round {self.xs[-1]:,})"

    def __str__(self) -> str:
        try:
            terms = " + ".join(f"{value:.4g} from {name}" for name, value in self.floor_terms.items())
        except InputError:
            return repr(self)
        parts = f" = {terms}" * (self.floor < math.inf)
        return f"{self!r}\nrate  {self.rate:.6g}\nfloor {self.floor:.4g}{parts}"


def expected(experiment: Experiment | Result | Sweep) -> Expected:
    """The exact means of an experiment on a quadratic task, in float64 and with no simulation.

    The algorithm, which may be your own, must be linear in its state. Raises `InputError` for any other.
    It also takes the runs of one experiment, and so can be a plot's `overlay` for each cell.
    """
    if isinstance(experiment, Result | Sweep):
        experiment = one_cell(experiment, "expected").results[0].experiment
    experiment = untraced("fs.theory.expected", experiment)
    require_experiment(experiment, "expected")
    with in_float64():
        round_ = LinearRound(experiment)
        maps, rounds, problem = round_.maps(), experiment.evaluation_rounds(), round_.problem
        first, due, dim = next(maps), set(rounds.tolist()), len(problem.optimum)
        maps = itertools.repeat(first) if round_.is_steady else itertools.chain([first], maps)
        is_fixed, size = round_.is_steady and not len(first.spread), len(round_.start)
        work = experiment.rounds * size**2 * (2 * dim if is_fixed else 2 * size * (1 + len(first.spread)))
        if work > MAX_WORK:
            raise InputError(
                f"Exact means take at most {MAX_WORK:.0e} multiplications, and these need {work:.0e}; use "
                "fewer rounds, clients or dimensions."
            )
        moments = _of_one_map(first, round_.start, dim) if is_fixed else _of_any_maps(maps, round_.start, dim)
        kept = [pair for done, pair in zip(range(rounds[-1] + 1), moments, strict=False) if done in due]
        squares = [np.outer(mean - problem.optimum, mean - problem.optimum) + spread for mean, spread in kept]
        gaps = np.array([_gap(problem, square) for square in squares])
    metrics = {
        "gap": gaps,
        "distance_sq": np.array(list(map(np.trace, squares))),
        "train_loss": problem.least + gaps,
    }
    return Expected(round_, Metrics({"round": rounds} | metrics), kept[-1][0], first)


def _gap(problem: Any, square: np.ndarray) -> float:
    """The mean gap of an error with this second moment."""
    hessian = problem.hessian
    return float((hessian * (square if hessian.ndim == 2 else np.diag(square))).sum() / 2)


def _of_any_maps(
    maps: Iterator[RoundMap], mean: np.ndarray, dim: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The model's mean and covariance after 0, 1, 2 ... rounds."""
    covariance = np.zeros((len(mean), len(mean)))
    while True:
        yield mean[:dim], covariance[:dim, :dim].copy()
        one, point = next(maps), np.append(mean, 1)
        linear, kicks = one.mean[:, :-1], one.spread @ point
        covariance = linear @ covariance @ linear.T + _scattered(one.spread[..., :-1], covariance)
        mean, covariance = one.mean @ point, covariance + kicks.T @ kicks + one.noise


def _of_one_map(one: RoundMap, mean: np.ndarray, dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same for one map with no spread. It follows only the model's rows of the powers of A."""
    covariance, rows = np.zeros((dim, dim)), np.eye(dim, len(mean))
    while True:
        yield mean[:dim], covariance
        mean, covariance = one.mean @ np.append(mean, 1), covariance + rows @ one.noise @ rows.T
        rows = rows @ one.mean[:, :-1]


def _scattered(spread: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.tensordot(spread @ covariance, spread, ([0, 2], [0, 2]))


class _Settling:
    """A map, in the directions that it moves. SCAFFOLD, for one, conserves c less the sum of p_k c_k."""

    def __init__(self, one: RoundMap) -> None:
        from scipy.linalg import matrix_balance

        size, self._map = len(one.mean), one
        self.rate, self.is_stable = math.inf, False
        if not all(np.isfinite(array).all() for array in one):
            return
        # In units that even the map out, since a gradient in the state may be of any size beside the model.
        units = matrix_balance(abs(one.mean[:, :-1]) + np.eye(size), permute=False, separate=True)[1][0]
        factors = np.append(units, 1) / units[:, None]
        one = RoundMap(one.mean * factors, one.spread * factors, one.noise / np.outer(units, units))
        steps = one.mean - np.eye(size, size + 1)
        moves = steps[:, :-1], steps[:, -1:], one.noise, np.hstack([np.zeros((size, 0)), *one.spread])
        scaled = [
            move / abs(move).max()
            for move in moves
            if abs(move).max(initial=0) > _CONSERVED * abs(steps).max()
        ]
        basis, lengths, _ = np.linalg.svd(np.hstack([np.zeros((size, 1)), *scaled]), full_matrices=False)
        basis = basis[:, lengths > _CONSERVED * lengths[0]]
        self._into, self._back = basis.T / units, units[:, None] * basis
        self._linear, self._spread = (basis.T @ matrix[..., :-1] @ basis for matrix in one[:2])
        self.rate = float(abs(np.linalg.eigvals(self._linear)).max()) if basis.size else 1.0
        # The variance stays finite exactly if unit noise would leave a positive one.
        self.is_stable = self.rate < 1 - _CONSERVED
        if self.is_stable and len(one.spread):
            self.is_stable = np.linalg.eigvalsh(self._solved(np.eye(basis.shape[1])))[0] > 0

    @property
    def is_neutral(self) -> bool:
        """Whether the mean neither settles nor blows up."""
        return abs(self.rate - 1) < _CONSERVED

    def limit(self, start: np.ndarray) -> np.ndarray:
        """Where the mean state ends."""
        step = self._into @ (self._map.mean @ np.append(start, 1) - start)
        return start + self._back @ np.linalg.solve(np.eye(len(step)) - self._linear, step)

    def covariance(self, added: np.ndarray) -> np.ndarray:
        """Where the covariance ends if each round adds this."""
        if not added.any():
            return added
        return self._back @ self._solved(self._into @ added @ self._into.T) @ self._back.T

    def _solved(self, added: np.ndarray) -> np.ndarray:
        from scipy.sparse import linalg as iterative

        def settled(matrix: np.ndarray) -> np.ndarray:
            """The sum of A^j X A'^j over all j, by doubling, which is far quicker than SciPy's solver."""
            power = self._linear
            while abs(power).max() > _SOLVED:
                matrix, power = matrix + power @ matrix @ power.T, power @ power
            return matrix.ravel()

        if not len(self._spread):
            return settled(added).reshape(added.shape)
        operator = iterative.LinearOperator(
            (added.size,) * 2,
            lambda flat: flat - settled(_scattered(self._spread, flat.reshape(added.shape))),
            dtype=float,
        )
        given = settled(added)
        found = iterative.gmres(operator, given, rtol=_SOLVED, restart=100, maxiter=5)[0]
        # Near the edge of stability the solution is huge, and the residual is small only beside that.
        if not np.linalg.norm(operator @ found - given) <= 100 * _SOLVED * np.linalg.norm(found):
            raise InputError(
                "The solver for the limiting variance did not converge; read metrics in its place."
            )
        return found.reshape(added.shape)
