"""A contender's process: it answers pickled calls from its input, and sleeps between them."""

import importlib
import importlib.metadata
import os
import pathlib
import pickle
import platform
import re
import resource
import sys
import time
from typing import Any

from benchmarks.contenders.base import Job, Platform, Timing


class Worker:
    def load(self, module: str) -> tuple[float, dict[str, str]]:
        """The seconds that a contender's imports take, NumPy's aside, and its versions."""
        began = time.perf_counter()
        self.module = importlib.import_module(f"benchmarks.contenders.{module}")
        seconds = time.perf_counter() - began
        versions = {name: importlib.metadata.version(name) for name in self.module.Contender.packages}
        return seconds, versions | {"python": platform.python_version()}

    def receive(self, job: Job) -> None:
        """A call of its own, so that a contender's processes all have the data before any clock starts."""
        self.job = job

    def first_result(self) -> float:
        """The seconds from having the data to having the first round's model on the host."""
        began = time.perf_counter()
        self.trainer = self.module.Contender(self.job)
        self.trainer.train(1)
        return time.perf_counter() - began

    def time_round(self, rounds: int, extra_rounds: int | None) -> Timing:
        return self.trainer.time_round(rounds, extra_rounds)

    def time_sweep(self, *arguments: Any) -> Any:
        return self.module.time_sweep(*arguments)

    def prepare(self, checkout: pathlib.Path | None, name: str, arguments: tuple[Any, ...]) -> Platform:
        """Makes the `Trial` that this function in `benchmarks` gives, and says what it runs on."""
        if checkout is not None:
            sys.path.insert(0, str(checkout))
        module, _, function = name.rpartition(".")
        self.trial = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
        return self.trial.platform

    def attempt(self, *arguments: Any) -> tuple[float, Any]:
        """The seconds of one call of the trial, and its score, which is worked out off the clock."""
        began = time.perf_counter()
        outcome = self.trial.run(*arguments)
        return time.perf_counter() - began, self.trial.score(outcome)

    def peak_bytes(self) -> int:
        """The most resident memory so far. On Linux, `getrusage` would count the parent's at the fork."""
        status = pathlib.Path("/proc/self/status")
        if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
            return int(found[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve() -> None:
    worker = Worker()
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
        while True:
            try:
                method, arguments = pickle.load(sys.stdin.buffer)
            except EOFError:
                return
            pickle.dump(getattr(worker, method)(*arguments), replies, protocol=5)
            replies.flush()


if __name__ == "__main__":
    serve()
