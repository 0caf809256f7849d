"""Tables for a paper: their numbers, their axes, and a user's text in each format."""

import csv
import io
import itertools
import shutil
import subprocess
import warnings

import pytest
from markdown_it import MarkdownIt

import fedjax_sim as fs
from fedjax_sim.algorithms import FedAvg, FedProx
from fedjax_sim.results import markup
from tests.support.results_by_hand import NAN, SUPERVISED, methods, scored, step_sizes, sweep

pytestmark = pytest.mark.filterwarnings("error::fedjax_sim.SimulationWarning", "error::RuntimeWarning")

TUNED = ("algorithm.lr", "algorithm.mu")
LABELS = [
    "[first]",
    "*star*",
    "a_b & 5%",
    r"~^\{}#$<>|",
    "=1+1",
    'a--b `c` "d"',
    r"\input{x}",
    "<b>é ñ α ≥</b>",
]


def parsed(markdown):
    """The rows of a table as a Markdown reader sees them, with bold as **, and then its caption."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type in ("tr_open", "paragraph_open"):
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "strong_open", "strong_close"}
            rows[-1].append(
                "".join(c.content if c.type == "text" else c.markup for c in token.children).strip()
            )
    return rows[:-1], rows[-1][0]


def rows_of(runs, *arguments, **options):
    return parsed(runs.table(*arguments, format="markdown", **options))[0]


def named(labels, y="gap"):
    return sweep(["experiment"], [([label], [[9, k + 1], [9, k + 2]]) for k, label in enumerate(labels)], y)


def test_a_tuned_table_has_the_test_scores_of_what_validation_chose():
    rows, caption = parsed(methods().table(best=TUNED, baseline="fedavg", format="markdown"))
    # The differences are 0.020, 0.022 and 0.024, and t is 4.303 with two degrees of freedom.
    assert rows == [
        ["Algorithm", "Test accuracy", "Difference", "η", "μ"],
        ["FedAvg", "0.710 ± 0.010", "–", "2", "–"],
        ["FedProx", "**0.732 ± 0.012**", "+0.022 [+0.017, +0.027]", "2", "2"],
    ]
    assert caption == (
        "Test accuracy after 100 rounds: mean ± sd over 3 seeds. Seeds vary initial weights, sampling and "
        "batches, but not the partition or the split. Best η and μ (FedProx only) in each cell, tuned on "
        "validation data by validation accuracy. "
        "Differences are from FedAvg, paired over 3 seeds, with 95% confidence "
        "intervals. Bold marks the best mean."
    )
    assert "* 0.732 ± 0.012" in methods().table(best=TUNED)
    assert rows_of(methods(), best=TUNED, band="ci", decimals=4)[1][1] == "0.7100 ± 0.0248"


def test_the_cost_to_a_target_is_least_for_the_best():
    # 0.6 / 0.70, 0.6 / 0.71 and 0.6 / 0.72 of the 100 rounds, rounded up; and of 0.72, 0.732 and 0.744.
    rows = rows_of(methods(), best=TUNED, target=0.6)
    assert [row[1] for row in rows] == ["Rounds to test accuracy ≥ 0.6", "85.0 ± 1.0", "**82.3 ± 1.5**"]


def test_a_cell_with_no_number_says_why():
    warnings.filterwarnings("ignore", "gap was evaluated too seldom")
    expected = ["not reached in 1 of 2", "**75.0 ± 35.4**", "diverged in 1 of 2"]
    assert [row[1] for row in rows_of(step_sizes(), target=3, x="steps")[1:]] == expected
    assert rows_of(sweep([], [([], [[1, NAN]])]))[1] == ["diverged"]


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([[0.5, 0.7], [12, 14]], ["**0.60 ± 0.14**", "13.00 ± 1.41"]),
        ([[0.9001, 0.9003], [0.9001, 0.9003]], ["**0.9002 ± 0.0001**"] * 2),
        ([[1e-9, 3e-9], [0.5, 0.5]], ["**(2.00 ± 1.41)e-09**", "(5.00 ± 0.00)e-01"]),
        ([[-3], [120]], ["**-3**", "120"]),
    ],
)
def test_all_numbers_have_the_same_decimals(ends, expected):
    runs = sweep(["algorithm"], [([k], [[9, end] for end in own]) for k, own in enumerate(ends)])
    assert [row[1] for row in rows_of(runs)[1:]] == expected


def test_a_path_that_all_methods_share_makes_columns_with_their_own_best_and_tuned_values():
    ends = {(FedAvg, 0.1): 1, (FedAvg, 9): 4, (FedProx, 0.1): 2, (FedProx, 9): 3}
    cells = [
        ([alpha, kind(), lr], [[9, end + abs(lr - end - 1)]])
        for ((kind, alpha), end), lr in itertools.product(ends.items(), range(1, 7))
    ]
    runs = sweep(["task.partition.alpha", "algorithm", "algorithm.lr"], cells)
    assert rows_of(runs, best="algorithm.lr") == [
        ["Algorithm", "α = 0.1", "α = 9"],
        *(["FedAvg", "**1**", "4"], ["η", "2", "5"]),
        *(["FedProx", "2", "**3**"], ["η", "3", "4"]),
    ]
    assert rows_of(runs, best="algorithm.lr", col="algorithm")[0] == ["Dirichlet α", "FedAvg", "FedProx"]
    with pytest.raises(fs.InputError, match=r"differ in algorithm.lr \(1, 2, .*tune it with best"):
        runs.table(row="algorithm", col="task.partition.alpha")


class Own(FedAvg):
    """A saved run with a user's code is not rebuilt."""


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Saves and joins runs, each given as its changes to one experiment and its accuracy."""
    monkeypatch.setattr("fedjax_sim.storage.records._write_plot", lambda *_: None)

    def joined(**runs):
        base = SUPERVISED.replace(metrics={"own": sum})
        made = {name: (base.replace(changes), end) for name, (changes, end) in runs.items()}
        made = {
            name: scored(e, e.seed, test_accuracy=end, val_accuracy=end) for name, (e, end) in made.items()
        }
        return fs.load([run.save(tmp_path / name, overwrite=True) for name, run in made.items()])

    return joined


@pytest.mark.parametrize(("path", "value"), [("rounds", 7), ("task.partition.alpha", 9.0)])
def test_folders_that_differ_in_more_than_the_method_get_the_cause_and_the_fix(folders, path, value):
    runs = folders(a=({}, 0.5), b=({"algorithm": FedProx(), path: value}, 0.6))
    with pytest.raises(fs.InputError, match=f"differ in {path} .* in a, {value:g} in b.*--col={path}"):
        runs.table()
    assert [row[0] for row in rows_of(runs, col=path)] == ["Algorithm", "FedAvg", "FedProx"]
    assert len(rows_of(runs, row=["experiment", path])[0]) == 3
    alone = folders(a=({}, 0.5), b=({path: value}, 0.6)).table(format="markdown")
    assert f"The experiments differ in {path}." in parsed(alone)[1]


@pytest.mark.parametrize(
    ("redraw", "ending"),
    [
        (["partition"], "batches and the partition, but not the split."),
        (["partition", "split"], "batches, the partition and the split."),
    ],
)
def test_the_caption_says_what_seeds_redrew_and_their_runs_are_alike(folders, redraw, ending):
    changes = {"redraw": redraw, "task.validation_fraction": 0.2}
    runs = folders(a=(changes, 0.5), b=(changes | {"seed": 1}, 0.6))
    with pytest.raises(fs.InputError, match="trust_code"):
        _ = runs.results[0].experiment
    assert parsed(runs.table(row="algorithm", format="markdown"))[1].endswith(ending)


@pytest.mark.parametrize("row", [None, "algorithm"])
def test_the_caption_names_a_difference_in_how_the_numbers_were_measured(row):
    def caption(y, x64=False, **options):
        second = SUPERVISED.replace(algorithm=FedProx(), average="linear", eval_every=5)
        runs = [scored(e, gap=1, avg_gap=1) for e in (SUPERVISED.replace(average="uniform"), second)]
        runs[1].environment["x64"] = x64
        both = fs.Sweep(results=runs, settings=[{"experiment": "a"}, {"experiment": "b"}])
        return parsed(both.table(y, row=row, format="markdown", **options))[1]

    assert not {"average.", "eval_every.", "precision."} & set(caption("gap").split())
    assert "average." in caption("avg_gap") and "precision." in caption("gap", x64=True)
    assert "eval_every." in caption("gap", last=2) and "eval_every." in caption("gap", target=1)


def test_a_folder_that_was_not_tuned_is_not_said_to_be(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjax_sim.storage.records._write_plot", lambda *_: None)
    tuned = methods().select({"algorithm": "FedProx"}).best(TUNED)
    plain = scored(SUPERVISED, test_accuracy=0.5)
    folders = [runs.save(tmp_path / name) for name, runs in {"a": tuned, "b": plain, "c": tuned}.items()]
    assert "Best η (a only) and μ (a only) in" in fs.load(folders[:2]).summary().attrs["caption"]
    assert "Best η and μ in each cell" in fs.load(folders[::2]).summary().attrs["caption"]


def test_seeds_that_redraw_a_part_are_pooled_where_its_class_is_an_axis(folders):
    """Seed 0 alone would choose lr 1, and seed 1 alone lr 3."""
    ends = {1: (0.7, 0.1), 2: (0.5, 0.6), 3: (0.1, 0.7)}
    runs = {
        f"{kind.__name__}{lr}{seed}": (
            {"task.partition": kind(), "redraw": "partition", "algorithm.lr": lr, "seed": seed},
            ends[lr][seed],
        )
        for kind, lr, seed in itertools.product([fs.partitions.IID, fs.partitions.Dirichlet], ends, (0, 1))
    }
    assert rows_of(folders(**runs), best="algorithm.lr")[1:] == [
        [name, "**0.550 ± 0.071**", "2"] for name in ("IID", "Dirichlet")
    ]


def test_single_runs_are_pooled_and_tuned_by_what_they_differ_in(folders):
    runs = {
        f"{kind.__name__}{lr}{seed}": (
            {"algorithm": kind(lr=lr), "seed": seed},
            end - abs(lr - 2) / 9 + seed / 50,
        )
        for (kind, end), lr, seed in itertools.product([(FedAvg, 0.5), (Own, 0.7)], (1, 2, 3), (0, 1))
    }
    assert rows_of(folders(**runs), best="algorithm.lr")[1:] == [
        ["FedAvg", "0.510 ± 0.014", "2"],
        ["Own", "**0.710 ± 0.014**", "2"],
    ]
    twice = rows_of(folders(a=({}, 0.5), b=({}, 0.5)), row="algorithm")
    assert twice[0] == ["Algorithm", "a", "b"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"format": "html"}, "choose from text, markdown, latex, csv"),
        ({"band": "range"}, "'sd' or 'ci'"),
        ({"decimals": -1}, "from 0 to"),
        ({"baseline": "FedAvg", "row": ["algorithm", *TUNED]}, "names several rows"),
        ({"baseline": "Scaffold", "best": TUNED}, "names no row; choose from 'FedAvg', 'FedProx'"),
        ({"row": "algorithm", "col": "algorithm"}, "both row and col"),
        ({"row": "algoritm"}, "did you mean 'algorithm'"),
    ],
)
def test_bad_requests_name_the_fix(options, advice):
    with pytest.raises(fs.InputError, match=advice):
        methods().table(**options)


def test_users_text_stays_text_in_markdown_and_csv():
    runs = named([*LABELS, "two\nlines"], y="1. _loss_")
    rows, caption = parsed(runs.table(format="markdown"))
    assert [row[0] for row in rows[1:]] == [*LABELS, "two lines"] and caption.startswith("1. _loss_ after")
    rows = list(csv.DictReader(io.StringIO(runs.table(format="csv"))))
    assert [row["experiment"] for row in rows] == [label.replace("=", "'=") for label in LABELS] + [
        "two\nlines"
    ]
    assert (rows[0]["1. _loss__mean"], rows[0]["1. _loss__sd"], rows[0]["best"]) == (
        "1.5",
        str(0.5**0.5),
        "True",
    )


def test_users_text_stays_text_in_latex():
    assert [markup._latex(label) for label in LABELS[:3]] == ["{[}first]", "{*}star{*}", r"a\_b \& 5\%"]
    assert markup._latex("é α") == r"\'{e} $\alpha$" and named(LABELS).table(format="latex").isascii()
    assert markup._formula("(1.20 ± 0.40)e-05") == r"$(1.20 \pm 0.40) \times 10^{-5}$"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, as in Debian's texlive-latex-base")
def test_the_latex_compiles(tmp_path):
    signs = "".join([*markup._SIGNS, *(f"e{mark}" for mark in markup._ACCENTS), *map(chr, range(0x180))])
    with pytest.warns(fs.SimulationWarning, match="XeLaTeX") as caught:
        tables = [
            named([*LABELS, "陽性 больной 🙂", signs], y=LABELS[3]).table(
                maximize=True, baseline=signs, format="latex"
            )
        ]
    assert caught[0].filename == __file__
    tables.append(methods().table(best=TUNED, baseline="FedAvg", format="latex"))
    tables.append(
        sweep(["a_b", "c&d"], [([a, b], [[1, 1e-9]]) for a in LABELS for b in LABELS[:2]]).table(
            format="latex"
        )
    )
    body = "\n".join([r"\documentclass{article}\begin{document}\listoftables", *tables, r"\end{document}"])
    (tmp_path / "paper.tex").write_text(body, "utf-8")
    for _ in range(2):  # The second pass reads the captions back.
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stdout.decode(errors="replace")[-2000:]
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()
