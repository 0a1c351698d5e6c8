#!/usr/bin/env python3
"""Time to first token in vLLM on the CPU: hits and misses, with kvrack and without.

Run it with a Python that has vLLM and a release build of kvrack. Each engine is a process of its
own, and they take turns. Results go to standard output, and progress to standard error.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
    "TORCH_COMPILE_DISABLE": "1",
    # Whether malloc gives activations back after each layer depends on a process's luck, and makes
    # two equal engines differ by a tenth. With these, none does.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
}
CHUNK = 256
# Each is a case, its baseline, and the most that their ratio should be.
TARGETS = [
    ("kvrack hit", "vLLM's own hit", 1.15),
    ("kvrack hit", "LMCache hit", 1 / 3),
    ("kvrack miss", "miss with no connector", 1.03),
]


def run_engine(options: dict[str, Any]) -> None:
    """Answers a JSON line on standard output for each one on standard input."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    # This scans all modules, and trips over one that LMCache imports. So it runs first, and once.
    current_platform.register_triton_kernel_overrides()
    current_platform.register_triton_kernel_overrides = lambda: None
    llm = LLM(**options)
    first_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    for line in sys.stdin:
        tokens, forget = json.loads(line)
        deadline = time.monotonic() + 30
        # A connector may need more steps before it lets go of its blocks.
        while forget and not llm.reset_prefix_cache():
            if time.monotonic() > deadline:
                sys.exit("the connector does not let go of its blocks")
            llm.llm_engine.step()
            time.sleep(0.01)
        started = time.perf_counter()
        [output] = llm.generate({"prompt_token_ids": tokens}, first_token, use_tqdm=False)
        print(json.dumps([time.perf_counter() - started, output.num_cached_tokens]), file=answers)


class Bench:
    def __init__(self, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.arguments, self.stack = arguments, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrack-")))
        self.logs: dict[int, Path] = {}

    def spawn(self, *command: object) -> subprocess.Popen[str]:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("KVRACK_")}
        environment |= ENVIRONMENT | {"XDG_STATE_HOME": str(self.folder)}
        # Without bytecode, importing vLLM takes half a minute.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        log = self.folder / f"{len(self.logs)}.log"
        with log.open("w") as errors:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            words = list(map(str, command))
            process = subprocess.Popen(words, **pipes, stderr=errors, text=True, env=environment)
        self.logs[process.pid] = log
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def check(self, process: subprocess.Popen[str]) -> None:
        if process.poll() is not None:
            sys.exit(
                f"{self.logs[process.pid].read_text()[-4000:]}\n{process.args!r:.100} has ended"
            )

    def await_server(self, process: subprocess.Popen[str], family: int, address: Any) -> None:
        while True:
            self.check(process)
            with socket.socket(family) as probe:
                if probe.connect_ex(address) == 0:
                    return
            time.sleep(0.05)

    def engine(
        self, python: str, connector: str | None = None, extra: dict[str, Any] | None = None
    ) -> Callable[..., float]:
        transfer = connector and {
            "kv_connector": connector,
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": extra,
        }
        options = {
            "model": self.arguments.model,
            "kv_transfer_config": transfer,
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "max_model_len": max(self.arguments.tokens + 1, 1024),
            "kv_cache_memory_bytes": 512 << 20,
        }
        process = self.spawn(python, __file__, "--engine", json.dumps(options))

        def ask(tokens: list[int], *, hit: bool, forget: bool = True) -> float:
            assert process.stdin and process.stdout
            print(json.dumps([tokens, forget]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                process.wait()
                self.check(process)
            seconds, cached = json.loads(line)
            if not (cached >= len(tokens) - CHUNK if hit else cached == 0):
                wanted = "hit" if hit else "miss"
                sys.exit(
                    f"{connector or 'vLLM'} had {cached} tokens cached in what should be a {wanted}"
                )
            # Saves go on after the first token, and must not slow the next engine.
            time.sleep(0.1 if hit else 1)
            return float(seconds)

        return ask

    def kvrack(self) -> Callable[..., float]:
        path, config = self.folder / "kvrack.sock", self.folder / "kvrack.json"
        tiers = [{"type": "cpu", "capacity": "1GiB"}]
        config.write_text(json.dumps({"server": {"socket": str(path)}, "tiers": tiers}))
        server = self.spawn(sys.executable, "-m", "kvrack", "serve", "--config", config)
        self.await_server(server, socket.AF_UNIX, str(path))
        return self.engine(sys.executable, "KvrackConnector", {"socket": str(path)})

    def lmcache(self, python: str) -> Callable[..., float]:
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            port, http = a.getsockname()[1], b.getsockname()[1]
        flags = (
            f"server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http} "
            "--l1-size-gb 1 --eviction-policy LRU --disable-observability "
            "--supported-transfer-mode auto"
        )
        server = self.spawn(Path(python).with_name("lmcache"), *flags.split())
        self.await_server(server, socket.AF_INET, ("127.0.0.1", http))
        extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        return self.engine(python, "LMCacheMPConnector", extra)

    def measure(self) -> dict[str, list[float]]:
        def prompt(seed: int, tokens: int = self.arguments.tokens) -> list[int]:
            return random.Random(seed).choices(range(1000), k=tokens)

        plain, kvrack = self.engine(sys.executable), self.kvrack()
        lmcache = self.arguments.lmcache and self.lmcache(self.arguments.lmcache)
        print("starting the engines", file=sys.stderr)
        for ask in (plain, kvrack):
            ask(prompt(0, 2 * CHUNK + 1), hit=False)
            ask(prompt(0, 2 * CHUNK + 1), hit=True, forget=ask is kvrack)
        if lmcache:
            lmcache(prompt(1), hit=False)
            lmcache(prompt(1), hit=True)

        times = defaultdict(list)
        for number in range(1, self.arguments.rounds + 1):
            order = 1 if number % 2 else -1
            for case, ask in [("miss with no connector", plain), ("kvrack miss", kvrack)][::order]:
                times[case].append(ask(prompt(number), hit=False))
            for case, ask in [("vLLM's own hit", plain), ("kvrack hit", kvrack)][::order]:
                times[case].append(ask(prompt(number), hit=True, forget=ask is kvrack))
            if lmcache:
                times["LMCache hit"].append(lmcache(prompt(1), hit=True))
            latest = ", ".join(f"{case} {each[-1]:.3f} s" for case, each in times.items())
            print(f"round {number}: {latest}", file=sys.stderr)
        return times


def report(times: dict[str, list[float]]) -> None:
    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):7.3f} ({min(values):.3f} to {max(values):.3f})"

    print("Seconds to the first token: median (range)")
    for case, seconds in times.items():
        print(f"  {case:40}{spread(seconds)}")
    print("Ratios within a round")
    for case, baseline, most in TARGETS:
        if baseline in times:
            ratios = [
                ours / theirs for ours, theirs in zip(times[case], times[baseline], strict=True)
            ]
            print(f"  {f'{case} / {baseline}':40}{spread(ratios)}, target {most:.2f} or less")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lmcache", metavar="PYTHON", help="a Python with vLLM and LMCache")
    parser.add_argument("--engine", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.engine:
        return run_engine(arguments.engine)
    if arguments.tokens <= CHUNK or arguments.rounds < 1:
        parser.error(f"give more than {CHUNK} tokens, and at least one round")
    with contextlib.ExitStack() as stack:
        report(Bench(arguments, stack).measure())


if __name__ == "__main__":
    main()
