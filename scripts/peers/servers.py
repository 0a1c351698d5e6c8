"""The servers of kvrack and LMCache, each in a process of its own on loopback."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import kvrack

from .rounds import expect
from .settings import GIB

LOOPBACK = "127.0.0.1"


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def launch(stack: ExitStack, log: Path, arguments: Sequence[str], ready: Callable[[], bool]) -> int:
    """Runs Python with these arguments until `stack` closes, and gives its pid once it is ready."""
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-P", *arguments], stdout=file, stderr=file)
    stack.callback(process.wait)
    stack.callback(process.kill)
    started = time.monotonic()
    while not ready():
        expect(process.poll() is None, f"the server of {log.name} to start")
        # Often enough for 1% of precision, and no more, since asking takes a core's time.
        time.sleep(max(0.001, (time.monotonic() - started) / 100))
    return process.pid


class KvrackServer:
    def __init__(
        self, stack: ExitStack, stem: Path, tiers: list[dict[str, Any]], **pool: Any
    ) -> None:
        self.socket, config = stem.with_suffix(".sock"), stem.with_suffix(".json")
        settings = {"server": {"socket": str(self.socket)}, "pool": pool, "tiers": tiers}
        config.write_text(json.dumps(settings))
        arguments = ["-m", "kvrack", "serve", "--config", str(config)]
        self.pid = launch(stack, stem.with_suffix(".log"), arguments, self.answers)

    def answers(self) -> bool:
        with suppress(kvrack.Error), kvrack.connect(self.socket) as store:
            return bool(store.status()["tiers"])
        return False


class LmcacheServer:
    """It is ready once the port for engines takes a connection."""

    def __init__(self, stack: ExitStack, stem: Path, ram: int, flags: Sequence[str] = ()) -> None:
        with socket.create_server((LOOPBACK, 0)) as a, socket.create_server((LOOPBACK, 0)) as b:
            self.port, self.http_port = a.getsockname()[1], b.getsockname()[1]
        arguments = f"""-m lmcache.cli.main server --host {LOOPBACK} --port {self.port}
            --http-host {LOOPBACK} --http-port {self.http_port}
            --l1-size-gb {ram / GIB} --eviction-policy LRU --disable-observability"""
        log = stem.with_suffix(".log")
        self.pid = launch(stack, log, [*arguments.split(), *flags], lambda: listens(self.port))

    def request(self, method: str, path: str) -> Any:
        with closing(http.client.HTTPConnection(LOOPBACK, self.http_port)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            expect(response.status == 200, f"LMCache to answer {path}, not {response.status}")
            return json.load(response)

    def empty_ram(self) -> bool:
        """False until it is empty. A chunk stays there if a lookup held it when its write ended."""
        status = self.request("GET", "/status")["storage_manager"]
        writes = status["store_controller"]
        if not writes["pending_keys_count"] and not writes["in_flight_task_count"]:
            self.request("POST", "/cache/clear")
        return not status["l1_manager"]["total_object_count"]
