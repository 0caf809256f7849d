"""A workload as a `fedjax_sim` experiment."""

from typing import Any

import numpy as np

import fedjax_sim as fs
from benchmarks.workloads import Data, TheoryGrid, Workload
from fedjax_sim.algorithms import Client, Inbox, Local, Report, Server, Vector

MODELS = {"linear": fs.models.Linear(), "mlp": fs.models.MLP(hidden=(200, 200)), "cnn": fs.models.CNN()}


def arrays(data: Data) -> fs.data.Arrays:
    return fs.data.Arrays(x=data.x, y=data.y, clients=np.repeat(np.arange(len(data.sizes)), data.sizes))


def experiment(
    workload: Workload, data: Data, rounds: int, eval_examples: int | None = None
) -> fs.Experiment:
    """It is evaluated before the first round and after the last, and not between."""
    return fs.Experiment(
        task=fs.tasks.Classification(
            data=arrays(data), model=MODELS[workload.model], grad_norm=False, eval_examples=eval_examples
        ),
        algorithm=fs.algorithms.FedAvg(
            lr=workload.lr, local_epochs=workload.epochs, batch_size=workload.batch_size
        ),
        participation=fs.participation.Uniform(cohort=workload.cohort),
        rounds=rounds,
        eval_every=(),
    )


def quadratics(grid: TheoryGrid) -> tuple[fs.Experiment, dict[str, tuple[float, ...]]]:
    """The experiment and the paths to sweep it over."""
    base = fs.Experiment(
        task=fs.tasks.RandomQuadratic(num_clients=grid.num_clients, dim=grid.dim, noise=grid.noise),
        algorithm=fs.algorithms.FedAvg(local_steps=1),
        participation=fs.participation.Uniform(cohort=grid.cohort),
        rounds=grid.rounds,
        eval_every=grid.eval_every,
    )
    return base, {
        "algorithm.lr": grid.lrs,
        "algorithm.local_steps": grid.steps,
        "task.heterogeneity": grid.heterogeneities,
    }


def crowd(cohort: int) -> fs.Experiment:
    """W1's model on ten times as many generated clients as the cohort has. Each takes five steps."""
    data = fs.data.Synthetic(num_clients=10 * cohort, examples_per_client=50, stored=False)
    return fs.Experiment(
        task=fs.tasks.Classification(data=data, grad_norm=False),
        algorithm=fs.algorithms.FedAvg(lr=0.01, local_steps=5, batch_size=10),
        participation=fs.participation.Uniform(cohort=cohort),
        eval_every=(),
    )


class Remember(fs.algorithms.Algorithm):
    """A user's algorithm, with state on both sides: it steps along every client's latest update."""

    def init_server(self, params: Vector) -> Server:
        return Server(params, private=params.zeros_like())

    def init_client(self, params: Vector) -> Vector:
        return params.zeros_like()

    def client_finish(self, local: Local, client: Client) -> Report:
        update = local.params - client.params
        return Report(update, extra=update - client.state, state=update)

    def server_step(self, server: Server, inbox: Inbox) -> Server:
        step = server.private + inbox.extra
        return Server(server.params + inbox.lr * step, private=server.private + inbox.total_extra)


def small(case: str, rounds: int) -> fs.Experiment:
    """Twenty noisy quadratics, of which five take five steps in a round."""
    work: dict[str, Any] = {"lr": 0.02, "local_steps": 5}
    cases: dict[str, dict[str, Any]] = {
        "FedAvg": {},
        "SCAFFOLD with top-k": {
            "algorithm": fs.algorithms.Scaffold(**work),
            "compression": fs.compression.TopK(fraction=0.3),
        },
        "asynchronous": {
            "participation": fs.participation.Full(),
            "fleet": fs.fleets.Fleet(seconds_per_step=fs.fleets.LogNormal()),
            "protocol": fs.protocols.Asynchronous(concurrency=10, buffer=5),
        },
        "a user's algorithm": {"algorithm": Remember(**work)},
    }
    usual: dict[str, Any] = {
        "algorithm": fs.algorithms.FedAvg(**work),
        "participation": fs.participation.Uniform(cohort=5),
    }
    task = fs.tasks.RandomQuadratic(num_clients=20, dim=10, noise=0.1)
    return fs.Experiment(task=task, rounds=rounds, eval_every=max(1, rounds // 10), **usual | cases[case])
