"""Parts that cannot work together, or not as expected. Each check names both parts and a fix."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.aggregators import Mean
from fedjax_sim.algorithms import APFL, Alone, Ditto, FedNova, FedProx, FineTune, Report, Scaffold
from fedjax_sim.algorithms.misnamed import APPLIED
from fedjax_sim.algorithms.personal import Personal
from fedjax_sim.attacks import Backdoor
from fedjax_sim.core import trees
from fedjax_sim.core.errors import Doubt, InputError
from fedjax_sim.core.part import changed_values, values
from fedjax_sim.core.problem import Labelling, Problem
from fedjax_sim.core.tracing import is_traced, on_host
from fedjax_sim.experiment import Experiment
from fedjax_sim.features import personal
from fedjax_sim.models.augmented import is_augmented
from fedjax_sim.participation import Selection
from fedjax_sim.planning.rehearsal import Rehearsal
from fedjax_sim.protocols import Synchronous
from fedjax_sim.round.client import MessageShapes
from fedjax_sim.round.pipeline import Pipeline
from fedjax_sim.schedules import OverL, Schedule
from fedjax_sim.tasks import Regression
from fedjax_sim.tasks.supervised.base import Supervised
from fedjax_sim.tasks.with_data import DataTask

SECOND_FEEDBACK = Doubt(
    "The algorithm's client_keep adds what was sent to its state, which is error feedback already, and the "
    "compressor's own counts the error twice; give the compressor error_feedback=False."
)
ONE_STEP = (
    "With one local step a round, FedProx gives FedAvg's numbers, and with all clients so do Scaffold and "
    "FedNova: they correct a drift that only later steps cause. Raise local_steps, or set a batch_size."
)
_MOVED_BY_DECAY = (
    "weight_decay draws the run away from the optimum of the task's loss, so {} need not reach 0; to measure "
    "against the optimum with decay, put it in the task's loss instead, as l2 does."
)
_EQUAL_ENOUGH = 1.1
# The slots that leave a round the plain mean of all clients' updates.
_PLAIN_SLOTS = {"task", "algorithm", "rounds", "eval_every", "seed", "average", "metrics"}


def require_algorithm_fits(e: Experiment) -> None:
    """The checks that read no data, and so can come before a task is built."""
    _refuse_first(e.algorithm._clashes(e))
    if e.privacy is not None and any(isinstance(step, OverL) for step in values(e.algorithm).values()):
        raise InputError(
            f"OverL measures L on the clients' data, which {_name(e.privacy)}'s noise does not hide; give "
            "the step size as a number."
        )


def require_task_fits(e: Experiment, problem: Problem) -> None:
    """The checks that come before a model is traced."""
    if isinstance(e.algorithm, Personal):
        _refuse_first(personal.task_clashes(e.algorithm, _name(e.task), problem))
    _refuse_first(e.algorithm._task_clashes(_name(e.task), problem))
    if isinstance(e.task, Regression) and is_augmented(e.task.model) and e.task.schema().label.ndim > 2:
        raise InputError("Augmented would move the images and not their labels' maps; give the model alone.")


def has_exchanges(e: Experiment) -> bool:
    """Whether a round is a series of exchanges, which the algorithm or the selection writes."""
    return e.algorithm._overrides("server_round") or isinstance(e.participation, Selection)


def require_abilities_fit(e: Experiment, problem: Problem) -> None:
    """The checks that come before a round's code is gone through."""
    _refuse_first(_of_exchanges(e, problem))
    _refuse_first(_of_own_methods(e, problem))
    _refuse_first(_of_gossip(e, problem))


def require_separate_state(e: Experiment, pipelines: list[Pipeline]) -> None:
    """Refuses stages that would keep one memory for the messages of several exchanges."""
    kept = [
        name
        for one in pipelines
        for stage in one.stages
        for name in stage.init_client(None) | stage.init_server()
    ]
    for name in kept:
        if kept.count(name) > 1:
            part = e.aggregator if name == "previous" else e.compression
            raise InputError(
                f"{_name(part)} remembers the last message, and would mix up those of {_name(e.algorithm)}'s "
                "exchanges; use one that keeps nothing, such as Median() or TopK(error_feedback=False)."
            )


def require_parts_fit(e: Experiment, problem: Problem, rehearsal: Rehearsal) -> None:
    """The checks of the other pairs of parts. The experiment's aggregator must be resolved."""
    shapes = rehearsal.main.shapes
    tracks_state = trees.count(shapes.state["algorithm"]) > 0 and not isinstance(e.algorithm, Personal)
    _refuse_first(_of_attack(e, problem.labelling))
    _refuse_first(_of_shapes(e, problem, shapes))
    _refuse_first(_of_rules(e, "compress" in rehearsal.uses))
    _refuse_first(_of_uses(e, problem, rehearsal))
    _refuse_first(_of_privacy(e))
    _refuse_first(_of_transport(e, tracks_state))


def require_enough(e: Experiment, max_cohort: int, cohort: float, holders: int) -> None:
    """Refuses a rule that would skip nearly every round: a Poisson cohort counts as 3 deviations large."""
    spread = 3 * math.sqrt(cohort) if e.participation.known_law == "poisson" else 0
    updates = min(max_cohort, math.ceil(cohort + spread))
    if e.protocol.starts_together:
        updates = min(updates, holders)
    try:
        e.aggregator.require(updates)
    except InputError as error:
        if e.protocol.is_single_exchange and updates == cohort:
            raise
        raise InputError(
            f"{e.protocol} with {e.participation} on {holders:,} clients that have data "
            f"seldom or never aggregates over {updates:,} update(s). {error}"
        ) from None


def require_survivors(e: Experiment, channel: Any, called: int, taken: float) -> None:
    """Refuses a hidden sum whose threshold over-selection would never let it reach."""
    over_selects = e.protocol.is_single_exchange and e.participation.known_law == "uniform"
    with on_host():
        too_few = over_selects and not channel.enough(jnp.int32(called), jnp.int32(taken))
    if too_few:
        raise InputError(
            f"{e.protocol} takes {taken:,.0f} of the {called:,} clients called, which is under "
            f"the threshold of {e.transport}; lower over_selection or the threshold."
        )


def notes(e: Experiment, problem: Problem, rehearsal: Rehearsal) -> Iterator[str]:
    """Sentences on choices that run, but may not do what a user expects."""
    name, shapes, uses = _name(e.algorithm), rehearsal.main.shapes, rehearsal.uses
    if (
        e.compression
        and e.compression.keeps_error
        and "compress" not in uses
        and _keeps_what_was_sent(e, shapes)
    ):
        yield SECOND_FEEDBACK
    if e.privacy is not None and e.privacy.unit == "example" and e.algorithm._overrides("client_objective"):
        yield f"Under {_name(e.privacy)}, {name}'s objective gets each example as a batch of its own."
    if e.privacy is not None and isinstance(e.task, Supervised) and e.task.init is not None:
        yield (
            "epsilon takes init as public, and leaves out what training it cost. If a private run gave it, "
            "use another seed here, since noise that is drawn twice can be cancelled."
        )
    if "unknown" in uses:
        yield Doubt(
            f"{name} takes gradients inside a JAX branch, or a loop of unknown length, so "
            "gradient_evaluations and time count one turn of the loop and the dearer branch; give the loop "
            "a fixed length."
        )
    for applied in APPLIED:
        if "own gradients" in uses and e.algorithm._applied(applied) is not None:
            yield Doubt(
                f"{name} differentiates a loss itself, and {applied} does not reach that gradient; use "
                "step.gradient_at, client.full_gradient or client_objective."
            )
    if isinstance(e.task, Regression) and is_augmented(e.task.model):
        yield "Augmented leaves the labels as they are, so they must not depend on position or handedness."
    if isinstance(e.attack, Backdoor) and is_augmented(getattr(e.task, "model", None)):
        yield Doubt(
            "Augmented crops and flips the attackers' images after Backdoor has put its trigger in, so the "
            "trigger moves or is cut off, and backdoor_success may be lower than where it is put in last."
        )
    if e.aggregator.needs_each and not uses & {"aggregate", "totals"} and trees.count(shapes[1:3]):
        yield Doubt(f"{name}'s server never reads the aggregate, so {_name(e.aggregator)} has no effect.")
    if "aggregate" not in uses and "totals" in uses and _asks_for_other_weights(e, problem):
        yield Doubt(f"{name}'s server weighs the clients by p_k, so {e.aggregator} has no effect.")
    is_by_share = e.participation.draws_by_share or (e.algorithm.scale_losses and e.privacy is None)
    is_equal = e.aggregator.weighting == "equal" and "aggregate" in uses and not e.protocol.is_decentralised
    if (
        isinstance(e.task, DataTask)
        and e.task.weights is not None
        and is_equal
        and not is_by_share
        and _weighs_unequally(problem)
    ):
        yield Doubt(
            f"The server weighs all clients equally here, under {_name(e.privacy or e.aggregator)}, so the "
            "task's weights count in train_loss alone; leave them out, or use Mean() with no client-level "
            "privacy."
        )
    if e.protocol.is_decentralised and not e.algorithm.scale_losses and _weighs_unequally(problem):
        yield (
            "Gossip weighs all clients equally, and the metrics weigh them by p_k; give the algorithm "
            "scale_losses=True to train on that F."
        )
    if not isinstance(e.algorithm, Personal):
        return
    if not isinstance(e.algorithm, Alone) and not trees.count(shapes.update):
        yield f"{name} keeps all of this model private, so each client trains alone."
    if e.privacy is not None:
        yield "epsilon covers what clients send, and not the models that they keep or tune."
    if e.attack is not None and e.attack.poisons_data:
        yield f"Under {name}, an attack's own metrics are measured only if the server has a whole model."


def was_fedavg(e: Experiment, metrics: Mapping[str, Any]) -> bool:
    """Whether another algorithm came down to FedAvg in the run that gave these metrics; see `ONE_STEP`."""
    kind = type(e.algorithm)
    if kind not in (FedProx, Scaffold, FedNova) or metrics["skipped"][-1]:
        return False
    one_step = bool(0 < metrics["steps"][-1] == metrics["round"][-1])
    is_plain = e.algorithm.optimizer.is_plain and not e.algorithm.scale_losses
    return one_step and (kind is FedProx or (is_plain and changed_values(e).keys() <= _PLAIN_SLOTS))


def notes_on_decay(e: Experiment, metrics: Mapping[str, Any]) -> tuple[str, ...]:
    """What to say of a run with these metrics, if its weight decay puts a floor under any."""
    moved = [name for name in ("gap", "distance", "grad_norm_sq") if name in metrics]
    if not (moved and e.algorithm._applied("weight_decay")):
        return ()
    note = _MOVED_BY_DECAY.format(" and ".join(moved[:2]))
    return (Doubt(note) if "gap" in moved else note,)


def _keeps_what_was_sent(e: Experiment, shapes: MessageShapes) -> bool:
    """Whether a user's `client_keep` reads both the update as it was sent and the client's state."""
    if e.algorithm.is_builtin():
        return False

    def keep(update: Any, before: Any, state: Any, extra: Any) -> Any:
        return e.algorithm.client_keep(before, Report(update, extra, state))

    kept = shapes.state["algorithm"]
    traced = jax.make_jaxpr(keep)(shapes.update, kept, kept, shapes.extra).jaxpr
    read = {id(value) for equation in traced.eqns for value in equation.invars}
    inputs = jax.tree.unflatten(
        jax.tree.structure((shapes.update, (kept, kept), shapes.extra)), traced.invars
    )
    return all(not read.isdisjoint(map(id, jax.tree.leaves(part))) for part in inputs[:2])


def _asks_for_other_weights(e: Experiment, problem: Problem) -> bool:
    """Whether the user's own choice of a mean differs from the weights of the `Inbox`'s totals."""
    is_settled = e.participation.draws_by_share or e.privacy is not None or e.protocol.is_decentralised
    is_equal = type(e.aggregator) is Mean and e.aggregator.weighting == "equal"
    return is_equal and not (is_settled or e.algorithm.scale_losses) and _weighs_unequally(problem)


def _weighs_unequally(problem: Problem) -> bool:
    shares = getattr(problem.population, "shares", np.ones(1))
    return not is_traced(shares) and shares.max() > _EQUAL_ENOUGH * shares.min()


def _refuse_first(clashes: Iterable[str]) -> None:
    for clash in clashes:
        raise InputError(clash)


def _name(part: object) -> str:
    return type(part).__name__


def _of_attack(e: Experiment, labelling: Labelling | None) -> Iterator[str]:
    if e.attack is not None and e.attack.poisons_data and labelling is None:
        yield (
            f"{_name(e.attack)} changes examples' classes, and {_name(e.task)} has none; use Classification, "
            "or an attack on the updates such as SignFlip."
        )


def _of_shapes(e: Experiment, problem: Problem, shapes: MessageShapes) -> Iterator[str]:
    if e.privacy is not None and problem.keeps_statistics:
        yield (
            f"The model of {_name(e.task)} has statistics, such as BatchNorm's, which {_name(e.privacy)}'s "
            "noise does not hide; use GroupNorm or LayerNorm."
        )
    if not trees.count(shapes.update):
        private = e.privacy if e.privacy is not None and e.privacy.unit == "client" else None
        for part in filter(
            None, (e.compression, private, e.transport if e.transport.hides_updates else None)
        ):
            yield f"{_name(e.algorithm)} sends nothing here for {_name(part)} to act on; leave it out."


def _of_exchanges(e: Experiment, problem: Problem) -> Iterator[str]:
    if not has_exchanges(e):
        return
    selects = isinstance(e.participation, Selection)
    what = (
        f"{_name(e.participation)} chooses by the model"
        if selects
        else f"{_name(e.algorithm)} writes its own round"
    )
    instead = "Uniform" if selects else "an algorithm with one exchange"
    if type(e.protocol) is not Synchronous or e.protocol.over_selection:
        yield (
            f"{what}, which {e.protocol} has no place for; use Synchronous with no over_selection, or "
            f"{instead}."
        )
    if e.privacy is not None:
        yield f"{what}, and {_name(e.privacy)} does not count all that clients then reveal; use {instead}."
    if e.transport.hides_updates:
        yield f"{what}, and {_name(e.transport)} hides only one sum a round; use Plain(), or {instead}."
    if problem.num_architectures > 1:
        yield f"{what}, which needs one architecture; give the task a single model."
    if selects and e.aggregator.weighting == "unbiased":
        yield f"{what}, so the chance of a client is unknown; give {_name(e.aggregator)} other weights."
    if selects and isinstance(e.algorithm, Personal) and not isinstance(e.algorithm, Ditto | FineTune | APFL):
        yield f"{what}, and {_name(e.algorithm)}'s server sends no whole one; use Uniform."


def _of_own_methods(e: Experiment, problem: Problem) -> Iterator[str]:
    algorithm, name, protocol = e.algorithm, _name(e.algorithm), _name(e.protocol)
    if algorithm._overrides("steps_in_round"):
        what = f"{name} sets its local steps anew in each round"
        if not (e.protocol.is_single_exchange or e.protocol.is_decentralised):
            yield f"{what}, which {protocol} has no place for; use Synchronous or Gossip."
        if e.privacy is not None and e.privacy.unit == "example":
            yield f"{what}, and {_name(e.privacy)} must know them beforehand; use CentralDP or LocalDP."
        if isinstance(algorithm.lr, Schedule) and algorithm.lr.per == "step":
            yield f'{what}, so a schedule cannot count them; give it per="round".'
    if algorithm.needs_each:
        what = f"{name} needs each client's message"
        if not e.protocol.is_single_exchange:
            yield f"{what} at one server, which {protocol} does not give it; use Synchronous."
        if e.transport.hides_updates or (e.privacy is not None and e.privacy.unit == "client"):
            part = e.transport if e.transport.hides_updates else e.privacy
            yield f"{what} as it was sent, which {_name(part)} hides; leave that out."
        if e.aggregator.weighs_models:
            yield f"{what}, so {e.aggregator} has no models to weigh; use of='updates'."
    if problem.num_architectures > 1 and algorithm._overrides("client_metrics"):
        yield f"{name}'s client_metrics need one architecture; give the task a single model."


def _of_gossip(e: Experiment, problem: Problem) -> Iterator[str]:
    if not e.protocol.is_decentralised:
        return
    name = _name(e.protocol)
    if empty := problem.population.num_clients - problem.population.num_holders():
        yield (
            f"{empty:,} of the clients have no data, and would cut {name}'s graph; use a partition with none"
            " empty."
        )
    if isinstance(e.algorithm, Personal):
        yield f"{_name(e.algorithm)} builds on a server's model, and {name} has none; use FedAvg."
    if e.aggregator != Mean(weights="equal"):
        yield (
            f"{name} weighs neighbours by its topology, and has no use for {e.aggregator}; leave aggregator "
            "out."
        )
    if e.transport.hides_updates:
        yield f"{name} has no server for {_name(e.transport)} to hide the updates from; use Plain()."
    if e.compression is not None and e.compression.is_linear:
        yield f"Under {name} no server could unpack {_name(e.compression)}; use TopK, RandomK or Quantize."
    if e.compression is not None and not e._hears_all_clients:
        yield (
            f"Under {name} a client that is away would miss {_name(e.compression)}'s differences for good; "
            "leave compression out, or use all clients with no dropout."
        )


def _of_uses(e: Experiment, problem: Problem, rehearsal: Rehearsal) -> Iterator[str]:
    name, uses = _name(e.algorithm), rehearsal.uses
    if problem.keeps_statistics and not any(leg.cost.trains for leg in rehearsal.legs):
        yield f"{name} takes no local steps, and only those renew BatchNorm's statistics; use GroupNorm."
    if e.privacy is not None and e.privacy.unit == "example" and uses & {"loss", "examples"}:
        yield (
            f"{name} reads a client's loss or examples, which {_name(e.privacy)}'s noise does not hide; use "
            "CentralDP or LocalDP, which clip all that is sent."
        )
    if "compress" in uses and e.compression is not None and e.compression.is_linear:
        yield (
            f"{name} calls the compressor, and no client can unpack {_name(e.compression)}; use TopK or "
            "RandomK."
        )
    if e.protocol.is_decentralised and ("compress" in uses or uses >= {"totals", "memory"}):
        yield (
            f"{name} needs a server that hears all clients, and {_name(e.protocol)} has none; use FedAvg, or "
            "GradientTracking against drift."
        )


def _of_rules(e: Experiment, is_by_hand: bool) -> Iterator[str]:
    feeds_back = e.compression and not is_by_hand and (e.compression.keeps_error or e.compression.is_linear)
    if e.algorithm.needs_each and feeds_back:
        yield (
            f"{_name(e.algorithm)} needs each client's message on its own, which {_name(e.compression)} "
            "mixes with others; use TopK(error_feedback=False)."
        )
    if e.algorithm.sums_updates and feeds_back:
        yield (
            f"{_name(e.algorithm)}'s state feeds back what was not sent, and {_name(e.compression)}'s "
            "own error feedback would count it twice; use Quantize, or TopK with error_feedback=False."
        )
    if e.protocol.mixes_models and not e.aggregator.sums_to_one:
        yield (
            f"{_name(e.protocol)} mixes models, and the weights of {e.aggregator} do not sum to 1; use "
            "weights='size' or 'equal'."
        )


def _of_privacy(e: Experiment) -> Iterator[str]:
    if e.privacy is None:
        return
    name = _name(e.privacy)
    if e.protocol.turns is None:
        yield (
            f"{name} must know how often a client can work in a round, and under {_name(e.protocol)} nothing "
            "bounds that; use Synchronous."
        )
    if e.fleet.availability is not None and e.fleet.availability.by_label:
        yield (
            f"{_name(e.fleet.availability)} lets clients' labels decide who takes part, which {name}'s noise "
            "does not hide; use availability that does not depend on the data."
        )
    if e.privacy.unit != "client":
        return
    if e.attack is not None and e.attack.sees_updates:
        yield (
            f"{_name(e.attack)}'s attackers pass on the honest updates from before {name} clips them, which "
            "voids its epsilon; use ExampleDP, or an attack such as SignFlip."
        )
    if e.privacy.trusts_server:
        yield from _of_central_noise(e, name)
    elif e.compression is not None and not e.compression.is_linear:
        yield (
            f"{name}'s noise fills every coordinate after {_name(e.compression)}, so nothing would be saved; "
            "use CountSketch, or CentralDP."
        )


def _of_central_noise(e: Experiment, name: str) -> Iterator[str]:
    if e.aggregator.needs_each or e.aggregator.weighting != "equal" or not e.aggregator.is_builtin():
        yield f"{name}'s noise is sized for a sum with equal weights, not for {e.aggregator}; use Mean()."
    if not e.protocol.is_single_exchange:
        yield (
            f"{name} adds its noise to one sum a round on the current model, which {_name(e.protocol)} does "
            "not have; use Synchronous, or LocalDP or ExampleDP."
        )
    if e.privacy is not None and e.privacy.limit and type(e.protocol) is not Synchronous:
        yield f"{name} cannot hold {_name(e.protocol)} to its limit on clients' turns; use Synchronous."
    if e.participation.known_law is None:
        yield (
            f"{name} cannot bound how one client changes the draws of {_name(e.participation)}; use Poisson, "
            "Uniform or Full."
        )


def _of_transport(e: Experiment, tracks_state: bool) -> Iterator[str]:
    if not e.transport.hides_updates:
        return
    name = _name(e.transport)
    if e.aggregator.needs_each:
        yield (
            f"{_name(e.aggregator)} needs each client's update, and {name} shows the server only their sum; "
            "use Mean(), or transport=Plain()."
        )
    if e.compression is not None and not e.compression.is_linear:
        yield (
            f"{name} sends a full word for every coordinate, so {_name(e.compression)} would save nothing; "
            "use CountSketch, whose sketches can be summed."
        )
    if not e.protocol.starts_together:
        yield (
            f"{name} needs a cohort that starts together, and {_name(e.protocol)} has none; use Synchronous, "
            "Tiered or Hierarchical."
        )
    shares_are_equal = e.algorithm.scale_losses or (e.privacy is not None and e.privacy.unit == "client")
    needed = "equal" if shares_are_equal else "size"
    by_share = e.aggregator.weighting == needed or (needed, e.aggregator.weighting) == ("size", "share")
    if tracks_state and (e.participation.draws_by_share or not by_share):
        yield (
            f"{_name(e.algorithm)}'s server tracks its clients' state from a sum weighted by p_k, and {name} "
            f"shows only the sum of {e.aggregator} over {e.participation}; use Mean(weights={needed!r}) and "
            "draws without replacement."
        )
