"""A panel's lines, bands, bars and crosses: an artist each where they are few, and collections otherwise."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection

MARKERS = "os^Dv<>"
CROSS: dict[str, Any] = {"marker": "X", "markersize": 8, "markeredgecolor": "white", "linestyle": "none"}
# Matplotlib takes about a millisecond over each artist.
_MOST_ARTISTS = 200
# The white edges of more would hide one another.
_MOST_CROSSES = 30
_SHADE = 0.18


class Line(NamedTuple):
    """`style` has the arguments of `Axes.plot`."""

    xs: np.ndarray
    ys: np.ndarray
    style: Mapping[str, Any]
    width: float


@dataclasses.dataclass
class Marks:
    """A band or a bar is its x, its lower and upper edge, and its colour."""

    lines: list[Line] = dataclasses.field(default_factory=list)
    bands: list[tuple[np.ndarray, np.ndarray, np.ndarray, Any]] = dataclasses.field(default_factory=list)
    bars: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)

    def draw(self, ax: Axes, curves: int) -> None:
        """`curves` is their number in the whole figure."""
        if curves > _MOST_ARTISTS:
            self._draw_together(ax)
        else:
            for line in self.lines:
                ax.plot(line.xs, line.ys, linewidth=line.width, **line.style)
            for xs, low, high, colour in self.bands:
                ax.fill_between(xs, low, high, color=colour, alpha=_SHADE, linewidth=0)
        if self.bars:
            places, lows, highs, colours = zip(*self.bars, strict=True)
            ax.vlines(places, lows, highs, colors=colours, linewidth=1)

    def _draw_together(self, ax: Axes) -> None:
        outlines = []
        for xs, low, high, _ in self.bands:
            outline = np.array([np.concatenate([xs, xs[::-1]]), np.concatenate([low, high[::-1]])]).T
            outlines.append(outline[np.isfinite(outline[:, 1])])
        shades = [band[-1] for band in self.bands]
        ax.add_collection(PolyCollection(outlines, facecolors=shades, alpha=_SHADE, linewidths=0), False)
        joined = [line for line in self.lines if line.style["linestyle"] != "none"]
        looks: dict[str, Any] = {
            "colors": [line.style["color"] for line in joined],
            "linewidths": [line.width / 2 for line in joined],
        }
        if any(line.style["linestyle"] != "-" for line in joined):
            looks["linestyles"] = [line.style["linestyle"] for line in joined]
        segments = [np.array([line.xs, line.ys]).T for line in joined]
        ax.add_collection(LineCollection(segments, zorder=2, **looks), False)
        for marker in MARKERS:
            if marked := [line for line in self.lines if line.style["marker"] == marker]:
                points = [np.array(line[:2])[:, line.style.get("markevery", slice(None))] for line in marked]
                colours = [one.style["color"] for one, own in zip(marked, points, strict=True) for _ in own.T]
                xs, ys = np.hstack(points)
                ax.scatter(xs, ys, s=9, color=colours, marker=marker, linewidths=0, zorder=2)


def draw_crosses(ax: Axes, points: Sequence[tuple[float, float, Any]], **options: Any) -> None:
    """Marks where runs diverged, each with its x, y and colour."""
    options |= {"gid": "diverged", "zorder": 5, "clip_on": False}
    if len(points) > _MOST_CROSSES:
        xs, ys, colours = zip(*points, strict=True)
        ax.scatter(xs, ys, s=30, color=colours, marker=CROSS["marker"], linewidths=0, **options)
        ax.update_datalim([(min(xs), 1), (max(xs), 1)], updatey=False)
    else:
        for x, y, colour in points:
            ax.plot(x, y, color=colour, **CROSS, **options)
