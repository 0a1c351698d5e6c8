"""One engine on two hosts. Each host is a process with a kvrack server of its own, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import inside
import pytest
from engines import Process, prompt
from rig import COMMAND, RAM, Server, until

import kvrack

pytestmark = [pytest.mark.newest]
PROMPT = prompt(1)
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def start_second_host(model, transfer, options):
    """As `vllm serve --headless` does."""
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    arguments = inside.arguments(model, KVTransferConfig(**transfer), node_rank=1, **options)
    config = EngineArgs(**arguments).create_engine_config(headless=True)
    inside.executor = MultiprocExecutor(config, monitor_workers=False)


def stop_second_host():
    inside.executor.shutdown()


@pytest.fixture
def two_hosts(engine, models):
    """Starts an engine, with the connector's settings for each host. It replaces the one before."""
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as threads:

        def two_hosts(extras, model, ranks):
            running.close()
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            options = ranks | {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
            options |= {"distributed_executor_backend": "mp"}
            transfer = {"kv_connector": "KvrackConnector", "kv_role": "kv_both"}
            transfer |= {"kv_connector_extra_config": extras[1]}
            second = running.enter_context(contextlib.closing(Process()))
            joined = threads.submit(
                second.run, start_second_host, models / model, transfer, options
            )
            first = engine(extras[0], model, **options)
            joined.result()
            running.callback(second.run, stop_second_host)
            running.callback(first.close)
            return first

        yield two_hosts


@pytest.fixture
def servers(home):
    with contextlib.ExitStack() as running:
        started = []
        for name in ("first", "second"):
            (home / name).mkdir()
            started.append(Server(home / name, [RAM]))
            running.callback(started[-1].stop)
        yield started


def status(path):
    with kvrack.connect(path) as store:
        return store.status()


@pytest.mark.parametrize(
    ("model", "ranks"),
    [("llama", TENSOR), ("window", PIPELINE)],
    ids=["tensor ranks", "pipeline ranks with a window"],
)
def test_hits_are_exact_and_a_host_that_loses_its_cache_costs_only_a_miss(
    two_hosts, servers, model, ranks
):
    extras = [{"socket": str(server.socket)} for server in servers]
    cached = two_hosts(extras, model, ranks)
    cold, own = cached.ask(PROMPT), cached.ask(PROMPT)
    assert (cold.cached, own.cached) == (0, 768)
    cached.finish_saves()
    first, second = (status(server.socket)["tiers"][0]["chunks"] for server in servers)
    assert first == second > 0

    cached = two_hosts(extras, model, ranks)
    assert cached.ask(PROMPT) == own
    until(lambda: [status(server.socket)["loaded_tokens"] for server in servers] == [768, 768])
    shown = subprocess.check_output([*COMMAND, "status", "--socket", servers[1].socket], text=True)
    assert "tiny" in shown and "shards" in shown
    until(lambda: not any(status(server.socket)["leases"] for server in servers))

    for server in servers:
        subprocess.run([*COMMAND, "clear", "--all", "--socket", server.socket], check=True)
        for answer in (cold, own):
            cached.forget()
            assert cached.ask(PROMPT) == answer

    for end in (signal.SIGSTOP, signal.SIGKILL):
        cached.forget()
        servers[1].process.send_signal(end)
        assert cached.ask(PROMPT, store=False) == cold
    cached.forget()
    assert cached.ask(PROMPT) == cold


def test_the_second_host_starts_its_own_server_and_starts_it_again(two_hosts, home):
    extras, sockets = [], [home / "first.sock", home / "second.sock"]
    for path in sockets:
        config = path.with_suffix(".json")
        config.write_text(json.dumps({"server": {"socket": str(path)}, "tiers": [RAM]}))
        extras.append({"config": str(config)})
    cached = two_hosts(extras, "one KV head", TENSOR)
    cached.ask(PROMPT)
    own = cached.ask(PROMPT)
    cached.forget()
    assert cached.ask(PROMPT) == own

    report = subprocess.check_output([*COMMAND, "status", "--json", "--socket", sockets[1]])
    os.kill(json.loads(report)["server"]["pid"], signal.SIGKILL)

    def hits_again():
        cached.forget()
        return cached.ask(PROMPT) == own

    until(hits_again)
