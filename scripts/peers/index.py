"""The growth of a fresh process's anonymous memory while a tier fills, for each entry.

No payload counts: kvrack's pool is shared memory, and nothing is written to LMCache's. kvrack's
figure includes opening the store, and LMCache's does not.
"""

import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

# LMCache's engine imports this, which would cost every fork seconds.
import vllm.v1.core.kv_cache_utils  # noqa: F401

import kvrack

from .lmcache_stores import DTYPE, Core, Embedded
from .report import BYTES
from .rounds import Match, Turn, expect
from .settings import CHUNK_TOKENS, MIB
from .system import LIBC, resident_bytes

BATCH, CHUNK_BYTES = 512, 4096
POLICIES = {"lru": {"eviction": "lru"}, "default policy": {}}

# Yields before the part that counts, and again with the number of entries that it then has.
Filler = Callable[[int, str], Iterator[int]]


def batches(entries: int) -> Iterator[range]:
    return (range(first, first + BATCH) for first in range(0, entries, BATCH))


def fill_kvrack(kind: str, policy: str, entries: int, folder: str) -> Iterator[int]:
    capacity = f"{entries * CHUNK_BYTES * (2 if kind == 'cpu' else 3) // 2 + MIB}B"
    options = {"path": folder} if kind == "disk" else {}
    tier = {"type": kind, "capacity": capacity, "options": options} | POLICIES[policy]
    yield 0
    with kvrack.open({"tiers": [tier]}) as store:
        cache = store.cache("bench")
        for batch in batches(entries):
            cache.put([batch.start] * (BATCH * CHUNK_TOKENS), [b"x"] * BATCH)
        store.flush()
        yield store.status()["tiers"][0]["chunks"]


def fill_local_cpu(entries: int, _folder: str) -> Iterator[int]:
    store = Embedded(CHUNK_BYTES, entries)
    yield 0
    for batch in batches(entries):
        store.storage.batched_put(list(map(Embedded.key, batch)), store.allocate(BATCH))
    yield len(store.storage.storage_backends["LocalCPUBackend"].hot_cache)


def fill_server(entries: int, _folder: str) -> Iterator[int]:
    core = Core(CHUNK_BYTES, entries)
    yield 0
    for batch in batches(entries):
        core.put([Core.key(number.to_bytes(32)) for number in batch])
    yield core.storage.report_status()["l1_manager"]["total_object_count"]


def fill_local_disk(entries: int, folder: str) -> Iterator[int]:
    """Only records the chunks, as a write does at its end: a file for each would take minutes."""
    store = Embedded(CHUNK_BYTES, BATCH, local_disk=folder, max_local_disk_size=1024.0)
    backend = store.storage.storage_backends["LocalDiskBackend"]
    yield 0
    for number in range(entries):
        key = Embedded.key(number)
        backend.cache_policy.update_on_put(key)
        backend.insert_key(key, CHUNK_BYTES, store.shape, DTYPE, None)
    yield len(backend.dict)


def weigh(fill: Filler, entries: int, folder: str) -> float:
    steps = fill(entries, folder)
    next(steps)
    # Otherwise the first entries would go into free memory that is resident already.
    gc.collect()
    LIBC.malloc_trim(0)
    before = resident_bytes(os.getpid(), "RssAnon")
    expect(next(steps) == entries, "room for every entry")
    gc.collect()
    return (resident_bytes(os.getpid(), "RssAnon") - before) / entries


def turn_of(match: Match, fill: Filler) -> Turn:
    def turn() -> dict[str, float]:
        with (
            tempfile.TemporaryDirectory(dir=match.folder) as folder,
            multiprocessing.get_context("fork").Pool(1) as process,
        ):
            return {"entry": process.apply(weigh, (fill, match.settings.entries, folder))}

    return turn


def run(match: Match) -> None:
    peers: dict[str, dict[str, Filler]] = {
        "cpu": {"LMCache local_cpu": fill_local_cpu, "LMCache server's L1": fill_server},
        "disk": {"LMCache local_disk": fill_local_disk},
    }
    ours = {f"{kind}, {policy}": (kind, policy) for kind in peers for policy in POLICIES}
    fillers = {name: partial(fill_kvrack, *each) for name, each in ours.items()}
    everyone = fillers | peers["cpu"] | peers["disk"]
    match.play({name: turn_of(match, fill) for name, fill in everyone.items()}, warm_up=0)
    for name, (kind, _) in ours.items():
        work = f"{name}, {match.settings.entries:,} entries"
        match.compare(work, BYTES, "entry", name, peers[kind])
    match.list_all("the peer", BYTES, "entry", peers["cpu"] | peers["disk"])
