"""Drives `kvrack-chat --json`, for the benchmark and the tests."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


class Chat:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def send(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def responses(self) -> Iterator[dict[str, Any]]:
        """Up to the next final one."""
        for response in map(json.loads, self.process.stdout or ()):
            yield response
            if response["type"] in ("done", "error"):
                return
        raise EOFError("kvrack-chat has exited")

    def ask(self, **request: Any) -> Iterator[dict[str, Any]]:
        self.send(json.dumps({"id": 0} | request))
        return self.responses()


@contextlib.contextmanager
def running(
    binary: str | Path, model: str | Path, cache: Path, *flags: str, errors: int | None = None
) -> Iterator[Chat]:
    """A service that ends by `kill -9`."""
    command = [binary, "--json", "--model", model, "--cache", cache, *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=errors, encoding="utf-8"
    ) as process:
        try:
            yield Chat(process)
        finally:
            process.kill()
