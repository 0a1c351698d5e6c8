"""A prefiller and a decoder behind an unmodified vllm-router, all on loopback.

The benchmark of the handover and its test both use this.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_serve import (
    MODEL_NAME,
    OPENER,
    PATIENCE,
    VllmServer,
    free_port,
    is_healthy,
    metric,
    wait_until_ready,
)

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    # Logprobs are the same, bit for bit, only with the same number of threads.
    "OMP_NUM_THREADS": "1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    # Without these NIXL would use shared memory, which two hosts do not have.
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
}


class Reply(NamedTuple):
    first_token_seconds: float
    logprobs: list[dict[str, float]]


def post(url: str, body: Mapping[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return OPENER.open(request, timeout=PATIENCE)


def complete(url: str, prompt: Sequence[int], tokens: int, **more: Any) -> Reply:
    """Streams a greedy completion from an engine or the router."""
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": tokens, "stream": True}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": 5}
    body |= {"return_tokens_as_token_ids": True} | more
    started, times, logprobs = time.perf_counter(), [], []
    with post(f"{url}/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - started)
                for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                    logprobs += choice["logprobs"]["top_logprobs"]
    return Reply(times[0], logprobs)


def prompt_tokens(url: str, source: str) -> int:
    """An engine's count of the prompt tokens from a source, such as `local_compute`."""
    return int(metric(url, "prompt_tokens_by_source_total", f'source="{source}"'))


def as_f32(reply: Reply) -> list[dict[str, bytes]]:
    """The router parses the logprobs, which changes the last bit of some."""
    return [{token: struct.pack("f", it) for token, it in step.items()} for step in reply.logprobs]


def kvrack_connector(server: Path) -> dict[str, Any]:
    extra = {"socket": str(server)}
    return {
        "kv_connector": "KvrackConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


def peers_tiers(folder: Path, *, tls: bool = True) -> list[dict[str, Any]]:
    """A `peers` tier for each of two servers."""
    secret = folder / "secret"
    secret.touch(0o600)
    secret.write_text(os.urandom(32).hex())
    members = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    options = {"secret_file": str(secret), "members": members, "tls": tls}
    return [{"type": "peers", "options": options | {"listen": own}} for own in members]


@contextlib.contextmanager
def kvrack_server(folder: Path, tiers: list[dict[str, Any]]) -> Iterator[Path]:
    """Gives its socket, which is the same each time for one `folder`."""
    folder.mkdir(exist_ok=True)
    path, config = folder / "kvrack.sock", folder / "kvrack.json"
    settings = {"server": {"socket": str(path)}, "state_dir": str(folder / "state"), "tiers": tiers}
    config.write_text(json.dumps(settings))

    def listens() -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    log = folder / "kvrack.log"
    with _program(["kvrack", "serve", "--config", str(config)], log) as process:
        wait_until_ready(listens, lambda: process.poll() is None, log)
        yield path


class Deployment(NamedTuple):
    """The three URLs, and the process group of each engine."""

    router: str
    prefiller: str
    decoder: str
    groups: list[int]

    def signal_engines(self, number: signal.Signals) -> None:
        for group in self.groups:
            os.killpg(group, number)


@contextlib.contextmanager
def deployment(
    folder: Path, flags: Sequence[str], connectors: Sequence[Mapping[str, Any]], router_path: str
) -> Iterator[Deployment]:
    """`connectors` has the prefiller's and the decoder's. `router_path` has vllm-router."""
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as running:
        engines = []
        for name, connector in zip(("prefiller", "decoder"), connectors, strict=True):
            arguments = [*flags, "--kv-transfer-config", json.dumps(connector)]
            nixl = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            engines.append(VllmServer(arguments, ENVIRONMENT | nixl, folder / f"{name}.log"))
            running.callback(engines[-1].stop)
        for engine in engines:
            engine.wait()

        port, log, (prefiller, decoder) = (
            free_port(),
            folder / "router.log",
            (e.url for e in engines),
        )
        command = ["vllm_router.launch_router", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--worker-startup-check-interval", "1", "--log-level", "warning"]
        command += ["--health-check-interval-secs", "3600"]
        command += ["--vllm-pd-disaggregation", "--prefill", prefiller, "--decode", decoder]
        router = running.enter_context(_program(command, log, PYTHONPATH=router_path))
        url = f"http://127.0.0.1:{port}"
        wait_until_ready(lambda: is_healthy(url), lambda: router.poll() is None, log)
        yield Deployment(url, prefiller, decoder, [engine.group for engine in engines])


@contextlib.contextmanager
def _program(module: list[str], log: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    command, environment = [sys.executable, "-m", *module], os.environ | variables
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
