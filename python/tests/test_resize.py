"""Changing a tier's capacity, and a server that is started from Python and upgraded."""

import json
import os
import signal
import subprocess

from rig import CHUNKS, COMMAND, RAM, TOKENS, cached, refused

import kvrack


def test_a_resize_takes_a_size_or_bytes_and_says_what_it_has_evicted(store, cache):
    cache.put(TOKENS, CHUNKS)
    resized = store.resize("cpu", "8KiB")
    assert (resized["previous_bytes"], resized["capacity_bytes"]) == (64 << 20, 8192)
    assert (resized["evicted_chunks"], resized["complete"]) == (1, True)
    assert cached(cache, TOKENS) == 8
    assert store.resize("cpu", 1 << 20, timeout=60)["complete"]
    assert store.status()["tiers"][0]["capacity_bytes"] == 1 << 20


def test_a_resize_names_its_mistake(store):
    for arguments, timeout, message in [
        (("gpu", 1 << 20), 1, "there is no tier"),
        (("cpu", "big"), 1, "capacity"),
        (("cpu", -1), 1, "capacity is -1"),
        (("cpu", 1 << 20), float("nan"), "timeout is NaN"),
    ]:
        with refused(message):
            store.resize(*arguments, timeout=timeout)


def test_the_wheels_command_upgrades_itself(serve):
    server = serve(RAM)
    with kvrack.connect(server.socket) as store:
        cache = store.cache(model="m", chunk_tokens=4)
        cache.put(TOKENS, CHUNKS)
        upgrade = [*COMMAND, "reload", "--upgrade", "--json", "--socket", server.socket]
        pid = json.loads(subprocess.check_output(upgrade))["pid"]
        try:
            assert server.process.wait() == 0
            assert cached(cache, TOKENS) == 12
        finally:
            os.kill(pid, signal.SIGKILL)
