"""A metric against rounds, as a curve for each cell; or its last value against a swept path."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from fedjax_sim.core.errors import InputError, SimulationWarning, brief
from fedjax_sim.results import captions
from fedjax_sim.results.grid import Cell, Grid, Paths
from fedjax_sim.results.metrics import is_logarithmic
from fedjax_sim.results.plots import figures, layout
from fedjax_sim.results.plots.coinciding import reveal
from fedjax_sim.results.plots.drawing import (
    BANDS,
    MARKERS,
    MEAN_WIDTH,
    Band,
    Chart,
    Line,
    Panel,
    Style,
    band_edges,
)
from fedjax_sim.results.plots.layout import Factor
from fedjax_sim.results.plots.overlays import Overlay, Overlays, overlays_of
from fedjax_sim.results.tuning import require_target

# Matplotlib's ticks overflow near the end of float64.
_LARGEST = 1e100
# A loss that ends this many times above its start has blown up.
_BLOW_UP = 100.0
# Numbers that span this factor get a logarithmic axis.
_WIDE = 20
_MOST_TICKS, _MOST_NAMES = 8, 30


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
        """The value at a position."""
        return 10.0 ** max(position, -300.0) if self.log else position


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
    target: float | None = None,
    overlay: Overlay | Sequence[Overlay] = (),
    runs_of: Callable[[Cell], Any] = lambda cell: cell.results[0],
    ax: Axes | None = None,
    label: str | None = None,
    on_screen: bool = True,
) -> Figure:
    """The figure behind `Sweep.plot` and `Result.plot`. A function as overlay gets `runs_of(cell)`."""
    y = grid.require_metric(y)
    if band not in list(BANDS):
        raise InputError(f"band cannot be {brief(band)}; give it 'range', 'sd', 'ci' or None.")
    names_a_path = any(f".{path}".endswith(f".{x}") for path in grid.paths)
    is_swept = names_a_path and not any(cell.has(x) for cell in grid.cells)
    grid, omitted = _measured(grid, "round" if is_swept else grid.require_metric(x), y)
    if omitted and on_screen:
        warnings.warn(omitted, SimulationWarning, stacklevel=3)
    overlays = overlays_of(overlay, grid.cells, runs_of, x, y, is_swept)
    target = None if target is None else require_target(target, y)
    y_scale = _y_scale(grid, y, logy)
    if target is not None and y_scale.log and target <= 0:
        raise InputError(f"A logarithmic axis has no place for the target {target:g}; pass logy=False.")
    given = {"x": x if is_swept else None, "hue": hue, "col": col, "row": row}
    roles = layout.curve_roles(grid, given, one_panel=ax is not None)
    x_name = layout.path_name(grid, x, long=True) if is_swept else layout.metric_name(x)
    chart = Chart(grid, roles, (x_name, layout.metric_name(y)), ax, label, on_screen)
    if is_swept:
        _draw_final_values(chart, roles["x"], y, logx, y_scale.log, band, overlays)
        notes = ["At the end of each run.", _reading_note(grid, band, "bar")]
    else:
        _Curves(chart, x, y, Scale(bool(logx)), y_scale, band).draw(overlays)
        notes = [_reading_note(grid, band, "band"), omitted]
    if target is not None:
        _draw_target(chart, target, y_scale)
    if any([reveal(panel) for panel in chart.axes]):  # noqa: C419
        notes.append("Curves that coincide alternate in colour.")
    chart.add_legend("\n".join(filter(None, [*notes, overlays.note])))
    return figures.with_fonts_checked(chart.figure)


def _draw_target(chart: Chart, target: float, scale: Scale) -> None:
    low, high, at = scale.forward(np.array([*chart.axes[0].get_ylim(), target]))
    for ax in chart.axes:
        ax.axhline(target, color="0.35", linewidth=1, linestyle=":", label=f"target {target:g}", zorder=1.5)
    margin = 0.05 * (max(high, at) - min(low, at))
    chart.axes[0].set_ylim(scale.back(min(low, at - margin)), scale.back(max(high, at + margin)))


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
    all_unstable = y.endswith("loss") and all(
        cell.diverged or blows_up(y, cell.curves(y)) for cell in grid.cells
    )
    return Scale(len(positive) > 0 and (is_logarithmic(y) or (all_unstable and not (values <= 0).any())))


def blows_up(name: str, curves: np.ndarray) -> bool:
    """Whether a loss or distance ends far above its start, though it is still finite."""
    falls = name.endswith(("loss", "gap", "distance", "grad_norm_sq"))
    return falls and any(0 < curve[0] < curve[-1] / _BLOW_UP for curve in curves)


def _reading_note(grid: Grid, band: Band, drawn_as: Literal["band", "bar"]) -> str:
    counts = [len(cell.results) for cell in grid.cells if not cell.diverged]
    spread = BANDS[band].format(drawn_as)
    sentences = [f"Mean of {captions.seeds_text(counts)}{spread}."] if max(counts, default=0) > 1 else []
    sentences += filter(None, [captions.what_varied(grid)])
    if drawn_as == "band" and any(cell.diverged and len(cell.results) > 1 for cell in grid.cells):
        sentences.append("Thin lines: single seeds, where any diverged.")
    sentences += captions.how_tuned(grid, "for each curve" if drawn_as == "band" else "for each point")
    if grid.interrupted:
        sentences.append(captions.INTERRUPTED)
    elif any(cell.interrupted for cell in grid.cells):
        sentences.append("Interrupted before the last round.")
    return "\n".join(sentences)


@dataclasses.dataclass
class _Curves:
    """Draws the metric `y` against `x` for each cell, within limits that unstable runs do not stretch."""

    chart: Chart
    x: str
    y: str
    x_scale: Scale
    y_scale: Scale
    band: Band
    stable: list[np.ndarray] = dataclasses.field(default_factory=list)
    unstable: list[np.ndarray] = dataclasses.field(default_factory=list)
    diverged: list[tuple[Panel, Line]] = dataclasses.field(default_factory=list)

    def draw(self, overlays: Overlays) -> None:
        cells, first = self.chart.grid.cells, self.chart.axes[0]
        earlier = first.get_ylim() if first.has_data() else ()
        for ax in self.chart.axes:
            self._set_scales(ax)
        with np.errstate(over="ignore", invalid="ignore"):
            for cell in cells:
                self._add_cell(cell, *self.chart.locate(cell))
        self._add_own_overlays(overlays)
        self.chart.draw()
        for panel in self.chart.panels.values():
            panel.draw_overlays(overlays.shared)
        self.stable += [curve.ys for curve in overlays.shared]
        if limits := _y_limits(self.stable, self.unstable, self.y_scale):
            first.set_ylim(min(limits + earlier), max(limits + earlier))
        # The x axis is as long as the runs were meant to be, so that an early end looks early.
        xs = np.concatenate([result.metrics[self.x] for cell in cells for result in cell.results])
        xs = xs[self.x_scale.shows(xs)]
        first.update_datalim(np.column_stack([xs, np.ones(len(xs))]), updatey=False)
        first.margins(x=0.02)
        shown = first.get_ylim()  # Reading a limit also applies this panel's margin to the shared x axis.
        for panel in self.chart.panels.values():
            ends = [self._cross(line, shown) for owner, line in self.diverged if owner is panel]
            panel.draw_crosses([end for end in ends if end], in_layout=False)

    def _add_cell(self, cell: Cell, panel: Panel, style: Style) -> None:
        if cell.diverged:
            # A mean of the survivors would flatter the cell, so each seed gets its own line.
            for result in cell.results:
                xs, ys = (np.asarray(result.metrics[name], np.float64) for name in (self.x, self.y))
                line = self._line(xs, ys, style, MEAN_WIDTH if len(cell.results) == 1 else 0.9)
                panel.lines.append(line)
                (self.unstable if result.diverged or blows_up(self.y, ys[None]) else self.stable).append(
                    line.ys
                )
                self.diverged += [(panel, line)] * result.diverged
            return
        xs, ys = cell.curves(self.x).mean(axis=0), cell.curves(self.y)
        is_unstable = blows_up(self.y, ys)
        panel.lines.append(line := self._line(xs, ys.mean(axis=0), style, MEAN_WIDTH))
        (self.unstable if is_unstable else self.stable).append(line.ys)
        if self.band and len(ys) > 1:
            low, high = band_edges(ys[:, self.x_scale.shows(xs)], self.band)
            panel.bands.append((line.xs, low, high, style["color"]))
            self.stable += [] if is_unstable else [low, high]

    def _add_own_overlays(self, overlays: Overlays) -> None:
        measured = np.concatenate([*self.stable, *self.unstable])
        # A bound that falls for ever must not flatten the curves.
        floor = measured[measured > 0].min(initial=_LARGEST) / _BLOW_UP if self.y_scale.log else -np.inf
        for curves, dashed in self.chart.dashed(overlays):
            for cell, (_, xs, ys) in curves.items():
                panel, style = self.chart.locate(cell)
                panel.lines.append(line := self._line(xs, ys, style | dashed, 1.2))
                self.stable.append(line.ys[line.ys > floor])

    def _line(self, xs: np.ndarray, ys: np.ndarray, style: Style, width: float) -> Line:
        shown = self.x_scale.shows(xs)
        xs, ys = xs[shown], ys[shown]
        if len(xs) == 1:
            style = style | {"marker": style["marker"] or "o"}
        elif style["marker"] and len(xs):
            # A few markers, staggered, show a curve that lies exactly under another.
            along = self.x_scale.forward(xs)
            shares = (np.arange(4) + (MARKERS.index(style["marker"]) * 0.382 + 0.3) % 1) / 4
            every = np.searchsorted(along[:-1], along[0] + shares * np.ptp(along)).tolist()
            style = style | {"markevery": every}
        return Line(xs, ys, style, width)

    def _cross(self, line: Line, limits: tuple[float, float]) -> tuple[float, float, Any] | None:
        """Where a line ends, or leaves the axes for good; the top edge if none of it can be seen."""
        xs, ys, colour = line.xs, line.ys, line.style["color"]
        across, up = self.x_scale.forward(xs), self.y_scale.forward(ys)
        low, high = self.y_scale.forward(np.array(limits))
        inside = np.flatnonzero((low <= up) & (up <= high))
        if not len(inside):
            return (xs[0], limits[1], colour) if len(xs) else None
        last = inside[-1]
        if last + 1 == len(xs) or np.isnan(up[last + 1]):
            return xs[last], ys[last], colour
        edge = high if up[last + 1] > high else low
        share = (edge - up[last]) / (up[last + 1] - up[last])
        x = self.x_scale.back(across[last] + share * (across[last + 1] - across[last]))
        return x, self.y_scale.back(edge), colour

    def _set_scales(self, ax: Axes) -> None:
        in_bytes = self.x.endswith(("bytes_up", "bytes_down"))
        if self.y_scale.log:
            ax.set_yscale("log")
        if self.x_scale.log:
            ax.set_xscale("log")
            if in_bytes:
                ax.xaxis.set_minor_formatter(_LogBytes())
        elif ax.get_xscale() == "linear":
            whole = self.x not in ("time", "epsilon", "deployment_epsilon")
            ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole))
            if not in_bytes:
                ax.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)
        if in_bytes:
            ax.xaxis.set_major_formatter(EngFormatter("B"))
        # Limits are set from the data at the end; Matplotlib's own overflow on runs that blow up.
        ax.set_autoscaley_on(False)


class _LogBytes(LogFormatter):
    """Bytes, at those ticks of a logarithmic axis that Matplotlib would label."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and EngFormatter("B")(x)


def _y_limits(
    stable: Sequence[np.ndarray], unstable: Sequence[np.ndarray], scale: Scale
) -> tuple[float, ...]:
    """Limits around every stable curve, and each unstable one's start and lowest point; () if none."""
    kept, others = ([scale.forward(ys[scale.shows(ys)]) for ys in each] for each in (stable, unstable))
    kept, others = [ys for ys in kept if len(ys)], [ys for ys in others if len(ys)]
    if kept:
        span = np.ptp(np.concatenate([*kept, *(ys[:1] for ys in others)]))
        floor = min(ys.min() for ys in kept) - span
        kept += [np.array([ys[0], ys[ys >= min(floor, ys[0])].min()]) for ys in others]
    elif not others:
        return ()
    everything = np.concatenate(kept or others)
    low, high = everything.min(), everything.max()
    margin = 0.05 * (high - low) or (0.5 if scale.log else 0.05 * abs(high) or 0.5)
    return scale.back(low - margin), scale.back(high + margin * (2 if others else 1))


def _draw_final_values(
    chart: Chart,
    paths: Factor,
    y: str,
    logx: bool | None,
    logy: bool,
    band: Band,
    overlays: Overlays,
) -> None:
    """Draws each cell's last `y` against its value at `paths`. A cell with a diverged seed leaves a gap.

    Values that are not all numbers are spaced evenly, and not joined.
    """
    grid = chart.grid
    levels, numeric = layout.levels(grid, paths), layout.is_numeric(grid, paths)
    x_of = {key: cell.settings[paths[0]] if numeric else n for n, (key, cell) in enumerate(levels.items())}
    for style in chart.styles.values():
        style.update(marker=style["marker"] or "o", linestyle=style["linestyle"] if numeric else "none")
    crosses = collections.defaultdict(list)
    for cells in grid.groups(chart.rows + chart.cols + chart.hues).values():
        panel, style = chart.locate(cells[0])
        cells = sorted(cells, key=lambda cell: x_of[cell.key(paths)])
        xs, finals = [x_of[cell.key(paths)] for cell in cells], [cell.final(y) for cell in cells]
        panel.lines.append(Line(np.array(xs), np.array([each.mean() for each in finals]), style, MEAN_WIDTH))
        for x, cell, each in zip(xs, cells, finals, strict=True):
            if cell.diverged:
                crosses[panel.ax].append((x, 0, style["color"]))
            elif band and len(each) > 1:
                panel.bars.append((x, *band_edges(each, band), style["color"]))
    for curves, dashed in chart.dashed(overlays):
        for cells in grid.groups(chart.rows + chart.cols + chart.hues).values():
            panel, style = chart.locate(cells[0])
            ends: dict[float, Any] = {x_of[c.key(paths)]: curves[c].ys if c in curves else () for c in cells}
            points = np.array(sorted((x, ys[-1] if len(ys) else np.nan) for x, ys in ends.items()))
            marks = {"marker": "_", "markersize": 10} | ({} if numeric else {"linestyle": "none"})
            panel.lines.append(Line(points[:, 0], points[:, 1], style | dashed | marks, 1.2))
    chart.draw()
    ticks = list(x_of.values())
    if logx is None:
        logx = min(ticks) > 0 and max(ticks) >= _WIDE * min(ticks)
    for panel in chart.panels.values():
        ax = panel.ax
        panel.draw_crosses(crosses[ax], transform=ax.get_xaxis_transform())
        panel.draw_overlays(overlays.shared)
        ax.set_xscale("log" if logx and numeric else "linear")
        ax.set_yscale("log" if logy else "linear")
        if not numeric:
            cells, named = list(levels.values()), layout.evenly_spaced(len(levels), _MOST_NAMES)
            texts = [layout.caption(grid, cells[place], paths) for place in named]
            figures.name_ticks(ax.xaxis, named, texts, slant=20)
        elif len(ticks) <= _MOST_TICKS:
            ax.set_xticks(ticks, [key[0] for key in x_of])
            ax.set_xticks([], minor=True)
