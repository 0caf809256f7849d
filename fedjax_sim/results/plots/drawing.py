"""A figure of lines: its panels, each line's style, bands, crosses and overlays, and the legend."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedjax_sim.results.grid import Cell, Grid
from fedjax_sim.results.plots import figures, layout
from fedjax_sim.results.plots.coinciding import CURVE
from fedjax_sim.results.plots.layout import Factor
from fedjax_sim.results.plots.overlays import Overlays, Points
from fedjax_sim.results.tuning import margin

Band = Literal["range", "sd", "ci"] | None
# Arguments of `Axes.plot`.
Style = dict[str, Any]

BANDS = {
    "range": "; {}: lowest to highest",
    "sd": "; {}: ± 1 sd",
    "ci": "; {}: its 95% confidence interval",
    None: "",
}
MARKERS = "os^Dv<>"
# Single seeds and overlays are thinner.
MEAN_WIDTH = 1.6
_LINES: tuple[Any, ...] = ("-", (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)))
_DASHES = ((5, 2.5), (2.5, 1.5), (9, 2.5), (7, 2, 2, 2))
_CROSS: Style = {"marker": "X", "markersize": 8, "markeredgecolor": "white", "linestyle": "none"}
_SHADE = 0.18
# Matplotlib takes about a millisecond over each artist, so more lines than this are drawn as collections.
_MOST_ARTISTS = 200
# The white edges of more would hide one another.
_MOST_CROSSES = 30
_LEGEND_ROWS, _LEGEND_WIDTH = 14, 40
# Of more hues than this, the legend names only a sample.
_MOST_ENTRIES, _SAMPLE = 3 * _LEGEND_ROWS, 10


def band_edges(values: np.ndarray, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """A band's lower and upper edge, for values with a row for each seed."""
    if band == "range":
        return values.min(axis=0), values.max(axis=0)
    mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1) if band == "sd" else margin(values)
    return mean - spread, mean + spread


class Line(NamedTuple):
    """A curve that is yet to be drawn."""

    xs: np.ndarray
    ys: np.ndarray
    style: Style
    width: float


@dataclasses.dataclass
class Panel:
    """Axes, and what is to be drawn on them. A band or a bar is its x, lower edge, upper edge and colour."""

    ax: Axes
    lines: list[Line] = dataclasses.field(default_factory=list)
    bands: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    bars: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)

    def draw(self, as_collections: bool) -> None:
        if as_collections:
            self._draw_collections()
        else:
            for line in self.lines:
                gid = CURVE if line.width == MEAN_WIDTH else None
                self.ax.plot(line.xs, line.ys, linewidth=line.width, gid=gid, **line.style)
            for xs, low, high, colour in self.bands:
                self.ax.fill_between(xs, low, high, color=colour, alpha=_SHADE, linewidth=0)
        if self.bars:
            xs, lows, highs, colours = zip(*self.bars, strict=True)
            self.ax.vlines(xs, lows, highs, colors=colours, linewidth=1)

    def _draw_collections(self) -> None:
        outlines = []
        for xs, low, high, _ in self.bands:
            outline = np.array([np.concatenate([xs, xs[::-1]]), np.concatenate([low, high[::-1]])]).T
            outlines.append(outline[np.isfinite(outline[:, 1])])
        shades = [band[-1] for band in self.bands]
        self.ax.add_collection(PolyCollection(outlines, facecolors=shades, alpha=_SHADE, linewidths=0), False)
        joined = [line for line in self.lines if line.style["linestyle"] != "none"]
        looks: dict[str, Any] = {
            "colors": [line.style["color"] for line in joined],
            "linewidths": [line.width / 2 for line in joined],
        }
        if any(line.style["linestyle"] != "-" for line in joined):
            looks["linestyles"] = [line.style["linestyle"] for line in joined]
        segments = [np.array([line.xs, line.ys]).T for line in joined]
        self.ax.add_collection(LineCollection(segments, zorder=2, **looks), False)
        for marker in f"{MARKERS}_":
            if marked := [line for line in self.lines if line.style["marker"] == marker]:
                points = [np.array(line[:2])[:, line.style.get("markevery", slice(None))] for line in marked]
                colours = [one.style["color"] for one, own in zip(marked, points, strict=True) for _ in own.T]
                xs, ys = np.hstack(points)
                self.ax.scatter(
                    xs, ys, s=9, color=colours, marker=marker, linewidths=float(marker == "_"), zorder=2
                )

    def draw_crosses(self, points: Sequence[tuple[float, float, Any]], **options: Any) -> None:
        """Marks where runs diverged. A point is its x, y and colour."""
        options |= {"gid": "diverged", "zorder": 5, "clip_on": False}
        if len(points) > _MOST_CROSSES:
            xs, ys, colours = zip(*points, strict=True)
            self.ax.scatter(xs, ys, s=30, color=colours, marker=_CROSS["marker"], linewidths=0, **options)
            self.ax.update_datalim([(min(xs), 1), (max(xs), 1)], updatey=False)
        else:
            for x, y, colour in points:
                self.ax.plot(x, y, color=colour, **_CROSS, **options)

    def draw_overlays(self, overlays: Sequence[Points]) -> None:
        for curve, dashes in zip(overlays, itertools.cycle(_DASHES)):
            xs = np.where(curve.xs > 0, curve.xs, np.nan) if self.ax.get_xscale() == "log" else curve.xs
            self.ax.plot(xs, curve.ys, color="0.1", linewidth=1.2, dashes=dashes, label=curve.label)


class Chart:
    """A figure with a panel and a style for each cell of a grid, by the paths of "hue", "col" and "row".

    `names` label the x and y axes. With `ax`, the user's axes are the one panel.
    """

    def __init__(
        self,
        grid: Grid,
        roles: Mapping[str, Factor],
        names: tuple[str, str],
        ax: Axes | None,
        label: str | None,
        on_screen: bool,
    ) -> None:
        self.grid, self._ax = grid, ax
        self.hues, self.cols, self.rows = (roles.get(role, ()) for role in ("hue", "col", "row"))
        self.panels: dict[tuple[str, ...], Panel] = {}
        if ax is None:
            self.figure = self._new_figure(*names, on_screen)
        else:
            self.figure = figures.figure_of(ax)
            self._add_panel((), ax, *names)
        self.axes = [panel.ax for panel in self.panels.values()]
        self.styles = _styles(grid, self.hues, label, len(self.axes[0].lines))

    def locate(self, cell: Cell) -> tuple[Panel, Style]:
        """The panel that a cell goes in, and its style."""
        return self.panels[cell.key(self.rows + self.cols)], self.styles[cell.key(self.hues)]

    def dashed(self, overlays: Overlays) -> Iterator[tuple[dict[Cell, Points], Style]]:
        """Each function's curves, with the dashes that they share. Puts it in the legend, in black."""
        patterns = itertools.islice(itertools.cycle(_DASHES), len(overlays.shared), None)
        for curves, dashes in zip(overlays.by_cell, patterns, strict=False):
            label = next(iter(curves.values())).label
            self.axes[0].plot([], [], color="0.1", linewidth=1.2, dashes=dashes, label=label)
            yield curves, {"linestyle": (0, dashes), "marker": "", "label": None}

    def draw(self) -> None:
        """Draws the lines, bands and bars that the panels have collected."""
        count = sum(len(panel.lines) for panel in self.panels.values())
        for panel in self.panels.values():
            panel.draw(as_collections=count > _MOST_ARTISTS)

    def _new_figure(self, x: str, y: str, on_screen: bool) -> Figure:
        across, down = layout.levels(self.grid, self.cols), layout.levels(self.grid, self.rows)
        count = len(across) * len(down)
        height, width = figures.panel_shape(count, len(down) if self.rows else None)
        size = (4.8, 3.4) if count == 1 else (0.7 + 2.6 * max(width, 1.5), 0.8 + 2.3 * height)
        figure = figures.new_figure(*size, on_screen)
        for place, (row, col) in enumerate(itertools.product(down, across)):
            first = figure.axes[0] if place else None
            ax = figure.add_subplot(height, width, place + 1, sharex=first, sharey=first)
            is_lowest, is_leftmost = place + width >= count, place % width == 0
            self._add_panel(row + col, ax, x if is_lowest else "", y if is_leftmost else "")
            ax.tick_params(which="both", labelbottom=is_lowest, labelleft=is_leftmost)
            sides = (down[row], self.rows), (across[col], self.cols)
            title = ", ".join(filter(None, (layout.caption(self.grid, *side) for side in sides)))
            ax.set_title(textwrap.fill(title, 34), fontsize=10, parse_math=False)
        return figure

    def _add_panel(self, key: tuple[str, ...], ax: Axes, x: str, y: str) -> None:
        figures.style_axes(ax)
        ax.set_xlabel(figures.wrapped(x, 40), parse_math=False)
        ax.set_ylabel(figures.wrapped(y, 36), parse_math=False)
        self.panels[key] = Panel(ax)

    def add_legend(self, note: str) -> None:
        """Puts the legend beside the panels and `note` under them, or both inside the user's axes."""
        entries, figure = self._legend_entries(), self.figure
        if len(self.styles) > _MOST_ENTRIES:
            note = f"{note}\nThe legend names {_SAMPLE} of {len(self.styles):,} colours, in order.".strip()
        options: dict[str, Any] = {"frameon": False, "fontsize": figures.SMALL}
        labels = [figures.wrapped(label, _LEGEND_WIDTH) for label in entries]
        if self._ax is not None:
            if entries or note:
                title = "\n".join(figures.wrapped(line, 52) for line in note.splitlines())
                options.update(title=title, title_fontsize=figures.SMALL - 2, alignment="left")
                legend = self._ax.legend(list(entries.values()), labels, **options)
                legend.set_in_layout(False)
                for text in [*legend.get_texts(), legend.get_title()]:
                    text.set_parse_math(False)
            return
        figures.make_room(figure, self.axes)
        if entries:
            columns = math.ceil(len(entries) / (_LEGEND_ROWS * figure.get_figheight() / 3.2))
            options.update(loc="outside right center", ncols=columns)
            legend = figure.legend(list(entries.values()), labels, **options)
            for text in legend.get_texts():
                text.set_parse_math(False)
            width, height = figures.size_of([legend])
            # The legend is centred, and has to clear the footnote.
            figure.set_size_inches(figure.get_figwidth() + width, max(figure.get_figheight(), height + 0.8))
        figures.footnote(figure, note.replace("\n", " "))

    def _legend_entries(self) -> dict[str, Line2D]:
        ours = {
            one["label"]: Line2D([], [], linewidth=MEAN_WIDTH, **one)
            for one in self.styles.values()
            if one["label"]
        }
        drawn = {str(line.get_label()): line for ax in self.axes for line in ax.lines}
        # Matplotlib names a line that has no label `_child` and a number.
        named = {label: line for label, line in drawn.items() if not label.startswith("_child")}
        entries = (ours | named if self._ax is None else named) | ours
        if any(artist.get_gid() == "diverged" for ax in self.axes for artist in ax.get_children()):
            entries["diverged"] = Line2D([], [], color="0.25", **_CROSS)
        return entries


def _styles(grid: Grid, hues: Factor, label: str | None, drawn: int) -> dict[tuple[str, ...], Style]:
    """The style for each combination of the hue paths, on axes that already have `drawn` lines.

    Numbers, or too many values for a legend, get colours from dark to light.
    """
    levels = layout.levels(grid, hues)
    is_crowded = len(levels) > _MOST_ENTRIES
    named = layout.evenly_spaced(len(levels), _SAMPLE if is_crowded else len(levels))
    if is_crowded or (layout.is_numeric(grid, hues) and len(levels) > 1):
        colours = mpl.colormaps["viridis"](np.linspace(0.05, 0.85, len(levels))).tolist()
        looks = [(_LINES[0], (tuple(colour), "")) for colour in colours]
    else:
        markers = MARKERS if len(levels) > 1 else [""] * len(MARKERS)
        cycle = itertools.cycle(itertools.product(_LINES, zip(figures.PALETTE, markers, strict=True)))
        looks = list(itertools.islice(cycle, drawn, drawn + len(levels)))
    styles = {}
    for place, (key, cell) in enumerate(levels.items()):
        line, (colour, marker) = looks[place]
        text = (label or layout.caption(grid, cell, hues) or None) if place in named else None
        styles[key] = {"color": colour, "linestyle": line, "marker": marker, "markersize": 4, "label": text}
    return styles
