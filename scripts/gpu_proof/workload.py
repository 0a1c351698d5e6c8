"""A long prompt in shuffled pages of a model's size, to be saved and loaded again and again."""

import random
from typing import Any, NamedTuple

import torch
from harness import timed

import kvrack
from gpu_proof.engine import Engine, new_prompt
from gpu_proof.machine import Machine


class PageSize(NamedTuple):
    kib: int
    chunk_blocks: int

    def __str__(self) -> str:
        chunks = f" in chunks of {self.chunk_blocks} blocks" if self.chunk_blocks > 1 else ""
        return f"{self.kib} KiB{chunks}"


# Llama-3-8B on eight ranks with blocks of 16 and of 64 tokens, and on one rank with blocks of 64.
# As by default, a chunk is one block of 32 layers: 256 KiB, 1 MiB and 8 MiB.
SMALL, MEDIUM, LARGE = PageSize(8, 1), PageSize(32, 1), PageSize(256, 1)
# The first with `chunk_tokens: 256`, which makes 4 MiB.
SMALL_IN_LONG_CHUNKS = PageSize(8, 16)


class Workload:
    def __init__(self, machine: Machine, page: PageSize, size: int) -> None:
        self._machine, self._page = machine, page
        layers, page_bytes = machine.size(32, 2), page.kib << 10
        blocks = size // layers // page_bytes
        memory = machine.noise(layers * (2 * blocks + 1) * page_bytes)
        self._layers = list(memory.view(layers, -1, 1, 1, page_bytes))
        table = random.Random(0).sample(range(1, 2 * blocks + 1), 2 * blocks)
        self.saved, self.loaded = table[:blocks], table[blocks:]

    def engine(self, store: kvrack.Store, model: str = "proof", **tuning: Any) -> Engine:
        return Engine(self._machine, store, self._layers, self._page.chunk_blocks, model, **tuning)

    def prompt(self) -> list[int]:
        return new_prompt(len(self.saved))

    def round(self, engine: Engine) -> list[float]:
        """The seconds of a save and of a load, each from the scheduler's plan to the report."""
        tokens = self.prompt()
        self._machine.synchronize()
        engine.plan_save(tokens, self.saved)
        save = timed(engine.finish)[0]
        engine.plan_load(tokens, self.loaded)
        return [save, timed(engine.finish)[0]]

    def wipe(self) -> None:
        for layer in self._layers:
            layer[self.loaded] = 0

    def has_loaded(self) -> bool:
        return all(torch.equal(layer[self.saved], layer[self.loaded]) for layer in self._layers)
