"""The memory that XLA sets aside for the gradient of a whole run, by its rounds and its local steps."""

import jax

import fedjax_sim as fs

TASKS = {
    "quadratic, 1,000 dimensions": fs.tasks.RandomQuadratic(num_clients=100, dim=1000),
    "MLP on the digits": fs.tasks.Classification(
        partition=fs.partitions.IID(num_clients=100), model=fs.models.MLP()
    ),
}
ROUNDS, STEPS = (10, 100, 1000), (5, 50, 500)


def gradient_bytes(task: fs.tasks.Task, rounds: int, steps: int) -> int:
    """The temporary memory for the derivative of the last loss by the step size. Nothing is run."""
    experiment = fs.Experiment(
        task=task,
        algorithm=fs.algorithms.FedAvg(local_steps=steps, batch_size=10),
        participation=fs.participation.Uniform(cohort=10),
        rounds=rounds,
    )

    def last_loss(lr: jax.Array) -> jax.Array:
        return fs.functional.run(experiment.replace({"algorithm.lr": lr})).metrics["train_loss"][-1]

    analysis = jax.jit(jax.grad(last_loss)).lower(0.1).compile().memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def main() -> None:
    print(f"| task | rounds | {' | '.join(f'{steps} local steps' for steps in STEPS)} |")
    print("| --- " * (2 + len(STEPS)) + "|")
    for name, task in TASKS.items():
        for rounds in ROUNDS:
            cells = (f"{gradient_bytes(task, rounds, steps) / 1e6:.2f} MB" for steps in STEPS)
            print(f"| {name} | {rounds:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
