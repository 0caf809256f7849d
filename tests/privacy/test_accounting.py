"""The ε that runs report, against dp-accounting called directly, and what cannot be accounted."""

import math
import sys

import dp_accounting as dp
import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import stats

import fedjax_sim as fs
from fedjax_sim.planning import exposure
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.privacy import CentralDP, ExampleDP, LocalDP
from fedjax_sim.privacy.base import Calibration
from fedjax_sim.runner.batching import Planner
from tests.support.problems import SIZES, unequal_task

DELTA = 1e-5
POISSON, UNIFORM = fs.participation.Poisson(rate=0.1), fs.participation.Uniform(cohort=10)
HUNDRED = fs.Experiment(task=fs.tasks.RandomQuadratic(num_clients=100), privacy=CentralDP(), rounds=20)
TABLE = HUNDRED.replace(
    {"task.num_clients": 10_000, "task.dim": 1}, participation=POISSON.replace(rate=0.01), rounds=1000
)
EDGES = fs.protocols.Hierarchical(edge_rounds=3)


class Rigged(fs.participation.Poisson):
    pass


def account(experiment, changes=None, **slots):
    """The books that a run would keep, with nothing compiled."""
    experiment = experiment.replace(changes or {}, **slots)
    return assemble(experiment, experiment.task.problem())[1].account


def spent(books, rounds):
    return books.epsilons(np.array([rounds]))[0]


def quoted(books):
    """The record and the notes of a finished run."""
    epsilon = spent(books, books.rounds)
    return books.record(epsilon, books.rounds), books.notes(epsilon, books.rounds, [])


def direct(noise, count, rate=1.0, accountant=dp.rdp.RdpAccountant, delta=DELTA):
    event = dp.GaussianDpEvent(noise)
    event = event if rate == 1 else dp.PoissonSampledDpEvent(rate, event)
    return accountant().compose(event, count).get_epsilon(delta)


def test_a_run_reports_the_reference_epsilon_for_poisson_sampling():
    runs = fs.sweep(TABLE.replace(eval_every=500), {"privacy.accountant": ["rdp", "pld"]}, devices=1)
    rdp, pld = runs.results
    assert rdp.metrics["epsilon"] == pytest.approx([0, direct(1, 500, 0.01), 2.1014], abs=5e-5)
    assert pld.metrics["epsilon"][-1] == pytest.approx(1.8282, abs=5e-5)
    assert 1 <= pld.metrics["epsilon"][1] / direct(1, 500, 0.01, dp.pld.PLDAccountant) < 1.002
    assert rdp.privacy == {
        "epsilon": rdp.metrics["epsilon"][-1],
        "delta": DELTA,
        "unit": "client",
        "relation": "add or remove",
        "noise_multiplier": 1.0,
        "accountant": "rdp",
        "amplified": True,
    }
    assert any("adding or removing one client" in note and "fitted" not in note for note in rdp.notes)


def test_a_fixed_cohort_is_never_accounted_as_poisson():
    books = account(TABLE, participation=fs.participation.Uniform(cohort=100))
    assert spent(books, 1000) == pytest.approx(20.987, abs=5e-4)
    record, notes = quoted(books)
    assert (record["relation"], record["amplified"], notes[1:]) == ("replace", True, ())


@pytest.mark.parametrize(("cohort", "gains"), [(11, False), (7, False), (1, True)])
def test_a_fixed_cohort_never_costs_more_than_all_clients(cohort, gains):
    twelve = {"task.num_clients": 12, "privacy.noise_multiplier": 16}
    books = account(HUNDRED, twelve, participation=UNIFORM.replace(cohort=cohort), rounds=60)
    sampled = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    sampled.compose(dp.SampledWithoutReplacementDpEvent(12, cohort, dp.GaussianDpEvent(8)), 60)
    least = np.minimum(sampled.rdp, 60 * sampled.orders / (2 * 8**2))
    record, notes = quoted(books)
    assert record["epsilon"] == pytest.approx(dp.rdp.compute_epsilon(sampled.orders, least, DELTA)[0])
    assert (sampled.get_epsilon(DELTA) < direct(8, 60)) == record["amplified"] == gains
    assert record["epsilon"] <= direct(8, 60) * (1 + 1e-12)
    assert any("no gain" in note for note in notes) != gains


def test_a_minimum_of_reports_costs_more_than_skipping_rounds_reveals():
    four = {"task.num_clients": 4, "participation.rate": 0.25, "privacy.noise_multiplier": 2}
    four["privacy.accountant"] = "pld"
    assert 0.83 < spent(account(TABLE, four), 1) <= 0.84
    assert spent(account(TABLE, four, protocol=fs.protocols.Synchronous(min_reports=3)), 1) > 2.55


@pytest.mark.parametrize(
    ("slots", "relation", "noise", "count", "reason"),
    [
        ({"participation": fs.participation.Full()}, "add or remove", 1, 20, None),
        ({"participation": POISSON.replace(rate=1)}, "add or remove", 1, 20, None),
        ({"participation": UNIFORM.replace(cohort=100)}, "replace", 0.5, 20, None),
        ({"algorithm": fs.algorithms.Scaffold()}, "add or remove", 1, 20, "keep state"),
        ({"algorithm": fs.algorithms.FedDyn(), "participation": UNIFORM}, "replace", 0.5, 20, "keep state"),
        ({"compression": fs.compression.TopK(error_feedback=True)}, "add or remove", 1, 20, "keep state"),
        ({"protocol": fs.protocols.Synchronous(min_reports=2)}, "replace", 0.5, 20, "minimum"),
        (
            {"protocol": fs.protocols.Synchronous(over_selection=0.3), "participation": UNIFORM},
            *("replace", 0.5, 20, "over-selection"),
        ),
        ({"transport": fs.transport.SecureSum()}, "replace", 0.5, 20, "abandoned"),
        ({"fleet": fs.fleets.Fleet(availability=fs.fleets.Daily())}, "replace", 0.5, 20, "available"),
        ({"privacy": LocalDP(), "participation": fs.participation.Full()}, "replace", 0.5, 20, None),
        ({"privacy": LocalDP(), "fleet": fs.fleets.CrossDevice()}, "replace", 0.5, 20, "every round"),
        ({"privacy": ExampleDP(), "fleet": fs.fleets.CrossDevice()}, "add or remove", 1, 20, "clock"),
        ({"privacy": LocalDP(), "participation": Rigged()}, "replace", 0.5, 20, "your own code"),
        ({"privacy": LocalDP(), "protocol": fs.protocols.Tiered()}, "replace", 0.5, 20, "every round"),
        (
            {"privacy": LocalDP(), "protocol": EDGES, "fleet": fs.fleets.CrossDevice()},
            *("replace", 0.5, 60, "every round"),
        ),
    ],
)
def test_runs_that_gain_nothing_from_sampling(slots, relation, noise, count, reason):
    books = account(HUNDRED, **{"participation": POISSON, **slots})
    assert spent(books, 20) == pytest.approx(direct(noise, count))
    record, notes = quoted(books)
    assert (record["relation"], record["amplified"]) == (relation, False)
    assert [reason in note for note in notes[1:]] == ([True] if reason else [])


@pytest.mark.parametrize(
    "slots",
    [
        {"fleet": fs.fleets.Fleet(dropout=0.3), "protocol": fs.protocols.Synchronous(deadline=1)},
        {"compression": fs.compression.CountSketch()},
        {"privacy": CentralDP(quantile=0.5)},
    ],
)
def test_what_touches_each_client_alone_keeps_the_gain(slots):
    assert spent(account(HUNDRED, participation=POISSON, **slots), 20) == pytest.approx(direct(1, 20, 0.1))


SECURE = HUNDRED.replace({"task.num_clients": 900}, participation=POISSON, transport=fs.transport.SecureSum())


@pytest.mark.parametrize(
    "slots",
    [
        {},
        {"fleet": fs.fleets.Fleet(dropout=0.05)},
        {"participation": fs.participation.Full()},
        {"participation": UNIFORM},
        {"algorithm": fs.algorithms.Scaffold()},
        {"transport": fs.transport.Plain(), "protocol": fs.protocols.Synchronous(min_reports=20)},
    ],
)
def test_a_sum_that_is_all_but_sure_to_be_used_needs_the_plain_noise(slots):
    experiment = SECURE.replace(privacy=CentralDP(epsilon=2), **slots)
    books = account(experiment)
    plain = account(experiment, transport=fs.transport.Plain(), protocol=fs.protocols.Synchronous())
    assert books.noise_multiplier == pytest.approx(plain.noise_multiplier, rel=1e-3)
    assert all(quoted(books)[0][name] == quoted(plain)[0][name] for name in ("relation", "amplified"))
    assert 1.99 < spent(books, 20) <= 2


def chance_of_too_few(holders, rate, dropout, threshold, least=1):
    """Adds a client at a time to the joint law of those that are called and those that send."""
    law = np.zeros((holders + 1, holders + 1))
    law[0, 0] = 1
    for _ in range(holders):
        called = rate * np.roll(law, 1, 0)
        law = (1 - rate) * law + dropout * called + (1 - dropout) * np.roll(called, 1, 1)
    called, sent = np.indices(law.shape)
    return law[(sent < threshold * called) | (2 * sent <= called) | (sent < max(2, least))].sum()


@pytest.mark.parametrize(
    ("holders", "rate", "dropout", "threshold", "least"),
    [(40, 0.5, 0.06, None, 1), (40, 1, 0.035, 0.75, 1), (40, 0.6, 0.01, None, 10)],
)
def test_delta_pays_for_the_chance_that_a_sum_is_abandoned(holders, rate, dropout, threshold, least):
    experiment = HUNDRED.replace(
        {"task.num_clients": holders},
        participation=POISSON.replace(rate=rate),
        privacy=CentralDP(noise_multiplier=6, delta=1e-3),
        fleet=fs.fleets.Fleet(dropout=np.linspace(0, dropout, holders)),
        protocol=fs.protocols.Synchronous(min_reports=least),
        transport=fs.transport.SecureSum(threshold=threshold),
    )
    chance = max(chance_of_too_few(holders + n, rate, dropout, threshold or 0, least) for n in (-1, 0, 1))
    cost = 20 * chance * (1 + math.exp(direct(6, 20, rate, delta=5e-4)))
    assert 1e-5 < cost < 5e-4
    books = account(experiment)
    assert spent(books, 20) == pytest.approx(direct(6, 20, rate, delta=1e-3 - cost), rel=1e-5)
    # A longer run has more chances, which this δ cannot pay for.
    longer = account(experiment, rounds=400)
    assert longer.epsilons(np.array([20, 400])) == pytest.approx(
        [direct(3, n, delta=1e-3) for n in (20, 400)]
    )
    assert (quoted(books)[0]["relation"], quoted(longer)[0]["relation"]) == ("add or remove", "replace")


@pytest.mark.parametrize(
    "slots",
    [
        {"participation": POISSON.replace(rate=0.01)},
        {"fleet": fs.fleets.Fleet(dropout=0.3)},
        {"fleet": fs.fleets.Fleet(dropout=0.01), "transport": fs.transport.SecureSum(threshold=1)},
        {"fleet": fs.fleets.Fleet(availability=fs.fleets.Daily())},
        {"protocol": fs.protocols.Synchronous(deadline=1)},
        {"protocol": fs.protocols.Synchronous(over_selection=0.3), "participation": UNIFORM},
        {"task": fs.tasks.RandomQuadratic(num_clients=2), "participation": fs.participation.Full()},
        {"privacy": CentralDP(noise_multiplier=0.1)},  # e^ε is then too large.
    ],
)
def test_a_sum_that_may_be_abandoned_earns_nothing(slots):
    books = account(SECURE, **slots)
    assert spent(books, 20) == pytest.approx(direct(books.noise_multiplier / 2, 20))
    assert quoted(books)[0]["relation"] == "replace"


@pytest.mark.parametrize("participation", [POISSON.replace(rate=0.5), UNIFORM.replace(cohort=40)])
def test_clients_with_no_data_do_not_help_to_open_a_sum(participation):
    def reason(alpha):
        x, partition = (
            np.arange(400.0)[:, None],
            fs.partitions.Dirichlet(num_clients=200, alpha=alpha, min_size=0),
        )
        task = fs.tasks.Classification(data=fs.data.Arrays(x=x, y=np.arange(400) % 2), partition=partition)
        books = account(SECURE, {"privacy.noise_multiplier": 9}, task=task, participation=participation)
        return books.terms.no_gain

    assert reason(1000) is None
    assert "abandoned" in reason(0.001)


def test_noise_that_a_looser_account_chose_is_kept():
    experiment = SECURE.replace(privacy=CentralDP(epsilon=2))
    books = assemble(experiment, experiment.task.problem(), Calibration(19.2, 20))[1].account
    assert (books.noise_multiplier, spent(books, 20)) == pytest.approx((19.2, direct(19.2, 20, 0.1)))


def test_a_fixed_cohort_over_a_hidden_sum_still_runs_under_pld():
    books = account(SECURE, privacy=CentralDP(noise_multiplier=8, accountant="pld"), participation=UNIFORM)
    assert spent(books, 20) == pytest.approx(direct(4, 20, accountant=dp.pld.PLDAccountant), rel=1e-3)


def turns_by_round(experiment):
    """How many turns each client has had after each round, by the timeline."""
    table = fs.timeline(experiment)
    turns = np.zeros((experiment.rounds + 1, experiment.task.problem().population.num_clients), int)
    np.add.at(turns, (table["round"], table["client"]), 1)
    return turns.cumsum(0)


@pytest.mark.parametrize(
    ("work", "steps", "slots"),
    [
        ({"local_epochs": 2}, [2 * math.ceil(size / 6) for size in SIZES], {}),
        ({"local_steps": 3}, [3] * 7, {"participation": fs.participation.Weighted(cohort=2)}),
        (
            {"local_steps": [9, 1, 1, 200, 2, 1, 5]},
            [9, 1, 1, 200, 2, 1, 5],
            {"participation": POISSON, "protocol": EDGES, "fleet": fs.fleets.Fleet(dropout=0.5)},
        ),
    ],
)
def test_each_client_is_charged_for_its_own_turns(work, steps, slots):
    experiment = HUNDRED.replace(
        task=unequal_task(),
        algorithm=fs.algorithms.FedAvg(batch_size=6, **work),
        privacy=ExampleDP(noise_multiplier=3),
        **{"participation": UNIFORM.replace(cohort=2), **slots},
    )
    turns = turns_by_round(experiment)
    each = [dp.PoissonSampledDpEvent(min(1, 6 / size), dp.GaussianDpEvent(3)) for size in SIZES]
    each = [dp.rdp.RdpAccountant().compose(event) for event in each]
    wanted = [
        max(
            dp.rdp.compute_epsilon(one.orders, n * one.rdp, DELTA)[0] if n else 0
            for one, n in zip(each, row, strict=True)
        )
        for row in turns * steps
    ]
    assert account(experiment).epsilons(np.arange(21)) == pytest.approx(wanted)
    local = account(experiment, privacy=LocalDP(noise_multiplier=6))
    assert local.epsilons(np.arange(21)) == pytest.approx([n and direct(3, int(n)) for n in turns.max(1)])


def test_each_seed_of_a_sweep_has_the_epsilon_and_the_noise_of_its_own_turns(tmp_path):
    experiment = HUNDRED.replace(participation=UNIFORM, privacy=ExampleDP(epsilon=3), rounds=300)
    busiest = [turns_by_round(experiment.replace(seed=seed, rounds=400)).max(1) for seed in range(3)]
    assert len({turns[300] for turns in busiest}) > 1
    grid = {"algorithm.lr": [0.1, 0.2]}
    first = fs.sweep(experiment, grid, seeds=3, devices=1, out=tmp_path).results
    with pytest.warns(fs.SimulationWarning, match="6 of 6 runs kept the noise"):
        extended = fs.sweep(experiment.replace(rounds=400), grid, seeds=3, devices=1, out=tmp_path).results
    for run, longer in zip(first, extended, strict=True):
        noise, turns = run.privacy["noise_multiplier"], busiest[run.seed].tolist()
        assert direct(noise, turns[300]) <= 3 < direct(0.999 * noise, turns[300])
        assert longer.privacy["noise_multiplier"] == noise
        assert longer.privacy["epsilon"] == pytest.approx(direct(noise, turns[400]))
    # The noise that is quoted is the noise that was added.
    fixed = experiment.replace(privacy=ExampleDP(noise_multiplier=noise), seed=run.seed)
    np.testing.assert_allclose(fs.run(fixed.replace({"algorithm.lr": 0.2})).params, run.params, atol=1e-4)


def test_a_schedule_that_is_too_long_or_traced_is_charged_in_full(monkeypatch):
    experiment, noise = HUNDRED.replace(participation=UNIFORM, privacy=LocalDP(epsilon=3)), []
    jax.eval_shape(lambda seed: noise.append(account(experiment, seed=seed).noise_multiplier), np.uint32(0))
    jax.eval_shape(lambda lr: noise.append(account(experiment, {"algorithm.lr": lr}).noise_multiplier), 0.1)
    assert noise[1] == account(experiment).noise_multiplier < noise[0]
    monkeypatch.setattr(exposure, "MOST_TURNS", 199)
    assert account(experiment).noise_multiplier == noise[0]
    assert direct(noise[0] / 2, 20) == pytest.approx(3, rel=1e-3)


@pytest.mark.parametrize(("privacy", "is_said"), [(ExampleDP(), True), (CentralDP(), False)])
def test_a_language_models_example_is_said_to_be_a_piece_of_a_text(privacy, is_said):
    texts = fs.data.Arrays(x=["to and fro and to and fro again", "so it goes on and on"], clients=[0, 1])
    task = fs.tasks.NextWord(data=texts, length=3)
    notes = Planner().plan(0, HUNDRED.replace(task=task, privacy=privacy), None).task_info.notes
    assert any("at most length=3 tokens, and not a text" in note for note in notes) == is_said


def test_an_early_end_and_a_warm_start_are_said_to_lie_outside_epsilon():
    books = account(HUNDRED)
    assert "ended after 7 of its 20 rounds" in books.notes(spent(books, 7), 7, [])[-1]
    assert "ended after" not in " ".join(quoted(books)[1])
    cold = HUNDRED.replace(task=unequal_task())
    warm = cold.replace({"task.init": jax.tree.map(np.asarray, fs.functional.init(cold).params)})
    for experiment in cold, warm:
        notes = Planner().plan(0, experiment, None).shared.accounting.notes
        assert any("takes init as public" in note for note in notes) == (experiment is warm)


def test_pld_without_sampling_is_the_gaussian_mechanisms_exact_curve():
    epsilon = spent(account(HUNDRED, privacy=LocalDP(noise_multiplier=8, accountant="pld")), 20)
    shift = 2 * math.sqrt(20) / 8
    above, below = stats.norm.cdf(np.array([1, -1]) * shift / 2 - epsilon / shift)
    assert above - math.exp(epsilon) * below == pytest.approx(DELTA, rel=1e-6)


def test_pld_at_many_rounds_rises_and_never_falls_below_the_fine_value():
    books = account(HUNDRED, privacy=CentralDP(noise_multiplier=3, accountant="pld"), participation=POISSON)
    curve = books.epsilons(np.arange(301))
    assert curve[0] == 0
    assert (np.diff(curve) >= 0).all()
    for rounds in 1, 101, 300:
        assert 1 - 1e-9 <= curve[rounds] / direct(3, rounds, 0.1, dp.pld.PLDAccountant) < 1.02


@pytest.mark.parametrize(
    ("work", "steps", "noise"),
    [
        ({"local_steps": 3}, [3] * 7, 2),
        ({"local_epochs": 2}, [2 * math.ceil(size / 6) for size in SIZES], 2),
        ({"local_steps": [9, 1, 1, 200, 2, 1, 5]}, [9, 1, 1, 200, 2, 1, 5], 4),
    ],
)
def test_example_level_epsilon_is_the_largest_over_clients(work, steps, noise):
    algorithm, privacy = fs.algorithms.FedAvg(batch_size=6, **work), ExampleDP(noise_multiplier=noise)
    books = account(HUNDRED, task=unequal_task(), algorithm=algorithm, privacy=privacy)
    each = [direct(noise, 20 * count, min(1, 6 / size)) for size, count in zip(SIZES, steps, strict=True)]
    assert spent(books, 20) == pytest.approx(max(each))
    assert (quoted(books)[0]["unit"], quoted(books)[0]["relation"]) == ("example", "add or remove")


def test_the_dearest_of_many_clients_is_found_wherever_it_stands():
    sizes = np.arange(100, 130)
    task = fs.tasks.Custom(
        loss=lambda w, row: w * row, data=np.ones(sizes.sum()), init=0.0, clients=np.repeat(range(30), sizes)
    )
    # The cost of a client is about steps / size^2, so these leave a peak at the client that is chosen.
    for chosen in 0, 7, 18, 29:
        steps = np.round(0.1 * sizes**2 * (1 - 0.004 * abs(np.arange(30) - chosen))).astype(int)
        algorithm = fs.algorithms.FedAvg(batch_size=1, local_steps=steps)
        books = account(HUNDRED, task=task, algorithm=algorithm, privacy=ExampleDP(noise_multiplier=2))
        assert spent(books, 20) == pytest.approx(direct(2, 20 * int(steps[chosen]), 1 / sizes[chosen]))


@pytest.mark.parametrize(
    ("target", "rate", "name", "accountant"),
    [
        (2, 0.1, "rdp", dp.rdp.RdpAccountant),
        (0.01, 0.1, "rdp", dp.rdp.RdpAccountant),
        (1e6, 1, "rdp", dp.rdp.RdpAccountant),
        (0.5, 0.1, "pld", dp.pld.PLDAccountant),
    ],
)
def test_calibration_finds_the_least_noise(target, rate, name, accountant):
    privacy = CentralDP(epsilon=target, accountant=name)
    noise = account(HUNDRED, privacy=privacy, participation=POISSON.replace(rate=rate)).noise_multiplier
    assert direct(noise, 20, rate, accountant) <= target < direct(noise * 0.999, 20, rate, accountant)


def test_calibration_serves_the_client_that_needs_most_noise():
    algorithm = fs.algorithms.FedAvg(batch_size=6, local_steps=[1, 1, 1, 200, 1, 1, 1])
    books = account(HUNDRED, task=unequal_task(), algorithm=algorithm, privacy=ExampleDP(epsilon=3))
    assert 2.99 < direct(books.noise_multiplier, 4000, 6 / 40) <= 3


@pytest.mark.parametrize("participation", [POISSON, UNIFORM, fs.participation.Full()])
def test_extreme_noise(participation):
    def at(noise):
        return spent(account(HUNDRED, {"privacy.noise_multiplier": noise}, participation=participation), 20)

    assert at(0) == at(1e-200) == math.inf
    assert 0 <= at(1e200) < 0.02


def test_a_divergence_lost_in_rounding_is_not_read_as_perfect_privacy():
    # The two outcomes differ by about 10^-7 in total variation, far more than this δ.
    assert spent(account(TABLE, privacy=CentralDP(noise_multiplier=1e6, delta=1e-12)), 1000) > 0


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.BatchNorm(use_running_average=False)(x))


class Favouring(fs.aggregators.Mean):
    def weight(self, standing):
        return 100 * standing.share


BY_LABEL = {"task": unequal_task(), "fleet": fs.fleets.Fleet(availability=fs.fleets.Daily(by_label=True))}


@pytest.mark.parametrize(
    ("slots", "words"),
    [
        ({"participation": fs.participation.Weighted()}, "use Poisson"),
        ({"participation": Rigged()}, "draws of Rigged"),
        ({"participation": UNIFORM, "privacy": CentralDP(accountant="pld")}, "accountant='rdp'"),
        ({"aggregator": fs.aggregators.Median()}, "equal weights"),
        ({"aggregator": fs.aggregators.Mean(weights="size")}, "equal weights"),
        ({"aggregator": Favouring()}, "equal weights"),
        ({"protocol": fs.protocols.Tiered()}, "one sum a round"),
        ({"protocol": fs.protocols.Hierarchical()}, "one sum a round"),
        *[
            ({"protocol": fs.protocols.Asynchronous(), "privacy": kind()}, "nothing bounds")
            for kind in (CentralDP, LocalDP, ExampleDP)
        ],
        *[({**BY_LABEL, "privacy": kind()}, "labels") for kind in (CentralDP, LocalDP, ExampleDP)],
        ({"algorithm": fs.algorithms.Pooled()}, "use ExampleDP"),
        *[
            ({"algorithm": fs.algorithms.FedAvg(lr=fs.schedules.OverL()), "privacy": kind()}, "measures L")
            for kind in (CentralDP, ExampleDP)
        ],
        ({"attack": fs.attacks.ALIE()}, "voids"),
        ({"privacy": LocalDP(), "compression": fs.compression.TopK()}, "nothing would be saved"),
        ({"privacy": ExampleDP(), "algorithm": fs.algorithms.Scaffold(option=1)}, "option=2"),
        ({"privacy": ExampleDP(), "task": unequal_task(model=Normalised())}, "BatchNorm"),
        ({"task": unequal_task(model=Normalised())}, "BatchNorm"),
        (
            {
                "privacy": ExampleDP(),
                "algorithm": fs.algorithms.Alone(),
                "task": unequal_task(model=[fs.models.Linear(), Normalised()]),
            },
            "BatchNorm",
        ),
        ({"privacy": CentralDP(epsilon=1e-6, delta=1e-9)}, "No noise multiplier"),
    ],
)
def test_what_cannot_be_accounted_is_refused(slots, words):
    with pytest.raises(fs.InputError, match=words):
        fs.run(HUNDRED.replace(**slots))


@pytest.mark.parametrize(
    "arguments",
    [
        {"noise_multiplier": 1, "epsilon": 1},
        {"noise_multiplier": -1},
        {"epsilon": 0},
        {"delta": 0},
        {"delta": 1},
        {"clip_norm": 1e-30},
        {"clip_norm": 1e30},
        {"quantile": 1},
        {"clip_budget": 1},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(fs.InputError, match=next(iter(arguments))):
        CentralDP(**arguments)


def test_a_missing_extra_is_named_before_the_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(fs.InputError, match=r"pip install '\.\[privacy\]'"):
        fs.run(HUNDRED)
