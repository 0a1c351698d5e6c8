"""The Python interface takes real arrays on the device, and lends elastic memory as tensors."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

import kvrack
from gpu_proof.engine import BLOCK_TOKENS, new_prompt
from gpu_proof.machine import Machine
from gpu_proof.report import PartReport
from gpu_proof.server import ram
from kvrack import elastic

LAYERS, BLOCKS, WIDTH, CHUNK_BLOCKS = 2, 256, 1024, 2
SAVED, LOADED = [7, 8, 2, 5], [1, 9, 3, 4]


def run(machine: Machine, report: PartReport) -> None:
    with kvrack.open({"state_dir": str(machine.folder), "tiers": [ram(64 << 20)]}) as store:
        detail = "`Pages`, `put` and `read_into`, each behind a slow kernel"
        report.check("torch tensors", _round_trips(machine, store, lambda it: it), detail)
        if machine.is_rehearsal or importlib.util.find_spec("cupy") is None:
            report.skip("CuPy arrays", "they need CuPy and a GPU")
        else:
            cupy = importlib.import_module("cupy")
            with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
                report.check("CuPy arrays", _round_trips(machine, store, cupy.asarray), detail)
        report.check(
            "Two models take turns in elastic memory that fits one",
            _take_turns(machine, store),
            "each wakes with its KV, and replays a graph from before its sleep",
        )


def _round_trips(machine: Machine, store: kvrack.Store, as_array: Callable[[Any], Any]) -> bool:
    """`as_array` gives kvrack's view of a tensor."""
    shape, chunk_tokens = (LAYERS, 10, BLOCK_TOKENS, WIDTH), CHUNK_BLOCKS * BLOCK_TOKENS
    expected = machine.noise(torch.Size(shape).numel()).view(shape)
    source, target = torch.zeros_like(expected), torch.zeros_like(expected)
    saver, loader = (
        kvrack.Pages([as_array(layer) for layer in memory], block_tokens=BLOCK_TOKENS)
        for memory in (source, target)
    )
    rows, loaded_rows = as_array(source.flatten(1)), as_array(target.flatten(1))

    def behind_a_slow_kernel(work: Callable[[], object]) -> None:
        machine.queue_slow_kernel()
        work()

    tokens = new_prompt(len(SAVED))
    behind_a_slow_kernel(lambda: source.copy_(expected))
    store.cache("pages", chunk_tokens=chunk_tokens, pages=saver).put_blocks(tokens, SAVED)
    with store.cache("pages", chunk_tokens=chunk_tokens, pages=loader).lookup(tokens) as hit:
        behind_a_slow_kernel(target.zero_)
        hit.read_blocks(LOADED)
    has_pages = torch.equal(target[:, LOADED], expected[:, SAVED])

    cache = store.cache("rows", chunk_tokens=chunk_tokens)
    source.zero_()
    behind_a_slow_kernel(lambda: source.copy_(expected))
    cache.put(tokens, rows)
    with cache.lookup(tokens) as hit:
        behind_a_slow_kernel(target.zero_)
        hit.read_into(loaded_rows)
    return bool(has_pages and torch.equal(target, expected))


class ElasticModel:
    """Its weights take 8 of the budget's pages, and its KV 2."""

    def __init__(self, machine: Machine, store: kvrack.Store, budget: elastic.Budget) -> None:
        self._machine, self._tokens = machine, new_prompt(len(SAVED))
        self._model = elastic.Model(
            budget,
            weights_size=8 * budget.page_size,
            layers=LAYERS,
            blocks=BLOCKS,
            block_size=BLOCK_TOKENS * WIDTH,
        )
        self._model.wake()
        self._weights = torch.from_dlpack(self._model.weights)
        self._layers = [
            torch.from_dlpack(layer).view(BLOCKS, BLOCK_TOKENS, WIDTH)
            for layer in self._model.layers
        ]
        pages = kvrack.Pages(self._layers, block_tokens=BLOCK_TOKENS)
        self._cache = store.cache("elastic", chunk_tokens=CHUNK_BLOCKS * BLOCK_TOKENS, pages=pages)
        self._blocks = self._model.allocate(len(SAVED))
        self._kv = machine.noise(len(SAVED) * BLOCK_TOKENS * WIDTH).view(-1, BLOCK_TOKENS, WIDTH)
        for layer in self._layers:
            layer[[int(block) for block in self._blocks]] = self._kv
        self._replay = machine.capture(lambda: self._weights.add_(1))

    def sleep(self) -> None:
        self._model.save_and_sleep(self._cache, [(self._tokens, self._blocks)])

    def wakes_whole(self) -> bool:
        """New memory is zeroed, so one replay leaves ones in the weights."""
        self._model.wake()
        self._blocks = self._model.restore(self._cache, self._tokens)
        self._replay()
        self._machine.synchronize()
        table = [int(block) for block in self._blocks]
        has_kv = all(torch.equal(layer[table], self._kv) for layer in self._layers)
        return has_kv and bool((self._weights == 1).all())


def _take_turns(machine: Machine, store: kvrack.Store) -> bool:
    budget, models = elastic.Budget(15, device=machine.size(0, None)), []
    for _ in range(2):
        models.append(ElasticModel(machine, store, budget))
        models[-1].sleep()
    are_whole = True
    for model in models * 3:
        are_whole &= model.wakes_whole()
        model.sleep()
    return are_whole and budget.used == 0
