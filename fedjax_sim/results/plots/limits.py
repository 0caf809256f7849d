"""The range of a y axis, chosen so that runs that blow up do not flatten the others."""

import dataclasses
from collections.abc import Sequence

import numpy as np

# Matplotlib's ticks overflow near the end of float64.
_LARGEST = 1e100
_BLOW_UP = 100.0


@dataclasses.dataclass(frozen=True)
class Scale:
    """A linear or logarithmic axis."""

    log: bool

    def forward(self, values: np.ndarray) -> np.ndarray:
        """Positions along the axis; NaN for values that have none."""
        values = np.where(np.isfinite(values), values, np.nan).clip(-_LARGEST, _LARGEST)
        return np.log10(np.where(values > 0, values, np.nan)) if self.log else values

    def shows(self, values: np.ndarray) -> np.ndarray:
        """Which values have a position."""
        return np.isfinite(values) & (values > 0) if self.log else np.isfinite(values)

    def back(self, position: float) -> float:
        return 10.0 ** max(position, -300.0) if self.log else position


def blows_up(name: str, curves: np.ndarray) -> bool:
    """Whether a loss or distance ends far above its start, though it is still finite."""
    falls = name.endswith(("loss", "gap", "distance", "grad_norm_sq"))
    return falls and any(0 < curve[0] < curve[-1] / _BLOW_UP for curve in curves)


def y_limits(
    calm: Sequence[np.ndarray], wild: Sequence[np.ndarray], scale: Scale
) -> tuple[float, float] | None:
    """Limits that hold every calm curve, and each wild one's start and lowest point; None if all is empty."""
    kept = [_placed(np.concatenate(calm), scale)] if calm else []
    wild = [placed for values in wild if len(placed := _placed(values, scale))]
    if any(len(values) for values in kept):
        span = np.ptp(np.concatenate([*kept, *(values[:1] for values in wild)]))
        floor = min(values.min() for values in kept if len(values)) - span
        kept += [np.array([values[0], values[values >= min(floor, values[0])].min()]) for values in wild]
    else:
        kept = list(wild)
    if not kept:
        return None
    everything = np.concatenate(kept)
    low, high = everything.min(), everything.max()
    margin = 0.05 * (high - low) or (0.5 if scale.log else 0.05 * abs(high) or 0.5)
    return scale.back(low - margin), scale.back(high + margin * (2 if wild else 1))


def _placed(values: np.ndarray, scale: Scale) -> np.ndarray:
    positions = scale.forward(np.ravel(values))
    return positions[~np.isnan(positions)]


def last_visible(
    xs: np.ndarray, ys: np.ndarray, x_scale: Scale, y_scale: Scale, limits: tuple[float, float]
) -> tuple[float, float] | None:
    """Where a curve ends, or leaves the axes for good; the top edge if none of it can be seen."""
    across, up = x_scale.forward(xs), y_scale.forward(ys)
    low, high = y_scale.forward(np.array(limits))
    on_axis = np.flatnonzero(~np.isnan(across))
    inside = on_axis[(low <= up[on_axis]) & (up[on_axis] <= high)]
    if not len(inside):
        return (xs[on_axis[0]], limits[1]) if len(on_axis) else None
    last = inside[-1]
    if last + 1 == len(xs) or np.isnan(up[last + 1] + across[last + 1]):
        return xs[last], ys[last]
    edge = high if up[last + 1] > high else low
    share = (edge - up[last]) / (up[last + 1] - up[last])
    return x_scale.back(across[last] + share * (across[last + 1] - across[last])), y_scale.back(edge)
