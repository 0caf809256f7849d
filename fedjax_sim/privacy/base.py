"""What every kind of differential privacy provides."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree_utils import tree_scale

from fedjax_sim.core import trees
from fedjax_sim.core.arguments import Limit, NonNegative, Positive
from fedjax_sim.core.errors import InputError, import_extra
from fedjax_sim.core.part import Part
from fedjax_sim.core.trees import Vector
from fedjax_sim.privacy import accounting
from fedjax_sim.privacy.accounting import Charge, Tally

T = TypeVar("T")

# Beyond these, a squared length leaves float32's range, and a long vector could pass as short.
LEAST_NORM, MOST_NORM = 1e-12, 1e15


def clipped(tree: T, clip_norm: jax.Array) -> tuple[T, jax.Array]:
    """The tree shortened to at most `clip_norm`, and whether it was short enough.

    One whose length is not finite becomes zero.
    """
    norm = Vector(tree).norm()
    shortened = tree_scale(clip_norm / jnp.maximum(norm, clip_norm), tree)
    return trees.select(jnp.isfinite(norm), shortened, trees.zeros(shortened)), norm <= clip_norm


Inner = Annotated[float, Limit(lambda x: 0 < x < 1, "above 0 and below 1")]
Norm = Annotated[
    float, Limit(lambda x: LEAST_NORM <= x <= MOST_NORM, f"from {LEAST_NORM:g} to {MOST_NORM:g}")
]
ADD_OR_REMOVE, REPLACE, ZERO_OUT = "add or remove", "replace", "zero out"
_CHANGES = {
    ADD_OR_REMOVE: "adding or removing one {}",
    REPLACE: "replacing one {}'s data by as much other data",
    ZERO_OUT: "replacing one {}'s updates by zeros",
}


class Deployment(NamedTuple):
    """The larger system that a run stands for: its clients, and how many a round has in the mean."""

    population: int
    cohort: int


class Turns(NamedTuple):
    """Each turn that the run's seed gives a client with data, in the order of their rounds.

    Attributes:
        round: the one that it is in, from 1.
        number: which of that client's turns it is, from 1.
        size, steps: the client's examples, and the local steps that it is asked for.
    """

    round: np.ndarray
    number: np.ndarray
    size: np.ndarray
    steps: np.ndarray


class Setting(NamedTuple):
    """The facts of a run that its privacy depends on.

    Attributes:
        sampling: "full", "poisson" or "uniform" for a sampler that is known to be one of these; else None.
        cohort: the mean number of clients drawn.
        turns: the most times that a client works in a round.
        coupling: the reason, if one client's presence can decide whether another's update is used.
        skip_chance: a bound on the chance that this happens in a round, with or without any one client.
            It is the deployment's, if the run stands for one.
        schedule: where clients add the noise and sit out rounds, their turns, or why those are not known.
        stateful: whether clients keep anything between rounds.
        largest: a bound on clients' sizes that does not depend on how examples were dealt out.
        workloads: gives each kind of client's size, and its local steps in a turn.
    """

    rounds: int
    num_clients: int
    sampling: str | None
    cohort: float
    turns: int
    coupling: str | None
    skip_chance: float
    schedule: Turns | str | None
    stateful: bool
    batch_size: int | None
    largest: int
    parameters: int
    workloads: Callable[[], tuple[np.ndarray, np.ndarray]]


class Terms(NamedTuple):
    """How a round is accounted: at the dearest of `charges`. `no_gain` is why sampling earns nothing."""

    relation: str
    charges: tuple[Charge, ...]
    no_gain: str | None = None


class Calibration(NamedTuple):
    """The noise that meets a target ε after so many rounds."""

    noise_multiplier: float
    rounds: int


class Privacy(Part, module="privacy"):
    """Clipping and Gaussian noise, with the privacy loss as the metric `epsilon`.

    Args:
        clip_norm: the most that one unit's contribution can be long.
        noise_multiplier: the noise's standard deviation over `clip_norm`. 1, unless `epsilon` is given.
        epsilon: a target for the end of the run, from which the noise is worked out.
        delta: the δ that goes with ε.
        accountant: "rdp", or the tighter and slower "pld".
    """

    unit: ClassVar[Literal["client", "example"]] = "client"
    trusts_server: ClassVar[bool] = False

    clip_norm: Norm = 1.0
    noise_multiplier: NonNegative | None = None
    epsilon: Positive | None = None
    delta: Inner = 1e-5
    accountant: Literal["rdp", "pld"] = "rdp"

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return ("epsilon", "delta")

    @property
    def limit(self) -> tuple[int, int] | None:
        """The most turns of a client and the least rounds from one to the next, if ε rests on those."""
        return None

    @property
    def deployment(self) -> Deployment | None:
        """What ε is for, if not the run itself."""
        return None

    @property
    def metric(self) -> str:
        """The name that ε has among the metrics."""
        return "deployment_epsilon" if self.deployment else "epsilon"

    def noise_in_run(self, noise_multiplier: float, cohort: float) -> float:
        """The multiplier that gives the mean of this cohort as much noise as the deployment's has."""
        return noise_multiplier * cohort / self.deployment.cohort if self.deployment else noise_multiplier

    def check(self) -> None:
        if self.noise_multiplier is not None and self.epsilon is not None:
            raise InputError(
                f"{type(self).__name__} has both noise_multiplier and epsilon, and each decides the other; "
                "set one of them to None."
            )

    def terms(self, setting: Setting) -> tuple[Terms, ...]:
        """The sound ways to account a run, of which the cheapest counts. Raises `InputError` if none is."""
        raise NotImplementedError

    def mechanism(self, setting: Setting, noise_multiplier: float) -> Any:
        """The `Stage` or the `Trainer` that clips and adds noise."""
        raise NotImplementedError

    def account(self, setting: Setting, kept: Calibration | None = None) -> "Account":
        """A run's account, with the noise calibrated if ε was given. A run that goes on has it `kept`."""
        import_extra("dp_accounting", "privacy", type(self).__name__)
        ways, rounds = self.terms(setting), setting.rounds
        if self.epsilon is None or not (kept or rounds):
            given = 1.0 if self.noise_multiplier is None else self.noise_multiplier
            return Account(self, ways, rounds, given, setting.cohort)
        if kept is None:
            noise = min(
                accounting.calibrate(way.charges, self.epsilon, self.delta, rounds, self.accountant)
                for way in ways
            )
            if noise == math.inf:
                raise InputError(
                    f"No noise multiplier up to {accounting.MOST_NOISE:,.0f} reaches "
                    f"epsilon={self.epsilon:g} in {rounds:,} rounds by accountant={self.accountant!r}; raise "
                    "epsilon or delta, or use fewer rounds."
                )
            kept = Calibration(float(noise), rounds)
        return Account(self, ways, rounds, kept.noise_multiplier, setting.cohort, kept)


@dataclasses.dataclass(frozen=True, eq=False)
class Account:
    """What a run of up to so many `rounds`, with this mean `cohort`, costs in privacy."""

    privacy: Privacy
    ways: tuple[Terms, ...]
    rounds: int
    noise_multiplier: float
    cohort: float
    calibration: Calibration | None = None

    @functools.cached_property
    def terms(self) -> Terms:
        """The way that is cheapest at the last round. All rounds take it, so that they share a relation."""
        if len(self.ways) == 1:
            return self.ways[0]
        return min(self.ways, key=lambda way: self._spent(way.charges, [self.rounds])[0])

    def epsilons(self, rounds: np.ndarray) -> np.ndarray:
        """ε after each of these numbers of rounds."""
        return self._spent(self.terms.charges, rounds)

    def _spent(self, charges: tuple[Charge, ...], rounds: Any) -> np.ndarray:
        noise, privacy = self.noise_multiplier, self.privacy
        return accounting.epsilons(charges, noise, privacy.delta, np.asarray(rounds), privacy.accountant)

    def _gains(self, epsilon: float, rounds: int) -> bool:
        """Whether the ε after so many rounds is less than it would be with no sampling."""
        sampled = [charge for charge in self.terms.charges if charge.is_sampled][-1:]
        whole = tuple(charge._replace(rate=1.0, subset=None) for charge in sampled)
        return bool(whole and epsilon < self._spent(whole, [rounds])[0])

    def record(self, epsilon: float, rounds: int) -> dict[str, Any]:
        """What to quote with the ε after so many rounds. An infinite one is None, which JSON can hold."""
        record = {
            "epsilon": float(epsilon) if np.isfinite(epsilon) else None,
            "delta": self.privacy.delta,
            "unit": self.privacy.unit,
            "relation": self.terms.relation,
            "noise_multiplier": self.noise_multiplier,
            "accountant": self.privacy.accountant,
            "amplified": self._gains(epsilon, rounds),
        }
        if (deployment := self.privacy.deployment) is None:
            return record
        in_run = self.privacy.noise_in_run(self.noise_multiplier, self.cohort)
        whose = {"epsilon_is_for": "the deployment, not this run", "deployment": deployment._asdict()}
        return whose | record | {"noise_multiplier_in_run": in_run}

    def notes(self, epsilon: float, rounds: int, fitted: list[str]) -> tuple[str, ...]:
        """Sentences to go with `record`, given what the task `fitted` to the data."""
        unit, listed = self.privacy.unit, ", ".join(fitted)
        change, notes = _CHANGES[self.terms.relation].format(unit), []
        if deployment := self.privacy.deployment:
            in_run = self.privacy.noise_in_run(self.noise_multiplier, self.cohort)
            notes.append(
                f"epsilon is the deployment's, and not this run's: it is for {deployment.cohort:,} of "
                f"{deployment.population:,} clients a round, drawn and dropped as here. This run's "
                f"{self.cohort:,.6g} a round have a noise multiplier of {in_run:.4g}, for the same noise on "
                "their mean, and its own models have no such guarantee."
            )
        notes += [
            f"epsilon is for {change}, at delta={self.privacy.delta:g}. It covers the models, and leaves out "
            f"the other metrics{f' and what was fitted to the data: {listed}' if fitted else ''}."
        ]
        reason, charge = self.terms.no_gain, self.terms.charges[0]
        if charge.subset and 0 < epsilon < math.inf and not self._gains(epsilon, rounds):
            reason = "the bound for a cohort of this size is no lower than that for all clients"
        if reason is not None:
            notes.append(f"epsilon has no gain from sampling{' clients' * (unit == 'example')}: {reason}.")
        if isinstance(charge.repeats, Tally):
            notes.append("Each client is charged for the turns that it has with this seed, which are public.")
        if rounds < self.rounds:
            notes.append(
                f"The run ended after {rounds:,} of its {self.rounds:,} rounds. If its metrics or models "
                "decided that, epsilon does not cover the choice."
            )
        if self.calibration is not None:
            notes.append(
                f"The noise multiplier for epsilon={self.privacy.epsilon:g} after "
                f"{self.calibration.rounds:,} rounds is {self.noise_multiplier:.4g}."
            )
        return tuple(notes)
