"""LMCache's real server with the plugin, driven by LMCache's own benchmark."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from rig import DISK

import kvrack

LMCACHE = [sys.executable, "-m", "lmcache.cli.main"]
REQUESTS, RANKS, CHUNKS = 4, 2, 2
MANUAL = Path(__file__).parents[3] / "docs/integrations.md"


def free_ports(count):
    with contextlib.ExitStack() as bound:
        sockets = [
            bound.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def bench(params):
    """Starts a server with the manual's flag, and gives the benchmark's log and its results."""
    adapter = json.loads(re.search(r"--l2-adapter '(.*?)'", MANUAL.read_text(), re.DOTALL)[1])
    params |= {"revision": adapter["adapter_params"]["revision"]}
    rpc, http = free_ports(2)
    # With skip_l1 a chunk leaves LMCache's RAM once the plugin has it.
    flags = f"""server --host 127.0.0.1 --port {rpc} --http-host 127.0.0.1 --http-port {http}
        --l1-size-gb 0.1 --eviction-policy LRU --disable-observability
        --supported-transfer-mode auto --l2-store-policy skip_l1 --l2-adapter"""
    command = [*LMCACHE, *flags.split(), json.dumps(adapter | {"adapter_params": params})]
    log = Path("server.log")
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, "the server has ended"
                time.sleep(0.05)
            flags = f"""bench server --mode cpu --rpc-url tcp://127.0.0.1:{rpc}
                --url http://127.0.0.1:{http} --end {REQUESTS} --tp-size {RANKS} --num-blocks 256
                --kvcache-shape-spec (2,256,16,2,64):float16:2 --format json --output result.json"""
            run = subprocess.run([*LMCACHE, *flags.split()], capture_output=True, text=True)
            assert run.returncode == 0, run.stdout + run.stderr
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()
            print(log.read_text())
    return run.stdout, json.loads(Path("result.json").read_text())["metrics"]["results"]


def test_its_benchmark_passes_with_checksums_and_hits_after_a_restart(serve):
    server = serve(DISK)
    _, results = bench({"socket": str(server.socket)})
    assert (results["checksum_ok"], results["checksum_fail"]) == (REQUESTS, 0)
    with kvrack.connect(server.socket) as store:
        (disk,) = store.status()["tiers"]
    assert disk["chunks"] == REQUESTS * RANKS * CHUNKS
    assert disk["hit_chunks"] > 0

    server.stop()
    log, _ = bench({"config": {"tiers": [DISK]}})
    assert len(re.findall(rf"cold\] LOOKUP: {CHUNKS}/{CHUNKS} chunks hit", log)) == REQUESTS, log
