"""Joins an experiment's parts to its built task: the plan to compile, and what the host accounts for."""

import math
from collections.abc import Callable
from typing import Any

from fedjax_sim.aggregators.base import Combine, Reduce
from fedjax_sim.aggregators.mean import WeighModels
from fedjax_sim.algorithms.personal import Personal
from fedjax_sim.attacks.base import Adversary, AttackContext, UnderAttack
from fedjax_sim.core import trees
from fedjax_sim.core.part import changed, hints, values
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.tracing import numpy_for
from fedjax_sim.experiment import OUR_COLUMNS, Experiment
from fedjax_sim.features import personal
from fedjax_sim.features.asking import own_metrics
from fedjax_sim.features.exchanges import CountMessages, Route, in_exchanges
from fedjax_sim.features.limited import limited
from fedjax_sim.features.lora_error import LoraError
from fedjax_sim.features.statistics import StatisticsTrainer
from fedjax_sim.fleets import Trace
from fedjax_sim.fleets.distributions import require_lengths
from fedjax_sim.fleets.fleet import Devices
from fedjax_sim.planning import checks
from fedjax_sim.planning.accounting import Accounting, Traffic, sent_length, stack_bytes
from fedjax_sim.planning.exposure import counts_turns, privacy_setting
from fedjax_sim.planning.limits import require_room
from fedjax_sim.planning.rehearsal import Leg, Rehearsal, rehearse, widest
from fedjax_sim.planning.traces import bound_trace
from fedjax_sim.privacy.base import Calibration
from fedjax_sim.privacy.examples import PrivateTrainer
from fedjax_sim.round.client import MessageShapes, Trainer, message_shapes
from fedjax_sim.round.models import GlobalModel
from fedjax_sim.round.pipeline import CountGradients, KeepEach, KeepInStep, Pipeline, RejectNonFinite, Stage
from fedjax_sim.round.state import Cost, Plan, State
from fedjax_sim.tasks.supervised.base import Supervised


def assemble(
    experiment: Experiment, problem: Problem, noise_kept: Calibration | None = None
) -> tuple[Plan, Accounting]:
    """Raises `InputError`, before any compiling, if the parts do not fit.

    A run that goes on from a checkpoint has the `noise_kept` that it began with.
    """
    checks.require_algorithm_fits(experiment)
    e = _resolved(experiment)
    checks.require_task_fits(e, problem)
    plan = local_plan(e, e.algorithm._trained_on(problem))
    problem, num_clients = plan.problem, plan.num_clients
    require_lengths(e.algorithm, num_clients, "local_epochs", "local_steps")
    checks.require_abilities_fit(e, problem)
    rehearsal = rehearse(e, plan)
    shapes = rehearsal.main.shapes
    if "all examples" in rehearsal.uses or e.algorithm._overrides("client_metrics"):
        plan = plan.replace(widest=widest(plan))
    checks.require_parts_fit(e, problem, rehearsal)
    model_bytes = trees.nbytes(shapes.broadcast)
    sampler, max_cohort, cohort = e.protocol.bind(e.participation, e.fleet, num_clients, model_bytes)
    checks.require_enough(e, max_cohort, cohort, problem.population.num_holders())
    availability, notes = e.fleet.availability, list(checks.notes(e, problem, rehearsal))
    if isinstance(availability, Trace):
        availability, on_trace, _ = bound_trace(availability, e.task, num_clients)
        notes += on_trace

    account = noise = None
    if e.privacy is not None:
        notes += require_room(e, problem.population, cohort)
        setting = privacy_setting(e, plan.replace(sampler=sampler, max_cohort=max_cohort), shapes, cohort)
        account = e.privacy.account(setting, noise_kept)
        noise = e.privacy.mechanism(setting, account.noise_multiplier)
    trainer, gradients_at_once = plan.trainer, 0
    if isinstance(noise, PrivateTrainer):
        trainer, gradients_at_once, noise = noise, noise.chunk, None
        message_shapes(plan.replace(trainer=trainer), with_a_step=True)
    adversary = e.attack.bind(AttackContext(num_clients, cohort, problem.labelling)) if e.attack else None
    traffic = Traffic.of(e, plan, rehearsal)
    channel = None
    if e.transport.hides_updates:
        channel = e.transport.bind(max_cohort, traffic.numbers, keep_norm=noise is not None)
        checks.require_survivors(e, channel, max_cohort, cohort)

    devices = Devices.of(e.fleet, problem, *traffic.of_one_client(max(2, math.ceil(cohort))))
    plan = plan.replace(
        trainer=_trainer(trainer, problem, adversary),
        protocol=_protocol(e),
        codecs=_codecs(e, rehearsal),
        own_metrics=_own_metrics if e.algorithm._overrides("server_metrics", "client_metrics") else None,
        sampler=sampler,
        devices=devices.replace(availability=availability),
        max_cohort=max_cohort,
        hides_shares=noise is not None,
        matmul_precision=e.matmul_precision,
        average=e.average,
        metrics=tuple(e.metrics.items()),
    )
    pipelines = [_pipeline(e, leg, plan.codecs is None, adversary, noise, channel) for leg in rehearsal.legs]
    if checks.has_exchanges(e):
        plan = _with_routes(e, plan, pipelines, rehearsal, traffic)
    else:
        counting: tuple[Stage, ...] = (CountGradients(),) * (rehearsal.main.cost != Cost())
        has_lora = isinstance(e.task, Supervised) and e.task._starts[0].has_lora
        if has_lora and LoraError.applies(e.protocol, e.algorithm, shapes.update):
            counting += (LoraError(),)
        plan = plan.replace(pipeline=Pipeline(counting + pipelines[0].stages), cost=rehearsal.main.cost)
    return plan, Accounting(
        traffic=traffic,
        account=account,
        is_for_seed=account is not None and counts_turns(e),
        turns=e.protocol.turns or 1,
        mean_cohort=cohort,
        notes=tuple(notes),
        stack_bytes=stack_bytes(e, shapes, max_cohort),
        gradients_at_once=gradients_at_once,
        has_users_parts=not all(
            part.is_builtin() for part in (e.algorithm, e.participation, e.aggregator, e.attack) if part
        ),
    )


def local_plan(experiment: Experiment, problem: Problem) -> Plan:
    """The part of a plan that an honest client's local work needs, with no privacy."""
    algorithm = experiment.algorithm
    if isinstance(algorithm, Personal):
        algorithm = algorithm._with_paths(problem)
    return Plan(
        problem=problem,
        algorithm=algorithm,
        seed=numpy_for(experiment.seed).uint32(experiment.seed),
        trainer=StatisticsTrainer() if problem.keeps_statistics else Trainer(),
        models=personal.PersonalModels(algorithm._tuning())
        if isinstance(algorithm, Personal)
        else GlobalModel(),
        _has_user_code=experiment._has_user_code,
    )


def _protocol(e: Experiment) -> Any:
    """The protocol, held to the limit on turns that the run's own ε rests on, if there is one."""
    if e.privacy is None or e.privacy.limit is None or e.privacy.deployment:
        return e.protocol
    return limited(e.protocol, *e.privacy.limit)


def _pipeline(
    e: Experiment, leg: Leg, compresses: bool, adversary: Any, noise: Any, channel: Any
) -> Pipeline:
    """The stages that are on in an exchange, from the clients to the server."""
    size = trees.count(leg.shapes.update)
    at_clients = [
        WeighModels() if e.aggregator.weighs_models and size else None,
        adversary,
        RejectNonFinite(),
        e.compression.stage(size) if e.compression and compresses and size else None,
        noise,
    ]
    keep = KeepInStep() if any(stage and stage.is_lossy for stage in at_clients) else None
    each = KeepEach() if e.algorithm.needs_each or e.protocol.is_decentralised else None
    stages = [] if leg.is_question else [*at_clients, keep, each, _aggregation(e, leg.shapes), channel]
    return Pipeline(tuple(filter(None, stages)))


def _codecs(e: Experiment, rehearsal: Rehearsal) -> dict[int, Any] | None:
    """`Plan.codecs`, where the algorithm or the protocol calls the compressor in place of the pipeline."""
    sizes = [size for leg in rehearsal.legs for size in leg.compressed]
    sizes += [trees.count(rehearsal.main.shapes.update)] * e.protocol.is_decentralised
    if not (compression := e.compression) or not sizes:
        return None
    if (e.algorithm.sums_updates or e.protocol.is_decentralised) and "error_feedback" in values(compression):
        compression = compression.replace(error_feedback=True)
    return {size: compression.bind(size) for size in sizes}


def _with_routes(
    e: Experiment, plan: Plan, pipelines: list[Pipeline], rehearsal: Rehearsal, traffic: Traffic
) -> Plan:
    """The plan for a round of several exchanges. Its own pipeline only makes the state, and measures."""
    checks.require_separate_state(e, pipelines)
    routes = [
        Route(pipeline, 1.0 * up, 1.0 * down, leg.cost)
        for pipeline, (up, down), leg in zip(pipelines, traffic.legs, rehearsal.legs, strict=True)
    ]
    stages = [stage for pipeline in pipelines for stage in pipeline.stages]
    return plan.replace(
        routes=tuple(routes),
        pipeline=Pipeline((*stages, CountMessages(len(routes)))),
        protocol=in_exchanges(plan.protocol),
    )


def _own_metrics(plan: Plan, state: State, taken: Callable[[str], bool]) -> Any:
    return own_metrics(
        plan, state, lambda name: taken(name) or name in OUR_COLUMNS or name in hints(Experiment)
    )


def _aggregation(e: Experiment, shapes: MessageShapes) -> Stage:
    if e.aggregator.needs_each:
        return Reduce(e.aggregator, False, (sent_length(e, shapes), trees.count(shapes.extra)))
    sees_only_sum = e.transport.hides_updates or (e.privacy is not None and e.privacy.trusts_server)
    return Combine(e.aggregator, adds_totals=not sees_only_sum)


def _trainer(trainer: Any, problem: Problem, adversary: Adversary | None) -> Any:
    """The trainer, inside the wrappers that are on."""
    if problem.num_architectures > 1:
        trainer = personal.ByArchitecture(trainer)
    if adversary is not None and (adversary.rule.poisons_data or adversary.rule.sees_updates):
        trainer = UnderAttack(trainer, adversary)
    return trainer


def _resolved(experiment: Experiment) -> Experiment:
    """The experiment with its automatic choices made, and the defaults in the slots that have no effect."""
    experiment = experiment._with_plain_steps()
    if ignored := {name: getattr(Experiment, name) for name in experiment.algorithm._ignores}:
        experiment = changed(experiment, ignored)
    private_clients = experiment.privacy is not None and experiment.privacy.unit == "client"
    prefer_equal = (
        experiment.participation.draws_by_share or private_clients or experiment.protocol.is_decentralised
    )
    return changed(experiment, {"aggregator": experiment.aggregator.resolved(prefer_equal)})
