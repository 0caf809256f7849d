"""Follows facts through a trace: here, which inputs each result depends on, and whether it is affine in some.

No number is tried, so a branch counts even if no run takes it.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax.extend import core

from fedjax_sim.engine.rewriting import scan_counts

_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "rev", "copy", "tile"}
MOVES |= {"unstack", "stop_gradient", "device_put", "optimization_barrier"}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "pad"}
# The operands in which an operation is linear, if its others are fixed.
LINEAR_IN = {
    **dict.fromkeys((*MOVES, *_SUMS, "convert_element_type"), slice(None)),
    **dict.fromkeys(("div", "gather", "dynamic_slice"), slice(1)),
    **dict.fromkeys(("scatter", "scatter-add"), slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}

Fact = TypeVar("Fact", bound=Hashable)


class Reader(Generic[Fact]):
    """Gives each value of a trace a fact, through its calls, branches and loops. A subclass has the rules."""

    def __init__(self) -> None:
        self._known: dict[Any, list[Fact]] = {}

    def of_constant(self, value: Any) -> Fact:
        raise NotImplementedError

    def of_operation(self, equation: Any, given: list[Fact]) -> Fact:
        """What holds of all the results of a single operation."""
        raise NotImplementedError

    def either(self, *facts: Fact) -> Fact:
        """What holds of a value that may be any of several."""
        raise NotImplementedError

    def under(self, condition: Fact, fact: Fact) -> Fact:
        """What holds of a value that a condition decides on."""
        return self.either(condition, fact)

    def call(self, function: Any, given: Sequence[Fact]) -> list[Fact]:
        """The facts of a trace's results, from those of its inputs."""
        if (key := (id(function), *given)) not in self._known:
            jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
            values = [*map(self.of_constant, constants), *given]
            facts = dict(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))

            def read(names: Any) -> list[Fact]:
                return [self.of_constant(v.val) if isinstance(v, core.Literal) else facts[v] for v in names]

            for equation in jaxpr.eqns:
                found = self.results(equation, read(equation.invars))
                facts.update(zip(equation.outvars, found, strict=True))
            self._known[key] = read(jaxpr.outvars)
        return self._known[key]

    def results(self, equation: Any, given: list[Fact]) -> list[Fact]:
        """The facts of an equation's results."""
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            return self.call(body, given)
        if name == "cond":
            each = [self.call(branch, given[1:]) for branch in params["branches"]]
            return [self.under(given[0], fact) for fact in map(self.either, *each)]
        if name == "while":
            first, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            last = self._settled(params["body_jaxpr"], given[first:start], given[start:], [])
            (condition,) = self.call(params["cond_jaxpr"], given[:first] + last)
            return [self.under(condition, fact) for fact in last]
        if name == "scan" and (counts := scan_counts(equation)):
            start, end = counts[0], sum(counts)
            return self._settled(params["jaxpr"], given[:start], given[start:end], given[end:])
        return [self.of_operation(equation, given)] * len(equation.outvars)

    def _settled(self, body: Any, before: list[Fact], carried: list[Fact], after: list[Fact]) -> list[Fact]:
        """The facts of a loop's results, for any number of turns."""
        while True:
            results = self.call(body, before + carried + after)
            if (renewed := list(map(self.either, carried, results))) == carried:
                return carried + results[len(carried) :]
            carried = renewed


class Origin(NamedTuple):
    """The inputs that a value depends on, by number, and the operations that kept it from being affine."""

    inputs: frozenset[int] = frozenset()
    nonlinear: frozenset[str] = frozenset()


def origins(traced: core.ClosedJaxpr, moving: frozenset[int] = frozenset()) -> list[Origin]:
    """For each result of a trace, where it is to be affine in the `moving` inputs."""
    return _Origins(moving).call(traced, [Origin(frozenset([n])) for n in range(len(traced.in_avals))])


class _Origins(Reader[Origin]):
    def __init__(self, moving: frozenset[int]) -> None:
        super().__init__()
        self._moving = moving

    def of_constant(self, value: Any) -> Origin:
        return Origin()

    def either(self, *facts: Origin) -> Origin:
        return Origin(*(frozenset().union(*sets) for sets in zip(Origin(), *facts, strict=True)))

    def of_operation(self, equation: Any, given: list[Origin]) -> Origin:
        name, whole = equation.primitive.name, self.either(*given)
        moved = {place for place, one in enumerate(given) if one.inputs & self._moving}
        if name in ("mul", "dot_general"):
            is_affine = len(moved) < 2
        elif name == "convert_element_type":
            is_affine = not moved or equation.params["new_dtype"] == jnp.float64
        else:
            is_affine = moved.issubset(range(len(given))[LINEAR_IN.get(name, slice(0))])
        # The first such operation is the one to name.
        return whole if is_affine or whole.nonlinear else whole._replace(nonlinear=frozenset([name]))
