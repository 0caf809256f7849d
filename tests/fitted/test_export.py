"""An exported model: the manual's NumPy program, what the file holds, and failed writes."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedjax_sim as fs
from fedjax_sim.core.streams import Stream
from tests.support import ROOT
from tests.support.models import InLinen
from tests.support.problems import unequal_task

pytestmark = [pytest.mark.unoptimised, pytest.mark.filterwarnings("ignore:Training saw no")]

PROGRAM = next(
    block
    for block in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/finished-model.md").read_text(), re.M | re.S
    )
    if "def predict" in block
)
CALLER = """
import csv, sys
from safetensors.numpy import load_file
rows = list(csv.DictReader(open("new.csv")))
for name in sys.argv[1:]:
    file = np.load(name) if name.endswith(".npz") else load_file(name)
    np.savez(name + ".answers", predict(file, rows), predict(file, rows, True))
assert not {"fedjax_sim", "jax", "pandas"} & set(sys.modules)
"""
NEW = """site,age,ward,smokes,stage
a,70.5,heart,true,2.0
b,,lung,FALSE,1
c,-999,NA,?,3
elsewhere,140,unheard of,True,
b,33, general ,false,3.00
"""


def visits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": rng.choice(["a", "b", "c"], 90), "age": rng.normal(60, 12, 90)})
    table["ward"], table["smokes"] = rng.choice(["general", "heart", "lung"], 90), rng.random(90) < 0.4
    table["stage"], table["age"] = rng.integers(1, 4, 90), table.age + 15 * (table.site == "b")
    table["days"] = 100 + table.age + 20 * (table.ward == "heart") + rng.normal(size=90)
    table["stay"] = pd.qcut(table.days, 3, ["short", "usual", "long"]).astype(str)
    table["slow"], table["old"] = (table.days > 170).astype(int), (table.age > 60).astype(int)
    table.loc[::7, "age"], table.loc[3::11, "age"], table.loc[::9, "ward"] = np.nan, -999, None
    return table


def table(label="stay", **more):
    keep = ["age", "ward", "smokes", "stage"]
    given = {"categorical": ["stage"], "missing": [-999], **more}
    return fs.data.Table(path=visits(), label=label, client="site", keep=keep, **given)


def trained(task, algorithm=None, **more):
    algorithm = algorithm or fs.algorithms.FedAvg(lr=0.2)
    return fs.run(fs.Experiment(task=task, algorithm=algorithm, rounds=5, **more), devices=1)


def by_hand(task, **more):
    """A result with random weights, which compiles nothing."""
    problem, rng = task.problem(), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: (problem.init(Stream.of(0)), problem.first_statistics(Stream.of(0))))
    params, statistics = jax.tree.map(lambda one: rng.random(one.shape, np.float32), shapes)
    arrays = {"params": params, "statistics": statistics, "metrics": {"round": [0]}, "state": {"server": {}}}
    facts = {"status": "finished", "rounds_done": 0, "environment": {}, **more}
    return fs.Result(
        experiment=fs.Experiment(task=task), details={"schema": task.schema()._asdict()}, **arrays, **facts
    )


def about(file):
    return json.loads(np.load(file)["about"].tobytes())


@pytest.fixture(scope="module")
def result():
    return trained(fs.tasks.Classification(data=table(scale="client")))


def test_the_manuals_program_gives_the_predictions_with_numpy_alone(result, tmp_path):
    pytest.importorskip("safetensors")
    network = fs.tasks.Classification(data=table(scale={"age": (0, 100)}), model=fs.models.MLP(hidden=4))
    personal = trained(network, fs.algorithms.FedPer(lr=0.2))
    models = {
        "all.npz": result.model(),
        "one.safetensors": result.model("b"),
        "loaded.safetensors": fs.load(result.save(tmp_path / "run")).model(),
        "days.npz": by_hand(fs.tasks.Regression(data=table("days"), scale_labels=True)).model(),
        "labels.npz": by_hand(fs.tasks.MultiLabel(data=table(["slow", "old"]))).model(),
        "own.npz": personal.model("c"),
    }
    (new := tmp_path / "new.csv").write_text(NEW)
    for name, model in models.items():
        assert model.export(tmp_path / name) == tmp_path / name
    subprocess.run([sys.executable, "-c", PROGRAM + CALLER, *models], cwd=tmp_path, check=True)
    for name, model in models.items():
        answers, chances = np.load(tmp_path / f"{name}.answers.npz").values()
        if name == "days.npz":
            assert_allclose(answers, model.predict(new), rtol=1e-6)
        else:
            assert_array_equal(answers, model.predict(new))
            assert_allclose(chances, model.predict(new, probabilities=True), atol=1e-6)
    assert about(tmp_path / "own.npz")["model"] == "MLP(hidden=4)"


def test_one_clients_file_has_no_others_scaling(result, tmp_path):
    everyone, one = (result.model(client).export(tmp_path / f"{client}.npz") for client in (None, "b"))
    assert (about(everyone)["clients"], about(one)["clients"], about(one)["client"]) == ([*"abc"], [], "b")
    assert_array_equal(np.load(one)["features/center"], np.load(everyone)["features/center"][[1]])
    with pytest.warns(fs.SimulationWarning, match="pooled one; did you mean 'b'"):
        result.model("B").export(tmp_path / "typo.npz")
    assert_array_equal(
        np.load(tmp_path / "typo.npz")["features/center"], np.load(everyone)["features/center"][[3]]
    )


def test_a_task_can_start_from_the_file_and_export_what_it_froze(result, tmp_path):
    pytest.importorskip("safetensors")
    first = result.model().export(tmp_path / "first.safetensors")
    tuned = by_hand(result.experiment.task.replace(init=first, trainable="output/bias"))
    file = np.load(tuned.model().export(tmp_path / "second.npz"))
    assert_array_equal(file["params/output/kernel"], result.params["output"]["kernel"])
    assert_array_equal(file["params/output/bias"], tuned.params["output"]["bias"])


def test_the_file_has_batch_norms_statistics(tmp_path):
    model = by_hand(unequal_task(model=InLinen())).model()
    file, x = np.load(model.export(tmp_path / "model.npz")), np.random.default_rng(0).normal(size=(4, 6))
    mean, variance = (file[f"statistics/batch_stats/norm/{name}"] for name in ("mean", "var"))
    h = (x - mean) / np.sqrt(variance + 1e-5) * file["params/norm/scale"] + file["params/norm/bias"]
    h = np.tanh(h @ file["params/hidden/kernel"] + file["params/hidden/bias"])
    h = np.exp(h @ file["params/output/kernel"] + file["params/output/bias"])
    assert_allclose(h / h.sum(1, keepdims=True), model.predict(x, probabilities=True), atol=1e-6)


def test_the_file_has_the_vocabulary(tmp_path):
    data = fs.data.Arrays(x=["naïve cat", "cat sat", "cat", "sat"], y=[0, 1, 0, 1], clients=[0, 0, 1, 1])
    task = fs.tasks.Classification(data=data, model=fs.models.LSTM(embedding=2, hidden=2))
    found = about(by_hand(task).model().export(tmp_path / "model.npz"))
    assert found["vocabulary"][3:] == ["cat", "sat", "naïve"] and found["example_shape"] == [3]


@pytest.mark.filterwarnings("error::fedjax_sim.SimulationWarning")
def test_a_private_runs_file_says_what_epsilon_leaves_out(tmp_path):
    privacy = {"epsilon": 3.0, "delta": 1e-5}
    known = table(
        scale={"age": (0, 100)}, categorical={"stage": [1, 2, 3], "ward": ["general", "heart", "lung"]}
    )
    safe = by_hand(fs.tasks.Classification(data=known), privacy=privacy).model()
    assert about(safe.export(tmp_path / "safe.npz"))["privacy"] == privacy | {"not_covered": []}
    warm = by_hand(fs.tasks.Classification(data=known, init=safe.params), privacy=privacy)
    for number, run in enumerate([warm, fs.load(warm.save(tmp_path / "warm"))]):
        entry = about(run.model().export(tmp_path / f"{number}.npz"))["privacy"]
        assert entry["not_covered"] == ["the first weights, from init"]
    fitted = by_hand(fs.tasks.Classification(data=table()), privacy=privacy)
    with pytest.warns(fs.SimulationWarning, match="does not cover .* scaling"):
        assert len(about(fitted.model().export(tmp_path / "fitted.npz"))["privacy"]["not_covered"]) == 1
    with pytest.warns(fs.SimulationWarning, match="one client's own"):
        fitted.fit_client(visits()[:4], visits().stay[:4], steps=1).export(tmp_path / "own.npz")


def test_bad_names_and_failed_writes_lose_nothing(result, tmp_path, monkeypatch):
    model, file = result.model(), tmp_path / "model.npz"
    file.write_text("earlier")
    for path, words in (
        (file, "overwrite=True"),
        (tmp_path / "model.pkl", "end the name"),
        (3, "end the name"),
    ):
        with pytest.raises(fs.InputError, match=words):
            model.export(path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "safetensors.numpy", None)
        with pytest.raises(fs.InputError, match="extra 'pretrained'"):
            model.export(tmp_path / "model.safetensors")

        def fail(stream):
            raise OSError(28, "No space left on device")

        patch.setattr(os, "fsync", fail)
        with pytest.raises(fs.InputError, match="No space"):
            model.export(file, overwrite=True)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"
    assert about(model.export(file, overwrite=True))["classes"] == ["long", "short", "usual"]

    broken = by_hand(result.experiment.task)
    broken.params["output"]["bias"] = np.full(3, np.nan)
    with pytest.raises(fs.InputError, match="params/output/bias holds NaN"):
        broken.model().export(tmp_path / "broken.npz")
