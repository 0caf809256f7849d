"""Writes a table as text, Markdown or LaTeX, in each of which a user's text stays text."""

import itertools
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fedjax_sim.core.errors import SimulationWarning, brief

_WIDTH = 100
# LaTeX that needs no package, under any engine and font encoding.
_COMMANDS = {
    **{"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"},
    **{"<": "textless", ">": "textgreater", "|": "textbar", "–": "textendash", "—": "textemdash"},
    **{"‘": "textquoteleft", "’": "textquoteright", "“": "textquotedblleft", "”": "textquotedblright"},
    **{"…": "ldots", "€": "texteuro"},
    **{"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE"},
    **{"ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "ı": "i"},
}
_MATHS = {
    **{"±": r"\pm", "−": "-", "×": r"\times", "·": r"\cdot", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx"},
    **{"≠": r"\neq", "∞": r"\infty", "∇": r"\nabla", "‖": r"\|", "→": r"\to", "√": r"\surd", "ℓ": r"\ell"},
    # As text, these would come from a font that a small installation has only as Type 3.
    **{"$": r"\$", "`": r"\grave{~}", "£": r"\pounds", "°": r"^\circ", "§": r"\S", "†": r"\dagger"},
    **{"²": "^2", "³": "^3", "µ": r"\mu", "ε": r"\varepsilon", "λ": r"\lambda", "Λ": r"\Lambda"},
    **{sign: "\\" + unicodedata.name(sign).split()[-1].lower() for sign in "αβγδζηθικμνξπρστυφχψω"},
    **{sign: "\\" + unicodedata.name(sign).split()[-1].title() for sign in "ΓΔΘΞΠΣΥΦΨΩ"},
}
_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%#_{}"},
    # After the end of a line, the first two would be taken for its arguments.
    **{"[": "{[}", "*": "{*}", '"': r"\texttt{\char34}", "\N{NO-BREAK SPACE}": "~"},
    **{sign: f"\\{name}{{}}" for sign, name in _COMMANDS.items()},
    **{sign: f"${formula}$" for sign, formula in _MATHS.items()},
}
# The accents of LaTeX's default encoding, by their combining marks.
_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327"
_ACCENTS = dict(zip(_MARKS, "`'^~=u.\"rHvdc", strict=True))


class Field(NamedTuple):
    """The text at one place of a table. Only a number, which is ours, may be typeset as mathematics."""

    text: str = ""
    is_number: bool = False
    is_best: bool = False


class Sheet(NamedTuple):
    """A header and the lines under it, whose first `labels` fields name them."""

    lines: Sequence[Sequence[Field]]
    labels: int
    caption: str


def as_text(sheet: Sheet) -> str:
    """For a terminal. A star marks the best."""
    lines = _aligned(sheet, lambda field: "* " * field.is_best + _on_one_line(field.text))
    lines.insert(1, ["-" * _width(text) for text in lines[0]])
    caption = textwrap.fill(_on_one_line(sheet.caption), _WIDTH, break_on_hyphens=False)
    return "\n".join([*("  ".join(line).rstrip() for line in lines), "", caption])


def as_markdown(sheet: Sheet) -> str:
    """A pipe table, as GitHub reads it."""
    lines = _aligned(sheet, lambda field: _markdown(field.text).join(["**" * field.is_best] * 2))
    rules = ["-" * max(_width(text) - 1, 2) for text in lines[0]]
    lines.insert(1, [f":{rule}" if at < sheet.labels else f"{rule}:" for at, rule in enumerate(rules)])
    # At a paragraph's start, these would begin a list.
    caption = re.sub(r"^(\d*)([-+.)])", r"\1\\\2", _markdown(sheet.caption).strip())
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", caption])


def as_latex(sheet: Sheet) -> str:
    """A `table` that needs no package, and has the rules of booktabs where that is loaded."""

    def typeset(field: Field) -> str:
        text = _formula(field.text) if field.is_number else _latex(field.text)
        return rf"{{\bfseries\boldmath {text}}}" if field.is_best else text

    _warn_of_scripts([sheet.caption, *(field.text for line in sheet.lines for field in line)])
    header, *body = (rf"    {' & '.join(line)} \\" for line in _aligned(sheet, typeset))
    columns = "l" * sheet.labels + "r" * (len(sheet.lines[0]) - sheet.labels)
    lines = [
        r"\begin{table}",
        r"  \centering",
        "  " + "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")),
        rf"  \caption{{{_latex(sheet.caption)}}}",
        r"  \smallskip",
        rf"  \begin{{tabular}}{{{columns}}}",
        *(r"    \toprule", header, r"    \midrule", *body, r"    \bottomrule"),
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _aligned(sheet: Sheet, write: Callable[[Field], str]) -> list[list[str]]:
    """The fields' texts, padded so that labels line up on the left and the rest on the right."""
    columns = []
    for place, fields in enumerate(zip(*sheet.lines, strict=True)):
        texts = list(map(write, fields))
        width = max(map(_width, texts))
        pads = [(text, " " * (width - _width(text))) for text in texts]
        columns.append([text + pad if place < sheet.labels else pad + text for text, pad in pads])
    return [list(line) for line in zip(*columns, strict=True)]


def _width(text: str) -> int:
    signs = [sign for sign in text if not unicodedata.combining(sign)]
    return len(signs) + sum(unicodedata.east_asian_width(sign) in "WF" for sign in signs)


def _on_one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(sign) in ("Cc", "Zl", "Zp") else sign for sign in text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _on_one_line(text))


def _sign(sign: str) -> str | None:
    """A character in LaTeX, or None if pdfLaTeX's default fonts lack it."""
    if sign in _SIGNS or sign.isascii():
        return _SIGNS.get(sign, sign)
    letter, *marks = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return None


def _latex(text: str) -> str:
    """One line of text, as itself. Under pdfLaTeX, a character that its fonts lack shows as its number."""
    pieces, line = [], unicodedata.normalize("NFC", _on_one_line(text))
    for is_lacking, signs in itertools.groupby(line, lambda sign: not _sign(sign)):
        run = "".join(signs)
        if is_lacking:
            numbers = "".join(f"[U+{ord(sign):04X}]" for sign in run)
            pieces.append(rf"{{\ifdefined\Umathchar{{{run}}}\else{{{numbers}}}\fi}}")
        else:
            # Some pairs would be joined into one dash or quotation mark.
            pieces.append(re.sub(r"([-',])(?=\1)", r"\1{}", "".join(_sign(sign) or "" for sign in run)))
    return "".join(pieces)


def _formula(text: str) -> str:
    """Numbers as we write them, such as `(1.23 ± 0.40)e-05`, as a formula."""
    formula = re.sub(r"e([-+]\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", text)
    formula = formula.replace("±", r"\pm").replace(" [", r"\ [")
    return f"${formula}$"


def _warn_of_scripts(texts: Iterable[str]) -> None:
    """Warns if pdfLaTeX could not show a character of these texts."""
    for text in texts:
        if not all(map(_sign, unicodedata.normalize("NFC", text))):
            warnings.warn(
                f"pdfLaTeX's fonts lack a character of {brief(text)}, which will show as its number; compile "
                "the table with XeLaTeX or LuaLaTeX and a font for that script, or change the label.",
                SimulationWarning,
                stacklevel=5,
            )
            return
