"""Chunks from the caller's buffers to the disk, flushed, and back into other buffers.

kvrack's times always have its copies, its checksums, and the eviction of the round before.
LMCache has no checksum, and its deletes are not timed. It never syncs, so that is done for it.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from harness import Result, timed

import kvrack

from .lmcache_disks import HAS_RAW_BLOCK, Disk, disks
from .report import throughput
from .rounds import Match, Turn, expect
from .settings import CHUNK_TOKENS, MIB
from .system import bytes_from_disk, drop_from_page_cache, sync

WAYS = {"write": "write and flush", "read": "cold read"}


class Chunks:
    """A row for each, with a number in it that is new in every turn."""

    def __init__(self, size: int, chunk_bytes: int) -> None:
        self.size, self.count, self.turn = size, size // chunk_bytes, 0
        self.source = torch.empty((self.count, chunk_bytes // 8), dtype=torch.int64).random_()
        self.target = torch.zeros_like(self.source)

    def renew(self, folder: Path) -> None:
        self.turn += 1
        self.source[:, :: 4096 // 8] = self.turn
        sync(folder)

    def read_cold(self, folder: Path, read: Callable[[], Result]) -> tuple[float, Result]:
        drop_from_page_cache(folder)
        before = bytes_from_disk(os.getpid())
        outcome = timed(read)
        from_disk = bytes_from_disk(os.getpid()) - before
        expect(from_disk >= self.size, "every byte to come from a disk; is --dir on one?")
        return outcome

    def check(self) -> None:
        expect(torch.equal(self.source, self.target), "the stored bytes")


def kvrack_turn(store: kvrack.Store, folder: Path, chunks: Chunks) -> Turn:
    cache = store.cache("bench")

    def write(tokens: torch.Tensor) -> int:
        accepted = cache.put(tokens, chunks.source)
        store.flush()
        return accepted

    def read(tokens: torch.Tensor) -> int:
        with cache.lookup(tokens) as hit:
            return hit.read_into(chunks.target)

    def turn() -> dict[str, float]:
        chunks.renew(folder)
        tokens = torch.full((chunks.count * CHUNK_TOKENS,), chunks.turn, dtype=torch.int32)
        writing, written = timed(lambda: write(tokens))
        reading, found = chunks.read_cold(folder, lambda: read(tokens))
        expect(written == found == chunks.count, "every chunk to hit")
        chunks.check()
        return {"write": writing, "read": reading, "bare write": writing, "bare read": reading}

    return turn


def lmcache_turn(disk: Disk, folder: Path, chunks: Chunks) -> Turn:
    def words(objects: list[Any]) -> list[torch.Tensor]:
        return [each.tensor.view(-1).view(torch.int64) for each in objects]

    def copy(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> float:
        pairs = list(zip(targets, sources, strict=True))
        return timed(lambda: [target.copy_(source) for target, source in pairs])[0]

    def turn() -> dict[str, float]:
        chunks.renew(folder)
        objects = disk.buffers()
        copying_in = copy(words(objects), chunks.source)
        writing = timed(lambda: disk.write(objects))[0] + timed(lambda: sync(folder))[0]
        # It reads into the same memory.
        for each in words(objects):
            each.zero_()
        disk.release(objects)
        reading, objects = chunks.read_cold(folder, disk.read)
        copying_out = copy(chunks.target, words(objects))
        chunks.check()
        disk.release(objects)
        disk.delete()
        whole = {"write": copying_in + writing, "read": reading + copying_out}
        return whole | {"bare write": writing, "bare read": reading}

    return turn


def run_size(match: Match, chunk_mib: int) -> None:
    size, chunk_bytes = match.settings.mib * MIB, chunk_mib * MIB
    chunks, ours = Chunks(size, chunk_bytes), match.folder / f"kvrack {chunk_mib}"
    options = {"path": str(ours), "direct": True}
    capacity = f"{size + size // 4 + 64 * MIB}B"
    tier = {"type": "disk", "capacity": capacity, "eviction": "lru", "options": options}
    peers = {}
    for name, open_disk in disks(chunk_bytes, chunks.count).items():
        folder = match.folder / f"{name} {chunk_mib}"
        folder.mkdir()
        with match.attempt(name):
            peers[f"LMCache {name}"] = lmcache_turn(open_disk(folder), folder, chunks)
    with kvrack.open({"tiers": [tier]}) as store:
        match.play({"kvrack": kvrack_turn(store, ours, chunks)} | peers, warm_up=2)

    for way, title in WAYS.items():
        work, unit = f"{title}, {chunk_mib} MiB", throughput(size)
        match.compare(work, unit, way, "kvrack", peers)
        match.compare(f"{work}, peer copies nothing", unit, f"bare {way}", "kvrack", peers)
        match.list_all(f"{work}, without copies", unit, f"bare {way}", peers)


def run(match: Match) -> None:
    if not HAS_RAW_BLOCK:
        match.note("LMCache's raw_block is not installed, and was not run")
    for chunk_mib in (1, 32):
        run_size(match, chunk_mib)
