"""Quadratics, where everything has a closed form."""

from typing import Any

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.arguments import NonNegative
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.population import Equal, Listed
from fedjax_sim.core.problem import Problem, Shape, Team
from fedjax_sim.core.streams import Stream
from fedjax_sim.core.tracing import is_traced, numpy_for, unless_zero
from fedjax_sim.core.vector import Vector
from fedjax_sim.tasks.base import Task, client_weights, numbers, starting_point


def _times(hessian: Any, vector: Any) -> Any:
    return hessian * vector if hessian.ndim == 1 else (hessian * vector).sum(-1)


class QuadraticProblem(Problem, kw_only=True):
    """Client k's gradient is H_k (w - a_k), where `client` gives (H_k, a_k).

    A Hessian is a matrix, or a vector that holds its diagonal. `hessian`, `optimum` and `least` are F's
    Hessian, w* and F*, so the gap is a quadratic form in w - w* and never a difference of losses.
    """

    start: Any
    hessian: Any
    optimum: Any
    least: Any

    def init(self, stream: Stream) -> Any:
        return self.start

    def gradient(self, params: Any, client: Any, rows: Any, weights: jax.Array) -> Any:
        hessian, optimum = client
        return _times(hessian, params - optimum)

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        error = params - self.optimum
        gradient = _times(self.hessian, error)
        gap = error @ gradient / 2
        return {
            "train_loss": self.least + gap,
            "gap": gap,
            "distance": Vector(error).norm(),
            "grad_norm_sq": gradient @ gradient,
        }

    def pooled(self) -> Problem:
        shared = {
            name: getattr(self, name) for name in ("shape", "noise", "start", "hessian", "optimum", "least")
        }
        return StoredQuadratics(
            population=Equal(1), hessians=self.hessian[None], optima=self.optimum[None], **shared
        )


class StoredQuadratics(QuadraticProblem, kw_only=True):
    hessians: Any
    optima: Any

    @classmethod
    @jax.default_matmul_precision("highest")
    def of(
        cls, hessians: np.ndarray, optima: np.ndarray, shares: np.ndarray, noise: float, start: np.ndarray
    ) -> "StoredQuadratics":
        """Solves for F's optimum in float64. Where traced Hessians leave it none, it is NaN."""
        xp = numpy_for(hessians, optima, shares)
        each = "ki,ki->ki" if hessians.ndim == 2 else "kij,kj->ki"
        hessian = xp.tensordot(shares, hessians, 1)
        diagonal = hessian.ndim == 1
        eigenvalues = xp.sort(hessian) if diagonal else xp.linalg.eigvalsh(hessian)
        is_singular = eigenvalues[0] <= 1e-14 * abs(eigenvalues[-1])
        if xp is np and is_singular:
            raise InputError(
                f"The clients' mean Hessian has the eigenvalue {eigenvalues[0]:.3g}, so F has no single "
                "minimum; make it positive definite, for instance by adding a small multiple of the identity."
            )
        pull = shares @ xp.einsum(each, hessians, optima) * xp.where(is_singular, np.nan, 1)
        optimum = pull / hessian if diagonal else xp.linalg.solve(hessian, pull)
        errors = optimum - optima
        return cls(
            population=Listed.of(np.ones(len(shares)), shares),
            shape=Shape(watch_gradients=True),
            noise=unless_zero(noise),
            start=start,
            hessian=hessian,
            optimum=optimum,
            least=shares @ (errors * xp.einsum(each, hessians, errors)).sum(1) / 2,
            hessians=hessians,
            optima=optima,
        )

    def client(self, client_id: jax.Array) -> Any:
        return trees.take((self.hessians, self.optima), self.row_of(client_id))

    def shards(self, count: int) -> list[Problem]:
        ids = np.minimum(
            np.arange(0, len(self.optima), count) + np.arange(count)[:, None], len(self.optima) - 1
        )
        return [
            self.replace(stride=count, hessians=self.hessians[own], optima=self.optima[own]) for own in ids
        ]


class Quadratic(Task):
    """F_k(w) = 1/2 (w - a_k)' H_k (w - a_k), with the Hessians and optima that you give.

    Args:
        hessians: for each client a symmetric matrix, a diagonal, or one number.
        optima: a_k, a row for each client; or one number each, in one dimension.
        weights: p_k, which are scaled to sum to 1. Equal by default.
        noise: the standard deviation added to each coordinate of each local gradient.
        init: the first iterate, or one number for all its coordinates.
    """

    hessians: np.ndarray
    optima: np.ndarray
    weights: np.ndarray | None = None
    noise: NonNegative = 0.0
    init: float | np.ndarray = 0.0

    def check(self) -> None:
        self.build()

    def build(self) -> Problem:
        hessians, optima = numbers(self, "hessians", self.hessians), numbers(self, "optima", self.optima)
        optima = optima[:, None] if optima.ndim == 1 else optima
        clients, dim = optima.shape[:2]
        if optima.ndim != 2 or hessians.shape not in ((clients,), (clients, dim), (clients, dim, dim)):
            raise InputError(
                f"Quadratic's hessians have the shape {hessians.shape} and its optima {self.optima.shape}; "
                "for N clients in d dimensions give optima (N, d), and hessians (N, d, d), (N, d) or (N,)."
            )
        if hessians.ndim == 1:
            hessians = hessians[:, None].repeat(dim, axis=1)
        if hessians.ndim == 3:
            lopsided = abs(hessians - hessians.mT).max((1, 2)) > 1e-5 * abs(hessians).max((1, 2))
            if not is_traced(hessians) and lopsided.any():
                raise InputError(
                    f"Quadratic's hessians[{lopsided.argmax()}] is not symmetric; use (H + H.T) / 2."
                )
            hessians = (hessians + hessians.mT) / 2
        shares = client_weights(self, self.weights, np.ones(clients))
        return StoredQuadratics.of(hessians, optima, shares, self.noise, starting_point(self, self.init, dim))
