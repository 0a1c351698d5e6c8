"""The time to first token in vLLM.

A hit must cover every full chunk, and give the very logprobs of a hit in that engine's own cache.
"""

import itertools
import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from . import caches
from .caches import Cached
from .connectors import TRANSFERS
from .report import MILLISECONDS
from .rounds import Match, Turn, expect
from .settings import CHUNK_TOKENS
from .system import bytes_from_disk, drop_from_page_cache

PLAIN = "vLLM's own cache"


def prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(1000), k=tokens)


def play(
    match: Match, starters: Mapping[str, Callable[[], Cached]], turn_of: Callable[[Cached], Turn]
) -> None:
    started, turns = {}, {}
    for name, start in starters.items():
        with match.attempt(name):
            started[name] = start()
    for name, cached in started.items():
        with match.attempt(name):
            cached.engine.wait()
            turns[name] = turn_of(cached)
    match.play(turns)


def hits(tokens: list[int], disk: Path | None, cached: Cached) -> Turn:
    engine, hit_tokens = cached.engine, len(tokens) // CHUNK_TOKENS * CHUNK_TOKENS
    expect(engine.ask(tokens).cached_tokens == 0, "a miss at first")
    own = engine.ask(tokens)
    expect(own.cached_tokens == hit_tokens, f"vLLM's own hit to have {hit_tokens} tokens")

    def turn() -> dict[str, float]:
        cached.forget()
        if disk:
            drop_from_page_cache(disk)
        # The threads of the engine before spin for a while.
        time.sleep(0.1)
        before = bytes_from_disk(cached.reader)
        answer = engine.ask(tokens)
        read = bytes_from_disk(cached.reader) - before
        expect(answer.cached_tokens == hit_tokens, f"a full hit, not {answer.cached_tokens} tokens")
        expect(answer.logprobs == own.logprobs, "the logprobs of vLLM's own hit")
        expect(not disk or read >= hit_tokens * engine.token_bytes, "the KV to come from a disk")
        return {"hit": answer.seconds}

    return turn


def misses(length: int, cached: Cached) -> Turn:
    seeds = itertools.count()

    def turn() -> dict[str, float]:
        # The first turn only warms up.
        seed = next(seeds)
        tokens = prompt(seed, length if seed else CHUNK_TOKENS + 1)
        answer = cached.engine.ask(tokens)
        expect(answer.cached_tokens == 0, "a miss")
        cached.forget()
        again = cached.engine.ask(tokens).cached_tokens
        expect(again >= len(tokens) - CHUNK_TOKENS, "the miss to have been stored")
        time.sleep(0.1)
        return {"miss": answer.seconds}

    return turn


def compare_hits(match: Match, place: str, disk: Path | None) -> None:
    def folder(name: str) -> Path | None:
        return disk and disk / name

    lmcache = {
        f"LMCache, {transfer}": partial(caches.with_lmcache, match, transfer, folder(transfer))
        for transfer in TRANSFERS
    }
    stand_in = caches.offloading_is_refused(match)
    offloading = "vLLM's offloading" + (", stand-in copies" if stand_in else "")
    starters = {
        "kvrack": partial(caches.with_kvrack, match, folder("kvrack")),
        offloading: partial(caches.with_offloading, match, stand_in, folder("offloading")),
        **({} if disk else {PLAIN: partial(caches.with_own_cache, match)}),
        **lmcache,
    }
    play(match, starters, partial(hits, prompt(0, match.settings.tokens), disk))
    work = f"{match.settings.tokens:,} tokens from {place}"
    for peers in (list(lmcache), [offloading], [PLAIN]):
        match.compare(work, MILLISECONDS, "hit", "kvrack", peers)
    match.list_all("by way of transfer", MILLISECONDS, "hit", lmcache)


def from_ram(match: Match) -> None:
    compare_hits(match, "RAM", None)


def from_disk(match: Match) -> None:
    disk = match.folder / "disk"
    disk.mkdir()
    compare_hits(match, "disk", disk)


def on_a_miss(match: Match) -> None:
    starters = {
        "kvrack": partial(caches.with_kvrack, match),
        "no connector": partial(caches.with_own_cache, match),
    }
    play(match, starters, partial(misses, match.settings.tokens))
    work = f"{match.settings.tokens:,} tokens computed, with saving on"
    match.compare(work, MILLISECONDS, "miss", "kvrack", ["no connector"])
