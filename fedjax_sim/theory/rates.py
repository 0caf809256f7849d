"""Fits a power law or a geometric rate to a curve, and warns if it is none. `curves` have a row a seed."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from fedjax_sim.core.errors import InputError, SimulationWarning, brief, suggest
from fedjax_sim.experiment import TOTALS
from fedjax_sim.results.grid import Cell, is_number
from fedjax_sim.results.result import Result
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.theory.exponents import GEOMETRIC, Plane
from fedjax_sim.theory.inputs import cells_of, running_mean, selection

MIN_POINTS = 4
_SUMMARIES = ("last", "mean", "second half")
# A slope nearer zero than this is flat: a thousand times the work would not halve the error.
_FLAT = 0.1
# The end of a curve is a floor if it is shallower than this, and than half of the beginning.
_SHALLOW = 0.2
# A curve is noisy if it rises between more than this share of its points.
_JITTER = 0.2
# Where a line in x misses by this share of what a line in log x does, or more, the curve could be either.
_EITHER = 0.5
# A curve whose logarithm spans less than this has only moved by rounding.
_STILL = 1e-6
_FLOORS = "a fixed step size or rounding can cause one, so end the window before it."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rate:
    """A fitted power law, y = coefficient * x^slope. Pass it to `plot(overlay=)`.

    Attributes:
        interval: the slope's confidence interval over seeds, or None for a single seed.
        floor: whether the curve stops falling within the window.
        x, xs: the running total, and its values at the points that were fitted.
        ys: the fitted line there.
        measured: the mean over seeds there.
    """

    slope: float
    interval: tuple[float, float] | None
    coefficient: float
    floor: bool
    x: str
    xs: np.ndarray
    ys: np.ndarray
    measured: np.ndarray

    @property
    def label(self) -> str:
        """Its name in a legend."""
        margin = "" if self.interval is None else f" ± {self.interval[1] - self.slope:.3f}"
        return f"slope {self.slope:.3f}{margin}"

    def __repr__(self) -> str:
        span = f"{len(self.xs)} points, {self.x} {self.xs[0]:g} to {self.xs[-1]:g}"
        return f"{type(self).__name__}({self.label} from {span}{', at a floor' * self.floor})"


class GeometricRate(Rate):
    """A fitted geometric rate, y = coefficient * factor^x. `slope` and `interval` are of log y on x."""

    @property
    def factor(self) -> float:
        """What one unit of `x` multiplies `y` by."""
        return math.exp(self.slope)

    @property
    def label(self) -> str:
        """Its name in a legend."""
        digits = 3 - math.floor(math.log10(min(abs(self.slope) or 1, 1)))
        margin = "" if self.interval is None else f" ± {math.exp(self.interval[1]) - self.factor:.2g}"
        return f"factor {self.factor:.{min(digits, 16)}g}{margin} per {self.x.removesuffix('s')}"


R = TypeVar("R", bound=Rate)


def fit_rate(
    runs: Result | Sweep,
    y: str = "gap",
    *,
    x: str = "round",
    window: tuple[float | None, float | None] | None = None,
    each_run: Literal["last", "mean", "second half"] | None = None,
    confidence: float = 0.95,
) -> Rate:
    """The least-squares slope of log(mean of `y` over seeds) on log `x`.

    Warns where the curve hits a floor, is geometric, or is too bent for one slope to describe it.

    Args:
        runs: a result or a sweep of seeds; with `each_run`, a sweep of runs of different lengths.
        y: the metric.
        x: `round`, `steps` or another running total.
        window: the first and last `x` to fit, either of which may be None. By default all above 0.
        each_run: makes each cell one point, at its last `x`: the "last" `y`, its "mean" over the models
            that rounds start from, or its mean over the evaluations in the run's "second half".
        confidence: the level of the interval, which comes from leaving out one seed at a time.
    """
    if each_run not in (None, *_SUMMARIES):
        raise InputError(f"each_run cannot be {brief(each_run)}; {suggest(each_run, _SUMMARIES)}")
    cells = _checked_cells(runs, "fit_rate", y, x, confidence)
    if each_run is None:
        hint = ", or fit across runs of different lengths with each_run='last' or 'mean'"
        xs, curves = _along_run(cells, x, y, hint)
    else:
        xs, curves = _across_runs(cells, x, y, each_run)
    xs, curves = _within(xs, curves, window, x, "evaluations" if each_run is None else "lengths of run")
    _require_logarithms(xs, curves, x, y)
    return _rate(Rate, xs, np.log(xs), curves, x, y, confidence, *_diagnose(xs, curves, x))


def fit_geometric(
    runs: Result | Sweep,
    y: str = "gap",
    *,
    x: str = "round",
    window: tuple[float | None, float | None] | None = None,
    confidence: float = 0.95,
) -> GeometricRate:
    """The factor by which each unit of `x` shrinks the mean of `y` over seeds, by least squares on log `y`.

    Warns where the curve hits a floor, is a power law or could be one, or changes its rate. The arguments are
    those of `fit_rate`.
    """
    cells = _checked_cells(runs, "fit_geometric", y, x, confidence)
    xs, curves = _within(*_along_run(cells, x, y), window, x, "evaluations")
    _require_logarithms(xs, curves, x, y)
    return _rate(GeometricRate, xs, xs, curves, x, y, confidence, *_diagnose_geometric(xs, curves, x))


def require_confidence(confidence: Any) -> None:
    if not is_number(confidence) or not 0 < confidence < 1:
        raise InputError(f"confidence cannot be {brief(confidence)}; give a number between 0 and 1.")


def _checked_cells(runs: Any, caller: str, y: str, x: str, confidence: float) -> list[Cell]:
    if not isinstance(y, str):
        raise InputError(f"{caller}'s y cannot be {brief(y)}; give a metric's name, such as 'gap'.")
    if x not in TOTALS:
        raise InputError(f"x must be a running total, and {x!r} is not; {suggest(x, TOTALS)}")
    require_confidence(confidence)
    return cells_of(runs, caller, [y, x])


def _rate(
    kind: type[R],
    xs: np.ndarray,
    places: np.ndarray,
    curves: np.ndarray,
    x: str,
    y: str,
    confidence: float,
    floor: bool,
    doubt: str,
) -> R:
    """The line of log y on `places`, which are `xs` or their logarithms, after a warning of any `doubt`."""
    from scipy import stats

    line, measured = _fit(places, curves), curves.mean(axis=0)
    intercept = float(np.log(measured).mean() - line.slope * places.mean())
    if doubt:
        caveat = " With one seed, noise can look the same." * (len(curves) == 1)
        warnings.warn(f"The curve of {y} {doubt}{caveat}", SimulationWarning, stacklevel=3)
    interval = None
    if len(curves) > 1:
        margin = float(stats.t.ppf((1 + confidence) / 2, len(curves) - 1)) * line.seed_error
        interval = line.slope - margin, line.slope + margin
    return kind(
        slope=line.slope,
        interval=interval,
        coefficient=math.exp(intercept) if intercept < 709 else math.inf,
        floor=floor,
        x=x,
        xs=xs,
        ys=np.exp(intercept + line.slope * places),
        measured=measured,
    )


def _along_run(cells: Sequence[Cell], x: str, y: str, hint: str = "") -> tuple[np.ndarray, np.ndarray]:
    if len(cells) > 1:
        raise InputError(
            f"The sweep has {len(cells)} cells, and a rate fits one curve; choose one with "
            f"{selection(cells)}{hint}."
        )
    return cells[0].curves(x).mean(axis=0), cells[0].curves(y)


def _across_runs(cells: Sequence[Cell], x: str, y: str, each_run: str) -> tuple[np.ndarray, np.ndarray]:
    if any(cell.interrupted for cell in cells):
        raise InputError("An interrupted run cannot be compared with whole ones; run the sweep to its end.")
    if len({tuple(result.seed for result in cell.results) for cell in cells}) > 1:
        raise InputError("The sweep's cells have different seeds; run every length with the same ones.")
    xs = np.array([cell.curves(x)[:, -1].mean() for cell in cells])
    if len(set(xs)) < len(xs):
        twins = max(([cell for cell, end in zip(cells, xs, strict=True) if end == at] for at in xs), key=len)
        raise InputError(f"Several cells end at the same {x}; keep one for each with {selection(twins)}.")
    order = xs.argsort()
    return xs[order], np.column_stack([_summary(cells[place], y, each_run) for place in order])


def _summary(cell: Cell, y: str, each_run: str) -> np.ndarray:
    if each_run == "mean":
        return running_mean(cell, y, "each_run='mean'")[:, -1]
    late = cell.rounds == cell.rounds[-1]
    if each_run == "second half":
        late |= cell.rounds > cell.rounds[-1] / 2
    return cell.curves(y)[:, late].mean(axis=1)


def _within(
    xs: np.ndarray, curves: np.ndarray, window: Any, x: str, points: str
) -> tuple[np.ndarray, np.ndarray]:
    ends = (None, None) if window is None else window
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    if not is_pair or not all(end is None or is_number(end) for end in ends):
        raise InputError(f"window cannot be {brief(window)}; give the first and last {x}, as (200, 2000).")
    kept = (xs > 0) & (xs >= (ends[0] or 0)) & (xs <= (np.inf if ends[1] is None else ends[1]))
    if (count := len(np.unique(xs[kept]))) < MIN_POINTS:
        place = "above 0" if window is None else f"in the window {tuple(ends)}"
        raise InputError(
            f"A rate needs at least {MIN_POINTS} points, and {count} have {x} {place}; "
            f"{'widen the window or ' * (window is not None)}use more {points}."
        )
    return xs[kept], curves[:, kept]


def _require_logarithms(xs: np.ndarray, curves: np.ndarray, x: str, y: str) -> None:
    bad = ~(np.isfinite(curves) & (curves > 0))
    if bad.any():
        place = bad.any(axis=0).argmax()
        raise InputError(
            f"{y} is {curves[bad[:, place], place][0]:.3g} at {x} {xs[place]:g}, which has no logarithm; "
            "choose a window that leaves it out, or run in float64 if that is rounding."
        )


class _Fit(NamedTuple):
    """A line through log y. `error` is the larger of its slope's standard errors from seeds and residuals."""

    slope: float
    seed_error: float
    error: float
    misfit: float


def _fit(places: np.ndarray, curves: np.ndarray) -> _Fit:
    """Least squares. Points along a run are correlated and seeds are not, so seeds are jackknifed."""
    line = Plane.of(places[:, None], curves)
    residuals, seed_error, scatter_error = line.residuals, line.seed_errors.item(), line.scatter_errors.item()
    if len(curves) == 1 and (np.diff(curves[0]) > 0).mean() > _JITTER and residuals.any():
        # One noisy run wanders, so its neighbouring points are not independent evidence.
        correlation = np.clip(residuals[1:] @ residuals[:-1] / line.misfit**2, 0, 1 - 2 / len(places))
        scatter_error *= math.sqrt((1 + correlation) / (1 - correlation))
    return _Fit(line.slopes.item(), seed_error, max(seed_error, scatter_error), line.misfit)


def _stretch(places: np.ndarray, curves: np.ndarray, start: float, stop: float) -> _Fit:
    """The fit between two fractions of the way along `places`, widened to three points from its own end."""
    distinct = np.unique(places)
    low, high = distinct[0] + np.ptp(distinct) * np.array([start, stop])
    kept = places <= max(high, distinct[2]) if start == 0 else places >= min(low, distinct[-3])
    return _fit(places[kept], curves[:, kept])


def _diagnose(xs: np.ndarray, curves: np.ndarray, x: str) -> tuple[bool, str]:
    """Whether the curve hits a floor, and the end of a warning on that or a bend, if there is one."""
    geometric, power = _fit(xs, curves), _fit(np.log(xs), curves)
    if geometric.misfit < GEOMETRIC * power.misfit:
        return False, (
            f"is geometric here, like exp({geometric.slope:.3g} * {x}), and so no power law: its slope only "
            "reflects the window. Use fit_geometric, and plot it with a linear x axis."
        )

    part = functools.partial(_stretch, np.log(xs), curves)
    head, tail = part(0, 2 / 3), part(2 / 3, 1)
    if abs(power.slope) < _FLAT and head.slope > -_SHALLOW:
        return True, f"lies on a floor throughout the window; {_FLOORS}"
    for end in (tail, part(5 / 6, 1)):
        is_flat = max(head.slope / 2, -_SHALLOW - 2 * end.error) < end.slope
        if head.slope < -_FLAT and is_flat and _differ(head, end):
            return True, f"hits a floor: its slope goes from {head.slope:.2f} to {end.slope:.2f}; {_FLOORS}"
    scale = max(abs(head.slope), abs(tail.slope), 2 * _FLAT)
    if _differ(head, tail) and abs(tail.slope - head.slope) > scale / 2:
        return False, (
            f"is no power law here: its slope goes from {head.slope:.2f} to {tail.slope:.2f}; start the "
            "window later, if it straightens out."
        )
    if geometric.misfit < power.misfit:
        return False, "fits a geometric rate better than a power law; widen the window, or add seeds."
    return False, ""


def _diagnose_geometric(xs: np.ndarray, curves: np.ndarray, x: str) -> tuple[bool, str]:
    """As `_diagnose`, for a line in `xs` themselves."""
    geometric, power = _fit(xs, curves), _fit(np.log(xs), curves)
    if np.ptp(np.log(curves.mean(axis=0))) < _STILL:
        return True, f"lies on a floor throughout the window; {_FLOORS}"
    if power.misfit < GEOMETRIC * geometric.misfit:
        return False, (
            f"is a power law here, like {x}^{power.slope:.3g}, and so not geometric: its factor only "
            "reflects the window. Use fit_rate."
        )
    head, end, tail = (_stretch(xs, curves, *ends) for ends in ((0, 1 / 3), (5 / 6, 1), (1 / 2, 1)))
    for late in (end, tail):
        change = f"the slope of its logarithm goes from {head.slope:.3g} to {late.slope:.3g}"
        if _differ(head, late) and abs(late.slope) < -head.slope / 10:
            return True, f"hits a floor: {change}; {_FLOORS}"
        if _differ(head, late) and abs(late.slope - head.slope) > abs(late.slope) / 4:
            return False, f"has no one rate here: {change}; choose a window in which it is straight."
    if geometric.misfit >= _EITHER * power.misfit:
        return False, "cannot be told from a power law or from noise here; widen the window, or add seeds."
    return False, ""


def _differ(first: _Fit, second: _Fit) -> bool:
    return abs(first.slope - second.slope) > 3 * math.hypot(first.error, second.error)
