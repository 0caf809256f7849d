"""The mechanisms in real runs: their arithmetic beside NumPy loops, and their noise as the model shows it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fedjax_sim as fs
from fedjax_sim.core import streams
from fedjax_sim.core.streams import Stream
from fedjax_sim.privacy import CentralDP, ExampleDP, LocalDP
from fedjax_sim.privacy import examples as example_level
from fedjax_sim.privacy.base import clipped
from tests.support.compiles import counted
from tests.support.problems import (
    HESSIANS,
    OPTIMA,
    SIZES,
    THREE,
    as_matrix,
    softmax_loss_and_gradient,
    unequal_clients,
    unequal_task,
)

pytestmark = pytest.mark.unoptimised

DIM = 4000
run = functools.partial(fs.run, devices=1)


def clip(vector, length):
    return vector * min(1, length / max(np.linalg.norm(vector), 1e-300))


def pulled(lengths, privacy, **slots):
    """Client k's update from zero is `lengths[k]` along axis k. Tests of one privacy share a program."""
    optima = np.eye(len(lengths), DIM) * np.array(lengths)[:, None]
    task = fs.tasks.Quadratic(hessians=np.ones(len(lengths)), optima=optima, weights=np.arange(1, 9))
    slots = {"participation": fs.participation.Poisson(rate=1), "rounds": 1, **slots}
    return fs.Experiment(task=task, algorithm=fs.algorithms.FedAvg(lr=1), privacy=privacy, **slots)


def assert_gaussian(values, deviation):
    assert np.std(values) == pytest.approx(deviation, rel=4 / math.sqrt(2 * len(values)))
    assert stats.kstest(values / deviation, "norm").pvalue > 1e-3


def test_clipping_shortens_all_leaves_together_and_leaves_zero_alone():
    tree, within = clipped({"a": jnp.array([3.0]), "b": jnp.array([0.0, 4.0])}, 2.5)
    assert (*tree["a"], *tree["b"], within) == pytest.approx((1.5, 0, 2, False))
    for values, expected in ([0, 0], [0, 0]), ([1, 2], [1, 2]), ([np.nan, 1], [0, 0]), ([np.inf, 1], [0, 0]):
        assert clipped(jnp.array(values, float), 2.5)[0].tolist() == expected


LENGTHS = [0, 0.2, 0.4, 0.6, 1, 3, 10, 1000]


@pytest.mark.parametrize("kind", [CentralDP, LocalDP])
def test_clients_are_clipped_and_count_alike(kind):
    result = run(pulled(LENGTHS, kind(clip_norm=0.5, noise_multiplier=0)))
    assert result.params[:8] == pytest.approx(np.minimum(LENGTHS, 0.5) / 8, abs=1e-7)
    assert not result.params[8:].any()
    assert result.metrics["epsilon"].tolist() == [0, math.inf]


class ByShare(fs.algorithms.FedAvg):
    def steps_in_round(self, client):
        return (36 * client.share + 0.1).astype(int)


@pytest.mark.parametrize(("privacy", "steps"), [(CentralDP(), [4] * 8), (None, [*range(1, 9)])])
def test_no_clients_steps_depend_on_the_others_data(privacy, steps):
    experiment = pulled(LENGTHS, privacy).replace(algorithm=ByShare())
    assert fs.timeline(experiment).sort_values("client")["steps"].tolist() == steps


def test_the_denominator_is_the_mean_cohort_whoever_came():
    experiment = pulled([5] * 8, CentralDP(noise_multiplier=0)).replace({"participation.rate": 0.4})
    results = [run(experiment.replace(seed=seed)) for seed in range(12)]
    came = [result.metrics["gradients"][-1] for result in results]
    assert len(set(came)) > 2
    for result, count in zip(results, came, strict=True):
        assert result.params[result.params != 0] == pytest.approx([1 / 3.2] * count)


@pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")
@pytest.mark.parametrize("kind", [CentralDP, LocalDP])
def test_a_rejected_update_counts_as_zero(kind):
    experiment = pulled([0.1] * 7 + [1e30], kind(noise_multiplier=0))
    task = experiment.task.replace(hessians=[1] * 7 + [1e30], weights=[1] * 7 + [1e-80])
    result = run(experiment.replace(task=task))
    assert result.metrics["rejected"][-1] == 1
    assert result.params[:8] == pytest.approx([0.1 / 8] * 7 + [0])


@pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")
@pytest.mark.parametrize(("rate", "rounds"), [(1, 1), (0.5, 9), (1e-3, 4)])
def test_central_noise_has_the_stated_deviation_also_in_empty_rounds(rate, rounds):
    experiment = pulled([0] * 8, CentralDP(clip_norm=0.5, noise_multiplier=3), rounds=rounds)
    result = run(experiment.replace({"participation.rate": rate, "algorithm.lr": 0}))
    assert (result.metrics["gradients"][-1] == 0) == (rate == 1e-3)
    assert_gaussian(result.params, 3 * 0.5 * math.sqrt(rounds) / (8 * rate))
    assert np.all(np.diff(result.metrics["epsilon"]) > 0)


def test_local_noise_is_each_clients_own():
    experiment = pulled([0] * 8, LocalDP(clip_norm=0.5, noise_multiplier=3), rounds=4)
    assert_gaussian(run(experiment.replace({"algorithm.lr": 0})).params, 3 * 0.5 * math.sqrt(4 / 8))


def test_a_calibrated_run_adds_the_noise_that_it_records(tmp_path):
    result = run(pulled([0] * 8, CentralDP(epsilon=2, delta=1e-6)), out=tmp_path / "run", save_arrays=True)
    assert 1.995 < result.privacy["epsilon"] <= 2
    assert_gaussian(result.params, result.privacy["noise_multiplier"] / 8)
    loaded = fs.load(tmp_path / "run")
    assert (loaded.privacy, loaded.notes) == (result.privacy, result.notes)
    assert loaded.experiment.privacy == CentralDP(epsilon=2, delta=1e-6)


def test_an_infinite_epsilon_survives_saving(tmp_path):
    run(pulled(LENGTHS, CentralDP(noise_multiplier=0)), out=tmp_path / "run")
    loaded = fs.load(tmp_path / "run")
    assert (loaded.privacy["epsilon"], loaded.metrics["epsilon"][-1]) == (None, math.inf)


def test_a_sweep_of_noise_or_epsilon_shares_one_program_and_plots_against_epsilon():
    experiment = pulled(LENGTHS, CentralDP(), rounds=3)
    fs.sweep(experiment, {"privacy.noise_multiplier": [1, 3, 5], "privacy.clip_norm": [2, 4]}, devices=1)
    grids = [{"privacy.noise_multiplier": [2, 4], "privacy.clip_norm": [1, 3]}, {"privacy.epsilon": [1, 8]}]
    with counted() as counts:
        runs = fs.sweep(experiment, grids, devices=1)
    assert (len(runs.results), counts["compiles"]) == (6, 0)
    result = runs.results[-1]
    (line,) = result.plot("gap", x="epsilon").axes[0].lines
    assert line.get_xdata().tolist() == result.metrics["epsilon"].tolist()


def test_scaffolds_update_and_variate_are_clipped_as_one_vector():
    lr, steps, length = 0.05, 5, 0.7
    w, c, own = np.zeros(2), np.zeros(2), np.zeros((3, 2))
    for _ in range(6):
        sent = np.zeros((3, 4))
        for k in range(3):
            local = w
            for _ in range(steps):
                local = local - lr * (HESSIANS[k] @ (local - OPTIMA[k]) - own[k] + c)
            sent[k] = clip(np.concatenate([local - w, (w - local) / (lr * steps) - c]), length)
        w, c, own = w + sent[:, :2].mean(0), c + sent[:, 2:].mean(0), own + sent[:, 2:]
    algorithm = fs.algorithms.Scaffold(lr=lr, local_steps=steps)
    privacy = CentralDP(clip_norm=length, noise_multiplier=0)
    experiment = fs.Experiment(task=THREE, algorithm=algorithm, privacy=privacy, rounds=6)
    result = run(experiment)
    np.testing.assert_allclose(result.params, w, atol=1e-5)
    np.testing.assert_allclose(result.state.server["shared"], c, atol=1e-5)
    np.testing.assert_allclose(result.state.clients, own, atol=1e-5)

    still = experiment.replace({"algorithm.lr": 0, "privacy.noise_multiplier": 2}, rounds=1)
    noisy = [run(still.replace(seed=seed)) for seed in range(60)]
    both = np.array([[*one.params, *one.state.server["shared"]] for one in noisy])
    assert_gaussian(both[:, :2].ravel(), 2 * length / 3)
    assert_gaussian(both[:, 2:].ravel(), 2 * length / 3)
    assert abs(np.corrcoef(both[:, :2].ravel(), both[:, 2:].ravel())[0, 1]) < 0.3


def test_adaptive_clipping_follows_its_rule_to_the_quantile():
    privacy = CentralDP(clip_norm=50, noise_multiplier=0, quantile=0.25, clip_lr=0.5)
    result = run(pulled(LENGTHS, privacy, rounds=60).replace({"algorithm.server_lr": 0}))
    norms = [50]
    for _ in range(60):
        norms.append(norms[-1] * math.exp(-0.5 * (np.mean(np.array(LENGTHS) <= norms[-1]) - 0.25)))
    assert result.metrics["clip_norm"] == pytest.approx(norms, rel=1e-4)
    assert LENGTHS[1] <= norms[-1] < LENGTHS[2]


def test_adaptive_clippings_two_noises_together_make_the_accounted_one():
    privacy = CentralDP(noise_multiplier=2, quantile=0.5, clip_lr=1e-3, clip_budget=0.36)
    experiment = pulled([0] * 8, privacy).replace({"algorithm.lr": 0})
    on_updates, on_votes = 2.5, 2 / 1.2
    assert (1 / on_updates) ** 2 + (0.5 / on_votes) ** 2 == pytest.approx(1 / 2**2)
    assert_gaussian(run(experiment).params, on_updates / 8)
    norms = run(experiment.replace(rounds=500, eval_every=1)).metrics["clip_norm"]
    assert_gaussian(-np.diff(np.log(norms)) / 1e-3 - 0.5, on_votes / 8)


def test_each_examples_gradient_is_clipped_before_the_mean(monkeypatch):
    monkeypatch.setattr(example_level, "_WHOLE_DATA_CHUNK", 16)
    x, y, clients = unequal_clients()
    w = np.zeros((7, 3))
    for _ in range(3):
        ends = []
        for k in range(len(SIZES)):
            local = w
            for _ in range(2):
                rows = np.flatnonzero(clients == k)
                each = [clip(softmax_loss_and_gradient(local, x[[i]], y[[i]])[1], 1.8) for i in rows]
                local = local - 0.3 * np.mean(each, axis=0)
            ends.append(local)
        w = np.average(ends, axis=0, weights=SIZES)
    algorithm = fs.algorithms.FedAvg(lr=0.3, local_steps=2)
    privacy = ExampleDP(clip_norm=1.8, noise_multiplier=0)
    result = run(fs.Experiment(task=unequal_task(), algorithm=algorithm, privacy=privacy, rounds=3))
    np.testing.assert_allclose(as_matrix(result.params), w, atol=1e-5)


BATCH, HELD = 4, np.array([3, 12, 45])
RATES = np.repeat(np.minimum(1, BATCH / HELD), HELD)


def tallying_loss(w, row):
    return -w[0] @ row


def tallying(privacy, local_steps):
    """Example i's gradient is minus the i-th unit vector, so the model counts how often each was drawn."""
    total, clients = HELD.sum(), np.repeat(range(3), HELD)
    task = fs.tasks.Custom(
        loss=tallying_loss, data=np.eye(total), init=np.zeros((20, total)), clients=clients
    )
    algorithm = fs.algorithms.FedAvg(lr=1, server_lr=3, local_steps=local_steps, batch_size=BATCH)
    return fs.Experiment(
        task=task,
        algorithm=algorithm,
        privacy=privacy,
        aggregator=fs.aggregators.Mean(weights="equal"),
        metrics={f"client {k}": part for k, part in enumerate(PARTS)},
        rounds=1,
    )


PARTS = [lambda w: 3 * w[0, :3].sum(), lambda w: BATCH * w[0, 3:15].sum(), lambda w: BATCH * w[0, 15:].sum()]


def test_batches_are_poisson_divided_by_their_expected_size_and_never_cut():
    rounds = 2000
    result = run(tallying(ExampleDP(noise_multiplier=0), 1).replace(rounds=rounds, eval_every=1))
    sizes = [np.diff(result.metrics[f"client {k}"]) for k in range(3)]
    np.testing.assert_allclose(sizes, np.round(sizes), atol=0.02)
    assert (np.round(sizes[0]) == 3).all()
    for drawn, held in zip(np.round(sizes[1:]).astype(int), HELD[1:], strict=True):
        law = stats.binom(held, BATCH / held)
        expected = rounds * np.append(law.pmf(range(8)), law.sf(7))
        assert stats.chisquare(np.bincount(np.minimum(drawn, 8)), expected).pvalue > 1e-3
    chunk = BATCH + 2 * math.sqrt(BATCH)
    assert stats.binomtest(int(np.sum(sizes[2] > chunk + 0.5)), rounds, law.sf(chunk)).pvalue > 1e-3
    assert abs(np.corrcoef(sizes[1], sizes[2])[0, 1]) < 0.08

    counts, rates = BATCH * result.params[0, 3:], RATES[3:]
    assert (
        stats.kstest((counts - rounds * rates) / np.sqrt(rounds * rates * (1 - rates)), "norm").pvalue > 1e-3
    )


def test_example_level_noise_has_the_stated_deviation():
    result = run(tallying(ExampleDP(clip_norm=0.5, noise_multiplier=3), 25).replace(rounds=2))
    per_step = 3 * 0.5 * math.sqrt(np.sum(1 / np.minimum(HELD, BATCH) ** 2))
    assert_gaussian(result.params[1:].ravel(), per_step * math.sqrt(50))


def test_a_batch_holds_distinct_examples_and_pairs_are_independent():
    sizes = np.array([10])
    noise = example_level.PrivateTrainer(1, 1, sizes, streams.binomial_table(sizes, [0.3], 10), 4)
    positions, counts = jax.jit(noise.batches)(None, Stream.of(5), jnp.int32(10), jnp.arange(20_000))
    assert (np.sort(positions, axis=0) == np.arange(10)[:, None]).all()
    taken = np.argsort(positions, axis=0) < np.asarray(counts)
    patterns = np.bincount(2 ** np.arange(5) @ taken[:5], minlength=32)
    ones = np.bitwise_count(np.arange(32))
    assert stats.chisquare(patterns, 20_000 * 0.3**ones * 0.7 ** (5 - ones)).pvalue > 1e-3


@pytest.mark.parametrize("mean", [1e-6, 0.5, 10, 1000, 10**6])
def test_a_count_past_the_table_is_rarer_than_a_draw_can_be(mean):
    assert stats.binom.sf(streams.binomial_limit(mean), 10**9, mean / 10**9) < 2.0**-64


class FirstFails(fs.algorithms.FedAvg):
    def client_direction(self, params, client, step):
        return step.gradient * jnp.where(client.id == 0, jnp.nan, 1)


@pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")
def test_loras_error_leaves_out_a_rejected_client_although_privacy_counts_it():
    plain = fs.Experiment(
        task=unequal_task(model=fs.models.LoRA(fs.models.Linear(), rank=1)),
        algorithm=FirstFails(local_steps=3),
        aggregator=fs.aggregators.Mean(weights="equal"),
        rounds=1,
    )
    wanted, found = (run(plain.replace(privacy=one)).metrics["lora_error"][-1] for one in (None, CentralDP()))
    assert 0 < found == pytest.approx(wanted, rel=1e-4)
