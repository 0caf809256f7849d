"""fs.functional: its results beside fs.run's, its derivatives beside finite differences, and its errors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from benchmarks.gradients import gradient_bytes
from fedjax_sim import aggregators, algorithms, functional, protocols
from fedjax_sim.aggregators.base import Stack
from fedjax_sim.core import paths
from fedjax_sim.core.part import builtin_parts, hints
from fedjax_sim.core.streams import Stream
from tests.support.compiles import counted
from tests.support.problems import HESSIANS, OPTIMA, SHARES, THREE, local_descent, unequal_clients
from tests.support.specimens import NEEDED

pytestmark = [
    pytest.mark.unoptimised,
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning"),
]

PLAIN = fs.Experiment(task=THREE, algorithm=algorithms.FedAvg(lr=0.1, local_steps=5), rounds=3)
NOISY = fs.Experiment(
    task=fs.tasks.RandomQuadratic(num_clients=8, dim=3, noise=0.3),
    algorithm=algorithms.Scaffold(local_steps=2),
    participation=fs.participation.Uniform(cohort=3),
    rounds=12,
    eval_every=(1, 2, 7),
)


def last_gap(experiment):
    return functional.run(experiment).metrics["gap"][-1]


def gap_at(lr):
    return last_gap(PLAIN.replace({"algorithm.lr": lr}))


def assert_as_on_the_host(found, result):
    wanted = {name: values for name, values in result.metrics.items() if not name.startswith("bytes")}
    assert found.metrics.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(found.metrics[name], values, 1e-9, 1e-12, err_msg=name)
    np.testing.assert_allclose(found.params, result.params, 1e-9)


def test_the_reference_gradient_in_both_modes_with_no_tracer_kept():
    with jax.checking_leaks():
        gap, slope = jax.value_and_grad(gap_at)(0.1)
    assert (gap, slope) == pytest.approx((0.096211871069, 1.28796074502), rel=1e-10)
    assert jax.jvp(gap_at, (0.1,), (1.0,))[1] == pytest.approx(1.28796074502, rel=1e-10)


def test_a_run_is_that_of_fs_run_also_with_no_rounds_and_when_it_blows_up():
    for changes in (
        {},
        {"rounds": 0},
        {"algorithm.lr": 5.0},
        {"algorithm.lr": 30.0},
        {"algorithm.lr": 1e200},
    ):
        experiment = NOISY.replace(changes)
        result = fs.run(experiment)
        assert result.diverged == ("algorithm.lr" in changes)
        assert_as_on_the_host(functional.run(experiment), result)


def test_steps_in_a_loop_follow_numpy_and_compile_once():
    state = functional.init(PLAIN, params=np.array([1.0, -2.0]))
    w, compiles = np.array([1.0, -2.0]), []
    for lr in (0.1, 0.2, 0.05):
        with counted() as counts:
            state, info = functional.step(PLAIN.replace({"algorithm.lr": lr}), state)
        compiles.append(counts["compiles"])
        state = state._replace(params=state.params + 1)
        w = SHARES @ [local_descent(w, k, [lr] * 5) for k in range(3)] + 1
    assert compiles[0] and not any(compiles[1:])
    np.testing.assert_allclose(state.params, w, 1e-12)
    metrics, errors = functional.evaluate(PLAIN, state), w - OPTIMA
    assert metrics["train_loss"] == pytest.approx(
        np.einsum("k,ki,kij,kj", SHARES, errors, HESSIANS, errors) / 2
    )
    assert (state.round, metrics["round"], info["gradients"], metrics["gradients"]) == (3, 3, 15, 45)
    np.testing.assert_allclose(
        jax.jit(functional.step)(PLAIN, state)[0].params, functional.step(PLAIN, state)[0].params, 1e-12
    )


def test_vmap_over_seeds_and_floats_gives_each_cell_its_own_run():
    def cell(seed, noise):
        return NOISY.replace({"task.noise": noise, "task.condition": 2 + noise}, seed=seed)

    seeds, noises = np.array([4, 2**32 - 1], np.uint32), np.array([0.1, 2.0])
    runs = jax.vmap(lambda *given: functional.run(cell(*given)))(seeds, noises)
    for n in range(2):
        assert_as_on_the_host(
            jax.tree.map(lambda rows, n=n: rows[n], runs), fs.run(cell(seeds[n], noises[n]))
        )


def test_logistic_has_its_validation_metrics():
    data = fs.data.Arrays(x=X, y=Y > 0, clients=CLIENTS)
    task = fs.tasks.Logistic(data=data, l2=0.1, validation_fraction=0.3)
    experiment, held, w = fs.Experiment(task=task), task.dataset(), np.linspace(-1, 1, X.shape[1])
    loss = functional.evaluate(experiment, functional.init(experiment, w))["val_loss"]
    assert loss == pytest.approx(np.logaddexp(0, (1 - 2 * held.y_val) * (held.x_val @ w)).mean())


class Smooth(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, param_dtype=float, name="output")(nn.tanh(nn.Dense(2, param_dtype=float)(x)))


class Normalised(algorithms.Algorithm):
    """Its server divides by 0 in a round that is skipped, and its clients if they have no steps."""

    length: float = 0.3

    def client_finish(self, local, client):
        return algorithms.Report((local.params - client.params) / client.steps)

    def server_step(self, server, inbox):
        return algorithms.Server(server.params + self.length * inbox.update / inbox.update.norm())


X, Y, CLIENTS = unequal_clients()
SMALL = fs.tasks.RandomQuadratic(num_clients=6, dim=2, noise=0.1)
HARD_CASES = {
    "a quadratic's arrays": PLAIN.replace(task=THREE.replace(init=[1, 2])),
    "a flax model on whole unequal clients, with a weight that never moves": fs.Experiment(
        task=fs.tasks.Classification(
            data=fs.data.Arrays(x=X * (np.arange(6) > 0), y=Y, clients=CLIENTS), model=Smooth(), l2=0.0
        ),
        algorithm=algorithms.FedPer(local_steps=2, optimizer=fs.optimizers.Adam(eps=0.01)),
        rounds=2,
    ),
    "empty clients, empty places and skipped rounds": fs.Experiment(
        task=fs.tasks.Custom(
            loss=lambda w, row: jnp.cosh(w["w"] - row).sum(),
            data=X[:5, :2],
            clients=[0, 0, 2, 2, 3],
            init={"w": np.ones(2)},
        ),
        algorithm=Normalised(local_epochs=5, batch_size=1),
        participation=fs.participation.Poisson(rate=0.4),
        fleet=fs.fleets.Fleet(dropout=0.4),
        rounds=8,
    ),
    "asynchronous clients with state": fs.Experiment(
        task=SMALL,
        algorithm=algorithms.Scaffold(local_steps=2),
        fleet=fs.fleets.Fleet(seconds_per_step=fs.fleets.LogNormal()),
        protocol=protocols.Asynchronous(concurrency=3, buffer=4),
        rounds=3,
    ),
    "edges with too few for a robust rule, and colluders": fs.Experiment(
        task=SMALL,
        fleet=fs.fleets.Fleet(dropout=0.6),
        protocol=protocols.Hierarchical(edge_rounds=1),
        attack=fs.attacks.ALIE(),
        aggregator=aggregators.Median(),
        rounds=6,
    ),
}


def assert_right_gradient(function, tree):
    """Each leaf's, along a random direction."""
    compiled, rng = jax.jit(jax.value_and_grad(function)), np.random.default_rng(0)
    tree = jax.tree.map(np.asarray, tree)
    leaves, structure = jax.tree.flatten(tree)
    for n, slopes in enumerate(jax.tree.leaves(compiled(tree)[1])):
        nudge = 1e-6 * rng.normal(size=slopes.shape)
        up, down = (
            compiled(jax.tree.unflatten(structure, [*leaves[:n], leaves[n] + way, *leaves[n + 1 :]]))[0]
            for way in (nudge, -nudge)
        )
        assert 1e6 * np.vdot(slopes, nudge) == pytest.approx(1e6 * float(up - down) / 2, 1e-6, 1e-8), n


@pytest.mark.parametrize("name", HARD_CASES)
def test_the_gradient_by_every_float_of_an_experiment_is_that_of_finite_differences(name):
    assert_right_gradient(lambda e: functional.run(e).metrics["train_loss"].sum(), HARD_CASES[name])


def test_the_case_for_skipped_rounds_has_some():
    metrics = functional.run(HARD_CASES["empty clients, empty places and skipped rounds"]).metrics
    assert 0 < metrics["skipped"][-1] < 8 and metrics["dropped"][-1]


@pytest.mark.parametrize(
    "rule",
    [
        aggregators.TrimmedMean(),
        aggregators.GeometricMedian(),
        aggregators.CenteredClipping(),
        aggregators.MultiKrum(),
    ],
    ids=repr,
)
def test_a_robust_rule_has_its_gradient_beside_absent_and_colluding_clients(rule):
    def result(honest):
        rows, present = jnp.vstack([honest, honest[:1], jnp.zeros(2)]), jnp.arange(7) < 6
        return jnp.sin(rule.reduce(Stack(rows, present, 1.0 * present, jnp.zeros(2), Stream.of(0)))).sum()

    assert_right_gradient(result, X[:5, :2])


def test_the_medians_gradient_goes_to_the_middle_rows():
    rows = np.array([[1.0, 5.0], [2.0, 5.0], [9.0, 5.0], [0.0, 7.0]])
    slopes = jax.grad(lambda rows: aggregators.Median()(rows).sum())(rows)
    np.testing.assert_allclose(slopes, [[1 / 2, 1 / 3], [1 / 2, 1 / 3], [0, 1 / 3], [0, 0]])


def test_an_experiment_that_a_gradient_has_moved_runs_and_is_checked():
    moved = jax.tree.map(lambda value: jnp.asarray(value) / 2, PLAIN)
    assert fs.run(moved).experiment.algorithm == algorithms.FedAvg(lr=0.05, local_steps=5, server_lr=0.5)
    with pytest.raises(fs.InputError, match="FedAvg's lr cannot be"):
        functional.run(PLAIN.replace(algorithm=jax.tree.map(jnp.negative, PLAIN.algorithm)))


def test_what_the_host_works_out_from_a_traced_float_is_what_it_does_from_a_plain_one():
    def plan_at(experiment):
        return functional._prepared(experiment).plan.replace(problem=None)

    fleet = fs.fleets.Fleet(upload=fs.fleets.Between(), dropout=0.1)
    base = fs.Experiment(task=SMALL.replace(dim=90), fleet=fleet, attack=fs.attacks.SignFlip(fraction=0.4))
    for codec in fs.compression.TopK(fraction=0.1), fs.compression.RandomK(), fs.compression.CountSketch():
        experiment = base.replace(compression=codec)
        found, wanted = jax.jit(plan_at)(experiment), plan_at(experiment)
        np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(wanted))


def test_only_the_listed_floats_cannot_be_traced():
    refused = set()
    for cls in builtin_parts():
        if issubclass(cls, fs.data.Data | fs.partitions.Partition):
            continue
        part = cls(**NEEDED.get(cls.__name__, {}))
        for name in (name for name, hint in hints(cls).items() if "float" in str(hint).replace("bfloat", "")):
            value = jnp.ones(2) if name.endswith("weights") and name in part._read_by_host else 0.5
            try:
                jax.make_jaxpr(lambda x, part=part, name=name: (part.replace(**{name: x}), x)[1])(value)
            except fs.InputError as error:
                assert f"{cls.__name__}'s {name} is read on the host" in str(error)
                refused.add(f"{cls.__name__}.{name}" if name in ("rate", "fraction") else name)
    hidden_sums, privacy, trace = {"bound", "threshold"}, {"epsilon", "delta"}, {"origin", "length"}
    assert refused == {
        "Poisson.rate",
        "CountSketch.fraction",
        "over_selection",
        "test_fraction",
    } | hidden_sums | privacy | trace | {"validation_fraction", "weights", "class_weights", "alpha"}


def test_a_float_in_a_dict_may_be_traced():
    def first_step(momentum):
        optimizer = fs.optimizers.Optax(name="sgd", options={"momentum": momentum, "nesterov": True})
        experiment = PLAIN.replace({"algorithm.optimizer": optimizer, "algorithm.local_steps": 1})
        return functional.step(experiment, functional.init(experiment))[0].params

    # Nesterov's first step is lr (1 + momentum) times the gradient.
    np.testing.assert_allclose(
        jax.jacfwd(first_step)(0.5), 0.1 * np.einsum("k,kij,kj", SHARES, HESSIANS, OPTIMA)
    )


def test_memory_for_a_gradient_hardly_grows_with_the_local_steps():
    task = fs.tasks.RandomQuadratic(dim=1000)
    assert gradient_bytes(task, 10, 500) < 2 * gradient_bytes(task, 10, 5)


@pytest.mark.parametrize(
    "call",
    [fs.run, fs.sweep, fs.timeline, fs.theory.limit, fs.theory.constants, fs.theory.li_schedule, hash],
    ids=lambda call: call.__name__,
)
def test_what_works_on_the_host_names_the_way_out(call):
    with pytest.raises(fs.InputError, match="fs.functional"):
        jax.grad(lambda lr: call(PLAIN.replace({"algorithm.lr": lr})))(0.1)
    if call is not hash:
        with pytest.raises(fs.InputError, match="fs.functional"):
            jax.jit(lambda: call(PLAIN))()


def changed(path, base=PLAIN):
    return lambda x: last_gap(paths.with_paths(base, {path: x}))


DIGITS = fs.Experiment(task=fs.tasks.Classification(partition=fs.partitions.Dirichlet(), l2=0.1, solve=True))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: fs.sweep(PLAIN, {"algorithm.lr": [x]}), "fs.sweep works on the host"),
        (changed("algorithm.local_steps"), "FedAvg's local_steps cannot be .* Only floats can be traced"),
        (changed("rounds"), "Experiment's rounds cannot be"),
        (changed("task.partition.alpha", DIGITS), "Dirichlet's alpha is read on the host.*fs.sweep"),
        (changed("task.data.test_fraction", DIGITS), "Digits's test_fraction is read on the host"),
        (lambda x: fs.data.Arrays(x=x * X, y=Y), "Arrays's x is read on the host"),
        (changed("task.l2", DIGITS), "Classification's l2 is read on the host"),
        (lambda x: gap_at(-x), "FedAvg's lr cannot be .* at least 0"),
        (changed("algorithm.lr", PLAIN.replace(transport=fs.transport.SecureSum())), "SecureSum rounds"),
        (lambda x: last_gap(PLAIN.replace(metrics={"own": lambda w: x * w[0]})), "reads a traced value"),
        (lambda x: functional.run(PLAIN, jnp.full(3, x)), r"params has the shapes .*\(3,\)"),
        (lambda x: functional.step(PLAIN, (functional.init(PLAIN), {})), "the first of the pair"),
        (lambda x: functional.init(THREE), "give it an fs.Experiment"),
    ],
)
def test_what_cannot_be_differentiated_is_named(function, words):
    with pytest.raises(fs.InputError, match=words):
        jax.grad(function)(0.5)


def test_real_cryptography_is_named():
    pytest.importorskip("cryptography")
    with pytest.raises(fs.InputError, match=r"real cryptography.*SecureSum\(messages=False\)"):
        functional.run(PLAIN.replace(transport=fs.transport.SecureSum(messages=True)))
