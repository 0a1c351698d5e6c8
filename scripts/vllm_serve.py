"""`vllm serve` on loopback, in a process that is forked from one that has imported vLLM."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

MODEL_NAME = "model"
# Only a hang takes this long.
PATIENCE = 300
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


class VllmServer:
    """Starts in the background, as the leader of a new process group."""

    def __init__(self, flags: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.port, self._log = free_port(), log
        self.url = f"http://127.0.0.1:{self.port}"
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        arguments = [*flags, "--served-model-name", MODEL_NAME, *address]
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_serve, args=(arguments, {**os.environ, **environment}, log)
        )
        self._process.start()
        assert self._process.pid
        self.group = self._process.pid

    def wait(self) -> None:
        wait_until_ready(lambda: is_healthy(self.url), self._process.is_alive, self._log)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def metric(url: str, name: str, label: str = "") -> float:
    """The one sample of an engine's metric that has this `label`."""
    with OPENER.open(f"{url}/metrics", timeout=PATIENCE) as response:
        [value] = re.findall(rf"vllm:{name}{{.*{label}.*}} (\S+)", response.read().decode())
    return float(value)


def is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), OPENER.open(f"{url}/health", timeout=5):
        return True
    return False


def wait_until_ready(is_ready: Callable[[], bool], is_alive: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_ready():
        if not is_alive() or time.monotonic() > deadline:
            raise RuntimeError(f"the {log.stem} has not started:\n{log.read_text()[-4000:]}")
        time.sleep(0.05)


def run_overrides_once(platform: Any) -> None:
    """vLLM scans all modules for these, and trips over one that LMCache imports later."""
    platform.register_triton_kernel_overrides()
    platform.register_triton_kernel_overrides = lambda: None


def _serve(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from vllm import ModelRegistry
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms import current_platform
    from vllm.v1.engine import utils
    from vllm.v1.executor import multiproc_executor

    # On the CPU vLLM spawns its processes, and each would import it again.
    for module in (utils, multiproc_executor):
        module.get_mp_context = lambda: multiprocessing.get_context("fork")
    # Given a class, vLLM starts no process to inspect it.
    ModelRegistry.register_model(LlamaForCausalLM.__name__, LlamaForCausalLM)
    run_overrides_once(current_platform)
    sys.argv = ["vllm", "serve", *arguments]
    main()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)
