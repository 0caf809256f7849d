"""Closed forms against reference values and against runs, and who reaches w* where FedAvg does not."""

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algorithms import FedAvg, FedDyn, FedProx, Scaffold

pytestmark = [pytest.mark.unoptimised, pytest.mark.usefixtures("x64")]

THREE = fs.Experiment(
    task=fs.tasks.Quadratic(
        hessians=[[[3, 1], [1, 2]], [[1, 0], [0, 4]], [[2, -1], [-1, 1]]],
        optima=[[1, 0], [-1, 2], [0, -3]],
        weights=[0.5, 0.3, 0.2],
    ),
    algorithm=FedAvg(lr=0.1, local_steps=5),
    rounds=400,
)
RANDOM = fs.Experiment(
    task=fs.tasks.RandomQuadratic(num_clients=20, dim=4), algorithm=FedAvg(lr=0.1, local_steps=5), rounds=1500
)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (FedAvg(lr=0.1), (0.699421965318, 0.870905587669)),
        (FedAvg(lr=1e-14, local_steps=5), (0.699421965318, 0.870905587669)),
        (FedAvg(lr=0.1, local_steps=5), (0.650410100753, 0.623928591436)),
        (FedAvg(lr=0.1, local_epochs=20), (0.385770353683, 0.243022599823)),
        (FedProx(lr=0.1, local_steps=5, mu=1), (0.652522540457, 0.635446732690)),
    ],
)
def test_three_quadratics(algorithm, expected):
    assert fs.theory.limit(THREE.replace(algorithm=algorithm)).params == pytest.approx(expected, abs=1e-11)


def assert_predicted(runs):
    for result in runs.results:
        limit = fs.theory.limit(result.experiment)
        np.testing.assert_allclose(result.params, limit.params, rtol=0, atol=1e-9)
        ends = result.metrics["distance"][-1], result.metrics["gap"][-1]
        assert ends == pytest.approx((limit.distance, limit.gap), abs=1e-9)


def test_the_closed_form_predicts_where_generated_quadratics_end():
    grid = {
        "algorithm": [FedAvg(lr=0.1), FedProx(lr=0.1, mu=0.5)],
        "algorithm.local_steps": [2, 10],
        "task.heterogeneity": [0.3, 3.0],
        "task.seed": range(5),
    }
    assert_predicted(fs.sweep(RANDOM, grid))


def test_the_closed_form_predicts_where_dense_quadratics_of_unequal_weight_and_work_end():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(10, 6, 4, 3))  # Each Hessian is singular, and their mean is not.
    tasks = [
        fs.tasks.Quadratic(
            hessians=r @ r.mT / 3, optima=rng.normal(size=(6, 4)), weights=rng.uniform(1, 3, 6)
        )
        for r in roots
    ]
    unequal = RANDOM.replace({"algorithm.local_steps": [1, 2, 3, 5, 8, 13], "algorithm.server_lr": 1.5})
    scaled = fs.theory.with_scheme(unequal, "transformed II", cohort=6)
    assert_predicted(fs.sweep({"plain": unequal, "scaled": scaled}, {"task": tasks}))


def test_fedavg_ends_further_away_with_more_heterogeneity_and_more_local_steps():
    grid = {
        "task.heterogeneity": [0.1, 1.0, 10.0],
        "algorithm.local_steps": [2, 5, 20],
        "task.seed": range(8),
    }
    ends = [result.metrics["distance"][-1] for result in fs.sweep(RANDOM, grid).results]
    means = np.reshape(ends, (3, 3, 8)).mean(axis=2)
    assert (np.diff(means, axis=0) > 0).all()
    assert (np.diff(means, axis=1) > 0).all()


@pytest.mark.parametrize("algorithm", [Scaffold(lr=0.05, local_steps=5), FedDyn(lr=0.1, local_steps=10)])
def test_drift_remedies_reach_the_optimum_with_a_fifth_of_the_clients(algorithm):
    experiment = RANDOM.replace(
        algorithm=algorithm, participation=fs.participation.Uniform(cohort=4), rounds=3000
    )
    for result in fs.sweep(experiment, {"task.seed": range(8)}).results:
        assert result.metrics["distance"][-1] < 1e-9
        assert fs.theory.limit(RANDOM.replace(task=result.experiment.task)).distance > 0.01


def test_the_contraction_is_the_rate_of_approach():
    experiment = RANDOM.replace({"algorithm.local_steps": 1, "algorithm.lr": 0.5})
    assert fs.theory.limit(experiment).contraction == pytest.approx(1 - 0.5 / 10)


def test_stability_is_that_of_a_whole_round():
    task = fs.tasks.Quadratic(hessians=[1, 21], optima=[0, 1])
    overshooting = THREE.replace({"algorithm.local_steps": 3}, task=task)
    moves = 1 - np.array([0.9, -1.1]) ** 3
    assert fs.theory.limit(overshooting).params == pytest.approx([moves[1] / moves.sum()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.lr": 0.7}, "no limit"),
        ({"algorithm.lr": 5, "algorithm.local_steps": 10_000}, "no limit"),
        ({"algorithm.server_lr": 4}, "no limit"),
        ({"algorithm.lr": 0}, "above 0"),
        ({"algorithm.lr": fs.schedules.InverseTime()}, "schedule"),
        ({"algorithm": Scaffold()}, "Scaffold"),
        ({"algorithm.optimizer": fs.optimizers.Adam()}, "use SGD"),
        ({"algorithm.local_steps": [1, 2]}, "lists 2 clients"),
        ({"participation": fs.participation.Uniform(cohort=2)}, "use Full"),
        ({"participation": fs.participation.Weighted(cohort=3)}, "use Full"),
        ({"task.noise": 0.1}, "task.noise"),
        ({"task": fs.tasks.Nonconvex()}, "Nonconvex"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(fs.InputError, match=message):
        fs.theory.limit(THREE.replace(changes))
