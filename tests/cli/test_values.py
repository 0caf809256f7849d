"""A flag's text becomes the value that was meant, or one sentence on what is wrong."""

import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.cli import building, flags, slots, values
from fedjax_sim.core.part import builtin_parts, hints
from fedjax_sim.core.paths import all_paths
from fedjax_sim.runner.cells import expand

FedAvg, FedProx = fs.algorithms.FedAvg, fs.algorithms.FedProx
REQUIRED = {
    "Graph": "adjacency=[[0, 1], [1, 0]]",
    "Arrays": "x=[[0.5], [1.5]], y=[cat, dog]",
    "Custom": "loss=jax.numpy.vdot, data=[[1.0], [2.0]], init=[0.0]",
    "Functions": "init=jax.numpy.ones, apply=jax.numpy.vdot",
    "Logistic": "data=LibSVM(path=a9a), l2=0.01",
    "NNX": "source=jax.numpy.ones, options={width: 2}",
    "NextWord": "data=Play(path=hamlet.txt)",
    "LoRA": "model=MLP, targets=output",
    "MultiLabel": "data=Digits",
    "Regression": "data=Digits",
    "Segmentation": "data=Npz(path=scans.npz)",
    **dict.fromkeys(["FedJAX", "HuggingFace", "Leaf", "LibSVM", "Npz", "Play", "TFF"], "path=data/train"),
    "Optax": "name=rmsprop, options={decay: 0.5}",
    "Piecewise": "values=[0.1, 0.01], boundaries=[10]",
    "Pretrained": "name=distilbert/distilgpt2",
    "Quadratic": "hessians=[[[1.0]], [[2.0]]], optima=[[-1.0], [1.0]]",
    "Table": "path=rows.csv, label=y",
    "Trace": "path=logs/trace.csv, date_order=DMY, origin='01/02/2024 08:00'",
    "Vertical": "parties=[a.csv, b.csv], label=y",
}
PARTS = [cls for cls in builtin_parts() if cls is not fs.Experiment]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def experiment(*argv):
    return building.experiment(flags.parse(["run", *argv]).flags)


def cells(*argv):
    given = flags.parse(["sweep", *argv]).flags
    base = building.experiment(given)
    return [cell.settings for cell in expand(base, building.grids(given, base), 1)]


@pytest.mark.parametrize("cls", PARTS, ids=lambda cls: cls.saved_name())
def test_every_part_can_be_named_and_its_repr_reads_back(cls):
    path = slots.paths_for(cls)[0]
    hint = next(
        hint for found, hint in slots.possible_paths() if found == path and cls in slots.fitting(hint)
    )
    call = f"({REQUIRED[cls.__name__]})" if cls.__name__ in REQUIRED else ""
    part = values.read(cls.__name__.upper() + call, hint)
    assert type(part) is cls
    # Neither a user's arrays nor a function is written out in full.
    if cls.__name__ not in ("Arrays", "Custom", "Functions", "NNX"):
        assert values.read(repr(part), hint) == part
    if path in all_paths(experiment()):
        assert all_paths(experiment(slots.spelling(path) + cls.__name__ + call))[path] == part


def test_a_positional_argument_is_read_as_the_one_it_stands_for():
    assert experiment("--model=LoRA(mlp, 2, output)").task.model == fs.models.LoRA(
        fs.models.MLP(), 2, "output"
    )
    assert experiment("--model=Pretrained(2024)").task.model.name == "2024"


def test_the_repr_of_a_whole_experiment_reads_back():
    whole = fs.Experiment(
        task=fs.tasks.Classification(
            data=fs.data.MNIST(path="it's (here), #1"), model=fs.models.CNN(channels=(8,)), l2=1e-5
        ),
        algorithm=FedProx(
            lr=fs.schedules.Cosine(per="step"),
            local_steps=[1, 2],
            server_optimizer=fs.optimizers.SGD(momentum=0.9, nesterov=True),
        ),
        eval_every=(1, 10),
        average="uniform",
    )
    assert values.read(repr(whole), fs.Experiment) == whole


def test_every_argument_of_experiment_is_a_flag():
    given = flags.parse(["run", *(f"--{name}=1" for name in hints(fs.Experiment))]).flags
    assert given == dict.fromkeys(hints(fs.Experiment), "1")


@pytest.mark.parametrize(
    ("flag", "path", "expected"),
    [
        ("--algorithm= fedprox ( lr = .5 ,\n mu=1, ) ", "algorithm", FedProx(lr=0.5, mu=1)),
        ("--algorithm=fs.algorithms.FedAvg(lr=1)", "algorithm", FedAvg(lr=1)),
        ("--algorithm=algorithms.FedProx", "algorithm", FedProx()),
        ("--algorithm='FedProx'", "algorithm", FedProx()),
        ("--algorithm=FedAvg(optimizer=adam)", "algorithm.optimizer", fs.optimizers.Adam()),
        ("--algorithm=FedAvg(batch_order=ordered)", "algorithm.batch_order", "ordered"),
        ("--algorithm=FedAvg(batch_size=none, scale_losses=TRUE)", "algorithm", FedAvg(scale_losses=True)),
        ("--set=algorithm.lr=inversetime(per=round)", "algorithm.lr", fs.schedules.InverseTime()),
        ("--set=algorithm.optimizer=Optax(name=adam)", "algorithm.optimizer.name", "adam"),
        (
            "--set=algorithm.optimizer=Optax(name=sgd, options=dict(nesterov=true))",
            "algorithm.optimizer.options",
            {"nesterov": True},
        ),
        ("--set=aggregator.weights=equal", "aggregator.weights", "equal"),
        ("--set=task.l2 = 1e-3", "task.l2", 0.001),
        ("--task=RandomQuadratic(init=-2)", "task.init", -2.0),
        ("--rounds=1e3", "rounds", 1000),
        ("--eval_every=1,10", "eval_every", (1, 10)),
        ("--model=mlp(hidden=[8, 4])", "task.model.hidden", (8, 4)),
        ("--partition=None", "task.partition", None),
        ("--average=uniform", "average", "uniform"),
        ("--participation=uniform", "participation", fs.participation.Uniform()),
        ("--data=MNIST(path=/some dir/a-b#1)", "task.data.path", "/some dir/a-b#1"),
        ("--data=MNIST(path=idx.files)", "task.data.path", "idx.files"),
        ("--data=MNIST(path=2024)", "task.data.path", "2024"),
    ],
)
def test_what_people_type(flag, path, expected):
    assert all_paths(experiment(flag))[path] == expected


@pytest.mark.parametrize("text", ["/some/dir", "~/a, b (2)", "C:\\data", "007", "true", "données"])
def test_text_needs_no_quotes(text):
    assert experiment("--data=MNIST", f"--set=task.data.path={text}").task.data.path == text


def test_changes_are_made_together_whatever_their_order():
    built = experiment(
        "--set=algorithm.optimizer.nesterov=true",
        "--set=algorithm.optimizer.momentum=0.5",
        "--set=algorithm.mu=1",
        "--algorithm=FedProx",
        "--model=MLP",
        "--task=Classification(l2=0.01)",
    )
    assert built == fs.Experiment(
        task=fs.tasks.Classification(model=fs.models.MLP(), l2=0.01),
        algorithm=FedProx(mu=1, optimizer=fs.optimizers.SGD(momentum=0.5, nesterov=True)),
    )


@pytest.mark.parametrize("task", ["NextWord", "Regression", "Segmentation", "MultiLabel", "Logistic(l2=0.1)"])
def test_a_task_that_needs_data_takes_it_from_the_flag(task):
    name, _, own = task.removesuffix(")").partition("(")
    whole = experiment(f"--task={name}(data=Npz(path=a), partition=IID, {own})")
    assert experiment(f"--task={task}", "--data=Npz(path=a)", "--partition=IID") == whole
    assert experiment("--set=task.data.path=a", "--partition=IID", "--data=npz", f"--task={task}") == whole


def test_an_axis_may_give_an_argument_that_a_part_needs():
    logistic = "--task=Logistic", "--data=Digits", "--sweep=task.l2=1,2"
    assert cells(*logistic) == [{"task.l2": 1}, {"task.l2": 2}]
    found = cells("--sweep=task.data=Digits,Npz", "--sweep=Npz.path=a,b")
    assert [cell["task.data"] for cell in found] == [fs.data.Digits(), *(fs.data.Npz(path=p) for p in "ab")]
    # The second grid's cells would have an l2 that nobody gave them.
    with pytest.raises(fs.InputError, match="^--task: Logistic needs the argument l2"):
        cells(*logistic, "--sweep=or", "--sweep=rounds=1")


def test_an_axis_for_one_part_is_refused_where_two_axes_have_that_part():
    both = [f"--sweep=algorithm.{name}=SGD,Adam" for name in ("optimizer", "server_optimizer")]
    with pytest.raises(fs.InputError, match="on one axis and no other"):
        cells(*both, "--sweep=Adam.b1=0.5,0.9")


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("algorithm.lr=0.1,Cosine(scale=1, length=5)", [0.1, fs.schedules.Cosine(scale=1, length=5)]),
        ("algorithm.local_epochs=[1, 5]", [1, 5]),
        ("algorithm.batch_size=none,10,", [None, 10]),
        ("algorithm.batch_size=10,", [10]),
        ("eval_every=(1,),(1,2)", [(1,), (1, 2)]),
        ("eval_every=(1,2)", [(1, 2)]),
        ("eval_every=(1,)", [(1,)]),
        ("task.data.path=/a/b,c", ["/a/b", "c"]),
    ],
)
def test_a_sweeps_values(axis, expected):
    path = axis.partition("=")[0]
    assert cells("--data=MNIST", f"--sweep={axis}") == [{path: value} for value in expected]


def test_paths_move_together_and_grids_join():
    found = cells(
        "--sweep=rounds, algorithm.lr=(50,0.06),(200,0.03)",
        "--sweep=or",
        "--sweep=algorithm.mu=1,2",
        "--sweep=algorithm=FedProx",
    )
    assert [(cell["rounds"], cell["algorithm.lr"], cell["algorithm.mu"]) for cell in found] == [
        (50, 0.06, None),
        (200, 0.03, None),
        (100, 0.1, 1),
        (100, 0.1, 2),
    ]


def test_a_path_below_a_swept_part_is_read_as_that_parts_argument():
    found = cells("--sweep=task.data.path=1,2", "--sweep=task.data=MNIST")
    assert [cell["task.data.path"] for cell in found] == ["1", "2"]


def test_own_code_comes_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(
        "import flax.linen as nn, fedjax_sim as fs\n"
        "class MLP(nn.Module):\n    widths: tuple\n    activation: object = None\n"
        "class Mine(fs.algorithms.FedAvg):\n    pull: float = 0.0\n"
        "def norm(params): return 0.0\n"
        "work = [1, 2]\n"
    )
    built = experiment(
        "--model=models.MLP(widths=[3, 4], activation=jax.nn.tanh)",
        "--algorithm=models:Mine(pull=2, optimizer=adam, local_steps=models.work)",
        "--set=metrics.norm=models.norm",
    )
    own = sys.modules.pop("models")
    assert isinstance(built.task.model, nn.Module)
    assert (built.task.model.widths, built.task.model.activation) == ((3, 4), jax.nn.tanh)
    assert built.algorithm == own.Mine(pull=2, optimizer=fs.optimizers.Adam(), local_steps=np.array([1, 2]))
    assert built.metrics == {"norm": own.norm}


@pytest.mark.parametrize(
    "text",
    [
        "os.mkdir('made')",
        "FedAvg(lr=os.mkdir(path='made'))",
        "__import__('os').mkdir('made')",
        "open('made', 'w')",
        "FedAvg(lr=[open('made', 'w') for _ in 'a'])",
        "FedAvg(**{'lr': open('made', 'w')})",
        "(lambda: open('made', 'w'))()",
    ],
)
def test_nothing_but_a_part_is_called(text, tmp_path):
    with pytest.raises(fs.InputError):
        experiment(f"--algorithm={text}")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "text",
    [
        "[" * 21 + "]" * 21,
        "[" * 500 + "]" * 500,
        "-" * 50_000 + "1",
        "1+" * 40_000 + "1",
        "a." * 40_000 + "a",
    ],
    ids=len,
)
def test_deep_values_are_refused(text):
    with pytest.raises(fs.InputError, match="limit of 20 levels"):
        values.Source(text)


def test_values_up_to_the_limits_are_read():
    assert np.ndim(values.read("[" * 20 + "]" * 20, np.ndarray)) == 20
    assert values.read("1".ljust(values.MAX_LENGTH), int) == 1
    with pytest.raises(fs.InputError, match="limit of 100,000"):
        values.read("1".ljust(values.MAX_LENGTH + 1), int)
