"""A `kvrack serve` of the proof's own."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kvrack

COMMAND = [sys.executable, "-P", "-m", "kvrack"]


def ram(capacity: int) -> dict[str, Any]:
    """With `lru`, what was just stored is sure to be there."""
    return {"type": "cpu", "capacity": f"{capacity}B", "eviction": "lru"}


@contextlib.contextmanager
def serving(folder: Path, tier: dict[str, Any], preallocate: bool = True) -> Iterator[str]:
    """Gives the socket, once the tier has recovered what it holds."""
    # `folder` may have a longer path than a socket can.
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryFile("w+") as log:
        socket, file = f"{short}/socket", folder / "server.json"
        config = {
            "state_dir": "state",
            "server": {"socket": socket, "http": "off"},
            "pool": {"preallocate": preallocate},
            "tiers": [tier],
        }
        file.write_text(json.dumps(config))
        command = [*COMMAND, "serve", "--config", str(file)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        try:
            while not _is_ready(socket):
                if process.poll() is not None:
                    raise RuntimeError(f"kvrack serve ended with status {process.returncode}")
                time.sleep(0.02)
            yield socket
        finally:
            # It is read first, since a server that is told to end says so.
            log.seek(0)
            print(log.read(), end="", file=sys.stderr)
            process.terminate()
            process.wait()


def _is_ready(socket: str) -> bool:
    try:
        with kvrack.connect(socket) as store:
            return all(tier["state"] != "recovering" for tier in store.status()["tiers"])
    except kvrack.Error:
        return False
