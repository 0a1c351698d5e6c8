"""Chats through `vllm serve`, whose KV is several times the engine's own cache.

The model is tiny, so that what a cache costs the engine is not lost in the time of computing.
"""

import asyncio
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
import transformers
from vllm_serve import VllmServer

from . import chats, connectors
from .chats import Traffic
from .connectors import Connector
from .report import MILLISECONDS, PERCENT, Unit
from .rounds import Match, Turn, expect
from .settings import MIB

SHAPE = {
    "vocab_size": chats.VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_hidden_layers": 4,
    "max_position_embeddings": 8192,
}
# A token has 4 KiB of KV, so this has room for the requests that run at once, and for little more.
ENGINE_BYTES = 64 * MIB
TURNS = 4
PLAIN = "no connector"
MEASURES = {
    "requests a second": Unit("1/s", is_rate=True),
    "first token, median": MILLISECONDS,
    "first token, 99th percentile": MILLISECONDS,
    "between tokens, median": MILLISECONDS,
    "between tokens, 99th percentile": MILLISECONDS,
}
COMPUTED = "share of the prompts that was computed"


def make_model(folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    model.to(torch.bfloat16).save_pretrained(folder)


def start(match: Match, connector: Connector | None, traffic: Traffic) -> VllmServer:
    flags = f"""--enforce-eager --skip-tokenizer-init --enable-prompt-tokens-details
        --disable-uvicorn-access-log
        --kv-cache-memory-bytes {ENGINE_BYTES} --max-model-len {traffic.longest_chat}"""
    arguments = [str(match.folder / "model"), *flags.split()]
    if connector:
        arguments += ["--kv-transfer-config", json.dumps(connector.transfer_config(match))]
    # One core is left to the API server, the clients and the cache.
    threads = str(max(1, len(os.sched_getaffinity(0)) - 1))
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "OMP_NUM_THREADS": threads}
    log = match.folder / f"{connector.name if connector else 'plain'}-engine.log"
    server = VllmServer(arguments, environment, log)
    match.cleanup.callback(server.stop)
    return server


def turn_of(server: VllmServer, traffic: Traffic, has_cache: bool) -> Turn:
    rounds = itertools.count()

    def turn() -> dict[str, float]:
        # The saves of the engine before may still be running.
        time.sleep(0.2)
        observed = asyncio.run(chats.run(server.url, traffic, f"{traffic} {next(rounds)}"))
        expect(traffic.turns > 1 or not observed.cached_tokens, "new prompts to miss")
        costs = [observed.elapsed / len(observed.first_tokens)]
        for times in (observed.first_tokens, observed.between_tokens):
            percentiles = statistics.quantiles(times, n=100, method="inclusive")
            costs += [percentiles[49], percentiles[98]]
        computed = 1 - observed.cached_tokens / observed.prompt_tokens
        expect(traffic.turns == 1 or not has_cache or computed < 0.5, "most tokens to be cached")
        return dict(zip(MEASURES, costs, strict=True)) | {COMPUTED: computed}

    return turn


def play(
    match: Match, traffic: Traffic, caches: Mapping[str, Callable[[], Connector | None]]
) -> None:
    make_model(match.folder / "model")
    servers, turns = {}, {}
    for name, connect in caches.items():
        with match.attempt(name):
            servers[name] = start(match, connect(), traffic)
    for name, server in servers.items():
        with match.attempt(name):
            server.wait()
            turns[name] = turn_of(server, traffic, has_cache=name != PLAIN)
    match.play(turns)


def with_hits(match: Match) -> None:
    traffic = Traffic(match.settings.chats, TURNS)
    lmcache = {
        f"LMCache, {transfer}": partial(connectors.lmcache, match, transfer)
        for transfer in connectors.TRANSFERS
    }
    stand_in = not torch.accelerator.is_available()
    offloading = "vLLM's offloading" + (", stand-in copies" if stand_in else "")
    caches: dict[str, Callable[[], Connector | None]] = {
        "kvrack": partial(connectors.kvrack, match),
        offloading: partial(connectors.offloading, stand_in),
        **lmcache,
        PLAIN: lambda: None,
    }
    play(match, traffic, caches)
    for peers in ([PLAIN], list(lmcache), [offloading]):
        for measure, unit in MEASURES.items():
            match.compare(measure, unit, measure, "kvrack", peers)
    match.list_all(COMPUTED, PERCENT, COMPUTED, caches)
    match.list_all(
        "by way of transfer", MEASURES["requests a second"], "requests a second", lmcache
    )


def with_misses(match: Match) -> None:
    traffic = Traffic(match.settings.chats, turns=1)
    play(match, traffic, {"kvrack": partial(connectors.kvrack, match), PLAIN: lambda: None})
    for measure, unit in MEASURES.items():
        match.compare(measure, unit, measure, "kvrack", [PLAIN])
