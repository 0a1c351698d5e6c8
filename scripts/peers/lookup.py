"""From a prompt's tokens to a released lease, when all of its chunks hit.

LMCache locks and unlocks the chunks too. Its server is timed without its socket.
"""

import array
import random
import statistics
from collections.abc import Callable, Sequence

import torch
from harness import timed
from lmcache.v1.distributed.api import GroupedObjectKeys, PrefetchTaskSpec
from lmcache.v1.multiprocess.token_hasher import TokenHasher

import kvrack

from .lmcache_stores import Core, Embedded
from .report import MILLISECONDS
from .rounds import Match, Turn, expect
from .servers import KvrackServer
from .settings import CHUNK_TOKENS

CHUNKS, CHUNK_BYTES = 512, 4096
TOKENS = random.Random(0).choices(range(128_000), k=CHUNKS * CHUNK_TOKENS)
POLICIES = {"lru": {"eviction": "lru"}, "default policy": {}}
LOOKUPS_A_TURN = 11


def turn_of(look_up: Callable[[], int]) -> Turn:
    def turn() -> dict[str, float]:
        times, hits = zip(*(timed(look_up) for _ in range(LOOKUPS_A_TURN)), strict=True)
        expect(set(hits) == {CHUNKS}, "every chunk to hit")
        return {"lookup": statistics.median(times)}

    return turn


def in_kvrack(store: kvrack.Store, tokens: Sequence[int]) -> Turn:
    cache = store.cache("bench")
    cache.put(tokens, [bytes(CHUNK_BYTES)] * CHUNKS)

    def look_up() -> int:
        with cache.lookup(tokens) as hit:
            return hit.chunks

    return turn_of(look_up)


def in_embedded_lmcache(tokens: list[int] | torch.Tensor) -> Turn:
    store = Embedded(CHUNK_BYTES, CHUNKS)
    keys = [key for *_, key in store.engine.token_database.process_tokens(tokens)]
    store.storage.batched_put(keys, store.allocate(CHUNKS))

    def look_up() -> int:
        hit_tokens: int = store.engine.lookup(tokens, lookup_id="bench", pin=True)
        store.engine.lookup_unpin("bench")
        return hit_tokens // CHUNK_TOKENS

    return turn_of(look_up)


def in_lmcache_server() -> Turn:
    core, hasher = Core(CHUNK_BYTES, CHUNKS), TokenHasher(CHUNK_TOKENS)
    core.put(list(map(Core.key, hasher.compute_chunk_hashes(TOKENS))))

    def look_up() -> int:
        keys = list(map(Core.key, hasher.compute_chunk_hashes(TOKENS)))
        wanted = PrefetchTaskSpec([GroupedObjectKeys(keys, 0, core.layout)])
        task = core.storage.submit_prefetch_task(wanted, skip_l2=True)
        hits: int = core.storage.query_prefetch_status(task).l1_hit_count
        core.storage.finish_read_prefetched(keys)
        return hits

    return turn_of(look_up)


def run(match: Match) -> None:
    peers = {
        "embedded": {
            "LMCache embedded, list": in_embedded_lmcache(TOKENS),
            "LMCache embedded, tensor": in_embedded_lmcache(torch.tensor(TOKENS)),
        },
        "server": {"LMCache server's core, list": in_lmcache_server()},
    }
    turns, places = peers["embedded"] | peers["server"], {}
    for number, (policy, eviction) in enumerate(POLICIES.items()):
        tiers = [{"type": "cpu", "capacity": "512MiB"} | eviction]
        server = KvrackServer(match.cleanup, match.folder / f"kvrack-{number}", tiers)
        stores = {
            "embedded": kvrack.open({"tiers": tiers}),
            "server": kvrack.connect(server.socket),
        }
        for place, store in stores.items():
            match.cleanup.enter_context(store)
            for form, tokens in {"u32 array": array.array("I", TOKENS), "list": TOKENS}.items():
                name = f"{place}, {policy}, {form}"
                turns[name], places[name] = in_kvrack(store, tokens), place
    match.play(turns)
    for name, place in places.items():
        match.compare(name, MILLISECONDS, "lookup", name, peers[place])
    match.list_all("the peer", MILLISECONDS, "lookup", peers["embedded"] | peers["server"])
