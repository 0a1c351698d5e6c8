#!/usr/bin/env python3
"""Measures the time to first token through vllm-router, with kvrack and with NixlConnector.

Run it in an environment that has vLLM, NIXL and a release build of kvrack. Each side has its own
prefiller, decoder and router, and moves the KV over TCP on loopback: kvrack between two servers
that are peers, with TLS, and NIXL with no encryption. Each round gives both sides one new prompt of
each length. Their logprobs must be equal, and neither decoder may compute a token of a prompt.

NIXL's threads poll even while it is idle, so a side's engines are stopped between its turns.
Any flag that is not listed here goes to all four engines.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import prefill_decode as served
from harness import compare, take_turns
from vllm_serve import metric

NIXL = [
    {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    for role in ("kv_producer", "kv_consumer")
]
RAM = {"type": "cpu", "capacity": "2GiB"}
WARM_UP = [10] * 3


class Sample(NamedTuple):
    first_token: float
    after_prefill: float
    """The same, less the prefiller's own time to its first token."""
    logprobs: list[dict[str, bytes]]


def ask(urls: served.Deployment, lengths: list[int], seeds: Iterator[int]) -> list[Sample]:
    samples = []
    urls.signal_engines(signal.SIGCONT)
    prefill = functools.partial(metric, urls.prefiller, "time_to_first_token_seconds_sum")
    # An engine that was stopped is slow on its next few requests, whatever its connector.
    for length in [*WARM_UP, *lengths]:
        prompt = random.Random(next(seeds)).choices(range(1000), k=length)
        before = prefill()
        # An engine's threads spin for a while after a request.
        time.sleep(0.3)
        reply = served.complete(urls.router, prompt, 1)
        seconds = reply.first_token_seconds
        samples.append(Sample(seconds, seconds - (prefill() - before), served.as_f32(reply)))
    if computed := served.prompt_tokens(urls.decoder, "local_compute"):
        raise SystemExit(f"a decoder has computed {computed} tokens of the prompts")
    urls.signal_engines(signal.SIGSTOP)
    return samples[len(WARM_UP) :]


def measure(options: argparse.Namespace, folder: Path) -> dict[str, list[list[Sample]]]:
    router = subprocess.check_output([Path(__file__).with_name("fleet-env")], text=True).strip()
    flags = [options.model, "--enforce-eager", "--kv-cache-memory-bytes", str(1 << 30)]
    flags += ["--max-model-len", str(max(options.tokens) + 128), *options.flags]
    with contextlib.ExitStack() as running:
        peers = enumerate(served.peers_tiers(folder, tls=not options.no_tls))
        servers = [served.kvrack_server(folder / str(at), [RAM, tier]) for at, tier in peers]
        kvrack = [served.kvrack_connector(running.enter_context(it)) for it in servers]
        sides = {}
        for name, connectors in {"kvrack": kvrack, "nixl": NIXL}.items():
            urls = running.enter_context(
                served.deployment(folder / name, flags, connectors, router)
            )
            urls.signal_engines(signal.SIGSTOP)
            sides[name] = functools.partial(ask, urls, options.tokens, itertools.count())
        return take_turns(sides, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10, 300, 1000, 3000])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-tls", action="store_true", help="kvrack does not encrypt either")
    options, flags = parser.parse_known_args()
    options.flags = flags
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    multiprocessing.get_context("forkserver").set_forkserver_preload(["vllm.entrypoints.llm"])
    with tempfile.TemporaryDirectory(prefix="kvrack-") as folder:
        rounds = measure(options, Path(folder))

    print("| Tokens | Time | kvrack, ms | NixlConnector, ms | Ratio | Quartiles |")
    print("|---|---|---|---|---|---|")
    for at, length in enumerate(options.tokens):
        ours, theirs = ([each[at] for each in rounds[side]] for side in ("kvrack", "nixl"))
        if [it.logprobs for it in ours] != [it.logprobs for it in theirs]:
            raise SystemExit(f"the two sides have different logprobs after {length} tokens")
        for field, title in enumerate(("To the first token", "Outside the prefiller")):
            mine, baseline = ([it[:2][field] for it in side] for side in (ours, theirs))
            cost, baseline_cost, ratio, (low, high) = compare(mine, baseline)
            cells = f"{cost * 1e3:.1f} | {baseline_cost * 1e3:.1f} | {ratio:.2f}"
            print(f"| {length:,} | {title} | {cells} | {low:.2f} to {high:.2f} |")
    print("\nAbove 1, kvrack is earlier.")


if __name__ == "__main__":
    main()
