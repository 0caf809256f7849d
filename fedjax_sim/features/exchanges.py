"""A synchronous round of several exchanges: an algorithm's `server_round`, and a `Selection`'s questions.

They happen one after another, and the server waits for each. Every exchange has a `Route`, which planning
found by going through the round beforehand, so here they are only taken in the same order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from fedjax_sim import schedules
from fedjax_sim.algorithms.base import Client, Clients, Inbox, Server
from fedjax_sim.attacks.base import Adversary
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import values
from fedjax_sim.core.problem import static
from fedjax_sim.core.streams import Purpose
from fedjax_sim.features.asking import as_finish, ask_each
from fedjax_sim.participation import Cohort, Pool, Selection
from fedjax_sim.protocols import Synchronous, base
from fedjax_sim.round.pipeline import CountGradients, Exchange, Pipeline, Stage, committed
from fedjax_sim.round.server import checked, drift_of, end_round, inbox_of
from fedjax_sim.round.state import Broadcast, Cost, Counts, Plan, RoundInfo, State


class Route(struct.PyTreeNode):
    """One exchange: its stages, a client's bytes up and down, and the gradients that a client evaluates."""

    pipeline: Pipeline
    up: Any
    down: Any
    cost: Cost = static()

    def in_plan(self, plan: Plan) -> Plan:
        devices = plan.devices.carrying(self.up, self.down)
        return plan.replace(pipeline=self.pipeline, devices=devices, cost=self.cost)


class CountMessages(Stage):
    """Makes room in a round's measurements for how many messages each exchange sent up and down."""

    exchanges: int = static()

    def measurements(self) -> dict[str, Any]:
        return {"messages": jnp.zeros((self.exchanges, 2), jnp.uint32), **CountGradients().measurements()}


def in_exchanges(protocol: Synchronous) -> Synchronous:
    """The same protocol, for a plan that has `routes`."""
    return _InExchanges(**values(protocol))


def clients_for(plan: Plan, this_round: jax.Array, exchange: Callable[..., Inbox]) -> Clients:
    """What `server_round` gets."""
    lr = schedules.value_at(plan.algorithm.server_lr, this_round)
    return Clients(lr, this_round, plan.shared_key(this_round), exchange)


def pool_of(plan: Plan, state: State, ids: jax.Array, ask: Callable[..., Any], label: int) -> Pool:
    """What a `Selection` gets. `label` tells a round's pools apart."""
    population, key = plan.problem.population, plan.stream(Purpose.SAMPLING, state.round, 1, label).key()
    size, share = (
        jnp.where(ids < plan.num_clients, of(ids), 0) for of in (population.size, population.share)
    )
    return Pool(ids, size, share, state.server.params, state.round, key, ask)


class _InExchanges(Synchronous):
    def first_held(self, plan: Plan, server: Server, memory: Any) -> Any:
        rule = plan.sampler[0].rule
        return jax.tree.map(jnp.asarray, rule.init(plan.num_clients)) if isinstance(rule, Selection) else None

    def run_round(self, plan: Plan, state: State) -> tuple[State, RoundInfo]:
        return _Round(self, plan, state).run()

    def simulate_schedule(self, plan: Plan, schedule: Any, this_round: jax.Array) -> Any:
        rule = plan.sampler[0].rule
        name = type(rule if isinstance(rule, Selection) else plan.algorithm).__name__
        raise InputError(
            f"Under {name}, who works when may depend on the model, so there is no timeline without "
            "training; run it, and read the metric time."
        )


class _Round:
    """One round as it is traced.

    Attributes:
        heard: which of the cohort have sent a message that was not rejected.
        gone: which of the cohort have dropped out or missed a deadline, and are not called again.
        failed: whether an exchange got too few messages, which ends the round with no step.
    """

    def __init__(self, protocol: Synchronous, plan: Plan, state: State) -> None:
        self.protocol, self.plan, self.state, self.routes = protocol, plan, state, iter(plan.routes)
        self.cohort, self.coins = base.draw_for_round(plan, plan.sampler[0], state.schedule, state.round)
        self.statistics, self.drift = state.server.statistics, jnp.zeros((), float)
        self.gone = self.heard = jnp.zeros((), bool)
        self.exchanges: list[Exchange] = []
        self.failed = jnp.bool_(False)
        self.seconds, self.evaluations, self.trainings = jnp.zeros((), float), jnp.uint32(0), 0
        self.counts: list[jax.Array] = []
        self.messages: list[Any] = []

    def run(self) -> tuple[State, RoundInfo]:
        plan, before, rule, memory = self.plan, self.state, self.plan.sampler[0].rule, self.state.held
        if isinstance(rule, Selection):
            scores, memory = rule.score(self._pool(self.cohort, 0), memory)
            self.cohort = rule.best(self.cohort, scores, plan.problem.population)
        stepped = plan.algorithm._method("server_round")(
            before.server, clients_for(plan, before.round, self._exchange)
        )
        stepped = checked(plan, stepped, before.server, self.statistics, "server_round")
        if len(self.exchanges) > 1:  # What clients keep must stay in step with a server that did not step.
            first = self.exchanges[0]._replace(state=self.state)
            clients = committed(first, first.jobs.state, self.failed & (first.jobs.id < plan.num_clients))
            self.state = self.state._replace(
                clients=clients, memory=trees.select(self.failed, before.memory, self.state.memory)
            )
        if isinstance(rule, Selection):
            has_reported = self.heard & ~self.gone & ~self.failed
            reported = self.cohort._replace(ids=jnp.where(has_reported, self.cohort.ids, plan.num_clients))
            memory = trees.same_form(
                rule.remember(self._pool(reported, 1), memory), before.held, rule, "the memory", "init"
            )
        state = end_round(
            plan, self.state, trees.select(self.failed, before.server, stepped), drift=self.drift
        )
        # A client counts once, in however many exchanges it took part.
        each = Counts.of(jnp.stack(self.counts))
        counts = Counts(*(column.max() for column in each))._replace(
            gradients=each.gradients.sum(), dropped=each.dropped.sum(), skipped=self.failed
        )
        measured = {
            "messages": jnp.array(self.messages, jnp.uint32),
            "gradient_evaluations": self.evaluations,
        }
        seconds = jnp.where(self.seconds > 0, self.seconds, plan.devices.wait(before.schedule))
        state = state._replace(schedule=plan.devices.later(before.schedule, seconds), held=memory)
        return state, RoundInfo(counts, seconds, trees.repeated(measured, 1))

    def _pool(self, cohort: Cohort, label: int) -> Pool:
        return pool_of(self.plan, self.state, cohort.ids, functools.partial(self._question, cohort), label)

    def _question(self, cohort: Cohort, answer: Callable[[Client], Any]) -> Any:
        plan = next(self.routes).in_plan(self.plan)
        planned = jnp.minimum(plan.local_steps(cohort.ids), 1)
        made = base.call(plan, cohort, self.coins, self.protocol.deadline, planned=planned)
        self._account(plan, made)
        missed = made.called & (made.steps == 0)
        self.counts.append(Counts(dropped=missed.sum()).packed())
        if not self.exchanges:  # A candidate that gives no answer cannot be chosen.
            self.cohort = self.cohort._replace(draws=jnp.where(missed, 0, self.cohort.draws))
        adversary = next((stage for stage in self.plan.pipeline.stages if isinstance(stage, Adversary)), None)
        return ask_each(
            plan, self.state, jnp.where(missed, plan.num_clients, cohort.ids), answer, None, adversary
        )

    def _exchange(self, server: Server, finish: Any, when: Any, trains: bool) -> Inbox:
        plan, state, protocol, ids = (
            next(self.routes).in_plan(self.plan),
            self.state,
            self.protocol,
            self.cohort.ids,
        )
        when = jnp.asarray(when, bool) & ~self.failed
        planned = plan.steps_in_round(ids, state.round) if trains else jnp.minimum(plan.local_steps(ids), 1)
        planned = jnp.where(when & ~self.gone, planned, 0)
        made = base.call(plan, self.cohort, self.coins, protocol.deadline, protocol.cuts_work_short, planned)
        # The first training gets the batches that a plain round would.
        turn = 0 if trains and not self.trainings else len(self.messages) + 1
        more = {
            "planned": made.planned if protocol.cuts_work_short else None,
            "turn": jnp.full_like(ids, turn),
        }
        models = Broadcast(server.params, server.shared, self.statistics)
        exchange = Exchange.of(plan, state, models, self.cohort, made.steps, made.called, **more)
        exchange = exchange._replace(label=turn, finish=finish if trains else as_finish(finish))
        sent = plan.trainer.train(exchange)
        self.state, message, info = plan.pipeline.aggregate(exchange, sent, protocol.min_reports)
        self.exchanges.append(exchange)
        self.heard |= sent.rows["accepted"]
        self._account(plan, made)
        self.counts.append(info.counts._replace(gradients=info.counts.gradients * trains).packed())
        self.gone |= made.called & (made.steps == 0)
        self.failed |= when & ~message.counted
        if trains:
            renewed = drift_of(message), message.attached.get("statistics")
            self.drift, self.statistics = trees.select(
                message.counted, renewed, (self.drift, self.statistics)
            )
            self.trainings += 1
        # A robust rule gives NaN for an exchange with no messages.
        given = message.update, message.extra, {n: message.sums[n] for n in ("total_update", "total_extra")}
        update, extra, totals = trees.select(message.counted, given, trees.zeros(given))
        message = message._replace(update=update, extra=extra, sums=message.sums | totals)
        return inbox_of(plan, state.round, state.server, message)

    def _account(self, plan: Plan, made: base.Call) -> None:
        self.seconds += made.ends.max()
        self.evaluations += CountGradients.of(plan, made.cohort.ids, made.steps)
        self.messages.append([(made.steps > 0).sum(), made.called.sum()])
