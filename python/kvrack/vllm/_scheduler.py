"""The connector's hooks in vLLM's scheduler."""

from collections import Counter
from typing import Any

from kvrack import Error, _native
from kvrack._server import Server
from kvrack.vllm import _compat, _geometry, _identity, _metrics, _start, _version
from kvrack.vllm._adapters import Adapters
from kvrack.vllm._blocks import Blocks, Boundary
from kvrack.vllm._core import Core
from kvrack.vllm._handover import Handovers
from kvrack.vllm._hints import Hints
from kvrack.vllm._log import log
from kvrack.vllm._media import Media
from kvrack.vllm._messages import Greeting, RankState, Step
from kvrack.vllm._namespace import Namespace
from kvrack.vllm._prompts import Prompts, Terms
from kvrack.vllm._reset import Resets
from kvrack.vllm._settings import Settings, may_reuse_prefixes


class SchedulerHooks:
    """Translates vLLM's requests and steps for the native scheduler, which decides."""

    _vllm_config: Any
    _settings: Settings
    _groups: list[_compat.Group]
    _chunk_tokens: int
    _server: Server

    _loaded: _metrics.LoadedTokens | None = None

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """vLLM calls this once, when its workers are ready. Only now is the identity complete."""
        self._kv_cache_manager = kv_cache_manager
        self._requests: dict[str, Any] = {}
        self._terms: dict[str, Terms] = {}
        """What each request was described with, unless it must arrive again."""
        self._held: Counter[int] = Counter()
        self._computed: dict[str, int] = {}
        """How far each request's latest step goes."""
        self._preemptions: dict[str, int] = {}
        """How often each request had been preempted before its latest step."""
        self._doubtful_hashes: set[bytes] = set()
        self._supplies: list[_metrics.Supply] = []
        with _version.checked():
            self._core = Core.starting()
            self._adapters = Adapters(self._core)
            self._media = Media(self._core, self._settings.cache_media)
            self._resets = Resets(self._core, self._release_saves, self._note_reset)
            self._greet_ranks()

    def _greet_ranks(self) -> None:
        config, replies = self._vllm_config, self._core.ask_ranks("greet")
        ranks, states = [greeting for greeting, _ in replies], [state for _, state in replies]
        groups = _geometry.groups(self._groups, [rank.pages for rank in ranks])
        hosts, chunk_tokens = _start.hosts(self._server, ranks), self._chunk_tokens
        geometry = _geometry.native(config, groups, chunk_tokens).on_hosts(hosts)
        self._blocks = Blocks(config, self._kv_cache_manager, self._groups, groups, chunk_tokens)
        self._model = _identity.model_name(config)
        fields = _identity.engine_fields(config, self._settings.revision)
        fields |= _identity.merged([rank.fields for rank in ranks])
        self._namespace = Namespace(fields, states, config.cache_config.enable_prefix_caching)
        self._scheduler = _native.Scheduler(
            self._server.store, geometry, self._model, self._namespace.fields
        )
        is_enabled = may_reuse_prefixes(config, self._settings)
        self._prompts = Prompts(config, chunk_tokens, is_enabled, Hints(self._settings.allow_hints))
        hashed_tokens = self._kv_cache_manager.block_pool.hash_block_size
        self._handovers = Handovers(
            self._core.vllm.vllm_config, self._settings, geometry, self._scheduler, hashed_tokens
        )

        self._watch_servers(ranks, hosts)
        if is_enabled:
            log.info("kvrack caches %s in chunks of %d tokens", self._model, chunk_tokens)
            own = [rank for rank, host in zip(ranks, hosts, strict=True) if host == 0]
            _start.warn_of_small_tiers(config, self._server, own)
        else:
            log.warning("vLLM cannot reuse prefixes with this engine, so kvrack caches nothing")

    def _watch_servers(self, ranks: list[Greeting], hosts: list[int]) -> None:
        started = {host for rank, host in zip(ranks, hosts, strict=True) if rank.has_started_server}
        self._server.is_new |= 0 in started
        self._server.watch(log)
        if others := {hosts.index(host): host in started for host in hosts if host}:
            log.info("kvrack uses a server on each of %d hosts", len(set(hosts)))
            self._core.ask_ranks("watch_server", others)

    def on_new_request(self, request: Any) -> None:
        """Starts the lookup early. With an adapter it waits for its turn, to read that then."""
        self._requests[request.request_id] = request
        if not self._server.is_lost:
            self._handovers.note_arrival(
                request, loads=self._prompts.loads, stores=self._prompts.stores
            )
        if request.lora_request is None:
            self._admit(request)
        else:
            self._scheduler.arrive(request.request_id, None)
            self._apply_pins()

    def may_load_async(self, request: Any) -> bool:
        return bool(self._prompts.loads)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        self._check_weights()
        # Another connector may have shortened the prompt for its handover.
        if (self._scheduler.tokens(request.request_id) or 0) > request.num_tokens:
            self._terms.pop(request.request_id, None)
        self._admit(request)
        self._tell_tokens(request)
        if self._doubtful_hashes and not self._doubtful_hashes.isdisjoint(request.block_hashes):
            self._scheduler.stop_storing(request.request_id)
        if self._handovers.is_loaded_by_another(request):
            return 0, False
        tokens = self._scheduler.matched(request.request_id, num_computed_tokens)
        if tokens is not None:
            self._handovers.note_match(request, num_computed_tokens, tokens)
            shared = self._scheduler.shared_prefix(request.request_id)
            self._blocks.choose_boundary(request, num_computed_tokens + tokens, shared)
        # Never synchronous: vLLM would read recurrent state before the load has written it.
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        tables = self._blocks.by_group(blocks.get_block_ids()) if num_external_tokens else ()
        self._supplies = self._scheduler.allocated(request.request_id, num_external_tokens, tables)
        self._namespace.note_kv()
        self._handovers.note_allocation(request)
        if num_external_tokens:
            self._resets.note_load(request)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        """vLLM asks this right after it has allocated the request's blocks."""
        return _metrics.hit_sources(self._supplies, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        if scheduler_output.total_num_scheduled_tokens:
            self._check_weights()
            self._namespace.note_kv()
        self._resets.note_step()
        if self._vllm_config.scheduler_config.policy == "priority":
            for request_id in scheduler_output.preempted_req_ids or ():
                self._doubt(request_id)
        zeroed: list[tuple[int, int]] = []
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            request = self._requests[request_id]
            # What is scheduled may be a draft, or a token that is still being sampled. Neither is
            # among the request's tokens.
            computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
            self._computed[request_id] = computed
            self._preemptions[request_id] = request.num_preemptions
            self._save(request, computed)
            if self._handovers.is_prefill(request) and self._prepare_save(request):
                start, tables = request.num_computed_tokens, self._blocks.all_of(request_id)
                zeroed += self._scheduler.hand_over(request_id, start, computed, tables)
        offered = scheduler_output.kv_connector_block_state.boundary_state_offloads
        for request_id, boundaries in offered.items():
            if (request := self._requests.get(request_id)) is not None:
                self._save_states(request, self._blocks.offered_states(request, boundaries))
        self._apply_pins()
        is_idle = not scheduler_output.total_num_scheduled_tokens
        return Step(self._scheduler.take_plan(), is_idle, self._blocks.in_tables(zeroed))

    def update_connector_output(self, connector_output: Any) -> None:
        if (reports := connector_output.kv_connector_worker_meta) is None:
            return
        self._core.is_suspect |= reports.is_suspended
        self._adapters.note_dropped(reports.dropped_adapters)
        for tier, _, _, tokens in self._scheduler.reported(reports.jobs):
            more = _metrics.LoadedTokens({tier: tokens})
            self._loaded = more if self._loaded is None else self._loaded.aggregate(more)
        self._apply_pins()

    def get_kv_connector_stats(self) -> _metrics.LoadedTokens | None:
        loaded, self._loaded = self._loaded, None
        return loaded

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Never delays the free: saves hold their own blocks, and vLLM itself waits for a load."""
        self._requests.pop(request.request_id, None)
        self._computed.pop(request.request_id, None)
        # Until it has run with its present blocks, its computed tokens may be those of a load.
        if self._preemptions.pop(request.request_id, None) == request.num_preemptions:
            # Its last tokens were not known yet when their steps were scheduled.
            processed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
            self._save(request, min(processed, request.num_tokens))
            self._save_states(request, self._blocks.last_states(request))
        self._terms.pop(request.request_id, None)
        params = self._handovers.finish(request)
        self._scheduler.complete(
            request.request_id, request.num_prompt_tokens, request.num_output_tokens
        )
        self._scheduler.finish(request.request_id)
        self._apply_pins()
        return False, params

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        """If so, vLLM waits for those blocks instead of preempting a request."""
        blocks = self._kv_cache_manager.block_pool.blocks
        return any(blocks[block].ref_cnt == holds for block, holds in self._held.items())

    def has_pending_push_work(self) -> bool:
        """A paused engine goes on stepping until it has the blocks back."""
        return self._scheduler.holds_blocks()

    def reset_cache(self) -> bool:
        """A sleep or a pause resets the connector too, in case the weights are about to change."""
        if not self._core.is_pausing:
            self._namespace.leave_chunks_behind()
            self._rename()
        return True

    def _check_weights(self) -> None:
        """It runs only before work is scheduled, so never while the weights are asleep."""
        if not self._core.is_suspect:
            return
        self._core.is_suspect = False
        self._scheduler.drop_unsent_saves()
        self._apply_pins()
        states: list[RankState] = self._core.ask_ranks("state")
        self._adapters.forget_held()
        self._adapters.note_replaced(each for state in states for each in state.replaced)
        if self._namespace.update(states):
            self._media.note_new_weights()
            self._rename()

    def _rename(self) -> None:
        """Requests that hold KV pass the cache by from now on. The others arrive again."""
        self._scheduler.rename(self._model, self._namespace.fields)
        self._terms.clear()

    def _release_saves(self) -> None:
        self._scheduler.release_saves()
        self._apply_pins()

    def _note_reset(self) -> None:
        self._namespace.note_reset()
        self._adapters.note_reset()
        self._media.note_reset()
        self._doubtful_hashes.clear()
        self._terms.clear()

    def _current_terms(self, request: Any) -> Terms:
        adapter, may_store = (
            self._adapters.identify(request) if request.lora_request else ("", True)
        )
        media = self._media.contents(request, adapter)
        return Terms(adapter, media, may_store and self._namespace.may_store)

    def _admit(self, request: Any) -> None:
        """Describes a request that has no blocks, unless its description still holds."""
        terms = self._current_terms(request)
        if self._terms.get(request.request_id) == terms:
            return
        self._terms[request.request_id] = terms
        try:
            prompt = self._prompts.describe(request, terms, self._handovers.of(request))
            self._scheduler.arrive(request.request_id, prompt)
        except Error as error:
            log.warning("Request %s passes kvrack by: %s", request.request_id, error)
            self._scheduler.arrive(request.request_id, None)
        self._apply_pins()

    def _doubt(self, request_id: str) -> None:
        """By priority, vLLM may preempt a request whose new blocks are cached but not computed.

        Whoever takes them up has wrong KV, and has the hash of the first of them in its chain.
        """
        self._scheduler.stop_storing(request_id)
        if (request := self._requests.get(request_id)) is not None:
            hashed_tokens = self._kv_cache_manager.block_pool.hash_block_size
            first = self._computed.pop(request_id, 0) // hashed_tokens
            self._doubtful_hashes.update(request.block_hashes[first : first + 1])

    def _save(self, request: Any, computed: int) -> None:
        request_id = request.request_id
        if self._scheduler.is_due(request_id, computed) and self._prepare_save(request):
            self._scheduler.save(request_id, computed, self._blocks.to_save(request_id))

    def _save_states(self, request: Any, boundaries: list[Boundary]) -> None:
        if boundaries and self._prepare_save(request):
            self._scheduler.save_states(request.request_id, boundaries)

    def _prepare_save(self, request: Any) -> bool:
        """False if the request can be stored no more."""
        if self._terms.get(request.request_id) != self._current_terms(request):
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
