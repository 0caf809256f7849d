"""What a round takes and gives: the plan, the state between rounds, and what happened in one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fedjax_sim.algorithms.base import Algorithm, Partly, Server
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.problem import ALONE, Equal, Problem, Team, static
from fedjax_sim.core.programs import Program
from fedjax_sim.core.streams import Purpose, Stream
from fedjax_sim.core.tracing import LoopLengths
from fedjax_sim.core.trees import Vector
from fedjax_sim.engine.dense import Dense
from fedjax_sim.models.network import Weights


@dataclasses.dataclass(frozen=True)
class Cost:
    """The gradients that a client's turn evaluates. One on all its examples counts as a pass of batches.

    Attributes:
        batches, passes: those of a batch and of all examples, in each step.
        more_batches, more_passes: those before and after the steps.
        trains: whether it takes steps. An answer to a question counts as one step.
    """

    batches: int = 1
    passes: int = 0
    more_batches: int = 0
    more_passes: int = 0
    trains: bool = True

    def of(self, batches_a_pass: Any) -> tuple[Any, Any]:
        """How many batches' gradients a step takes, and how many the rest of the turn."""
        return (
            self.batches + self.passes * batches_a_pass,
            self.more_batches + self.more_passes * batches_a_pass,
        )


class Plan(struct.PyTreeNode, kw_only=True):
    """An experiment as the argument of a program. Plans of one structure and shapes share that program.

    Attributes:
        trainer, pipeline, models: a `client.Trainer`, a `pipeline.Pipeline` and a `models.GlobalModel`.
        protocol, sampler, devices: the experiment's protocol, what its `bind` gave, and the bound fleet.
        routes: for each exchange of a round that has several, its `protocols.exchanges.Route`.
        codecs: for an algorithm that calls the compressor, a codec for each length of vector.
        start: the first parameters, if they are not the task's own.
        halted: whether the run has diverged, in a program that cannot stop for it.
        max_cohort: the most messages in one aggregate.
        team, lanes: the devices that share the run, and how many clients each trains side by side.
        dense: the length of the loop over local steps, or None for the lanes' queue.
        widest: a bound on the clients' sizes, for an algorithm that needs all their examples at once.
        hides_shares: whether clients must not learn p_k, and get 1 / N for it.
        own_metrics: from a plan and a state to the algorithm's own metrics, if it has any.
    """

    problem: Problem
    algorithm: Algorithm
    seed: Any
    trainer: Any
    models: Any
    pipeline: Any = None
    protocol: Any = None
    sampler: Any = None
    devices: Any = None
    routes: Any = None
    codecs: Any = None
    start: Any = None
    halted: Any = None
    max_cohort: int = static(1)
    team: Team = static(ALONE)
    lanes: int = static(1)
    dense: Dense | None = static(None)
    lengths: LoopLengths = static(LoopLengths())
    cost: Cost = static(Cost())
    widest: int | None = static(None)
    hides_shares: bool = static(False)
    matmul_precision: str = static("highest")
    average: str | None = static(None)
    metrics: tuple[tuple[str, Callable[[Any], Any]], ...] = static(())
    own_metrics: Callable[..., Any] | None = static(None)
    _has_user_code: bool = static(False)

    @property
    def num_clients(self) -> int:
        return self.problem.population.num_clients

    @property
    def shards(self) -> int:
        """Among how many of the team's devices the clients' examples and state are divided."""
        return self.team.size if self.problem.stride > 1 else 1

    @property
    def batch_size(self) -> int | None:
        """The examples in a local step, or None if a step takes all of a client's."""
        size, largest = self.algorithm.batch_size, self.problem.shape.largest
        is_whole = size is None or (size >= largest and self.algorithm.batch_order != "independent")
        return None if is_whole or largest == 1 else size

    def local_steps(self, ids: jax.Array) -> jax.Array:
        """How many steps these clients are asked for. One with no data, or padding, takes none."""
        work = jnp.asarray(self.algorithm._local_work, jnp.int32)
        work = trees.take(work, ids) if work.ndim else work
        sizes = jnp.where(ids < self.num_clients, self.problem.population.size(ids), 0)
        if self.algorithm.local_steps is not None or self.batch_size is None:
            return jnp.where(sizes > 0, work, 0)
        return work * jax.lax.div(sizes + (self.batch_size - 1), jnp.int32(self.batch_size))

    @property
    def has_own_steps(self) -> bool:
        """Whether the algorithm sets the number of local steps anew in each round."""
        return self.algorithm._overrides("steps_in_round")

    def steps_in_round(self, ids: jax.Array, this_round: jax.Array) -> jax.Array:
        """`local_steps`, or what the algorithm makes of them in this round."""
        planned, population = self.local_steps(ids), self.problem.population
        if not self.has_own_steps:
            return planned
        shown = Equal(self.num_clients) if self.hides_shares else population

        def of_client(client_id: jax.Array, steps: jax.Array) -> jax.Array:
            client: Any = Partly(
                "steps_in_round",
                id=lambda: client_id,
                size=lambda: population.size(client_id),
                share=lambda: shown.share(client_id),
                round=lambda: this_round,
                steps=lambda: steps,
                key=lambda: self.stream(Purpose.CLIENT, this_round, client_id, Purpose.SAMPLING).key(),
                shared_key=lambda: self.shared_key(this_round),
            )
            own = jnp.asarray(self.algorithm.steps_in_round(client))
            if own.ndim or not jnp.issubdtype(own.dtype, jnp.integer):
                raise InputError(
                    f"{type(self.algorithm).__name__}.steps_in_round gives {own.dtype}{list(own.shape)}; "
                    "give one whole number, as from .astype(int)."
                )
            return jnp.where(steps > 0, jnp.clip(own, 0, 2**31 - 1), 0).astype(jnp.int32)

        return jax.vmap(of_client)(ids, planned)

    def gradients(self, ids: jax.Array) -> tuple[Any, Any]:
        """`Cost.of`, for these clients."""
        if self.batch_size is None:
            return self.cost.of(1)
        return self.cost.of(-(-self.problem.population.size(ids) // self.batch_size))

    def work(self, ids: jax.Array) -> tuple[Any, Any]:
        """`gradients`, as the clock counts them: a step that takes no gradient still takes time."""
        each_step, once = self.gradients(ids)
        return jnp.maximum(each_step, int(self.cost.trains)).astype(float), once

    def seconds(self, ids: jax.Array, steps: jax.Array) -> jax.Array:
        """From these clients' call to the arrival of their messages, after so many steps."""
        if self.cost != Cost():
            each_step, once = self.work(ids)
            steps = steps * each_step + once
        return self.devices.seconds(ids, steps)

    def evaluated(self, state: "State") -> "State":
        """The state without the large parts that no metric reads, which a conditional would copy."""
        return state if self.own_metrics else self.models.evaluated(state)

    def shared_key(self, this_round: jax.Array) -> jax.Array:
        """The key of a round that the server and all clients have."""
        return self.stream(Purpose.SERVER, this_round).key()

    def stream(self, purpose: Purpose, *labels: Any) -> Stream:
        return Stream.of(self.seed).fold(purpose, *labels)

    def weight_shapes(self) -> Weights:
        return _first_weights.eval_shape(self.problem, Stream(np.uint32(0), np.uint32(0)))  # type: ignore[arg-type]

    def first_weights(self) -> Weights:
        weights = _first_weights(self.problem, self.stream(Purpose.INIT))
        return weights if self.start is None else weights._replace(params=self.start)


@Program
def _first_weights(problem: Problem, stream: Stream) -> Weights:
    """Jitted, so that a model is traced once for all who ask."""
    return Weights(problem.init(stream), problem.first_statistics(stream))


class State(NamedTuple):
    """Everything that a later round or an evaluation depends on. Checkpoints store it by these names.

    Attributes:
        round: how many rounds are done.
        server: the algorithm's state at the server.
        clients: what clients keep, by name, with a row for each client that this device holds.
        memory: what the pipeline's stages keep at the server, by name.
        schedule: the protocol's clock and queue, which never depend on the model.
        held: the models that the protocol holds beside the server's.
        average: the averaged iterate, or None.
        gauges: metrics that the last round left, by name.
        owed: what rounding has left out of `average`.
    """

    round: jax.Array
    server: Server
    clients: dict[str, Any]
    memory: dict[str, Any]
    schedule: Any
    held: Any
    average: Vector | None
    gauges: dict[str, jax.Array]
    owed: Vector | None = None

    @classmethod
    def bare(cls, this_round: jax.Array, server: Server, clients: dict[str, Any]) -> "State":
        """For clients that train outside any protocol."""
        return cls(this_round, server, clients, {}, None, None, None, {})


class Broadcast(NamedTuple):
    """What a client receives: the fields of `Server` that are not private."""

    params: Vector
    shared: Any
    statistics: Any = None

    @classmethod
    def of(cls, server: Server) -> "Broadcast":
        return cls(server.params, server.shared, server.statistics)


class Job(NamedTuple):
    """One client's work in an exchange, or a cohort's with a row for each. A job of no `steps` is skipped.

    Attributes:
        share, weight: its p_k, and what its message counts for in the aggregate.
        state: its row of `State.clients`.
        marks: what stages have noted of it in `Stage.enrol`, by name.
        planned: the steps that it was asked for, if it may take fewer.
        round: the round in which it began, if that may be an earlier one.
        turn: how often it had already begun in that round, if it may have.
        origin: which row of the exchange's models it starts from, if there are several.
        discount: what its update is multiplied by for being stale.
    """

    id: jax.Array
    size: jax.Array
    share: jax.Array
    weight: jax.Array
    steps: jax.Array
    state: dict[str, Any]
    marks: dict[str, Any]
    planned: jax.Array | None = None
    round: jax.Array | None = None
    turn: jax.Array | None = None
    origin: jax.Array | None = None
    discount: jax.Array | None = None


class Counts(NamedTuple):
    """How often things happened in a round. The host adds these up, since 32 bits would overflow.

    Attributes:
        called: clients that were sent the model.
        uploads: those whose message arrived, and `workers` those of them that the server did not discard.
        gradients: the workers' local steps.
        rejected: messages that held NaN or infinity.
        dropped: clients whose work was lost, late or too stale.
        skipped: 1 if the server took no messages.
        edges: edge servers that reported to the cloud.
    """

    called: Any = 0
    uploads: Any = 0
    workers: Any = 0
    gradients: Any = 0
    rejected: Any = 0
    dropped: Any = 0
    skipped: Any = 0
    edges: Any = 0

    @classmethod
    def of(cls, packed: Any) -> "Counts":
        """The inverse of `packed`, along an array's last axis."""
        return cls(*(packed[..., place] for place in range(len(cls._fields))))

    def packed(self) -> jax.Array:
        """As one array, which a log stores in one operation."""
        return jnp.stack([jnp.asarray(count).astype(jnp.uint32) for count in self])


class RoundInfo(NamedTuple):
    """What happened in a round.

    Attributes:
        counts: its `Counts`; in a log, packed.
        seconds: the simulated time that it took.
        measurements: what stages measured, by name, with a row for each of the round's exchanges.
    """

    counts: Any
    seconds: Any
    measurements: dict[str, Any]

    @classmethod
    def zero(cls, plan: Plan) -> "RoundInfo":
        measurements = trees.zeros(plan.pipeline.measurements(), plan.protocol.exchanges)
        return cls(Counts(), jnp.zeros((), float), measurements)

    def packed(self) -> "RoundInfo":
        return self._replace(counts=self.counts.packed())
