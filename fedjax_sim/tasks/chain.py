"""The example of Theorem 4 in Li, Huang, Yang, Wang and Zhang (ICLR 2020)."""

import numpy as np

from fedjax_sim.core.arguments import Count, NonNegative, Positive
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.tracing import numpy_for
from fedjax_sim.tasks.base import Task
from fedjax_sim.tasks.quadratic import StoredQuadratics

MAX_NUMBERS = 10**8


class ChainQuadratic(Task):
    """Li et al.'s ridge regression, on which FedAvg with a fixed step size stops short of the optimum.

    The coordinates lie on a chain, and each client holds the Laplacian A_k of one stretch of it, with 1
    added at the chain's two ends. F_k(w) = 1/2 w'(A_k + l2 I) w - b_k'w up to a constant, where b is the
    first unit vector for the first client and 0 for the others.

    Args:
        links: how many links of the chain each client holds. The dimension is num_clients * links + 1.
        noise: the standard deviation added to each coordinate of each local gradient.
    """

    num_clients: Count = 5
    links: Count = 4
    l2: Positive = 2e-4
    noise: NonNegative = 0.0

    def build(self) -> Problem:
        dim = self.num_clients * self.links + 1
        if self.num_clients * dim**2 > MAX_NUMBERS:
            raise InputError(
                f"ChainQuadratic's Hessians would hold {self.num_clients * dim**2:,} numbers, above the "
                f"limit of {MAX_NUMBERS:,}; lower num_clients or links."
            )
        differences = np.diff(np.eye(dim), axis=0).reshape(self.num_clients, self.links, dim)
        hessians = differences.mT @ differences
        hessians[0, 0, 0] += 1
        hessians[-1, -1, -1] += 1
        hessians = self.l2 * np.eye(dim) + hessians
        first = numpy_for(self.l2).linalg.solve(hessians[0], np.eye(dim)[0])
        optima = first * (np.arange(self.num_clients) == 0)[:, None]
        shares = np.full(self.num_clients, 1 / self.num_clients)
        return StoredQuadratics.of(hessians, optima, shares, self.noise, np.zeros(dim))
