"""The connector's hooks in each of vLLM's workers."""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvrack import Store, _native
from kvrack.vllm import _compat, _identity
from kvrack.vllm._messages import Greeting, Reports, Step
from kvrack.vllm._settings import Settings, check_room

_log = logging.getLogger("vllm.kvrack")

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
    _geometry: _native.Geometry
    _socket: str
    _store: Store

    _worker: _native.Worker | None = None
    _reports: Reports | None = None
    _is_idle = False

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        tensor, pipeline = get_tp_group(), get_pp_group()
        rank = pipeline.rank_in_group * tensor.world_size + tensor.rank_in_group
        # A layer that shares another's KV is listed with that one's tensor.
        groups = [
            list({kv_caches[name].data_ptr(): kv_caches[name] for name in group.layers}.values())
            for group in self._groups
        ]
        blocks = self._kv_cache_config.num_blocks
        copying = self._settings.threads, self._settings.kernel_threshold
        self._worker = _native.Worker(self._store, self._geometry, rank, groups, blocks, *copying)
        check_room(self._store, self._worker.chunk_bytes, self._geometry.chunk_tokens)

    def get_handshake_metadata(self) -> Greeting:
        layouts = self._registered.layouts
        fields = _identity.rank_fields(self._vllm_config, self._groups, layouts)
        return Greeting.here(self._socket, fields, [group.is_replicated for group in self._groups])

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """On a GPU, loads follow the current stream, where earlier steps may use their blocks."""
        if (step := self._connector_metadata) is not None:
            self._is_idle = step.is_idle
            self._registered.begin(step.plan)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not computed until all of its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """All layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        """On a GPU the forward pass is only queued by now, so saves follow the current stream."""
        self._registered.computed()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = KVConnectorTransferResults()
        finished = self._registered.poll(_IDLE_MILLISECONDS if self._is_idle else 0)
        for job, complete, request_id in finished:
            self._reports = self._reports or Reports([])
            self._reports.jobs.append((job, complete))
            if request_id is not None:
                results.finished_recving.add(request_id)
                if not complete:
                    _log.info("kvrack's load for request %s was cut short", request_id)
                    results.failed_recving.add(request_id)
        return results

    def build_connector_worker_meta(self) -> Reports | None:
        reports, self._reports = self._reports, None
        return reports

    def unregister_kv_caches(self) -> None:
        """The memory is about to go, so the saves that still read it end first."""
        if self._worker is not None:
            self._worker.settle(_SETTLE_MILLISECONDS)

    @property
    def _registered(self) -> _native.Worker:
        if self._worker is None:
            raise RuntimeError("vLLM has not given kvrack its KV cache")
        return self._worker
