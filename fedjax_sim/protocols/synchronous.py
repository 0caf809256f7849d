"""Rounds in which one cohort works at a time."""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from fedjax_sim.core.arguments import Count, NonNegative, Positive
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import argument
from fedjax_sim.core.streams import Purpose
from fedjax_sim.engine.layout import Layout
from fedjax_sim.fleets.fleet import Fleet
from fedjax_sim.participation import Participation, Uniform
from fedjax_sim.protocols import calling
from fedjax_sim.protocols.base import Bound, Protocol, Spans
from fedjax_sim.protocols.calling import Call
from fedjax_sim.stages.exchange import end_round, exchange, step_server
from fedjax_sim.stages.jobs import make_jobs
from fedjax_sim.stages.local import Broadcast
from fedjax_sim.stages.plan import Plan, State
from fedjax_sim.stages.tally import Tally


class Synchronous(Protocol):
    """The server calls a cohort, waits for it, and steps.

    Args:
        deadline: the seconds after which it stops waiting. None waits for the slowest client.
        stragglers: whether a client that would miss the deadline is left to "drop", or sends the "partial"
            work that it can do in time, as in the FedProx paper.
        over_selection: call this share more than `Uniform`'s cohort, and take the first to report.
        min_reports: with fewer updates than this, the round is skipped.
    """

    is_single_exchange: ClassVar[bool] = True

    deadline: Positive | None = None
    stragglers: Literal["drop", "partial"] = "drop"
    over_selection: NonNegative = argument(default=0.0, traced=False)
    min_reports: Count = argument(default=1, traced=True)

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return ("over_selection",)

    def check(self) -> None:
        if self.stragglers == "partial" and self.deadline is None:
            raise InputError("Synchronous has stragglers only when it has a deadline; give deadline=SECONDS.")

    @property
    def cuts_work_short(self) -> bool:
        return self.stragglers == "partial"

    @property
    def entanglement(self) -> str | None:
        if self.over_selection:
            return "over-selection takes only the first to report"
        return "a round needs a minimum of reports" if self.min_reports > 1 else None

    def bind(self, participation: Participation, fleet: Fleet, num_clients: int, model_bytes: int) -> Bound:
        wanted = participation.places(num_clients)
        if self.min_reports > wanted:
            raise InputError(
                f"Synchronous's min_reports is {self.min_reports:,}, and {participation} gives at most "
                f"{wanted:,} reports; lower min_reports, or draw more clients."
            )
        called = self._over_selected(participation, num_clients) if self.over_selection else participation
        sampler = called.bind(num_clients)
        return Bound((sampler, wanted), sampler.places, participation.mean_cohort(num_clients))

    def _over_selected(self, participation: Participation, num_clients: int) -> Uniform:
        if not isinstance(participation, Uniform):
            raise InputError(
                f"Synchronous's over_selection takes a fixed number of reports, and {participation} fixes "
                "none; use participation=Uniform(cohort=...)."
            )
        called = math.ceil(round(participation.cohort * (1 + self.over_selection), 6))
        if called > num_clients:
            raise InputError(
                f"Synchronous's over_selection calls {called:,} clients for {participation}, and there are "
                f"{num_clients:,}; lower over_selection or the cohort."
            )
        return participation.replace(cohort=called)

    def run_round(self, plan: Plan, state: State, layout: Layout) -> tuple[State, Tally]:
        clock, made, seconds = self._call(plan, state.schedule, state.round)
        jobs = make_jobs(plan, state.clients, made.cohort, made.steps, state.round)
        if self.cuts_work_short:
            jobs = jobs._replace(planned=made.planned)
        done = exchange(plan, layout, state, Broadcast.of(state.server), jobs, made.called, self.min_reports)
        after = end_round(plan, state, step_server(plan, state.server, done.received, state.round), done)
        return after._replace(schedule=clock), Tally(done.counts.packed(), seconds, done.hidden)

    def rehearse(self, plan: Plan, schedule: Any, this_round: jax.Array) -> tuple[Any, Spans, jax.Array]:
        clock, made, seconds = self._call(plan, schedule, this_round)
        return clock, made.spans(), seconds

    def _call(self, plan: Plan, clock: Any, this_round: jax.Array) -> tuple[Any, Call, jax.Array]:
        sampler, wanted = plan.sampler
        cohort = calling.draw_cohort(plan, sampler, clock, plan.stream(Purpose.SAMPLING, this_round))
        coins = plan.stream(Purpose.FLEET, this_round)
        made = calling.call(plan, cohort, coins, self.deadline, self.cuts_work_short)
        if self.over_selection:
            arrivals = jnp.where(made.steps > 0, made.ends, jnp.inf)
            order = jnp.argsort(arrivals)
            made = made.cut_at(arrivals[order[wanted - 1]], jnp.argsort(order) < wanted)
            used = cohort.expected_draws * wanted / sampler.places
            made = made._replace(cohort=cohort._replace(expected_draws=used))
        seconds = calling.duration(plan, made, clock)
        return plan.devices.later(clock, seconds), made, seconds
