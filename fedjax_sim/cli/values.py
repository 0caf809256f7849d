"""Turns a flag's text into a value, guided by the annotation of the argument that it fills.

The text is parsed, within limits on its size, and never evaluated: only parts and Flax modules are called.
Whether a value fits is left to the part that receives it.
"""

import ast
import collections.abc
import dataclasses
import functools
import itertools
import operator
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import flax.linen as nn

from fedjax_sim.cli import slots
from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.core.frames import Frame
from fedjax_sim.core.part import Part, hints
from fedjax_sim.models.nnx import NNX, is_nnx

MAX_LENGTH = 100_000
MAX_DEPTH = 20

_STRING_OR_BARE = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|[^,()\[\]{}=:'"]+""")
_SAVED_NAME = re.compile(r"^([\w.]+):(?=[^\W\d][\w.]*\s*(\(|$))")
_WORDS = {"none": None, "null": None, "true": True, "false": False}

# Gives further arguments for a part that cannot be made from its own text alone.
More = Callable[[type[Part]], Mapping[str, Any]] | None


class Source:
    """A flag's text as a syntax tree. A file's path needs no quotes in it, and commas make a list."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(
                f"The value has {len(text):,} characters, above the limit of {MAX_LENGTH:,}; define it in a "
                "Python file, and name it as my_file.my_value."
            )
        line = _SAVED_NAME.sub(r"\1.", re.sub(r"\\?[\r\n]+", " ", text).strip())
        if not line:
            raise InputError("The value is empty; write one after the =.")
        line = _STRING_OR_BARE.sub(_quoted_if_a_path, line)
        too_deep = f"The value nests deeper than the limit of {MAX_DEPTH} levels; flatten it."
        try:
            self.root = ast.parse(line, mode="eval").body
        except (RecursionError, MemoryError):
            raise InputError(too_deep) from None
        except (SyntaxError, ValueError) as error:
            cause = re.split(r"[.;] | \(", getattr(error, "msg", str(error)))[0]
            if "too many nested" in cause:
                raise InputError(too_deep) from None
            raise InputError(
                f"Cannot read {brief(text)} ({cause}); write it as in Python, with commas between values "
                "and quotes around text that is not one word, such as FedAvg(lr=0.1, batch_size=10)."
            ) from None
        if _is_too_deep(self.root):
            raise InputError(too_deep)
        self._encoded = line.encode()

    def text(self, node: ast.expr) -> str:
        """A node as it was typed."""
        return self._encoded[node.col_offset : node.end_col_offset].decode()

    def items(self) -> list[ast.expr]:
        """What the outermost commas separate. Square brackets may enclose them all."""
        if isinstance(self.root, ast.List):
            return self.root.elts
        if isinstance(self.root, ast.Tuple):
            # `1, 2` and `(1, 2)` parse alike; in brackets, only the second is still one item.
            text = self.text(self.root)
            match ast.parse(f"[{text}]", mode="eval").body:
                case ast.List([_]) if not text.endswith(","):
                    return [self.root]
            return self.root.elts
        return [self.root]


def _dotted_name(node: ast.expr) -> str | None:
    """`a.b.c`, if that is all that the node is."""
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _quoted_if_a_path(match: re.Match[str]) -> str:
    # Python would take what follows a # for a comment, and drop it.
    is_path = not match[1] and any(sign in match[0] for sign in "/~#")
    return repr(match[0].strip()) if is_path else match[0]


def _is_too_deep(root: ast.expr) -> bool:
    level = [root]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in ast.iter_child_nodes(node))
        unwrapped = (child.value if isinstance(child, ast.keyword) else child for child in children)
        level = [node for node in unwrapped if isinstance(node, ast.expr)]
    return bool(level)


def read(text: str, hint: Any, more: More = None) -> Any:
    """The value that `text` describes. `more` is for that value itself, and not for the parts in it."""
    if _is_only_text(hint) and not text.lstrip().startswith(("'", '"')) and text.strip():
        return None if text.strip().lower() == "none" else text.strip()
    source = Source(text)
    return value_of(source.root, hint, source, more)


def union(choices: Iterable[Any]) -> Any:
    """The union of some annotations; `Any` if there are none."""
    listed = list(choices)
    return Any if not listed or Any in listed else functools.reduce(operator.or_, listed)


def entry_hint(hint: Any) -> Any:
    """The annotation of the items of a list, or of the values of a dict, that has this annotation."""
    found = []
    for kind in slots.kinds(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is tuple:
            found.append(arguments[0])
        elif origin is collections.abc.Mapping:
            found.append(arguments[1])
    return union(found or [hint])


def value_of(node: ast.expr, hint: Any, source: Source, more: More = None) -> Any:
    """The value of one node of `source`."""
    match node:
        case ast.Constant(str() | bool() | None as value):
            return _word(value, hint, more) if isinstance(value, str) and _is_only_parts(hint) else value
        case ast.Constant(int() | float() as number) if not _is_only_text(hint):
            return number
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant(int() | float() as number)):
            return -number if isinstance(sign, ast.USub) else number
        case ast.List(items) | ast.Tuple(items):
            entries = [value_of(item, entry_hint(hint), source) for item in items]
            # An unannotated argument, such as a Flax module's, has to be hashable.
            return entries if isinstance(node, ast.List) and hint is not Any else tuple(entries)
        case ast.Dict(keys, items):
            named = [None if key is None else str(value_of(key, str, source)) for key in keys]
            given = _by_name(named, items)
            return {key: value_of(item, entry_hint(hint), source) for key, item in given.items()}
        case ast.Call(function, positional, keywords) if not _is_only_text(hint):
            given = _by_name([keyword.arg for keyword in keywords], [keyword.value for keyword in keywords])
            if _dotted_name(function) == "dict" and not positional:
                return {key: value_of(item, entry_hint(hint), source) for key, item in given.items()}
            return _call(node, given, hint, source, more)
        case ast.Attribute() if (name := _dotted_name(node)) and str not in slots.kinds(hint):
            return _named(name, hint, more)
    return _word(source.text(node), hint, more)


def _is_only_text(hint: Any) -> bool:
    return set(slots.kinds(hint)) - {type(None), Frame, type} == {str}


def _is_only_parts(hint: Any) -> bool:
    return bool(slots.bases(hint)) and not any(
        kind is str or typing.get_origin(kind) is Literal for kind in slots.kinds(hint)
    )


def _word(word: str, hint: Any, more: More) -> Any:
    kinds = slots.kinds(hint)
    choices = [choice for k in kinds if typing.get_origin(k) is Literal for choice in typing.get_args(k)]
    if word.lower() in choices:
        return word
    if word.lower() in _WORDS and not (_is_only_text(hint) and word.lower() != "none"):
        return _WORDS[word.lower()]
    is_part = any(word.lower() == cls.__name__.lower() for cls in slots.fitting(hint))
    if is_part or (_is_only_parts(hint) and word[:1].isalpha()):
        return _named(word, hint, more)
    if any((typing.get_origin(kind) or kind) is collections.abc.Callable for kind in kinds):
        raise InputError(f"{brief(word)} names no function; give its import path, as in my_file.my_function.")
    return word


def _named(name: str, hint: Any, more: More) -> Any:
    """What a name stands for. A part's or a module's name stands for its call with no arguments."""
    found = slots.find(name, hint)
    return _construct(found, [], {}, more) if _may_be_called(found) else found


def _by_name(keys: Sequence[str | None], items: Sequence[ast.expr]) -> dict[str, ast.expr]:
    found: dict[str, ast.expr] = {}
    for key, item in zip(keys, items, strict=True):
        if key is None:
            raise InputError("A flag cannot unpack with **; write each name and value out.")
        if key in found:
            raise InputError(f"{key!r} is given twice; keep one of the two.")
        found[key] = item
    return found


def _may_be_called(found: Any) -> bool:
    return isinstance(found, type) and (issubclass(found, Part | nn.Module) or is_nnx(found))


def _call(call: ast.Call, given: dict[str, ast.expr], hint: Any, source: Source, more: More) -> Any:
    cls: Any = slots.find(path, hint) if (path := _dotted_name(call.func)) else None
    if not _may_be_called(cls):
        raise InputError(
            f"{brief(source.text(call.func))} is not the class of a part or of a Flax module, and a flag "
            "calls nothing else; make the value in a Python file, and name it as my_file.my_value."
        )
    if issubclass(cls, Part):
        known = hints(cls)
    elif is_nnx(cls):
        known = dict.fromkeys(given, Any)
    else:
        known = {field.name: Any for field in dataclasses.fields(cls) if field.name != "parent"}
    for name in given:
        if name not in known:
            raise InputError(f"{cls.__name__} has no argument {name!r}; {suggest(name, known)}")
    arguments = {name: value_of(item, known[name], source) for name, item in given.items()}
    in_order = itertools.chain(known.values(), itertools.repeat(Any))
    positional = [value_of(item, own, source) for item, own in zip(call.args, in_order, strict=False)]
    return _construct(cls, positional, arguments, more)


def _construct(cls: Any, positional: Sequence[Any], arguments: dict[str, Any], more: More) -> Any:
    if issubclass(cls, Part):
        try:
            return cls(*positional, **arguments)
        except InputError:
            if not (more and (further := more(cls))):
                raise
        return cls(*positional, **{**arguments, **further})
    if is_nnx(cls):
        if positional:
            raise InputError(f"A flag gives {cls.__name__} its arguments by name; write name=value for each.")
        return NNX(source=cls, options=arguments)
    try:
        return cls(*positional, **arguments)
    except TypeError as error:
        raise InputError(f"Cannot make {cls.__name__} ({error}); correct its arguments.") from error
