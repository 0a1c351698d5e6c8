"""The connector's hooks in vLLM's scheduler."""

import logging
from collections import Counter
from typing import Any

from kvrack import Error, Store, _native
from kvrack.vllm import _compat, _identity
from kvrack.vllm._messages import Greeting, Step
from kvrack.vllm._prompts import Prompts
from kvrack.vllm._settings import Settings, geometry, several_hosts, several_servers

# vLLM shows only the loggers under its own.
_log = logging.getLogger("vllm.kvrack")


class SchedulerHooks:
    """Translates vLLM's requests and steps for the native scheduler, which decides."""

    _vllm_config: Any
    _kv_cache_manager: Any
    _settings: Settings
    _groups: list[_compat.Group]
    _geometry: _native.Geometry
    _socket: str
    _store: Store

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Greeting]
    ) -> None:
        """vLLM calls this once, before any request. Only now is the identity complete."""
        config, ranks = self._vllm_config, [metadata[rank] for rank in sorted(metadata)]
        everyone = [Greeting.here(self._socket, {}, []), *ranks]
        hosts = {process.boot_id: process.host_name for process in everyone}
        if len(hosts) > 1:
            raise several_hosts(" and ".join(hosts.values()))
        if len({tuple(process.server) for process in everyone}) > 1:
            raise several_servers()
        groups = [
            group._replace(is_replicated=all(rank.replicated[number] for rank in ranks))
            for number, group in enumerate(self._groups)
        ]
        self._geometry = geometry(config, groups, self._settings)
        model = _identity.model_name(config)
        fields = _identity.engine_fields(config, self._settings.revision)
        fields |= _identity.merged([rank.fields for rank in ranks])
        self._scheduler = _native.Scheduler(self._store, self._geometry, model, fields)
        self._prompts = Prompts(config, self._geometry.chunk_tokens, self._settings.cache_media)
        self._requests: dict[str, Any] = {}
        self._held: Counter[int] = Counter()
        self._computed: dict[str, int] = {}
        self._doubtful_hashes: set[bytes] = set()
        if config.weight_transfer_config is not None:
            # Its weights will not stay those of the files.
            self._scheduler.reset()
        _log.info("kvrack caches %s in chunks of %d tokens", model, self._geometry.chunk_tokens)
        if config.kv_transfer_config.kv_load_failure_policy != "recompute":
            _log.warning(
                "A request will fail if kvrack loses a chunk while loading it; "
                'add "kv_load_failure_policy": "recompute" to --kv-transfer-config'
            )

    def on_new_request(self, request: Any) -> None:
        self._requests[request.request_id] = request
        try:
            self._scheduler.arrive(request.request_id, self._prompts.describe(request))
        except Error as error:
            _log.warning("Request %s passes kvrack by: %s", request.request_id, error)
            self._scheduler.arrive(request.request_id, None)
        self._apply_pins()

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.tokens(request.request_id) is not None

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        self._tell_tokens(request)
        if self._doubtful_hashes and not self._doubtful_hashes.isdisjoint(request.block_hashes):
            self._scheduler.stop_storing(request.request_id)
        tokens = self._scheduler.matched(request.request_id, num_computed_tokens)
        # Never synchronous: vLLM would read recurrent state before the load has written it.
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        tables = blocks.get_block_ids() if num_external_tokens else ()
        self._scheduler.allocated(request.request_id, num_external_tokens, tables)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        if self._vllm_config.scheduler_config.policy == "priority":
            for request_id in scheduler_output.preempted_req_ids or ():
                self._doubt(request_id)
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            request = self._requests[request_id]
            # What is scheduled may be a draft, or a token that is still being sampled. Neither is
            # among the request's tokens.
            computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
            self._computed[request_id] = computed
            if self._scheduler.is_due(request_id, computed) and self._prepare_save(request):
                tables = self._kv_cache_manager.get_block_ids(request_id)
                self._scheduler.save(request_id, computed, tables)
        offered = scheduler_output.kv_connector_block_state.boundary_state_offloads
        for request_id, boundaries in offered.items():
            if request_id in self._requests and self._prepare_save(self._requests[request_id]):
                self._scheduler.save_states(request_id, boundaries)
        self._apply_pins()
        return Step(self._scheduler.take_plan(), not scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        if (reports := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.reported(reports.jobs)
            self._apply_pins()

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """Never delays the free: saves hold their own blocks, and vLLM itself waits for a load."""
        self._requests.pop(request.request_id, None)
        self._computed.pop(request.request_id, None)
        self._scheduler.finish(request.request_id)
        self._apply_pins()
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        """If so, vLLM waits for those blocks instead of preempting a request."""
        blocks = self._kv_cache_manager.block_pool.blocks
        return any(blocks[block].ref_cnt == holds for block, holds in self._held.items())

    def has_pending_push_work(self) -> bool:
        """A paused engine goes on stepping until it has the blocks back."""
        return self._scheduler.holds_blocks()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    def _doubt(self, request_id: str) -> None:
        """By priority, vLLM may preempt a request whose new blocks are cached but not computed.

        Whoever takes them up has wrong KV, and has the hash of the first of them in its chain.
        """
        self._scheduler.stop_storing(request_id)
        if (request := self._requests.get(request_id)) is not None:
            hashed_tokens = self._kv_cache_manager.block_pool.hash_block_size
            first = self._computed.pop(request_id, 0) // hashed_tokens
            self._doubtful_hashes.update(request.block_hashes[first : first + 1])

    def _prepare_save(self, request: Any) -> bool:
        """False if the request can be stored no more."""
        if self._prompts.adapter(request) is None:
            self._scheduler.stop_storing(request.request_id)
            return False
        self._tell_tokens(request)
        return True

    def _tell_tokens(self, request: Any) -> None:
        told = self._scheduler.tokens(request.request_id)
        if told is not None and told < request.num_tokens:
            self._scheduler.extend(request.request_id, request.all_token_ids[told:])

    def _apply_pins(self) -> None:
        hold, release = self._scheduler.take_pins()
        if hold or release:
            self._held.update(hold)
            self._held -= Counter(release)
            pool = self._kv_cache_manager.block_pool
            pool.touch([pool.blocks[block] for block in hold])
            pool.free_blocks([pool.blocks[block] for block in release])
