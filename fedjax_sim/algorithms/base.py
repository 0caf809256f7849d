"""The interface of an algorithm: one client's work and the server's step, as pure functions."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algorithms.misnamed import APPLIED, redeclares, takes_arguments_of, warn_of_misnamed
from fedjax_sim.core.arguments import Count, NonNegative, Positive
from fedjax_sim.core.errors import InputError, Spelt, UnknownName, suggest
from fedjax_sim.core.part import Part, argument, returned
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.tracing import nonzero
from fedjax_sim.core.trees import Vector
from fedjax_sim.optimizers import SGD, Optimizer
from fedjax_sim.schedules import Schedule

T = TypeVar("T", bound=type)


class Server(NamedTuple):
    """What the server keeps: the model, what it sends to clients beside it, and what it keeps to itself.

    The library fills in `statistics`, such as BatchNorm's, which no algorithm needs to touch.
    """

    params: Vector
    shared: Any = None
    private: Any = None
    statistics: Any = None


class Local(NamedTuple):
    """What a client carries from one local step to the next, and forgets when the round ends."""

    params: Vector
    memory: Any = None


class Report(NamedTuple):
    """A client's result. It sends `update` and `extra`, and keeps `state` if the server takes them."""

    update: Any
    extra: Any = None
    state: Any = None


class Each(NamedTuple):
    """A round's messages, with a row for each place in the cohort.

    Attributes:
        weight: what the aggregator gives each, before any division by their sum.
        present: which rows hold a message. In the others, all but `id` is 0.
    """

    update: Vector
    extra: Any
    weight: jax.Array
    present: jax.Array
    id: jax.Array

    def __getattr__(self, name: str) -> Any:
        raise UnknownName(f"each has no {name!r}; {suggest(name, self._fields)}")


@dataclasses.dataclass(frozen=True)
class Forward(Spelt):
    """A model's pass over a batch.

    Attributes:
        losses: each example's loss, with any l2 penalty.
        outputs: the model's, or None for a task that has no model.
    """

    losses: jax.Array
    outputs: Any
    _seen: dict[str | None, Any]
    _algorithm: str

    def features(self, layer: str | None = None) -> jax.Array:
        """What the layer of this name gave. By default, what went into the last layer that has weights.

        For a model with only one such layer, the default is its outputs.
        """
        if layer in self._seen:
            return self._seen[layer]
        if not self._seen:
            raise InputError(
                f"{self._algorithm} needs a model's features, and this task's shows no inner features; use a "
                "Flax Linen model in place of Functions, or have an NNX model set self.features = "
                "nnx.Intermediate(x) as it runs."
            )
        raise InputError(f"The model has no layer {layer!r}; {suggest(layer, filter(None, self._seen))}")


class _LazyKey:
    """A field that may be given a function for its value, so that a key that nobody reads is not traced."""

    def __get__(self, instance: Any, owner: type) -> Any:
        given = self if instance is None else vars(instance)["key"]
        return given() if callable(given) else given

    def __set__(self, instance: Any, given: Any) -> None:
        vars(instance)["key"] = given


def _with_lazy_key(cls: T) -> T:
    cls.key = _LazyKey()  # type: ignore[attr-defined]
    return cls


@_with_lazy_key
@dataclasses.dataclass(frozen=True)
class Client(Spelt):
    """What a client knows during a round.

    Attributes:
        params: the server's model, as received.
        shared: the server's `shared` state, as received.
        state: what this client kept from the last round that it took part in.
        id, size, share: its number k, its count of examples n_k, and its weight p_k.
        round: the round's index, from 0.
        steps: how many local steps it takes in this round.
        lr_sum: the sum of the step sizes that it has used so far in this round.
        key: a random key for this client and round.
        full_gradient: the gradient of its F_k at any parameters, clipped and decayed as a step's is.
        public_scores: from parameters to their class scores on the task's public examples, or on the rows
            of them that a second argument lists.
    """

    params: Vector
    shared: Any
    state: Any
    id: jax.Array
    size: jax.Array
    share: jax.Array
    round: jax.Array
    steps: jax.Array
    lr_sum: jax.Array
    key: jax.Array
    full_gradient: Callable[[Vector], Vector]
    public_scores: Callable[..., jax.Array]
    _turn: Any = None

    @property
    def shared_key(self) -> jax.Array:
        """A random key for this round that all clients share. It is the server's `inbox.key`."""
        return self._turn.shared_key()

    @property
    def batch(self) -> Any:
        """All its examples, padded with repeats, as a step's are."""
        return self._turn.examples()[0]

    @property
    def weights(self) -> jax.Array:
        """What each example of `batch` counts for: 1 / n_k, and 0 for padding."""
        return self._turn.examples()[1]

    def loss(self, params: Vector) -> jax.Array:
        """Its F_k at any parameters, on all its examples, with the model as in evaluation."""
        return self._turn.loss(params)

    def forward(self, params: Vector, batch: Any) -> Forward:
        """The model with these parameters, on a batch."""
        return self._turn.forward(params, batch)

    def compress(self, vector: Vector) -> Vector:
        """A vector as the experiment's compressor would deliver it. Send the result as it is.

        An algorithm that calls this takes over: nothing else is compressed, and no error is fed back. If it
        `sums_updates`, it gets the compressor's form for error feedback, which is never scaled up.
        """
        return self._turn.compress(vector)


@_with_lazy_key
@dataclasses.dataclass(frozen=True)
class Step(Spelt):
    """One local step.

    Attributes:
        gradient: this batch's gradient at the client's current parameters, after any `max_grad_norm` and
            `weight_decay`.
        gradient_at: the same batch's gradient, with the same noise, at any parameters.
        lr: the step size.
        index: the step's place in the round, from 0.
        key: a random key for this step.
    """

    gradient: Vector
    gradient_at: Callable[[Vector], Vector]
    lr: jax.Array
    index: jax.Array
    key: jax.Array
    _turn: Any = None

    @property
    def batch(self) -> Any:
        """This step's examples, such as a pair (x, y). A short batch is padded with repeats."""
        return self._turn.examples()[0]

    @property
    def weights(self) -> jax.Array:
        """What each example of `batch` counts for. They sum to 1, and padding has 0."""
        return self._turn.examples()[1]

    @property
    def loss(self) -> jax.Array:
        """This batch's loss at the client's current parameters."""
        return self.loss_at(self._turn.params)

    def loss_at(self, params: Vector) -> jax.Array:
        """This batch's loss at any parameters."""
        return self._turn.loss(params)


@_with_lazy_key
@dataclasses.dataclass(frozen=True)
class Inbox(Spelt):
    """What reaches the server in a round.

    Attributes:
        update, extra: the clients' messages, combined by the experiment's aggregator.
        weight: the sum of the weights in those two, which is 1 unless the aggregator's need not be.
        total_update, total_extra: the sum of p_k times the message, over the clients that reported, each
            counted once. A server that tracks the mean of all clients' states adds these. With
            `scale_losses` or client-level privacy, p_k is 1 / N here. A server that sees only one
            aggregate gets that, times the sum of those clients' p_k.
        lr: the server's step size.
        round: the round's index, from 0.
        key: a random key for this round.
        public_scores: as a client's.
    """

    update: Vector
    extra: Any
    weight: jax.Array
    total_update: Vector
    total_extra: Any
    lr: jax.Array
    round: jax.Array
    key: jax.Array
    public_scores: Callable[..., jax.Array]
    _each: Each | None = None

    @property
    def each(self) -> Each:
        """Every client's message, for an algorithm that `needs_each`."""
        if self._each is None:
            raise InputError("The messages were added up as they came; set needs_each = True in your class.")
        return self._each


@dataclasses.dataclass(frozen=True)
class Clients(Spelt):
    """A round's cohort, as the server sees it. Each call of `train` or `ask` is one exchange with it.

    Attributes:
        lr, round, key: as in `Inbox`.
    """

    lr: jax.Array
    round: jax.Array
    key: jax.Array
    _exchange: Callable[..., Inbox]

    def train(
        self, server: Server, *, finish: Callable[[Local, Client], Report] | None = None, when: Any = True
    ) -> Inbox:
        """Sends the clients `server.params` and `server.shared`, and has them take their local steps.

        Args:
            server: what to send. Here `shared` may be any tree of arrays.
            finish: a method to use in place of `client_finish`.
            when: whether the exchange takes place. If not, it costs nothing, and its messages are 0.
        """
        return self._exchange(server, finish, when, trains=True)

    def ask(self, answer: Callable[[Client], Report], server: Server, *, when: Any = True) -> Inbox:
        """As `train`, with no local steps: each client sends `answer(client)`.

        That report's `update` may be None, and a `state` of None leaves the client's as it is.
        """
        return self._exchange(server, answer, when, trains=False)


class Algorithm(Part, module="algorithms"):
    """Local SGD with a plain server step. Subclasses override the methods in which they differ.

    Args:
        lr: the clients' step size, or a schedule.
        local_epochs: passes over a client's data in a round. One, unless this or `local_steps` is given.
        local_steps: steps in a round. Either may be a list, with a number for each client.
        batch_size: examples a step, or None for all of a client's. A pass's last batch may be smaller.
        batch_order: "shuffled" anew for each pass, "ordered" as stored, or "independent" draws with
            replacement, which is what most theorems assume.
        optimizer: the clients' optimiser. It starts afresh in each round.
        server_lr: the server's step size, or a schedule.
        scale_losses: multiply client k's loss by N p_k, so that the clients' plain mean is F.
        weight_decay: add this times the parameters to each of a client's gradients. No loss includes it.
        max_grad_norm: first shorten the loss's gradient to at most this length, over all layers together.
    """

    # Whether its state adds up the sent updates, which is error feedback already.
    sums_updates: ClassVar[bool] = False
    # Whether its server reads `inbox.each`. An update need then not be shaped like the server's `params`.
    needs_each: ClassVar[bool] = False

    # The library's own traits and hooks start with an underscore, which leaves plain names to subclasses.
    # These slots of an experiment have no effect on it.
    _ignores: ClassVar[tuple[str, ...]] = ()

    lr: NonNegative | Schedule = 0.1
    local_epochs: Count | np.ndarray | None = argument(default=None, traced=True)
    local_steps: Count | np.ndarray | None = argument(default=None, traced=True)
    batch_size: Count | None = None
    batch_order: Literal["shuffled", "ordered", "independent"] = "shuffled"
    optimizer: Optimizer = SGD()
    server_lr: NonNegative | Schedule = 1.0
    scale_losses: bool = False
    weight_decay: NonNegative | None = None
    max_grad_norm: Positive | None = None

    def __init_subclass__(cls, module: str | None = None) -> None:
        # A class's own constant or method of one of these names hides the argument.
        own = {
            name: ClassVar[Any]
            for name in APPLIED
            if getattr(cls, name) is not None and not redeclares(cls, name)
        }
        if own:
            cls.__annotations__ = own | inspect.get_annotations(cls)
        super().__init_subclass__(module)

    @property
    def _local_work(self) -> Any:
        """`local_steps` if that is given, and else the number of epochs."""
        return next(work for work in (self.local_steps, self.local_epochs, 1) if work is not None)

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return ("local_epochs", "local_steps")

    def check(self) -> None:
        name = type(self).__name__
        if not self.is_builtin():
            warn_of_misnamed(cast(type, type(self)), Algorithm)
        if self.local_epochs is not None and self.local_steps is not None:
            raise InputError(f"{name} has both local_epochs and local_steps; set one of them to None.")
        for work in (self.local_epochs, self.local_steps):
            if isinstance(work, np.ndarray) and not _are_counts(work):
                raise InputError(f"{name}'s local work must be whole numbers of at least 1, one a client.")
        if isinstance(self.lr, Schedule) and self.lr.per == "step" and self.local_steps is None:
            raise InputError(
                'A schedule with per="step" needs a known number of steps a round; give local_steps in '
                'place of local_epochs, or use per="round".'
            )
        if isinstance(self.server_lr, Schedule) and self.server_lr.per == "step":
            raise InputError('The server steps once a round; give the schedule of server_lr per="round".')

    def init_server(self, params: Vector) -> Server:
        """The server before the first round."""
        return Server(params)

    def init_client(self, params: Vector) -> Any:
        """The state that every client has before its first round; None for clients that keep nothing."""
        return None

    def steps_in_round(self, client: Client) -> jax.Array:
        """How many local steps a client takes, where `client.steps` are those that the arguments ask for.

        This is settled before the client is called, so it has no model, state or examples yet.
        """
        return client.steps

    def client_objective(self, params: Vector, client: Client, batch: Any, weights: jax.Array) -> jax.Array:
        """For each example of a batch, the loss that gradients are taken of. Padding has the weight 0."""
        return client.forward(params, batch).losses

    def client_start(self, client: Client) -> Local:
        """Where a client's local work begins."""
        return Local(client.params, self.optimizer.init(client.params))

    def client_direction(self, params: Vector, client: Client, step: Step) -> Vector:
        """What `client_step` hands to the optimiser as the gradient."""
        return step.gradient

    def client_step(self, local: Local, client: Client, step: Step) -> Local:
        """One local step."""
        direction = self.client_direction(local.params, client, step)
        direction = returned(direction, Vector, self, "client_direction")
        return Local(*self.optimizer.step(local.params, local.memory, direction, step.lr))

    def client_finish(self, local: Local, client: Client) -> Report:
        """What a client sends and keeps after its last step."""
        return Report(update=local.params - client.params, state=client.state)

    def client_keep(self, before: Any, sent: Report) -> Any:
        """The state to keep where compression or privacy has changed the report's messages to `sent`'s."""
        return sent.state

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        """The server after a round. It is skipped when no client reported."""
        return server._replace(params=server.params + inbox.lr * inbox.update)

    def server_round(self, server: Server, clients: Clients) -> Server:
        """The server after a round, through its exchanges with the cohort in order."""
        return self.server_step(server, clients.train(server))

    def server_metrics(self, server: Server) -> dict[str, jax.Array]:
        """Numbers to record at each evaluation, by name."""
        return {}

    def client_metrics(self, client: Client) -> dict[str, jax.Array]:
        """Numbers whose mean over all clients, with the weights p_k, is recorded at each evaluation."""
        return {}

    def _overrides(self, *methods: str) -> bool:
        """Whether it has its own version of any of these, and not an argument or a helper of that name."""
        own = [name for name in methods if getattr(type(self), name, None) is not getattr(Algorithm, name)]
        return any(
            takes_arguments_of(getattr(self, name), getattr(Algorithm, name).__get__(self)) for name in own
        )

    def _method(self, name: str) -> Callable[..., Any]:
        """Its own version of a method, if it `_overrides` that, and else `Algorithm`'s."""
        return getattr(self, name) if self._overrides(name) else getattr(Algorithm, name).__get__(self)

    def _applied(self, name: str) -> Any:
        """`weight_decay` or `max_grad_norm`, or None where a user's class has one of its own by that name."""
        return getattr(self, name) if self.is_builtin() or not redeclares(type(self), name) else None

    def _clipped_and_decayed(self, gradient: Vector, params: Vector, scale: Callable[[], Any]) -> Vector:
        """What it gets for a loss's gradient. `scale` gives what that loss has been multiplied by."""
        if (most := self._applied("max_grad_norm")) is not None:
            gradient /= jnp.maximum(1, gradient.norm() / (most * nonzero(scale())))
        if (decay := self._applied("weight_decay")) is not None:
            gradient += decay * scale() * params
        return gradient

    def _displacement(self, local: Local, client: Client, update: Vector) -> Vector:
        """How far a client's steps have moved its model, for the metric `drift`."""
        return local.params - client.params

    def _clashes(self, experiment: Any) -> Iterator[str]:
        """A sentence for each of an experiment's other parts that it cannot work with. No data is read."""
        if experiment.task.splits_columns:
            yield (
                f"{type(self).__name__} needs clients with whole examples, and the parties of "
                f"{type(experiment.task).__name__} hold columns; use VerticalSGD, or Pooled to train on the "
                "joined table."
            )

    def _task_clashes(self, task: str, problem: Problem) -> Iterator[str]:
        """A sentence for each thing that it needs and that the task of this name lacks."""
        if (count := problem.num_architectures) > 1:
            yield (
                f"{type(self).__name__} needs one architecture, and {task} lists {count} models; use FedMD "
                "or Alone."
            )

    def _trained_on(self, problem: Problem) -> Problem:
        """The task's problem, as this algorithm's clients hold it."""
        return problem

    def _bytes(self, problem: Any, params: Any, batch_size: int | None) -> tuple[int, int] | None:
        """A round's bytes up and down, if they are not those of a message and the model for each client."""
        return None


class Partly:
    """A `Client` at a moment when only some of its attributes are known. Each comes from a function."""

    def __init__(self, method: str, **known: Callable[[], Any]) -> None:
        self._method, self._known = method, known

    def __getattr__(self, name: str) -> Any:
        if name not in self._known:
            raise UnknownName(f"In {self._method}, a client has no {name!r}; {suggest(name, self._known)}")
        return self._known[name]()


def _are_counts(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype.kind in "iu" and bool(np.all((array >= 1) & (array < 2**31)))
