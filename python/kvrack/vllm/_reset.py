"""Lets `reset_prefix_cache` succeed whenever it would without a connector.

vLLM resets its cache only if no block is in use. With a connector, blocks are also held by saves,
by loads, and by frees that vLLM defers until the steps under way have ended.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.request import RequestStatus

from kvrack._engines import wrap
from kvrack.vllm._core import Core


class Resets:
    def __init__(
        self, core: Core, release_saves: Callable[[], None], note_reset: Callable[[], None]
    ) -> None:
        self._core = core
        self._release_saves = release_saves
        self._note_reset = note_reset
        self._loading: dict[str, Any] = {}
        """The requests that were given blocks for a load, and have not run since."""
        wrap(core.vllm, "reset_prefix_cache", self._reset)

    def note_load(self, request: Any) -> None:
        self._loading[request.request_id] = request

    def note_step(self) -> None:
        known = self._core.vllm.scheduler.requests
        self._loading = {
            request_id: request
            for request_id, request in self._loading.items()
            if known.get(request_id) is request and request.status != RequestStatus.RUNNING
        }

    def _reset(
        self,
        reset: Callable[..., bool],
        reset_running_requests: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        # Trainers that write into the parameters themselves make no other call.
        self._core.is_suspect = True
        scheduler = self._core.vllm.scheduler
        defers = scheduler.defer_block_free
        if reset_running_requests or not scheduler.running:
            self._core.ask_ranks("settle")
            self._release_saves()
            self._release_loads(scheduler, reset_running_requests)
            while scheduler.deferred_frees:
                scheduler.kv_cache_manager.block_pool.free_blocks(scheduler.deferred_frees.pop()[1])
            scheduler.defer_block_free = False
        try:
            is_reset = reset(reset_running_requests, *args, **kwargs)
        finally:
            scheduler.defer_block_free = defers
        if is_reset:
            self._note_reset()
        return is_reset

    def _release_loads(self, scheduler: Any, includes_live: bool) -> None:
        """Without a connector these requests would be running, or gone if they were aborted."""
        self.note_step()
        for request_id, request in self._loading.items():
            if includes_live or request.is_finished():
                scheduler._handle_failed_recving({request_id})
                scheduler.kv_cache_manager.free(request)
                request.num_computed_tokens = 0
