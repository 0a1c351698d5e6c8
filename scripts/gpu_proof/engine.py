"""Drives the scheduler and the worker that vLLM's connector uses, in the order that vLLM does."""

import itertools
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import kvrack
from gpu_proof.machine import Machine
from kvrack import _native

BLOCK_TOKENS = 16
# The connector's default for pages in host memory. A GPU copies with none.
_THREADS = 4
_PATIENCE_SECONDS = 20
_prompt_numbers = itertools.count(1)


def new_prompt(blocks: int) -> list[int]:
    """Tokens that no other prompt of this process starts with. The last is never cached."""
    return [next(_prompt_numbers), *range(blocks * BLOCK_TOKENS)]


class Engine:
    """One rank with one layer group. Each of `layers` is `[blocks, heads, tokens, content]`."""

    def __init__(
        self,
        machine: Machine,
        store: kvrack.Store,
        layers: list[Any],
        chunk_blocks: int,
        model: str = "proof",
        **tuning: Any,
    ) -> None:
        group = SimpleNamespace(
            kind="full",
            block_tokens=BLOCK_TOKENS,
            window_tokens=0,
            is_context_sharded=False,
            replicas=1,
        )
        geometry = _native.Geometry([group], (1, 1), (1, 1), chunk_blocks * BLOCK_TOKENS, 0)
        self.worker = _native.Worker(
            store, geometry, 0, [layers], layers[0].shape[0], _THREADS, **tuning
        )
        self._scheduler = _native.Scheduler(
            store, geometry, model, {"layout": self.worker.layouts[0]}
        )
        self._machine = machine
        self.names_right_stream = True
        self.running: set[str] = set()
        """Has "save" and "load", while one is under way."""
        self.failures = 0
        """The saves that were dropped, and the loads that missed or were cut short."""

    def plan_save(self, tokens: list[int], table: Sequence[int]) -> None:
        self._arrive("save", tokens)
        self._scheduler.save("save", len(tokens), [list(table)])

    def plan_load(self, tokens: list[int], table: Sequence[int], computed_blocks: int = 0) -> None:
        """The engine has the first `computed_blocks` itself, and those are not loaded."""
        self._arrive("load", tokens)
        computed, hit = computed_blocks * BLOCK_TOKENS, None
        while hit is None:
            hit = self._scheduler.matched("load", computed)
        if computed + hit == len(table) * BLOCK_TOKENS:
            self._scheduler.allocated("load", hit, [list(table)])
        else:
            self._end("load", False)

    def cancel_load(self) -> None:
        self._scheduler.finish("load")

    def step(self) -> None:
        """Starts what is planned, behind all that the engine's stream has been given."""
        with self._machine.named_stream(self.names_right_stream):
            self.worker.begin(self._scheduler.take_plan())
            self.worker.computed()

    def poll(self, milliseconds: int = 0) -> None:
        for job, is_complete, loaded in self.worker.poll(milliseconds):
            self._scheduler.reported([(job, is_complete)])
            self._end(loaded or "save", is_complete)

    def finish(self) -> None:
        self.step()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.running:
            self.poll(100)
            if time.monotonic() > deadline:
                # After a fault on the device, this raises CUDA's own error.
                self._machine.synchronize()
                raise TimeoutError(f"a {' and a '.join(self.running)} did not end")

    def save(self, tokens: list[int], table: Sequence[int]) -> None:
        self.plan_save(tokens, table)
        self.finish()

    def load(self, tokens: list[int], table: Sequence[int], computed_blocks: int = 0) -> None:
        self.plan_load(tokens, table, computed_blocks)
        self.finish()

    def _arrive(self, request: str, tokens: list[int]) -> None:
        is_load = request == "load"
        prompt = SimpleNamespace(
            tokens=tokens, salt=b"", adapter="", inputs=[], load=is_load, store=not is_load
        )
        self._scheduler.arrive(request, prompt)
        self.running.add(request)

    def _end(self, request: str, is_complete: bool) -> None:
        self.running.remove(request)
        self.failures += not is_complete
        self._scheduler.finish(request)
        self._scheduler.take_pins()
