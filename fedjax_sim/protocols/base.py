"""What every protocol provides."""

import enum
from typing import Any, ClassVar, NamedTuple

import jax

from fedjax_sim.algorithms.base import Server
from fedjax_sim.core.part import Part
from fedjax_sim.engine.layout import Layout
from fedjax_sim.fleets.fleet import Fleet
from fedjax_sim.participation import Participation
from fedjax_sim.stages.plan import Memory, Plan, State
from fedjax_sim.stages.tally import Tally


class Fate(enum.IntEnum):
    """How a client's turn ended."""

    NOT_CALLED = 0
    REPORTED = 1
    PARTIAL = 2
    DROPPED_OUT = 3
    TOO_LATE = 4
    UNFINISHED = 5


class Spans(NamedTuple):
    """The turns that ended in a round, with times in seconds from the round's start."""

    client: jax.Array
    start: jax.Array
    end: jax.Array
    fate: jax.Array
    steps: jax.Array
    staleness: jax.Array
    group: jax.Array


class Bound(NamedTuple):
    """A protocol's arrays, the most messages in one of its aggregates, and about how many are in each."""

    sampler: Any
    places: int
    cohort: float


class Protocol(Part, module="protocols"):
    """When clients work, and when the server steps. A round is one step of the server."""

    # Whether a round is one cohort's exchange with one server, on the current model.
    is_single_exchange: ClassVar[bool] = False
    # Whether a cohort starts together, as agreeing on masks needs.
    starts_together: ClassVar[bool] = True
    # Whether it adds updates to models itself, and so needs them to be changes of the model.
    mixes_models: ClassVar[bool] = False
    # Whether its clock moves in a loop over events, which cannot be differentiated.
    follows_events: ClassVar[bool] = False
    gauges: ClassVar[tuple[str, ...]] = ()

    @property
    def turns(self) -> int | None:
        """The most times that a client works for one round, or None if nothing bounds that."""
        return 1

    @property
    def exchanges(self) -> int:
        """How many aggregates a round takes."""
        return 1

    @property
    def edge_servers(self) -> int:
        """How many servers stand between the clients and the cloud."""
        return 0

    @property
    def cuts_work_short(self) -> bool:
        """Whether a client may report after fewer steps than it was asked for."""
        return False

    @property
    def entanglement(self) -> str | None:
        """How one client's presence can decide whether another's update is used, if it can."""
        return None

    def bind(self, participation: Participation, fleet: Fleet, num_clients: int, model_bytes: int) -> Bound:
        """Made ready for a population. Raises `InputError` if the parts do not fit."""
        raise NotImplementedError

    def first_schedule(self, plan: Plan) -> Any:
        """`State.schedule` before the first round."""
        return plan.devices.first_clock()

    def first_held(self, plan: Plan, server: Server, memory: Memory) -> Any:
        """`State.held` before the first round."""
        return None

    def run_round(self, plan: Plan, state: State, layout: Layout) -> tuple[State, Tally]:
        """The state after one more round."""
        raise NotImplementedError

    def rehearse(self, plan: Plan, schedule: Any, this_round: jax.Array) -> tuple[Any, Spans, jax.Array]:
        """A round with no training: the next schedule, who worked when, and the seconds that it took."""
        raise NotImplementedError

    def unfinished(self, plan: Plan, schedule: Any, rounds: jax.Array) -> Spans | None:
        """The turns that are still going on after so many rounds, if any can be. They end at 0 seconds."""
        return None
