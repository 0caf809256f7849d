"""Which calls count as the same study as a folder's, and what the others are told."""

import json
import shutil

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.paths import stamp_of
from fedjax_sim.storage import checkpoints, comparison
from tests.support.problems import unequal_clients
from tests.support.studies import PLAIN, assert_same_bits, no_plots  # noqa: F401

pytestmark = pytest.mark.unoptimised


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    fs.run(PLAIN, out=folder / "run")
    fs.sweep(PLAIN, {"algorithm.lr": [0.1, 0.2]}, devices=1, out=folder / "sweep")
    return folder


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        (
            {"algorithm.lr": 0.3, "seed": 2},
            r"\(algorithm.lr was 0.1 and is now 0.3; seed was 0 and is now 2\)",
        ),
        (
            {"algorithm": fs.algorithms.FedProx()},
            "algorithm was algorithms.FedAvg and is now algorithms.FedProx",
        ),
        ({"compression": fs.compression.TopK()}, "compression was None and is now compression.TopK"),
        ({"task.seed": 1, "rounds": 99}, r"\(task.seed was 0 and is now 1\)"),
        ({"eval_every": (1, 2)}, "eval_every was 4 and is now a list of 2"),
        ({"metrics": {"size": np.sum}}, "metrics.size was absent and is now numpy:sum"),
        ({"rounds": 11}, "it has done 12 rounds, and rounds is now 11"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(saved, changes, shown):
    with pytest.raises(fs.InputError, match=f"holds another run .*{shown}.*overwrite=True"):
        fs.run(PLAIN.replace(changes), out=saved / "run")


@pytest.mark.parametrize(
    ("grid", "seeds", "shown"),
    [
        ({"algorithm.lr": [0.1, 0.3]}, 1, "algorithm.lr was 0.2 and is now 0.3"),
        (
            {"algorithm.lr": [0.1]},
            1,
            r"2 runs, and this has 1; algorithm.lr was \[0.1, 0.2\] and is now \[0.1\]",
        ),
        ({"algorithm.lr": [0.1, 0.2]}, 2, r"seed was \[0\] and is now \[0, 1\]"),
    ],
)
def test_another_grid_is_refused_with_the_difference(saved, grid, seeds, shown):
    with pytest.raises(fs.InputError, match=shown):
        fs.sweep(PLAIN, grid, seeds=seeds, out=saved / "sweep")


def test_another_kind_or_precision_is_refused(saved, x64):
    with pytest.raises(fs.InputError, match=r"another sweep \(this is a run\)"):
        fs.run(PLAIN, out=saved / "sweep")
    with pytest.raises(fs.InputError, match="it ran in float32, and x64 is now on"):
        fs.run(PLAIN, out=saved / "run")


def test_results_without_checkpoints_are_replaced_only_on_request(saved, tmp_path):
    fs.load(saved / "run").save(tmp_path)
    with pytest.raises(fs.InputError, match="saved without checkpoints"):
        fs.run(PLAIN, out=tmp_path)
    assert fs.run(PLAIN.replace(seed=5), out=tmp_path, overwrite=True).seed == fs.load(tmp_path).seed == 5


@pytest.mark.parametrize("every", [0, -1, 2.5, "10", True, float("nan")])
def test_a_bad_interval_is_refused_and_leaves_no_folder(tmp_path, every):
    with pytest.raises(fs.InputError, match="checkpoint_every cannot be"):
        fs.run(PLAIN, out=tmp_path / "a", checkpoint_every=every)
    with pytest.raises(fs.InputError, match="needs a folder"):
        fs.run(PLAIN, checkpoint_every=1)
    with pytest.raises(fs.InputError, match="cohort"):
        fs.run(PLAIN.replace(participation=fs.participation.Uniform(cohort=99)), out=tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())


def test_an_argument_that_the_saved_version_lacked_counts_as_its_default(saved, tmp_path):
    folder = shutil.copytree(saved / "run", tmp_path / "run")
    (file,) = folder.glob("checkpoints/*.json")
    book = json.loads(file.read_text())
    del book["experiment"]["algorithm"]["lr"], book["experiment"]["fleet"]
    file.write_text(json.dumps(book))
    with pytest.raises(fs.InputError, match="algorithm.lr was 0.1 and is now 0.3"):
        fs.run(PLAIN.replace({"algorithm.lr": 0.3}), out=folder)
    assert_same_bits(fs.run(PLAIN, out=folder), fs.load(saved / "run"))


def test_a_state_of_another_form_is_refused_by_name(saved, tmp_path, monkeypatch):
    by_name = checkpoints.by_name
    monkeypatch.setattr(
        checkpoints, "by_name", lambda carry: by_name(carry) | {"state.new": np.zeros(3, np.int32)}
    )
    with pytest.raises(
        fs.InputError, match=r"has nothing as state.new, where this experiment keeps int32\[3\]"
    ):
        fs.run(PLAIN.replace(rounds=20), out=saved / "run")


class FromFile(fs.data.Data):
    path: str

    def stamp(self):
        return stamp_of(self.path)

    def load(self):
        return fs.data.Arrays(**np.load(self.path)).load()


def test_data_counts_by_its_contents_and_not_by_its_path(tmp_path):
    def run(name, rounds, out=tmp_path / "run"):
        data = FromFile(path=tmp_path / name)
        return fs.run(PLAIN.replace(task=fs.tasks.Classification(data=data), rounds=rounds), out=out)

    x, y, clients = unequal_clients()
    np.savez(tmp_path / "a.npz", x=x, y=y, clients=clients)
    run("a.npz", 5)
    (tmp_path / "a.npz").rename(tmp_path / "moved.npz")
    assert_same_bits(run("moved.npz", 8), run("moved.npz", 8, out=None))
    x[50, 3] += 1e-3
    np.savez(tmp_path / "moved.npz", x=x, y=y, clients=clients)
    with pytest.raises(fs.InputError, match=r"\(the contents of task.data have changed\)"):
        run("moved.npz", 8)


def test_data_that_holds_out_other_validation_rows_is_refused(tmp_path):
    x, y = np.arange(40.0)[:, None], np.arange(40) % 2

    def run(groups):
        data = fs.data.Arrays(x=x, y=y, clients=0 * y, x_test=x, y_test=y, groups=groups)
        task = fs.tasks.Classification(data=data, validation_fraction=0.25)
        return fs.run(PLAIN.replace(task=task, rounds=0), out=tmp_path)

    run(np.arange(40) // 2)
    with pytest.raises(fs.InputError, match="validation rows have changed"):
        run(np.arange(40) % 20)


def test_arrays_that_differ_are_shown_by_fingerprint(tmp_path):
    x, y, clients = unequal_clients()
    tasks = [
        fs.tasks.Classification(data=fs.data.Arrays(x=x, y=y, clients=c)) for c in (clients, clients[::-1])
    ]
    fs.run(PLAIN.replace(task=tasks[0]), out=tmp_path)
    with pytest.raises(fs.InputError, match="task.data.clients was a 119 array with the fingerprint"):
        fs.run(PLAIN.replace(task=tasks[1]), out=tmp_path)


def test_generated_data_counts_by_its_arguments_alone():
    tasks = [fs.tasks.Classification(data=fs.data.Synthetic()), PLAIN.task]
    assert comparison.data_digests([PLAIN.replace(task=task) for task in tasks], {}) == [{}, {}]


def as_in_a_notebook(source):
    namespace = {"__name__": "__main__", "fs": fs}
    exec(compile(source, "<cell>", "exec"), namespace)
    return PLAIN.replace(algorithm=namespace["Mine"]())


OWN = """
decay = 0.5
def pull(params, by=1):
    return by * decay * params
class Mine(fs.algorithms.FedAvg):
    def client_direction(self, params, client, step):
        return step.gradient + pull(params)
"""


def test_edited_code_is_refused_but_a_new_comment_is_not(tmp_path):
    first = fs.run(as_in_a_notebook(OWN), out=tmp_path)
    assert_same_bits(fs.run(as_in_a_notebook(f"# A comment.\n\n{OWN}"), out=tmp_path), first)
    for old, new in ("gradient +", "gradient -"), ("by=1", "by=2"), ("0.5", "0.25"):
        with pytest.raises(fs.InputError, match=r"\(your code, or a value that it reads, has changed\)"):
            fs.run(as_in_a_notebook(OWN.replace(old, new)), out=tmp_path)
