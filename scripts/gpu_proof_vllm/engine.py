"""A vLLM engine in a process of its own, where each call has a deadline."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ParamSpec, TypeVar

from gpu_proof_vllm import inside

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class EngineError(Exception):
    """The engine has raised, died or hung. The message ends with the last errors of its log."""


class Engine:
    def __init__(self, name: str, log: Path, seconds: int, environment: dict[str, str]) -> None:
        self.name, self.log, self._seconds = name, log, seconds
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        log.touch()
        self._process = context.Process(target=_serve, args=(theirs, log, environment))
        self._process.start()
        theirs.close()

    def call(
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        result: Result
        try:
            self._pipe.send((function, args, kwargs))
            if self._pipe.poll(self._seconds):
                result, problem = self._pipe.recv()
            else:
                problem = f"did not return in {self._seconds} s"
                # Its processes write their stacks into the log.
                self._signal(signal.SIGUSR1)
                time.sleep(0.5)
                self.kill()
        except (EOFError, OSError):
            problem = "ended with its process"
        if problem:
            lines = self.log.read_text(errors="replace").splitlines()
            # What an engine core has raised is logged before what its client makes of it.
            tail = "\n".join(([line for line in lines if " ERROR " in line] or lines)[-12:])
            raise EngineError(f"{function.__name__} of {self.name} {problem}\n{tail}")
        return result

    def stop(self) -> None:
        """Tells the engine to shut down, and does not wait for it."""
        self._pipe.close()

    def wait(self) -> bool:
        """Whether it has shut down in order. Either way, none of its processes is left."""
        self._process.join(30)
        is_orderly = self._process.exitcode == 0
        self.kill()
        self._process.join()
        return is_orderly

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        # It may not have made its process group yet.
        self._process.kill()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._process.pid is not None:
                os.killpg(self._process.pid, number)


def _serve(pipe: Connection, log: Path, environment: dict[str, str]) -> None:
    os.setpgid(0, 0)
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    inside.import_vllm()
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send((function(*args, **kwargs), ""))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                pipe.send((None, f"raised {type(error).__name__}: {error}"))
    inside.shut_down()
