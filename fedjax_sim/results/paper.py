"""A pivot as a paper prints it: even decimals, the best marked, the tuned values, and a caption."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.results import captions, markup
from fedjax_sim.results.grid import Cell
from fedjax_sim.results.markup import Field, Sheet
from fedjax_sim.results.pivot import Difference, Pivot
from fedjax_sim.results.plots import layout
from fedjax_sim.results.tuning import margin

Format = Literal["text", "markdown", "latex", "csv"]
Spread = Literal["sd", "ci"]

_WRITERS = {"text": markup.as_text, "markdown": markup.as_markdown, "latex": markup.as_latex}
_SPREADS = {"sd": "sd", "ci": "half its 95% confidence interval"}
_ABSENT = Field("–")
_MOST_DECIMALS = 17


def check_options(format: Any, band: Any, decimals: Any) -> None:
    """Raises `InputError` unless a table can be written so."""
    if format not in (*_WRITERS, "csv"):
        raise InputError(f"format cannot be {brief(format)}; {suggest(format, [*_WRITERS, 'csv'])}")
    if band not in list(_SPREADS):
        raise InputError(f"A table's band cannot be {brief(band)}; give it 'sd' or 'ci'.")
    if decimals is not None and not (
        isinstance(decimals, int | np.integer) and 0 <= decimals <= _MOST_DECIMALS
    ):
        raise InputError(f"decimals cannot be {brief(decimals)}; give a number from 0 to {_MOST_DECIMALS}.")


class _Notation(NamedTuple):
    """How all the numbers of one table are written."""

    decimals: int
    is_scientific: bool

    @classmethod
    def of(cls, means: Sequence[float], spreads: Sequence[float], decimals: int | None) -> "_Notation":
        """Three digits of the largest mean and two of the least; up to two more if spreads would read 0."""
        sizes = [abs(mean) for mean in means if mean] or [1.0]
        if min(sizes) < 1e-3 or max(sizes) >= 1e6:
            return cls(2 if decimals is None else decimals, True)
        if decimals is None:
            decimals = max(0, 2 - math.floor(math.log10(min(max(sizes), 10 * min(sizes)))))
            if shown := [spread for spread in spreads if spread > 1e-6 * min(sizes)]:
                decimals = int(np.clip(-math.floor(math.log10(np.median(shown))), decimals, decimals + 2))
            elif all(mean.is_integer() for mean in means):
                decimals = 0
        return cls(decimals, False)

    def signed(self, value: float) -> str:
        return f"{value:+.{self.decimals}{'e' if self.is_scientific else 'f'}}"

    def with_spread(self, mean: float, spread: float) -> str:
        text = self.signed(mean).removeprefix("+")
        if math.isnan(spread):
            return text
        if not self.is_scientific:
            return f"{text} ± {spread:.{self.decimals}f}"
        digits, _, power = text.partition("e")
        return f"({digits} ± {spread / 10.0 ** int(power):.{self.decimals}f})e{power}"


def written(pivot: Pivot, format: Format, band: Spread, decimals: int | None) -> str:
    """The table, with its caption."""
    if format == "csv":
        from fedjax_sim.results import tables

        return tables.as_csv(tables.compared(pivot).assign(caption=caption(pivot, None, None)))
    grid, fields = pivot.grid, _fields(pivot, band, decimals)
    rows, cols = layout.levels(grid, pivot.rows), layout.levels(grid, pivot.cols)
    cells = grid.groups(pivot.rows + pivot.cols)
    extras = ["Difference"] * (pivot.baseline is not None) + [layout.path_name(grid, p) for p in grid.tuned]
    header = [Field(layout.path_name(grid, path, long=True)) for path in pivot.rows]
    if pivot.cols:
        header = header or [Field()]
        lines = [header + [Field(layout.caption(grid, cell, pivot.cols)) for cell in cols.values()]]
    else:
        lines = [header + [Field(text) for text in (pivot.name(), *extras)]]
    for key, first in rows.items():
        labels = [_setting(first, path) for path in pivot.rows]
        if not pivot.cols:
            lines.append(labels + fields[first])
            continue
        # With several columns, the difference and the tuned values go under each number.
        blank = [_ABSENT] * (1 + len(extras))
        numbers, *under = zip(
            *(fields[cells[key + c][0]] if key + c in cells else blank for c in cols), strict=True
        )
        lines.append([*(labels or [Field()]), *numbers])
        for name, line in zip(extras, under, strict=True):
            if set(line) != {_ABSENT}:
                lines.append([*[Field()] * (len(header) - 1), Field("\xa0\xa0" + name), *line])
    mark = "* marks" if format == "text" else "Bold marks"
    text = _WRITERS[format](Sheet(lines, len(header), caption(pivot, band, mark)))
    return text.replace("\xa0", " ") if format == "text" else text


def _fields(pivot: Pivot, band: Spread, decimals: int | None) -> dict[Cell, list[Field]]:
    """Each cell's number, its difference if there is a baseline, and its tuned values."""
    measured = {cell: outcome for cell, outcome in pivot.outcomes.items() if not outcome.failure}
    spreads = {c: one.sd if band == "sd" else float(margin(one.values)) for c, one in measured.items()}
    notation = _Notation.of([one.mean for one in measured.values()], list(spreads.values()), decimals)
    winners, fields = set(pivot.winners()), {}
    for cell in pivot.grid.cells:
        if cell in measured:
            own = [Field(notation.with_spread(measured[cell].mean, spreads[cell]), True, cell in winners)]
        else:
            own = [Field(_failure(pivot, cell))]
        if pivot.baseline is not None:
            own.append(_difference(pivot.differences[cell], notation))
        fields[cell] = own + [_setting(cell, path) for path in pivot.grid.tuned]
    return fields


def _failure(pivot: Pivot, cell: Cell) -> str:
    """Why a cell has no number, and in how many of its seeds if not in all."""
    failure, seeds = str(pivot.outcomes[cell].failure), len(cell.results)
    missed = seeds - len(pivot.goal.costs(cell)) if pivot.goal else 0
    count = {"diverged": cell.diverged, "not reached": missed}.get(failure, seeds)
    return failure if count == seeds else f"{failure} in {count} of {seeds}"


def _difference(difference: Difference, notation: _Notation) -> Field:
    if not difference.seeds:
        return _ABSENT
    mean, low, high = map(notation.signed, difference[:3])
    return Field(mean if difference.seeds == 1 else f"{mean} [{low}, {high}]", True)


def _setting(cell: Cell, path: str) -> Field:
    """A swept value. None is a choice like any other, unless the cell's part has no such argument."""
    owner, _, name = path.rpartition(".")
    lacks = cell.settings[path] is None and owner and name not in cell.names_at(owner)
    return _ABSENT if lacks else Field(cell.labels[path])


def caption(pivot: Pivot, band: Spread | None, mark: str | None) -> str:
    """What the numbers are, and what a reader must know to trust them."""
    grid, opening = pivot.grid, pivot.name()
    ends = sorted({int(cell.rounds[-1]) for cell, outcome in pivot.outcomes.items() if not outcome.failure})
    if ends and not pivot.goal:
        opening += f" over the last {pivot.last} evaluations of" if pivot.last > 1 else " after"
        opening += f" {ends[0]:,}" + f" to {ends[-1]:,}" * (len(ends) > 1) + " round" + "s" * (ends != [1])
    counts = [len(cell.results) for cell in grid.cells]
    if max(counts) == 1:
        opening += ", for one seed"
    else:
        opening += f": mean{f' ± {_SPREADS[band]}' if band else ''} over {captions.seeds_text(counts)}"
    sentences = [f"{opening}.", captions.caption(grid)]
    if pivot.baseline is not None:
        pairs = [one.seeds for one in pivot.differences.values() if one.seeds] or [1]
        how = f", paired over {captions.seeds_text(pairs)}, with 95% confidence intervals" * (max(pairs) > 1)
        base = layout.caption(grid, grid.groups(pivot.rows)[pivot.baseline][0], pivot.rows)
        sentences.append(f"Differences are from {base}{how}.")
    if pivot.hidden:
        sentences.append(f"The experiments differ in {captions.listed(pivot.hidden)}.")
    if mark and pivot.winners():
        sentences.append(f"{mark} the best mean{' of each column' * bool(pivot.cols)}.")
    return " ".join(filter(None, sentences))
