"""The connector's hooks in each of vLLM's workers."""

import math
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvrack import _native
from kvrack._engines import refusal
from kvrack._server import Server, gibibytes
from kvrack.vllm import _compat, _geometry, _identity, _replicas
from kvrack.vllm._log import log
from kvrack.vllm._messages import Greeting, Location, Pages, Reports, Step
from kvrack.vllm._rank import Rank
from kvrack.vllm._settings import Settings, check_room

# A step with nothing to compute waits this long for a job, so that the engine does not spin.
_IDLE_MILLISECONDS = 2
_SETTLE_MILLISECONDS = 3000


class WorkerHooks:
    """Hands each step's plan to the native worker, and its reports back."""

    _vllm_config: Any
    _kv_cache_config: Any
    _connector_metadata: Step | None
    _settings: Settings
    _groups: list[_compat.Group]
    _chunk_tokens: int
    _server: Server

    _worker: _native.Worker | None = None
    _is_idle = False

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._rank = Rank.current()
        if self._rank.connector not in (None, self):
            raise refusal(
                "it names KvrackConnector twice; name it once, with more tiers if need be"
            )
        self._rank.connector, self._reports = self, Reports()
        self._results = KVConnectorTransferResults()
        self._invalid_blocks: set[int] = set()
        tensor, pipeline = get_tp_group(), get_pp_group()
        self._number: int = pipeline.rank_in_group * tensor.world_size + tensor.rank_in_group
        self._sets = [
            (table, layers)
            for table, group in enumerate(self._groups)
            if group.is_cacheable
            for layers in _geometry.split({name: kv_caches[name] for name in group.layers})
        ]
        tensors = [[kv_caches[name] for name, *_ in layers] for _, layers in self._sets]
        self._tensors = tensors
        unsplit = _geometry.unsplit(self._groups)
        # A pipeline stage may have no layer with a KV cache.
        groups = [unsplit[table] for table, _ in self._sets] or unsplit
        geometry = _geometry.native(self._vllm_config, groups, self._chunk_tokens)
        blocks = self._kv_cache_config.num_blocks
        store, settings = self._server.store, self._settings
        self._worker = _native.Worker(
            *(store, geometry, self._number, tensors, blocks, settings.threads),
            kernel_threshold=settings.kernel_threshold,
            multiprocessors=settings.multiprocessors,
        )
        if pinned := _native.pinned_bytes():
            log.info(
                "kvrack has pinned %s of its pool for rank %d", gibibytes(pinned), self._number
            )
        check_room(store, self._worker.chunk_bytes, self._chunk_tokens)
        # vLLM's groups lie in the same memory, and take turns with its blocks.
        table_bytes = [0] * len(self._groups)
        for (table, _), layers in zip(self._sets, tensors, strict=True):
            table_bytes[table] += sum(layer.nbytes for layer in layers)
        self._kv_bytes = max(table_bytes)

    def greeting(self) -> Greeting:
        replicas = _replicas.of_layers(self._vllm_config, self._groups, self._rank.modules)
        return Greeting(
            location=Location.here(self._server.socket),
            has_started_server=self._server.is_new,
            fields=_identity.rank_fields(self._vllm_config, self._groups, self._registered.layouts),
            pages=[
                Pages(table, math.gcd(*(replicas[name] for names in layers for name in names)))
                for table, layers in self._sets
            ],
            kv_bytes=self._kv_bytes,
        )

    def watch_server(self, ranks: dict[int, bool]) -> None:
        """The scheduler watches its own host's server, and these ranks those of the others.

        Each has whether a rank of its host has started the server.
        """
        if self._number in ranks:
            self._server.is_new = ranks[self._number]
            self._server.watch(log)

    def handle_preemptions(self, step: Step) -> None:
        """Zeroes the last page of each handover.

        This hook always comes before the forward pass. On a GPU both use one stream.
        """
        blocks = self._kv_cache_config.num_blocks
        pages = [
            layer.unflatten(0, (blocks, -1))[block]
            for wanted, block in step.zeroed
            for (table, _), layers in zip(self._sets, self._tensors, strict=True)
            for layer in (layers if table == wanted else ())
        ]
        if pages:
            torch._foreach_zero_(pages)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Loads start here, so that they run beside the forward pass and are reported at its end.

        vLLM has zeroed the step's new blocks by now, and would start a synchronous load next. On a
        GPU, loads follow the current stream, where earlier steps may use their blocks.
        """
        self._connector_metadata = step = connector_metadata
        self._is_idle = step.is_idle
        self._check_step()
        self._registered.begin(step.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._connector_metadata is not None and self._is_idle:
            # Its saves are those of requests that have ended.
            self._registered.computed()
            self._collect(_IDLE_MILLISECONDS)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not computed until all of its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """All layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        """On a GPU the forward pass is only queued by now, so saves follow the current stream."""
        self._check_step()
        self._registered.computed()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """It never waits, since vLLM polls it on the thread that runs the model."""
        self._collect(0)
        self._reports.dropped_adapters |= self._rank.adapters.take_dropped(finished_req_ids)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        """vLLM asks right after the results, and keeps a request's KV up to the first of these."""
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    def build_connector_worker_meta(self) -> Reports | None:
        reports, self._reports = self._reports, Reports()
        return None if reports == self._reports else reports

    def unregister_kv_caches(self) -> None:
        """The memory is about to go, so the saves that still read it end first.

        It raises if a GPU hangs in a copy, so that vLLM does not unmap the memory under that.
        """
        if self._worker is not None:
            self._worker.settle(_SETTLE_MILLISECONDS)

    def _collect(self, milliseconds: int) -> None:
        for report, request_id, invalid_blocks in self._registered.poll_reports(milliseconds):
            self._reports.jobs.append(report)
            if request_id is None:
                continue
            self._results.finished_recving.add(request_id)
            _, complete, *_ = report
            if not complete:
                log.info("kvrack's load for request %s was cut short", request_id)
                self._invalid_blocks.update(invalid_blocks)
                if not invalid_blocks:
                    self._results.failed_recving.add(request_id)

    def _check_step(self) -> None:
        is_suspended = not self._rank.check_step(self._is_idle)
        self._reports.is_suspended |= is_suspended
        self._registered.set_suspended(is_suspended)

    @property
    def _registered(self) -> _native.Worker:
        if self._worker is None:
            raise RuntimeError("vLLM has not given kvrack its KV cache")
        return self._worker
