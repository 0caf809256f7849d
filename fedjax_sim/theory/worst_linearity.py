"""Proves from a trace that its result is a sum of numbers times vectors, or finds what stands in the way.

Each value gets a kind, and an operation that is not known to keep a kind spoils its results. The model's axis
is known by its length, `DIM`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fedjax_sim.core.programs import jaxprs_in
from fedjax_sim.engine.rewriting import equations, scan_counts
from fedjax_sim.theory.linearity import LINEAR_IN, MOVES, Reader

DIM = 509  # A prime, which no reshape can split.

# A number depends on no gradient, and is the same in every coordinate. Any other kind says what went wrong.
ZERO, NUMBER, VECTOR = "zero", "number", "vector"
GRADIENT, RANDOM, LOSS, EXAMPLES = "gradient", "reads a random key", "reads a loss", "reads examples"
_SOUND = {ZERO, NUMBER, VECTOR}
_MARK = "worst_case "

_ELEMENTWISE = {"mul", "pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "log", "abs", "sign", "max"}
_ELEMENTWISE |= {"min", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"}


def marked(kind: str, function: Callable[..., Any] = lambda value: value + 0) -> Callable[..., Any]:
    """The function, under a name from which `flaw` reads its result's kind."""

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = _MARK + kind
    return jax.jit(named)


def flaw(traced: core.ClosedJaxpr, arguments: Sequence[Any]) -> str | None:
    """What keeps the first result from being linear, as words that follow "it"; or None."""
    reader = _Kinds()
    kind = reader.call(traced, list(map(reader.of_constant, arguments)))[0]
    return None if kind in _SOUND else kind


def _as_array(value: Any) -> np.ndarray:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _joined(*kinds: str) -> str:
    """The kind of a sum of these, or of a choice among them."""
    if spoilt := [kind for kind in kinds if kind not in _SOUND]:
        return next((kind for kind in (LOSS, RANDOM) if kind in spoilt), spoilt[0])
    if VECTOR in kinds:
        return "adds a number to a vector's coordinates" if NUMBER in kinds else VECTOR
    return NUMBER if NUMBER in kinds else ZERO


class _Kinds(Reader[str]):
    def of_constant(self, value: Any) -> str:
        array = _as_array(value)
        if DIM in array.shape and (array != array.flat[0]).any():
            return "treats coordinates differently"
        return NUMBER if array.any() else ZERO

    def either(self, *facts: str) -> str:
        return _joined(*facts)

    def under(self, condition: str, fact: str) -> str:
        return fact if condition in _SOUND else condition

    def results(self, equation: Any, given: list[str]) -> list[str]:
        if mark := _mark_of(equation):
            return [_of_mark(mark, given)] * len(equation.outvars)
        if equation.primitive.name == "scan" and (counts := scan_counts(equation)):
            rows = [*equation.invars[sum(counts) :], *equation.outvars[counts[1] :]]
            if any(row.aval.shape[0] == DIM for row in rows):
                return ["loops over coordinates"] * len(equation.outvars)
        return super().results(equation, given)

    def of_operation(self, equation: Any, given: list[str]) -> str:
        name = equation.primitive.name
        if not _SOUND.issuperset(given):
            kind = _joined(*given)
            return "changes examples" if kind == EXAMPLES and name not in MOVES else kind
        if name.startswith("random_"):
            return RANDOM
        hides_marks = any(map(_mark_of, equations(tuple(equation.params.values()))))
        if hides_marks or equation.effects or name.endswith("callback"):
            return f"uses {name}, whose result is unknown"
        kind = _if_alike(equation, given)
        if kind in _SOUND and not _treats_coordinates_alike(equation):
            return f"mixes coordinates, or treats them differently ({name})"
        return kind


def _mark_of(equation: Any) -> str:
    return str(equation.params.get("name")).partition(_MARK)[2]


def _of_mark(kind: str, given: list[str]) -> str:
    if kind != GRADIENT:
        return kind
    *client, point = given
    return _joined(VECTOR, point, *(kind for kind in client if kind not in (ZERO, NUMBER, EXAMPLES)))


def _if_alike(equation: Any, given: list[str]) -> str:
    """The kind of an operation's results, if it does the same in every coordinate."""
    name = equation.primitive.name
    if name == "is_finite":  # The library's test of a message. A run in which one fails is refused.
        return NUMBER
    if name in ("mul", "dot_general"):
        if given == [VECTOR, VECTOR]:
            return "multiplies two vectors, as a norm or a square does"
        return next(kind for kind in (ZERO, VECTOR, NUMBER) if kind in given)
    linear = range(len(given))[LINEAR_IN.get(name, slice(0))]
    if any(kind == VECTOR and place not in linear for place, kind in enumerate(given)):
        return f"applies {name} to a vector"
    if name == "convert_element_type" and given == [VECTOR]:
        return VECTOR if equation.params["new_dtype"] in (np.float32, np.float64) else "rounds a vector"
    filled = NUMBER if abs(equation.params.get("fill_value") or 0) > 0 else ZERO  # A NaN is found later.
    return _joined(filled, *(given[place] for place in linear)) if linear else NUMBER


def _treats_coordinates_alike(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
    if not any(DIM in shape for shape in shapes) or name in ("reduce_and", "reduce_or"):
        return True
    if any(shape.count(DIM) != 1 for shape in shapes[len(equation.invars) :]):
        return False
    if name == "broadcast_in_dim" or name in _ELEMENTWISE:
        return True
    if name == "dot_general":
        contracted = zip(shapes, params["dimension_numbers"][0], strict=False)
        return all(shape[axis] != DIM for shape, axes in contracted for axis in axes)
    if name not in LINEAR_IN:
        return False
    # Each operand that is moved holds whole vectors, or is one number for all their coordinates.
    moved = shapes[: len(equation.invars)][LINEAR_IN[name]]
    if name in ("add", "add_any", "sub", "div", "select_n"):
        return True
    if any(DIM not in shape for shape in (moved[:1] if name == "pad" else moved)):
        return False
    axis = moved[0].index(DIM)
    if name == "reshape":
        in_front = [math.prod(shape[: shape.index(DIM)]) for shape in shapes]
        return params["dimensions"] is None and in_front[0] == in_front[-1]
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "gather" or name.startswith("scatter"):
        return DIM not in shapes[1]
    return axis not in {"rev": params.get("dimensions"), "cumsum": [params.get("axis")]}.get(name, ())


def constants(traced: Any) -> list[bytes]:
    """The operations and numbers that are written into a trace, in their order, and not its shapes."""
    found = [np.unique(_as_array(value)).tobytes() for value in getattr(traced, "consts", ())]
    for equation in getattr(traced, "jaxpr", traced).eqns:
        if not _mark_of(equation):
            found.append(equation.primitive.name.encode())
            found += [_as_array(v.val).tobytes() for v in equation.invars if isinstance(v, core.Literal)]
            for inner in jaxprs_in(tuple(equation.params.values())):
                found += constants(inner)
    return found
