"""Starts a contender's processes, and calls `benchmarks.worker.Worker` in them."""

import contextlib
import os
import pathlib
import pickle
import socket
import subprocess
import sys
from typing import Any, NamedTuple

from benchmarks.roster import Entry, Setup

ROOT = pathlib.Path(__file__).resolve().parent.parent
# The caller's own tuning, and any compilation cache, would favour some contenders.
_NOT_INHERITED = ("JAX_", "XLA_", "OMP_", "MKL_", "OPENBLAS_NUM_THREADS", "PFL_", "TORCHELASTIC_")
_CPU_ONLY = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PFL_PYTORCH_DEVICE": "cpu"}


class ContenderError(Exception):
    """A contender's process ended before it had answered."""


class Entrant(NamedTuple):
    """A contender with one of its set-ups."""

    name: str
    entry: Entry
    setup: Setup
    python: pathlib.Path


class Remote(contextlib.AbstractContextManager["Remote"]):
    """An entrant's processes. They all get each call, and the first speaks for them."""

    def __init__(self, entrant: Entrant, cpu_only: bool = True) -> None:
        self.entrant = entrant
        inherited = {name: v for name, v in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        chosen = {name: os.environ[name] for name in _CPU_ONLY if name in os.environ}
        self._processes = [
            subprocess.Popen(
                [entrant.python, "-m", "benchmarks.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=ROOT,
                env={**inherited, **(_CPU_ONLY if cpu_only else chosen), **entrant.setup.variables, **rank},
            )
            for rank in _ranks(entrant.setup.processes)
        ]

    def call(self, method: str, *arguments: Any) -> Any:
        return self.call_each(method, *arguments)[0]

    def call_each(self, method: str, *arguments: Any) -> list[Any]:
        try:
            for process in self._processes:
                assert process.stdin is not None
                pickle.dump((method, arguments), process.stdin, protocol=5)
                process.stdin.flush()
            return [pickle.load(process.stdout) for process in self._processes if process.stdout]
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ContenderError(
                f"{self.entrant.name} ({self.entrant.setup.label}) stopped in {method}, with the error "
                "above. If its environment is incomplete, delete it and run `make bench-install`."
            ) from None

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def __exit__(self, *_: object) -> None:
        self.kill()
        for process in self._processes:
            process.communicate()


def _ranks(processes: int) -> list[dict[str, str]]:
    """For each process, the variables that `torchrun` would give it, to meet the others on loopback."""
    if processes == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "TORCHELASTIC_RUN_ID": "benchmark",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
