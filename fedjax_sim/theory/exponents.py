"""Least squares for a product of powers, and what the points cannot support.

`axes` hold a positive number for each point, by name. `values` have a row for each seed.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedjax_sim.core.errors import InputError

# Logarithms that differ by less are one value, as a measured constant carries float32's rounding.
SAME = 1e-5
# An axis that spans a smaller factor shows no exponent.
_NARROW = 3
# Axes are nearly collinear if the others explain more than this share of one's variance.
_TANGLED = 0.95
# An exponent has no one value if it changes across the points by more than this, and this share of itself.
_BEND = 0.25
# A point is off the law if it misses it by more than this factor.
_MISS = 1.5
# Points are geometric if a line in x misses their logarithm by under this share of what a line in log x does.
GEOMETRIC = 0.2

Axes = Mapping[str, np.ndarray]


class Plane(NamedTuple):
    """A fit of log(mean value) on some columns. Its slopes are that logarithm times `weights`."""

    slopes: np.ndarray
    weights: np.ndarray
    residuals: np.ndarray
    seed_errors: np.ndarray
    scatter_errors: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray, values: np.ndarray) -> "Plane":
        log_y, centred = np.log(values.mean(axis=0)), columns - columns.mean(axis=0)
        weights = np.linalg.pinv(centred).T
        slopes = (log_y - log_y.mean()) @ weights
        residuals = log_y - log_y.mean() - centred @ slopes
        variance = residuals @ residuals / (len(log_y) - len(slopes) - 1)
        scatter_errors = np.sqrt(variance * (weights**2).sum(0))
        return cls(slopes, weights, residuals, _jackknife(values, weights), scatter_errors)

    @property
    def misfit(self) -> float:
        return float(np.linalg.norm(self.residuals))

    def margins(self, seeds: int, confidence: float) -> np.ndarray:
        """Half of each slope's interval: Student's, over seeds or over the points, whichever is wider."""
        from scipy import stats

        freedom = max(seeds - 1, 1), len(self.residuals) - len(self.slopes) - 1
        over_seeds, over_points = stats.t.ppf((1 + confidence) / 2, freedom)
        return np.maximum(over_seeds * self.seed_errors, over_points * self.scatter_errors)

    def shifts(self, slack: np.ndarray) -> np.ndarray:
        """The most that each slope moves if each point's logarithm is lower by up to its `slack`."""
        return np.maximum(slack @ self.weights.clip(min=0), -slack @ self.weights.clip(max=0))


def _jackknife(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The standard error of log(mean over seeds) @ weights, from leaving out each seed. It is 0 for one."""
    if len(values) == 1:
        return np.zeros(weights.shape[1:])
    # Summing the others afresh, since total - own cancels where one seed dwarfs the rest.
    before, after = np.zeros((2, *values.shape))
    before[1:], after[:-1] = np.cumsum(values[:-1], axis=0), np.cumsum(values[:0:-1], axis=0)[::-1]
    return np.sqrt((len(values) - 1) * np.var(np.log(before + after) @ weights, axis=0))


def logarithms(axes: Axes) -> np.ndarray:
    """A column for each axis."""
    return np.log(np.column_stack(list(axes.values())))


def doubts_of_axes(axes: Axes) -> Iterator[str]:
    """Why the axes tell little. Raises `InputError` if they cannot give exponents at all."""
    logs = logarithms(axes)
    for (name, own), column in zip(axes.items(), logs.T, strict=True):
        if _count(column) == 1:
            raise InputError(
                f"{name} is {own[0]:.4g} in every cell, so it has no exponent; sweep what sets it."
            )
        if _count(column) == 2:
            yield f"{name} takes only two values, which any power law joins; sweep more."
        elif (span := own.max() / own.min()) < _NARROW:
            yield f"{name} spans only a factor of {span:.3g}, over which most curves are straight; widen it."
    for place, name in enumerate(axes if len(axes) > 1 else ()):
        left = _unexplained(logs[:, place], np.delete(logs, place, axis=1))
        others = " and ".join(other for other in axes if other != name)
        fix = "so their exponents cannot be told apart; vary them separately, or fit only one."
        if left < SAME:
            raise InputError(f"The axes are collinear: {name} is a power of {others}, {fix}")
        if left**2 < 1 - _TANGLED:
            yield f"The axes are nearly collinear: {others} explain(s) {1 - left**2:.1%} of {name}, {fix}"
            return


def doubt_of_shape(axes: Axes, values: np.ndarray, plane: Plane) -> str | None:
    """Why the points are no power law, if that shows above the seeds' noise."""
    logs, names = logarithms(axes), list(axes)
    centred = logs - (logs.min(axis=0) + logs.max(axis=0)) / 2
    noise = _jackknife(values, np.eye(len(logs)))
    is_clear = plane.misfit > max(float(np.linalg.norm(noise)), SAME)
    for place, (name, own) in enumerate(axes.items()):
        linear = Plane.of(np.column_stack([np.delete(logs, place, axis=1), own / own.max()]), values)
        if is_clear and linear.misfit < GEOMETRIC * plane.misfit:
            return (
                f"they fit exp({linear.slopes[-1] / own.max():.3g} * {name}) far better, which is geometric"
            )
    for first, second in itertools.combinations_with_replacement(range(len(names)), 2):
        product = centred[:, first] * centred[:, second]
        if _unexplained(product, logs) < SAME:
            continue
        bent = Plane.of(np.column_stack([logs, product]), values)
        if abs(bent.slopes[-1]) <= max(3 * bent.seed_errors[-1], 2 * bent.scatter_errors[-1]):
            continue
        for one, other in ((first, second), (second, first)):
            change = float(bent.slopes[-1] * np.ptp(logs[:, other])) * (1 + (one == other))
            if abs(change) > _BEND * max(1.0, abs(float(plane.slopes[one]))):
                start, end = bent.slopes[one] - change / 2, bent.slopes[one] + change / 2
                return (
                    f"the exponent of {names[one]} goes from {start:.2f} to {end:.2f} as {names[other]} grows"
                )
    worst = (abs(plane.residuals) - 3 * noise).argmax()
    if abs(plane.residuals[worst]) - 3 * noise[worst] > math.log(_MISS):
        where = ", ".join(f"{name}={own[worst]:.4g}" for name, own in axes.items())
        return f"the one at {where} is {math.exp(plane.residuals[worst]):.2g} times the fitted value"
    return None


def _count(column: np.ndarray) -> int:
    return 1 + int((np.diff(np.sort(column)) > SAME).sum())


def _unexplained(column: np.ndarray, others: np.ndarray) -> float:
    """The share of a column's spread that a plane in the others leaves."""
    own, centred = column - column.mean(), others - others.mean(axis=0)
    left = own - centred @ np.linalg.lstsq(centred, own)[0]
    return float(np.linalg.norm(left) / np.linalg.norm(own)) if np.ptp(own) > SAME**2 else 0.0
