"""Exact means, against listed cohorts, closed forms and many simulated seeds."""

import itertools

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedjax_sim as fs
from fedjax_sim.algorithms import Algorithm, FedAvg, Scaffold, Server
from fedjax_sim.participation import Poisson, Uniform, Weighted
from fedjax_sim.theory import expected, round_maps
from tests.support.problems import HESSIANS, OPTIMA, THREE

pytestmark = pytest.mark.unoptimised

EQUAL = fs.tasks.Quadratic(hessians=HESSIANS, optima=OPTIMA, noise=0.5)
BASE = fs.Experiment(task=EQUAL, algorithm=FedAvg(local_steps=5), rounds=300, eval_every=(1, 3, 10))
ALL = [0.523779306975, 0.180162694779, 0.133142370508, 0.133047097600]
TWO = [1.013475322619, 0.618513560870, 0.542084488310, 0.541922339265]


@pytest.mark.parametrize(
    ("slots", "most", "gaps"),
    [
        ({}, 9, ALL),
        ({"participation": Uniform(cohort=2)}, 9, TWO),
        ({"participation": Uniform(cohort=2)}, 1, TWO),
    ],
    ids=["all", "listed", "by_client"],
)
def test_the_reference_table(slots, most, gaps, monkeypatch):
    monkeypatch.setattr(round_maps, "MAX_COHORTS", most)
    found = expected(BASE.replace(**slots))
    assert_allclose(found.metrics["gap"][1:], gaps, 1e-10)
    assert (found.rate, found.floor) == pytest.approx((0.4192024615, gaps[-1]), rel=1e-9)
    assert not jax.config.jax_enable_x64


def test_the_floor_and_the_largest_step_in_one_dimension():
    # One of two clients steps once: w <- (1 - lr h) w + lr h a + lr noise, with h = 1 or 3.
    h, a, lr = np.array([1.0, 3.0]), np.array([2.0, -1.0]), 0.1
    task = fs.tasks.Quadratic(hessians=h, optima=a, noise=0.5)
    found = expected(fs.Experiment(task=task, participation=Uniform(cohort=1), rounds=1))
    left = 1 - np.mean((1 - lr * h) ** 2)
    terms = {
        "drift": 0,
        "noise": (lr * 0.5) ** 2 / left,
        "sampling": np.mean((lr * h * (a + 0.25)) ** 2) / left,
    }
    assert found.floor_terms == pytest.approx(terms, rel=1e-9)
    assert found.max_lr == pytest.approx(2 * h.mean() / (h**2).mean(), rel=1e-6)


def test_with_no_noise_the_floor_is_the_closed_forms_drift_and_too_long_a_step_has_none():
    experiment = BASE.replace(task=THREE)
    found, limit = expected(experiment), fs.theory.limit(experiment)
    assert_allclose(found.params, (0.650410100753, 0.623928591436), 1e-10)
    assert found.floor_terms == pytest.approx({"drift": limit.gap, "noise": 0, "sampling": 0}, rel=1e-10)
    descent = expected(experiment.replace({"algorithm.lr": 1.0, "algorithm.local_steps": 1}))
    assert descent.floor == np.inf and descent.rate > 1
    longest = 2 / np.linalg.eigvalsh(THREE.problem().hessian)[-1]
    assert descent.max_lr == pytest.approx(longest, rel=1e-8)


@pytest.mark.parametrize("lr", [0.0, 1e-13, 8.0])
def test_the_largest_step_is_found_also_from_one_whose_rate_is_1(lr):
    task = fs.tasks.Quadratic(hessians=[0.125, 0.375], optima=[2.0, -1.0])
    found = expected(fs.Experiment(task=task, algorithm=FedAvg(lr=lr), rounds=1))
    assert found.max_lr == pytest.approx(2 / 0.25, rel=1e-8)


@pytest.mark.parametrize("setting", [False, True])
def test_it_is_in_float64_under_any_setting_and_leaves_that_alone(setting):
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(setting):
        assert_allclose(expected(BASE).metrics["gap"][1:], ALL, 1e-10)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("rule", "most"), [(Weighted(cohort=2), 9), (Weighted(cohort=2), 1), (Poisson(rate=0.3), 9)], ids=str
)
def test_other_cohorts_against_every_path(rule, most, monkeypatch):
    monkeypatch.setattr(round_maps, "MAX_COHORTS", most)
    h, a, p = np.array([1.0, 2, 4]), np.array([1.0, -1, 3]), np.array([0.5, 0.3, 0.2])
    if isinstance(rule, Weighted):
        laws = [
            (p[list(pair)].prod(), np.bincount(pair, minlength=3))
            for pair in itertools.product(range(3), repeat=2)
        ]
    else:
        laws = [(np.where(s, 0.3, 0.7).prod(), p * s) for s in itertools.product((0, 1), repeat=3)]
    gap = 0
    for path in itertools.product(laws, repeat=2):
        w, variance = 0, 0
        for _, weights in path:
            weights = weights / (weights.sum() or 1)
            w, variance = (
                w - 0.1 * weights @ (h * (w - a)),
                (1 - 0.1 * weights @ h) ** 2 * variance + 0.01 * weights @ weights,
            )
        gap += path[0][0] * path[1][0] * (p @ h) / 2 * ((w - p @ (h * a) / (p @ h)) ** 2 + variance)
    task = fs.tasks.Quadratic(hessians=h, optima=a, weights=p, noise=1)
    assert expected(fs.Experiment(task=task, participation=rule, rounds=2)).ys[-1] == pytest.approx(
        gap, rel=1e-10
    )


class Lookahead(Algorithm):
    """A user's own, with two exchanges, a second gradient on the same noise, and a counter."""

    def init_server(self, params):
        return Server(params, private=(params.zeros_like(), 0))

    def server_round(self, server, clients):
        first = clients.train(Server(server.params)).update
        second = clients.train(Server(server.params + first)).update
        velocity, count = server.private[0] / 2 + first + second, server.private[1] + 1
        return Server(server.params + velocity / jnp.sqrt(count), private=(velocity, count))

    def client_direction(self, params, client, step):
        return step.gradient_at(params - step.lr * step.gradient)


@pytest.mark.parametrize(
    "slots",
    [
        {"algorithm": Scaffold(local_steps=3), "participation": Uniform(cohort=2)},
        {
            "task": fs.tasks.RandomQuadratic(num_clients=6, dim=2, noise=1.0),
            "protocol": fs.protocols.Gossip(),
        },
        {"algorithm": Lookahead(local_steps=2)},
    ],
    ids=["scaffold", "gossip", "own"],
)
def test_it_lies_within_the_sampling_error_of_4000_seeds(slots):
    experiment = BASE.replace(rounds=20, **slots)
    gaps = jax.vmap(lambda seed: fs.functional.run(experiment.replace(seed=seed)).metrics["gap"])(
        jnp.arange(4000)
    )
    gaps, found = np.asarray(gaps, float)[:, 1:], expected(experiment)
    errors = gaps.std(0) / np.sqrt(4000)
    assert (abs(gaps.mean(0) - found.ys[1:]) < 3.5 * errors).all() and (errors < 0.05 * found.ys[1:]).all()


@pytest.mark.parametrize(
    "slots",
    [
        {"algorithm": Scaffold(local_steps=3)},
        {"algorithm": fs.algorithms.GradientTracking(), "protocol": fs.protocols.Gossip()},
    ],
    ids=["scaffold", "tracking"],
)
def test_what_a_round_conserves_is_no_part_of_its_rate(slots):
    found = expected(BASE.replace(**slots))
    assert found.floor == pytest.approx(found.ys[-1], rel=1e-9) and found.floor_terms["drift"] < 1e-20
    quiet = expected(BASE.replace({"task.noise": 0.0}, rounds=35, eval_every=(15,), **slots))
    assert (quiet.ys[-1] / quiet.ys[-2]) ** (1 / 40) == pytest.approx(quiet.rate, rel=0.02)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_limit_does_not_depend_on_the_unit_of_the_loss(scale):
    def in_unit(scale):
        task = EQUAL.replace(hessians=scale * EQUAL.hessians, noise=scale * EQUAL.noise)
        algorithm = Scaffold(lr=0.1 / scale, local_steps=3)
        return expected(BASE.replace(task=task, algorithm=algorithm, participation=Uniform(cohort=2)))

    found, plain = in_unit(scale), in_unit(1)
    assert (found.rate, found.floor / scale) == pytest.approx((plain.rate, plain.ys[-1]), rel=1e-9)


def test_a_schedule_has_a_curve_and_no_floor(x64):
    experiment = BASE.replace(
        {"algorithm.lr": fs.schedules.InverseTime(per="step"), "task.noise": 0.0}, rounds=10
    )
    found = expected(experiment)
    assert_allclose(found.ys, fs.run(experiment).metrics["gap"], 1e-10)
    with pytest.raises(fs.InputError, match="no one rate"):
        _ = found.floor


def stepping(direction):
    return {
        "algorithm": type(
            "Own",
            (FedAvg,),
            {"client_direction": lambda self, params, client, step: direction(step.gradient)},
        )()
    }


@pytest.mark.parametrize(
    ("slots", "words"),
    [
        ({"algorithm": fs.algorithms.FedAdam()}, "that of FedAdam is not"),
        ({"compression": fs.compression.TopK()}, "FedAvg with TopK is not"),
        ({"aggregator": fs.aggregators.Median()}, "with Median is not"),
        ({"fleet": fs.fleets.Fleet(dropout=0.1)}, "random numbers"),
        ({"algorithm": fs.algorithms.ProxSkip()}, "ProxSkip is not: it sets its local steps"),
        (stepping(lambda g: g.map(jnp.clip, -1e9, 1e9)), "Own is not: it takes max"),
        (stepping(jax.lax.stop_gradient), "stop_gradient"),
        ({"task": fs.tasks.Nonconvex()}, "quadratic task"),
        ({"task": fs.tasks.RandomQuadratic(dim=50), "algorithm": Scaffold()}, "state of 4,000"),
        (
            {
                "task": fs.tasks.RandomQuadratic(num_clients=20, dim=1),
                "algorithm": Scaffold(),
                "participation": Uniform(),
            },
            "no client state",
        ),
        (
            {"participation": Uniform(cohort=2), "protocol": fs.protocols.Hierarchical()},
            "do not cover Uniform",
        ),
    ],
)
def test_what_is_not_covered_is_refused_by_name(slots, words):
    with pytest.raises(fs.InputError, match=words):
        expected(BASE.replace(**slots))


def test_a_merely_convex_task_with_a_step_over_l(x64):
    task = fs.tasks.Quadratic(hessians=[[2.0, 0], [4, 0]], linear=[[1.0, 1], [-3, -1]])
    experiment = fs.Experiment(task=task, algorithm=FedAvg(lr=fs.schedules.OverL(), local_steps=2), rounds=5)
    found = expected(experiment)
    assert_allclose(found.ys, fs.run(experiment).metrics["gap"], 1e-10)
    assert found.rate == pytest.approx((0.5**2 + 0) / 2)
