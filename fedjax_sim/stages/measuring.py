"""The metrics of a run as it stands."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from fedjax_sim.algorithms.base import Server
from fedjax_sim.engine.layout import Layout
from fedjax_sim.models.network import Weights
from fedjax_sim.stages.personal import client_models, global_weights
from fedjax_sim.stages.plan import ClientState, Plan, State
from fedjax_sim.tasks.supervised.clients import score_clients
from fedjax_sim.tasks.supervised.problem import SupervisedProblem


def measured(plan: Plan, state: State) -> State:
    """The state without the large parts that `measure` does not read, which a conditional would copy."""
    clients = (
        state.clients._replace(residual=None) if plan.algorithm._is_personal else ClientState(None, None)
    )
    return state._replace(clients=clients, schedule=None, held=None)


def measured_params(plan: Plan, server: Server) -> Any:
    """What a user's metric is given: the server's whole model, or else what the clients exchange."""
    weights = global_weights(plan, server)
    return server.params.tree if weights is None else weights.params


@jax.default_matmul_precision("highest")
def measure(plan: Plan, state: State, layout: Layout) -> dict[str, jax.Array]:
    """Where clients have models of their own, the names of the server's model's metrics begin `global_`."""

    def of_model(weights: Weights) -> dict[str, jax.Array]:
        problem, own = plan.problem.with_statistics(weights.statistics), {}
        if plan.adversary is not None:
            own = plan.adversary.rule.measure(problem, weights.params, layout.team, plan.adversary.tools)
        return problem.evaluate(weights.params, layout.team) | own

    def users(params: Any) -> dict[str, jax.Array]:
        return {name: jnp.reshape(function(params), ()) for name, function in plan.metrics}

    weights = global_weights(plan, state.server)
    metrics = {} if weights is None else of_model(weights)
    if plan.algorithm._is_personal:
        problem = cast(SupervisedProblem, plan.problem)
        models = client_models(plan, state.server, state.clients, state.round, layout)
        scores = score_clients(problem, models, plan.num_clients, layout.lanes, layout.team, plan.bounds)
        metrics = scores.metrics(problem) | _prefixed("global_", metrics)
    metrics |= users(measured_params(plan, state.server)) | state.gauges
    if plan.update_noise is not None and plan.update_noise.adaptation is not None:
        metrics["clip_norm"] = jnp.asarray(state.memory.clip_norm)
    if state.average is not None:
        average = state.average.tree
        metrics |= _prefixed("avg_", of_model(Weights(average, state.server.statistics)) | users(average))
    return {name: value.astype(float) for name, value in metrics.items()}


def _prefixed(prefix: str, metrics: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {prefix + name: value for name, value in metrics.items()}
