"""What the tests share, besides fixtures."""

import json
import socket
import subprocess
import sys
import textwrap
import time

import pytest

import kvrack

RAM = {"type": "cpu", "capacity": "64MiB"}
DISK = {"type": "disk", "capacity": "64MiB", "options": {"path": "chunks"}}
COMMAND = [sys.executable, "-m", "kvrack"]
# Only a hang takes this long.
PATIENCE = 60

# Three chunks of four tokens, and two tokens more.
TOKENS = list(range(100, 114))
CHUNKS = [bytes([number]) * 100 for number in (1, 2, 3)]


def hung(timeout):
    """A tier that never answers."""
    return {"type": "mock", "timeout": timeout, "options": {"faults": {"hang": 1}}}


class Server:
    """`kvrack serve`, listening."""

    def __init__(self, folder, tiers):
        self.socket = folder / "kvrack.sock"
        config = folder / "server.json"
        config.write_text(json.dumps({"server": {"socket": str(self.socket)}, "tiers": tiers}))
        self.process = subprocess.Popen([*COMMAND, "serve", "--config", config])
        until(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, "the server has ended"
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(self.socket)) != 0:
                return False
        with kvrack.connect(self.socket) as store:
            return all(tier["state"] != "recovering" for tier in store.status()["tiers"])

    def stop(self):
        self.process.kill()
        self.process.wait()


def until(condition):
    """Waits for what another process or thread is about to do."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def cached(cache, tokens):
    with cache.lookup(tokens) as hit:
        return hit.tokens


def refused(message):
    return pytest.raises(kvrack.InputError, match=message)


def run_script(body, target=None):
    """Runs Python, which must succeed. In it, `start()` gives a store of `target`."""
    script = f"import os, sys, kvrack\nTOKENS, CHUNKS = {TOKENS}, {CHUNKS}\n"
    if target:
        script += "start = lambda: kvrack.{}({!r})\n".format(*target)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c"]
    command.append(script + textwrap.dedent(body))
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result
