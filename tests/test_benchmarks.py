"""The benchmarks' contenders and reports, in tiny forms with no peer. No test looks at a time's size."""

import csv
import dataclasses
import json
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from benchmarks import accelerator, agreement, compare, fresh, hand_batched, ours, report
from benchmarks.contenders import fedjax_sim, numpy_loop
from benchmarks.contenders.base import Job
from benchmarks.contest import Outcome, Score
from benchmarks.plain_vmap import PlainVmap
from benchmarks.referee import Referee
from benchmarks.remote import ROOT, ContenderError, Entrant, Remote
from benchmarks.roster import ROSTER, Setup
from benchmarks.workloads import S1, S2, WORKLOADS, Data, TheoryGrid, TuningGrid

SMALL = dataclasses.replace(WORKLOADS["W1"], num_clients=20, cohort=20)


def entrant(name):
    return Entrant(name, ROSTER[name], Setup("plain"), pathlib.Path(sys.executable))


def run_quickly(folder, *flags):
    command = [
        sys.executable,
        "-m",
        "benchmarks.compare",
        "--quick",
        "--out",
        folder,
        "--environments",
        folder,
    ]
    return subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    finished = run_quickly(folder, "--workload=W2", "--workload=W5")
    assert finished.returncode == 0, finished.stderr
    return finished.stdout, json.loads((folder / "compare.json").read_text()), folder


def test_contenders_reach_the_same_loss(quick):
    rows = quick[1]["rows"]
    assert [(row["workload"], row["contender"], row["unit"], row["extrapolated"]) for row in rows] == [
        ("W2", "fedjax_sim", "round", False),
        ("W2", "numpy", "round", False),
        ("W5", "fedjax_sim", "sweep", False),
        ("W5", "numpy", "sweep", True),
    ]
    for own, loop in (rows[:2], rows[2:]):
        assert own["loss"] < 0.95 * own["first_loss"]
        assert loop["loss"] == pytest.approx(own["loss"], rel=0.01)


def test_missing_peers_are_named_and_give_no_ratio(quick):
    table, saved, _ = quick
    assert saved["not_installed"] == ["fedjax_sim-newest", "fedjax", "pfl", "pytorch"]
    assert "pfl: not installed" in table
    assert all(row["ratio"] is None for row in saved["rows"])


def test_the_files_hold_the_table_the_hardware_and_the_versions(quick):
    table, saved, folder = quick
    assert (folder / "compare.md").read_text() == table
    assert table.count("extrapolated") == 1
    assert "jax" in saved["rows"][0]["versions"]
    with (folder / "compare.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [float(line["loss"]) for line in lines] == [row["loss"] for row in saved["rows"]]
    assert all(line["processor"] and float(line["peak_mb"]) > 0 for line in lines)


def test_doing_less_work_is_flagged():
    referee = Referee(SMALL)
    scores = []
    for epochs in (5, 5, 4):
        job = referee.job._replace(workload=dataclasses.replace(SMALL, epochs=epochs), seed=len(scores))
        model = numpy_loop.Contender(job).train(2)
        scores.append(
            Score(entrant("numpy"), [1.0], loss=referee.loss(model), distance=referee.distance(model))
        )
    rows = report.rows_of("W1", compare.CONTESTS["W1"], Outcome(scores, referee.first_loss, 1.0))
    assert [row.agrees for row in rows] == [True, True, False]


@pytest.mark.parametrize("loss, reference", [(2.3, 2.3), (np.nan, 1.0), (1.0, np.nan)])
def test_a_loss_that_stands_still_or_is_not_a_number_never_agrees(loss, reference):
    scores = [Score(entrant("numpy"), loss=value, distance=1.0) for value in (loss, reference)]
    assert not report.agrees(*scores, first_loss=2.3)


def test_on_a_plateau_the_distance_moved_decides():
    reference, near, short = (Score(entrant("numpy"), loss=2.3, distance=d) for d in (1.0, 0.98, 0.8))
    assert report.agrees(near, reference, first_loss=2.5)
    assert not report.agrees(short, reference, first_loss=2.5)


def test_ratios_are_to_the_fastest_rival_which_numpy_is_not():
    samples = {"fedjax_sim": [1, 2, 9], "fedjax": [30, 20, 10], "pfl": [40, 40, 5], "numpy": [4, 4, 4]}
    outcome = Outcome([Score(entrant(name), seconds) for name, seconds in samples.items()], 2.3, 1.0)
    assert [row.ratio for row in report.rows_of("W1", compare.CONTESTS["W1"], outcome)] == [10, 1, 0.5, 5]


def test_the_arithmetic_of_a_round():
    # 20 clients pass 5 times over 50 examples, with two products of 60 x 10 multiplications and additions.
    assert Referee(SMALL).flops_per_round() == 20 * 5 * 50 * 2 * (2 * 60 * 10)


def test_clocked_rounds_train_the_same_model_as_the_numpy_loop():
    referee = Referee(dataclasses.replace(SMALL, batch_size=50))
    clocked = fedjax_sim.Contender(referee.job).time_round(3, extra_rounds=None)
    for own, by_hand in zip(clocked.weights, numpy_loop.Contender(referee.job).train(3), strict=True):
        np.testing.assert_allclose(own, by_hand, atol=1e-6)


def test_a_contender_that_fails_is_named():
    with Remote(entrant("numpy")) as remote, pytest.raises(ContenderError, match="numpy .* stopped in load"):
        remote.call("load", "absent")


# One wide device stands for an accelerator.
layouts = pytest.mark.parametrize("count, wide", [(2, False), (1, True)])


def alike_within_clients(workload, sizes):
    """Each client's examples are copies of one, so that the order of its batches does not matter."""
    data, owners = workload.data(), np.repeat(np.arange(len(sizes)), sizes)
    return Data(data.x[owners], data.y[owners], np.cumsum([0, *sizes]))


def by_numpy(workload, data, rounds):
    return np.vstack(numpy_loop.Contender(Job(workload, data, workload.first_weights(), 0)).train(rounds))


@layouts
def test_the_hand_batched_theory_sweep_has_the_exact_mean_gaps(count, wide):
    sizes = {"eval_every": 2, "num_clients": 4, "dim": 3, "cohort": 2, "noise": 0.7}
    grid = TheoryGrid((0.5, 0.1), (1, 3), (0.0, 1.0, 3.0), seeds=4000, rounds=4, **sizes)
    gaps = hand_batched.theory_sweep(grid, jax.devices("cpu")[:count], wide)()
    curvatures, offsets, best = hand_batched.Quadratics.draw(4, 3)
    np.testing.assert_allclose((curvatures * offsets).sum(0), 0, atol=1e-6)
    pairs = np.array([(a, b) for a in range(4) for b in range(a)])
    for e, lr, h in np.ndindex(2, 2, 3):
        # A round maps the error to scale × error + shift + noise, so its first two moments follow exactly.
        shrink, steps = 1 - grid.lrs[lr] * curvatures, grid.steps[e]
        scale = (shrink**steps)[pairs].mean(1)
        shift = ((1 - shrink**steps) * offsets * grid.heterogeneities[h])[pairs].mean(1)
        noise = sum((0.7 * grid.lrs[lr] * shrink**step) ** 2 for step in range(steps)).mean(0) / 2
        mean, square, exact = -best, best**2, []
        for _ in range(4):
            square = (scale**2 * square + 2 * scale * shift * mean + shift**2).mean(0) + noise
            mean = (scale * mean + shift).mean(0)
            exact.append(curvatures.mean(0) @ square / 2)
        found = gaps[e, :, :, lr, h]
        assert (abs(found.mean(0) - exact[1::2]) < 4 * found.std(0) / grid.seeds**0.5).all()


@layouts
@pytest.mark.parametrize("batch_size", [10, 50])
def test_the_hand_batched_tuning_sweep_matches_the_numpy_loop(count, wide, batch_size):
    base = dataclasses.replace(SMALL, batch_size=batch_size, epochs=2)
    data = base.data() if batch_size == 50 else alike_within_clients(base, [50] * 20)
    grid = TuningGrid(base, (0.001, 0.003, 0.01, 0.03), rounds=3)
    models = hand_batched.tuning_sweep(grid, data, jax.devices("cpu")[:count], wide)()
    for lr, model in zip(grid.lrs, models, strict=True):
        np.testing.assert_allclose(model, by_numpy(dataclasses.replace(base, lr=lr), data, 3), atol=1e-6)


@pytest.mark.parametrize("batch_size", [10, 40])
def test_the_plain_vmap_matches_the_numpy_loop_on_unequal_clients(batch_size):
    workload, sizes = (
        dataclasses.replace(SMALL, num_clients=4, cohort=4, batch_size=batch_size),
        [3, 37, 10, 21],
    )
    data = alike_within_clients(workload, sizes)
    if batch_size >= max(sizes):
        data = Data(workload.data().x[:71], workload.data().y[:71], data.offsets)
    model = np.vstack(PlainVmap(workload, data).train(3))
    np.testing.assert_allclose(model, by_numpy(workload, data, 3), atol=1e-6)


def test_the_plain_vmap_trains_the_mlp_that_fedjax_sim_does():
    workload = dataclasses.replace(SMALL, model="mlp", num_clients=2, cohort=2, batch_size=50)
    experiment = ours.experiment(workload, workload.data(), 2)
    first, last = (fedjax_sim.weights_of(fs.run(experiment.replace(rounds=n)).params) for n in (0, 2))
    plain = PlainVmap(workload, workload.data())
    assert [array.shape for array in plain.start] == [array.shape for array in first]
    plain.start = first
    for found, wanted in zip(plain.train(2), last, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_sweeps_and_the_cnn_have_their_stated_sizes():
    np.testing.assert_allclose(np.log2(S1.lrs), -np.arange(2, 18) / 2)
    np.testing.assert_allclose(np.log2(S2.lrs), -np.arange(4, 36) / 4)
    assert np.prod([len(values) for values in ours.quadratics(S1)[1].values()]) * S1.seeds == 2048
    assert sum(array.size for array in WORKLOADS["W4"].first_weights()) == 1_663_370


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_device_that_disagrees_with_the_cpu_fails_the_check(wrong):
    reference = {"weights": np.array([1.0, -2.0])}
    assert agreement.differences({"weights": np.array([1.0002, -2.0])}, reference) == {
        "weights": pytest.approx(1e-4)
    }
    with pytest.raises(ValueError, match="weights"):
        agreement.differences({"weights": np.array([wrong, -2.0])}, reference)


def test_contenders_past_the_budget_are_ended_or_never_started():
    jobs = list(accelerator.jobs("cpu", with_torch=False, quick=False))
    rows = [
        accelerator.measure(jobs[1], 0.01, 0.01, quick=False),
        *accelerator.measure_all(jobs, 0, quick=False),
    ]
    assert "\n".join(accelerator.table(rows)).count("out of time") == len(jobs) + 1


def test_a_baseline_is_the_package_that_is_timed(tmp_path):
    (tmp_path / "fedjax_sim").mkdir()
    (tmp_path / "fedjax_sim" / "__init__.py").write_text(
        "open(__path__[0] + '/imported', 'w').close(); 1 / 0"
    )
    with pytest.raises(ContenderError):
        fresh.twice(fresh.Entry("trials.theory", (S1,), checkout=tmp_path))
    assert (tmp_path / "fedjax_sim" / "imported").exists()
