"""A generated population of quadratics, with a dial for each source of difficulty."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.arguments import BelowOne, Bound, Count, NonNegative, Seed
from fedjax_sim.core.population import Equal
from fedjax_sim.core.problem import Problem, Shape
from fedjax_sim.core.streams import Purpose, Stream
from fedjax_sim.core.tracing import numpy_for, unless_zero
from fedjax_sim.tasks.base import Task, starting_point
from fedjax_sim.tasks.quadratic import QuadraticProblem


class GeneratedQuadratics(QuadraticProblem, kw_only=True):
    """Client k is a function of (seed, k).

    Clients 2j and 2j + 1 depart from F's Hessian, and from its zero gradient at w*, by opposite amounts.
    The mean Hessian and w* are then exact for any population, with no pass over it.
    """

    seed: Any
    heterogeneity: Any
    hessian_spread: Any

    def client(self, client_id: jax.Array) -> Any:
        stream = Stream.of(self.seed).fold(Purpose.POPULATION, client_id // 2)
        unpaired = client_id // 2 == self.population.num_clients // 2
        side = jnp.where(unpaired, 0, 1 - 2 * (client_id % 2))
        tilt = side * (2 * stream.fold(0).uniform(self.optimum.shape) - 1)
        # Where a client is stiffer, its optimum lies on one fixed side of w*. Were the two independent,
        # clients' drifts would cancel, and FedAvg's bias would vanish as the population grew.
        pull = jnp.sign(tilt) * jnp.abs(stream.fold(1).normal(self.optimum.shape))
        stiffness = 1 + self.hessian_spread * tilt
        return self.hessian * stiffness, self.optimum + self.heterogeneity * pull / stiffness


class RandomQuadratic(Task):
    """Random quadratics for any number of clients. Nothing is stored for a client, and the gap is exact.

    F's Hessian H is diagonal, with entries spread geometrically from 1 down to 1 / condition, and w* is
    standard normal. Each F_k is shifted by a constant so that F* = 0.

    Args:
        heterogeneity: the spread of the optima: client k's gradient at w* is this times H times a standard
            normal vector.
        hessian_spread: each entry of H_k is H's times a uniform number from 1 - this to 1 + this. FedAvg
            drifts only where both spreads are above 0.
        condition: the condition number of H.
        noise: the standard deviation added to each coordinate of each local gradient.
        init: the first iterate, or one number for all its coordinates.
    """

    num_clients: Count = 100
    dim: Count = 10
    heterogeneity: NonNegative = 1.0
    hessian_spread: BelowOne = 0.5
    condition: Annotated[float, Bound(lambda x: x >= 1, "of at least 1")] = 10.0
    noise: NonNegative = 0.0
    init: float | np.ndarray = 0.0
    seed: Seed = 0

    def check(self) -> None:
        starting_point(self, self.init, self.dim)

    def build(self) -> Problem:
        return GeneratedQuadratics(
            population=Equal(self.num_clients),
            shape=Shape(watch_gradients=True),
            noise=unless_zero(self.noise),
            start=starting_point(self, self.init, self.dim),
            hessian=numpy_for(self.condition).geomspace(1.0, 1 / self.condition, self.dim),
            optimum=np.random.default_rng(self.seed).standard_normal(self.dim),
            least=0.0,
            seed=np.uint32(self.seed),
            heterogeneity=self.heterogeneity,
            hessian_spread=self.hessian_spread,
        )
