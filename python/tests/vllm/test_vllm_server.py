"""The server that an engine starts, and what the engine's log and metrics say of it."""

import json
import logging
import os
import signal
import subprocess

import pytest
from engines import CHUNK, IS_NEWEST, prompt
from rig import COMMAND, DISK, RAM, until

import kvrack

PROMPT = prompt(1)


def about(socket):
    status = subprocess.run([*COMMAND, "status", "--json", "--socket", socket], capture_output=True)
    return json.loads(status.stdout)["server"] if status.returncode == 0 else {}


def metrics(name):
    from prometheus_client import REGISTRY

    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return [(it.labels, it.value) for it in samples if it.name == name and it.value]


def test_its_own_server_comes_back_and_gives_way_to_the_operators(engine, home):
    socket, config = home / "own.sock", home / "own.json"
    config.write_text(json.dumps({"server": {"socket": str(socket)}, "tiers": [RAM, DISK]}))
    cached = engine({"config": str(config)})

    def told(words):
        return [line for line in cached.logged(logging.INFO) if words in line]

    def is_caching():
        cached.ask(PROMPT)
        cached.forget()
        return cached.ask(PROMPT).cached == 3 * CHUNK

    first = about(socket)["pid"]
    assert told("has started") == [
        f"kvrack has started the server at {socket} (process {first}), "
        "with cpu (0.06 GiB), disk (0.06 GiB)"
    ]
    assert told("has set kv_load_failure_policy to recompute")

    os.kill(first, signal.SIGKILL)
    until(lambda: told("kvrack is back"))
    assert told("has lost its server") and about(socket)["pid"] != first
    until(is_caching)

    with subprocess.Popen([*COMMAND, "serve", "--config", config]) as operators:
        try:
            until(lambda: f"(process {operators.pid})" in told("kvrack is back")[-1])
            until(is_caching)
        finally:
            operators.kill()
    until(lambda: len(told("kvrack has lost")) > len(told("kvrack is back")))
    cached.forget()
    assert cached.ask(PROMPT).cached == 0
    assert not about(socket)


def test_tiers_that_are_smaller_than_the_engines_cache_are_named(engine, serve):
    [warning] = engine(serve(RAM | {"capacity": "16MiB"}), blocks=256).logged()
    assert "holds 0.02 GiB, which is smaller than this engine's own KV cache of 0.03" in warning


@pytest.mark.newest
def test_only_what_kvrack_supplies_counts_as_loaded(engine, serve):
    server = serve(DISK)
    extra = {"socket": str(server.socket), "chunk_tokens": CHUNK}
    cached = engine(extra, disable_log_stats=False)
    with kvrack.connect(server.socket) as store:
        cached.ask(PROMPT)
        cached.finish_saves()
        cached.ask(PROMPT)
        assert store.status()["loaded_tokens"] == 0

        cached.forget()
        cached.ask(PROMPT[: CHUNK // 2 + 1])
        assert cached.ask(PROMPT).cached == 3 * CHUNK
        supplied = 3 * CHUNK - CHUNK // 2
        until(lambda: store.status()["loaded_tokens"] == supplied)
    [(labels, tokens)] = cached.run(metrics, "vllm:kvrack_loaded_tokens_total")
    assert (labels["tier"], tokens) == ("disk", supplied)
    if IS_NEWEST:
        by_source = cached.run(metrics, "vllm:prompt_tokens_cached_by_source_total")
        assert {labels["source"]: tokens for labels, tokens in by_source}["disk"] == supplied
