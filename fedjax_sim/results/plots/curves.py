"""A metric against rounds: a curve for each cell, in panels."""

import collections
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from fedjax_sim.core.errors import InputError, SimulationWarning, brief
from fedjax_sim.results.grid import Cell, Grid, Paths
from fedjax_sim.results.metrics import is_logarithmic
from fedjax_sim.results.plots.layout import metric_name
from fedjax_sim.results.plots.legend import BANDS, Band, add_legend, band_edges, curve_styles, reading_note
from fedjax_sim.results.plots.limits import Scale, blows_up, last_visible, y_limits
from fedjax_sim.results.plots.marks import MARKERS, Line, Marks, draw_crosses
from fedjax_sim.results.plots.overlays import Overlay, checked_overlays, draw_overlays
from fedjax_sim.results.plots.panels import curve_panels, place_paths
from fedjax_sim.results.plots.trends import plot_trends


class _LogBytes(LogFormatter):
    """Bytes, at those ticks of a logarithmic axis that Matplotlib would label."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and EngFormatter("B")(x)


@dataclasses.dataclass
class _Drawing:
    """Draws cells, and remembers what the limits, the crosses and the footnote need."""

    x: str
    y: str
    x_scale: Scale
    y_scale: Scale
    band: Band
    calm: list[np.ndarray] = dataclasses.field(default_factory=list)
    wild: list[np.ndarray] = dataclasses.field(default_factory=list)
    marks: dict[Axes, Marks] = dataclasses.field(default_factory=lambda: collections.defaultdict(Marks))
    diverged: list[tuple[Axes, Line]] = dataclasses.field(default_factory=list)

    def cell(self, ax: Axes, cell: Cell, style: Mapping[str, Any]) -> None:
        if cell.diverged:
            # A mean of the survivors would flatter the cell, so each seed gets its own line.
            for result in cell.results:
                xs, ys = (np.asarray(result.metrics[name], np.float64) for name in (self.x, self.y))
                width = 1.6 if len(cell.results) == 1 else 0.9
                line = self._line(ax, xs, ys, style, width, result.diverged or blows_up(self.y, ys[None]))
                self.diverged += [(ax, line)] * result.diverged
            return
        xs, ys = cell.curves(self.x).mean(axis=0), cell.curves(self.y)
        wild = blows_up(self.y, ys)
        line = self._line(ax, xs, ys.mean(axis=0), style, 1.6, wild)
        if self.band and len(ys) > 1:
            low, high = band_edges(ys[:, self.x_scale.shows(xs)], self.band)
            self.marks[ax].bands.append((line.xs, low, high, style["color"]))
            self.calm += [] if wild else [low, high]

    def _line(
        self, ax: Axes, xs: np.ndarray, ys: np.ndarray, style: Mapping[str, Any], width: float, wild: bool
    ) -> Line:
        shown = self.x_scale.shows(xs)
        xs, ys = xs[shown], ys[shown]
        if len(xs) == 1:
            style = {**style, "marker": style["marker"] or "o"}
        elif style["marker"] and len(xs):
            # A few markers, staggered, show a curve that lies exactly under another.
            along = self.x_scale.forward(xs)
            shares = (np.arange(4) + (MARKERS.index(style["marker"]) * 0.382 + 0.3) % 1) / 4
            every = np.searchsorted(along[:-1], along[0] + shares * np.ptp(along)).tolist()
            style = {**style, "markevery": every}
        (self.wild if wild else self.calm).append(ys)
        self.marks[ax].lines.append(line := Line(xs, ys, style, width))
        return line

    def crosses(self, limits: tuple[float, float]) -> None:
        points = collections.defaultdict(list)
        for ax, line in self.diverged:
            if point := last_visible(line.xs, line.ys, self.x_scale, self.y_scale, limits):
                points[ax].append((*point, line.style["color"]))
        for ax, own in points.items():
            draw_crosses(ax, own, in_layout=False)


def plot_curves(
    grid: Grid,
    y: str | None,
    *,
    x: str = "round",
    hue: Paths | None = None,
    col: Paths | None = None,
    row: Paths | None = None,
    logx: bool | None = None,
    logy: bool | None = None,
    band: Band = "range",
    overlay: Overlay | Sequence[Overlay] = (),
    ax: Axes | None = None,
    label: str | None = None,
    on_screen: bool = True,
) -> Figure:
    """The figure behind `Sweep.plot` and `Result.plot`."""
    y, roles = grid.require_metric(y), {"hue": hue, "col": col, "row": row}
    if band not in list(BANDS):
        raise InputError(f"band cannot be {brief(band)}; give it 'range', 'sd' or None.")
    overlays = checked_overlays(overlay, x)
    names_a_path = any(f".{path}".endswith(f".{x}") for path in grid.paths)
    is_swept = names_a_path and not any(cell.has(x) for cell in grid.cells)
    grid, omitted = _measured(grid, "round" if is_swept else grid.require_metric(x), y)
    if omitted and on_screen:
        warnings.warn(omitted, SimulationWarning, stacklevel=3)
    if is_swept:
        look: dict[str, Any] = {"logx": logx, "logy": _y_scale(grid, y, logy).log, "band": band}
        return plot_trends(grid, y, {"x": x, **roles}, **look, overlays=overlays, ax=ax, on_screen=on_screen)
    drawing = _Drawing(x, y, Scale(bool(logx)), _y_scale(grid, y, logy), band)
    placed = place_paths(grid, roles, one_panel=ax is not None)
    hues, cols, rows = (placed.get(role, ()) for role in roles)
    figure, panels = curve_panels(grid, cols, rows, (metric_name(x), metric_name(y)), ax, on_screen)
    axes = list(panels.values())
    earlier = ax.get_ylim() if ax is not None and ax.has_data() else None
    styles = curve_styles(grid, hues, label, len(ax.lines) if ax is not None else 0)
    for panel in axes:
        _set_scales(panel, drawing)
    with np.errstate(over="ignore", invalid="ignore"):
        for cell in grid.cells:
            drawing.cell(panels[cell.key(rows + cols)], cell, styles[cell.key(hues)])
    count = sum(len(marks.lines) for marks in drawing.marks.values())
    for panel in axes:
        drawing.marks[panel].draw(panel, count)
        draw_overlays(panel, overlays)
    drawing.calm += [np.asarray(curve.ys) for curve in overlays]
    if limits := y_limits(drawing.calm, drawing.wild, drawing.y_scale):
        axes[0].set_ylim(min(limits + (earlier or ())), max(limits + (earlier or ())))
    _span_all_rounds(axes[0], grid, drawing)
    drawing.crosses(axes[0].get_ylim())
    note = f"{reading_note(grid, band)}\n{omitted}".strip()
    add_legend(figure, axes, list(styles.values()), own=ax is None, note=note)
    return figure


def _measured(grid: Grid, x: str, y: str) -> tuple[Grid, str]:
    """The cells that have something to draw, and a sentence on the others if there are any."""
    kept = [cell for cell in grid.cells if cell.has(x, y)]
    if not kept:
        raise InputError(f"No run has values of both {x} and {y}; choose other metrics.")
    lacking = y if x == "round" else f"{y} or {x}"
    omitted = f"{len(kept)} of {len(grid.cells)} cells are drawn; the others have no {lacking}."
    return grid.narrowed(kept), omitted if len(kept) < len(grid.cells) else ""


def _y_scale(grid: Grid, y: str, logy: bool | None) -> Scale:
    values = np.concatenate([result.metrics[y] for cell in grid.cells for result in cell.results])
    positive = values[np.isfinite(values) & (values > 0)]
    if logy and not len(positive):
        raise InputError(f"{y} is never above zero, so it has no logarithm; pass logy=False.")
    if logy is not None:
        return Scale(logy)
    all_wild = y.endswith("loss") and all(cell.diverged or blows_up(y, cell.curves(y)) for cell in grid.cells)
    return Scale(len(positive) > 0 and (is_logarithmic(y) or (all_wild and not (values <= 0).any())))


def _set_scales(ax: Axes, drawing: _Drawing) -> None:
    in_bytes = drawing.x.endswith(("bytes_up", "bytes_down"))
    if drawing.y_scale.log:
        ax.set_yscale("log")
    if drawing.x_scale.log:
        ax.set_xscale("log")
        if in_bytes:
            ax.xaxis.set_minor_formatter(_LogBytes())
    elif ax.get_xscale() == "linear":
        whole = drawing.x not in ("time", "epsilon")
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole))
        if not in_bytes:
            ax.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)
    if in_bytes:
        ax.xaxis.set_major_formatter(EngFormatter("B"))
    # Limits are set from the data at the end; Matplotlib's own overflow on runs that blow up.
    ax.set_autoscaley_on(False)


def _span_all_rounds(ax: Axes, grid: Grid, drawing: _Drawing) -> None:
    """Makes the x axis as long as the runs were meant to be, so that an early end looks early."""
    xs = np.concatenate([result.metrics[drawing.x] for cell in grid.cells for result in cell.results])
    xs = xs[drawing.x_scale.shows(xs)]
    ax.update_datalim(np.column_stack([xs, np.ones(len(xs))]), updatey=False)
    ax.margins(x=0.02)
