"""The sentences that tell a reader of a table or plot what the seeds varied, and how values were tuned."""

import itertools
from collections.abc import Iterable, Sequence

from fedjax_sim.results.grid import Choice, Grid
from fedjax_sim.results.plots import layout

INTERRUPTED = "The sweep was interrupted, so runs are short or missing."
_DRAWS = ("partition", "split")


def listed(words: Sequence[str], last: str = "and") -> str:
    """`a, b and c`."""
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def seeds_text(counts: Iterable[int]) -> str:
    """`8 seeds`, or `3 to 8 seeds`."""
    distinct = sorted(set(counts))
    return f"{distinct[0]} seeds" if len(distinct) == 1 else f"{distinct[0]} to {distinct[-1]} seeds"


def in_sentence(metric: str) -> str:
    """A metric's name, for the middle of a sentence."""
    name = layout.metric_name(metric)
    return name[0].lower() + name[1:] if name != metric and name[1].islower() else name


def cost_name(y: str, target: float, x: str, maximize: bool, space: str = " ") -> str:
    """`Rounds to test accuracy ≥ 0.9`."""
    cost = "Rounds" if x == "round" else layout.metric_name(x)
    return f"{cost} to{space}{in_sentence(y)} {'≥' if maximize else '≤'} {target:g}"


def what_varied(grid: Grid) -> str:
    """A sentence on what differs between a cell's seeds, if any cell has several."""
    cells = [cell for cell in grid.cells if len(cell.results) > 1]
    if not cells:
        return ""
    if not any(cell.has_examples for cell in cells):
        return "Seeds vary initial weights, sampling, batches and noise, on a fixed problem."
    draws = {cell.value_at("redraw") for cell in cells}
    counts = {f"the {name}": sum(name in each for each in draws) for name in _DRAWS}
    always = [name for name, count in counts.items() if count == len(draws)]
    some = [name for name, count in counts.items() if 0 < count < len(draws)]
    never = [name for name, count in counts.items() if not count]
    is_warm = any(cell.value_at("task.init") is not None for cell in cells)
    weights = "any initial weights that are not given" if is_warm else "initial weights"
    sentence = f"Seeds vary {listed([weights, 'sampling', 'batches', *always])}"
    sentence += f", and in some cells {listed(some)}" * bool(some)
    return sentence + f", but not {listed(never, 'or')}" * bool(never) + "."


def how_tuned(grid: Grid, where: str = "in each cell") -> list[str]:
    """A sentence for each choice that `best` made: of what, on which data, and by which metric."""

    def best(paths: Sequence[str], limits: Sequence[str] = ()) -> str:
        pairs = itertools.zip_longest(paths, limits)
        return "Best " + listed(
            [layout.path_name(grid, p) + f" ({limit})" * bool(limit) for p, limit in pairs]
        )

    sentences = []
    for choice in grid.choices:
        is_alone = sum(bool(set(other.over) & set(choice.over)) for other in grid.choices) == 1
        place = where if is_alone and set(choice.over) <= set(grid.tuned) else "for some runs"
        data = f" tuned on {choice.data} data" if choice.data else ""
        caveat = ", so test scores are optimistic" * (choice.data == "test")
        sentences.append(
            f"{best(choice.over, choice.limits)} {place},{data} by {_criterion(choice)}{caveat}."
        )
    if unrecorded := [path for path in grid.tuned if not any(path in one.over for one in grid.choices)]:
        # The versions that kept no record had no validation data either.
        data = ", tuned on test or training data" * any(cell.has_examples for cell in grid.cells)
        sentences.append(f"{best(unrecorded)} {where}{data}.")
    return sentences


def _criterion(choice: Choice) -> str:
    if choice.target is not None:
        name = cost_name(choice.y, choice.target, choice.x, choice.maximize)
        return name[0].lower() + name[1:]
    return in_sentence(choice.y) + f" over the last {choice.last} evaluations" * (choice.last > 1)


def caption(grid: Grid) -> str:
    """All that a table of the cells has to say."""
    return " ".join(filter(None, [what_varied(grid), *how_tuned(grid), INTERRUPTED * grid.interrupted]))
