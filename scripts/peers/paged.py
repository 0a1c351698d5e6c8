"""Shuffled blocks to RAM and back into other blocks, with the geometry of Llama-3-8B.

kvrack hashes, allocates and indexes too. Of LMCache only the gather and the scatter are timed, with
chunks that it has allocated before.
"""

import random

import torch
from harness import timed
from lmcache.v1.multiprocess.transfer_context import base as transfer

import kvrack

from .report import throughput
from .rounds import Match, Turn, expect
from .settings import CHUNK_TOKENS, MIB

LAYERS, BLOCK_TOKENS, HEADS, WIDTH = 32, 16, 8, 128
CHUNK_BYTES, CHUNK_BLOCKS = 32 * MIB, CHUNK_TOKENS // BLOCK_TOKENS
# The shape of a layer, with -1 for the blocks, and what LMCache calls the order in a block.
LAYOUTS = {
    "2BNHC": ((2, -1, BLOCK_TOKENS, HEADS, WIDTH), "NHD"),
    "B2NHC": ((-1, 2, BLOCK_TOKENS, HEADS, WIDTH), "NHD"),
    "2BHNC": ((2, -1, HEADS, BLOCK_TOKENS, WIDTH), "HND"),
    "BHNC": ((-1, HEADS, BLOCK_TOKENS, 2 * WIDTH), "HND"),
}


class Memory:
    """The KV of an engine that stores and of one that loads, seen in one layout."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor, layout: str) -> None:
        shape, self.order = LAYOUTS[layout]
        self.axis = shape.index(-1)
        self.source, self.target = (
            [layer.view(torch.bfloat16).view(shape) for layer in each] for each in (source, target)
        )
        blocks = range(self.source[0].shape[self.axis])
        self.stored, self.loaded = (random.Random(n).sample(blocks, len(blocks)) for n in (1, 2))

    def check_and_erase(self) -> None:
        stored, loaded = torch.tensor(self.stored), torch.tensor(self.loaded)
        for source, target in zip(self.source, self.target, strict=True):
            wanted = source.view(torch.int64).index_select(self.axis, stored)
            found = target.view(torch.int64).index_select(self.axis, loaded)
            expect(torch.equal(wanted, found), "the stored bytes")
            target.zero_()


def kvrack_turn(store: kvrack.Store, memory: Memory) -> Turn:
    writer, reader = (
        store.cache(
            "bench", pages=kvrack.Pages(layers, block_tokens=BLOCK_TOKENS, block_axis=memory.axis)
        )
        for layers in (memory.source, memory.target)
    )
    chunks = len(memory.stored) // CHUNK_BLOCKS
    tokens = list(range(chunks * CHUNK_TOKENS))

    def load() -> int:
        with reader.lookup(tokens) as hit:
            return hit.read_blocks(memory.loaded)

    def turn() -> dict[str, float]:
        store.clear()
        storing, stored = timed(lambda: writer.put_blocks(tokens, memory.stored))
        loading, loaded = timed(load)
        expect(stored == loaded == chunks, "every chunk to hit")
        memory.check_and_erase()
        return {"store": storing, "load": loading}

    return turn


def lmcache_turn(memory: Memory) -> Turn:
    source, target = (
        {str(number): layer for number, layer in enumerate(layers)}
        for layers in (memory.source, memory.target)
    )
    options = {"blocks_per_chunk": CHUNK_BLOCKS, "layout_hints": {"kv_layout": memory.order}}
    chunks = transfer.gather_paged_kv_to_cpu(source, memory.stored, **options)

    def turn() -> dict[str, float]:
        for chunk in chunks:
            chunk.zero_()
        storing, _ = timed(
            lambda: transfer.gather_paged_kv_to_cpu(source, memory.stored, out=chunks, **options)
        )
        loading, _ = timed(
            lambda: transfer.scatter_cpu_to_paged_kv(target, memory.loaded, chunks, **options)
        )
        memory.check_and_erase()
        return {"store": storing, "load": loading}

    return turn


def run(match: Match) -> None:
    size = match.settings.mib * MIB
    source = torch.empty((LAYERS, size // LAYERS // 8), dtype=torch.int64).random_()
    target = torch.zeros_like(source)
    tier = {"type": "cpu", "capacity": f"{size + CHUNK_BYTES}B"}
    store = match.cleanup.enter_context(kvrack.open({"tiers": [tier]}))

    turns, ours = {}, {f"LMCache, {layout}": f"kvrack, {layout}" for layout in LAYOUTS}
    for layout, (peer, name) in zip(LAYOUTS, ours.items(), strict=True):
        memory = Memory(source, target, layout)
        turns[name] = kvrack_turn(store, memory)
        with match.attempt(peer):
            turns[peer] = lmcache_turn(memory)
    match.play(turns)
    for way in ("store", "load"):
        for best in match.ranked(ours, way)[:1]:
            work = f"{way}, in LMCache's best layout"
            match.compare(work, throughput(size), way, ours[best], [best])
        match.list_all(way, throughput(size), way, turns)
