"""The commands that read saved folders: `plot` and `table`."""

import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.experiment import TOTALS
from fedjax_sim.results.loading import load
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.storage import folder

_NUMBERS = {"target": float, "last": int, "decimals": int}


def table(folders: Sequence[str], given: Mapping[str, Any]) -> str:
    """The table of some folders."""
    sweep = cast(Sweep, load(list(folders)))
    return sweep.table(**_arguments(given, sweep))


def plot(folders: Sequence[str], given: Mapping[str, Any]) -> str:
    """Writes the figure. Returns a table of where the curves end, and the file's name."""
    from fedjax_sim.results import tables
    from fedjax_sim.results.plots.curves import plot_curves

    sweep = cast(Sweep, load(list(folders)))
    options = _arguments(given, sweep)
    out, y = options.pop("out", "."), options.pop("y", None)
    tuning = {name: options.pop(name) for name in ("last", "maximize") if name in options}
    if best := options.pop("best", None):
        x = options["x"] if options.get("x") in TOTALS and "target" in options else "round"
        sweep = sweep._regrouped(best).best(best, y, target=options.get("target"), x=x, **tuning)
    elif tuning:
        raise InputError(f"In a plot, --{min(tuning)} only says how to tune; add --best=PATH.")
    y = sweep._grid.require_metric(y)
    figure = plot_curves(sweep._grid, y, on_screen=False, **options)
    file = _file(out, y, figure.canvas.get_supported_filetypes())
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=200)
    return f"{tables.summary_text(sweep._grid, y)}\n\nSaved in {file}"


def _arguments(given: Mapping[str, Any], sweep: Sweep) -> dict[str, Any]:
    """The flags as the arguments of the same names."""
    found = dict(given)
    for name, text in given.items():
        if name in ("best", "hue", "col", "row"):
            named = ",".join(text) if name == "best" else text
            found[name] = [_in_full(path.strip(), sweep) for path in named.split(",")]
        elif name in ("band", "format"):
            found[name] = None if text.lower() == "none" else text.lower()
        elif name in _NUMBERS:
            try:
                found[name] = _NUMBERS[name](text)
            except ValueError:
                wanted = "a number" if name == "target" else "a whole number"
                raise InputError(f"--{name} cannot be {brief(text)}; give it {wanted}.") from None
    return found


def _in_full(name: str, sweep: Sweep) -> str:
    """The one swept path that ends with `name`, as `algorithm.mu` does for `mu` and for `FedProx.mu`."""
    ending = re.sub(r"^[A-Z]\w*\.", "", name)
    longer = [path for path in sweep._grid.paths if path.endswith(f".{ending}")]
    return longer[0] if len(longer) == 1 and name not in sweep._grid.paths else name


def _file(out: str, y: str, formats: Mapping[str, str]) -> pathlib.Path:
    path = folder.as_path(out)
    if path.is_dir() or not path.suffix:
        return path / (re.sub(r"\W", "_", y) + ".png")
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"A figure cannot be saved as {path.suffix}; end --out with .png, .pdf or .svg.")
    return path
