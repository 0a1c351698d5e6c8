"""Wraps one of vLLM's workers, to know which weights compute its KV and when its pages go."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_node_count, get_tp_group
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from kvrack._engines import digest, refusal, wrap
from kvrack._weights import Weights, is_unknown, unknown
from kvrack.vllm import _version
from kvrack.vllm._adapters import LoadedAdapters
from kvrack.vllm._core import NO_PLUGIN
from kvrack.vllm._messages import AdapterReply, Greeting, RankState, Replaced

# These send whole tensors. Other backends send differences or shards under the same names.
_DENSE_TRANSFERS = ("ipc", "nccl")


class _Connector(Protocol):
    def greeting(self) -> Greeting: ...
    def watch_server(self, ranks: dict[int, bool]) -> None: ...
    def unregister_kv_caches(self) -> None: ...


class Rank:
    """The scheduler calls the methods from `greet` to `settle` through `Core.ask_ranks`."""

    _current: ClassVar["weakref.ref[Rank] | None"] = None
    _loading: ClassVar[list[Weights] | None] = None

    def __init__(self, worker: Any) -> None:
        self.connector: _Connector | None = None
        self.adapters = LoadedAdapters()
        self._worker = worker
        self._models: list[Weights] = []
        """The target comes first."""
        self._updating: list[Weights] = []
        self._told: list[str] = []
        self._is_spoiled = False
        self._private: str | None = None
        worker.kvrack_call = lambda method, *args: getattr(self, method)(*args)
        wrap(worker, "load_model", self._load_model)
        wrap(worker, "reload_weights", self._reload)
        wrap(worker, "start_weight_update", functools.partial(self._start_update, False))
        wrap(worker, "start_draft_weight_update", functools.partial(self._start_update, True))
        wrap(worker, "update_weights", self._update)
        wrap(worker, "finish_weight_update", self._finish_update)
        wrap(worker, "sleep", self._sleep)
        wrap(worker, "discard", self._sleep)

    @classmethod
    def attach(cls, worker: Any) -> None:
        _wrap_loaders()
        cls._current = weakref.ref(cls(worker))

    @classmethod
    def current(cls) -> "Rank":
        if cls._current is None or (rank := cls._current()) is None:
            raise refusal(NO_PLUGIN)
        return rank

    @property
    def modules(self) -> list[Any]:
        """The target model, and the draft if there is one."""
        return list(filter(None, [self._worker.get_model(), self._worker.get_draft_model()]))

    def greet(self) -> tuple[Greeting, RankState]:
        assert self.connector is not None
        with _version.checked():
            target, *drafts = self._models
            target.start()
            for draft in drafts:
                draft.start(target)
            config = self._worker.vllm_config
            if config.lora_config is not None:
                self.adapters.follow(self._worker.model_runner.lora_manager)
            if _sees_only_its_own_experts(config, target):
                self._private = unknown()
            return self.connector.greeting(), self._tell()

    def watch_server(self, ranks: dict[int, bool]) -> None:
        assert self.connector is not None
        self.connector.watch_server(ranks)

    def state(self) -> RankState:
        for model in self._models:
            model.refresh()
        return self._tell()

    def adapter(self, lora: Any, request_id: str) -> AdapterReply:
        return AdapterReply(self.adapters.content(lora, request_id), self.adapters.take_replaced())

    def replaced_adapters(self) -> list[Replaced]:
        return self.adapters.take_replaced()

    def settle(self) -> None:
        """When it returns, neither a step nor kvrack touches the KV cache."""
        self._worker.synchronize_device()
        if self.connector is not None:
            self.connector.unregister_kv_caches()

    def check_step(self, is_idle: bool) -> bool:
        """Whether the scheduler knows all that the KV of the step under way depends on."""
        is_outdated = any(model.is_outdated for model in self._models)
        is_changed = is_outdated or self._told != self._fingerprints()
        self._is_spoiled |= is_changed and not is_idle
        return not (is_changed or self._is_spoiled or self.adapters.has_replaced)

    def _fingerprints(self) -> list[str]:
        return [model.fingerprint for model in self._models]

    def _tell(self) -> RankState:
        self._told = self._fingerprints()
        is_spoiled, self._is_spoiled = self._is_spoiled, False
        target, *drafts = self._told
        is_known = not (self._private or any(map(is_unknown, self._told)))
        weights = digest([self._private, target]) if self._private else target
        return RankState(weights, drafts, is_known, is_spoiled, self.adapters.take_replaced())

    def _load_model(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        loaded: list[Weights] = []
        Rank._loading = loaded
        try:
            load(*args, **kwargs)
        finally:
            Rank._loading = None
        self._models = list(dict.fromkeys([*map(Weights.of, self.modules), *loaded]))

    def _reload(self, reload: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        target, *drafts = self._models
        for model in self._models:
            model.begin_update()
        try:
            reload(*args, **kwargs)
        except BaseException:
            for model in self._models:
                model.fail_update()
            raise
        target.end_update(is_replacement=True)
        # vLLM reloads a draft only if it lies in the target's checkpoint.
        for draft in drafts:
            draft.end_update(is_replacement=True, is_optional=True)

    def _start_update(
        self, is_draft: bool, start: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = start(*args, **kwargs)
        self._updating = self._models[1:] if is_draft else self._models[:1]
        for model in self._updating:
            model.begin_update()
        return result

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A transfer may write into the parameters itself. vLLM ends one that fails."""
        for model in self._updating:
            model.is_outdated = True
        try:
            return update(*args, **kwargs)
        except BaseException:
            while self._updating:
                self._updating.pop().fail_update()
            raise

    def _finish_update(self, finish: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._update(finish, *args, **kwargs)
        backend = self._worker.vllm_config.weight_transfer_config.backend
        while self._updating:
            self._updating.pop().end_update(is_replacement=backend in _DENSE_TRANSFERS)
        return result

    def _sleep(self, sleep: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.settle()
        self._is_spoiled = True
        return sleep(*args, **kwargs)


@functools.cache
def _wrap_loaders() -> None:
    wrap(BaseModelLoader, "load_model", _load_with)


def _ranks_on_one_node(parallel: Any, ranks: int) -> int:
    """Only those are sure to read the same files, so only they can divide the hashing."""
    if parallel.distributed_executor_backend == "ray" and get_node_count() > 1:
        return 1
    return math.gcd(ranks, parallel.local_world_size)


def _load_with(load_model: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """The loader makes a model, fills it with its `load_weights`, and then packs the weights."""
    if (loading := Rank._loading) is None:
        return load_model(loader, *args, **kwargs)

    # A draft may be loaded on a group of its own, which is the current one then.
    rank, ranks = get_tp_group().rank_in_group, get_tp_group().world_size

    def fill(load_weights: Callable[..., Any], model: Any, *more: Any, **named: Any) -> None:
        loading.append(weights := Weights.of(model))
        # Other loaders, and this one with its filter, may hand each rank its own part.
        parallel = get_current_vllm_config().parallel_config
        if type(loader).__name__ == "DefaultModelLoader" and not parallel.enable_ep_weight_filter:
            neighbours = _ranks_on_one_node(parallel, ranks)
            weights.share_with_ranks(rank % neighbours, neighbours)
        load_weights(model, *more, **named)
        weights.before_processing()

    wrap(loader, "load_weights", fill)
    try:
        return load_model(loader, *args, **kwargs)
    finally:
        del loader.load_weights


def _sees_only_its_own_experts(config: Any, target: Weights) -> bool:
    """With data parallelism, other engines hold experts that compute this one's KV."""
    parallel = config.parallel_config
    is_partial = parallel.enable_ep_weight_filter or not target.is_from_checkpoint
    return bool(config.model_config.is_moe and parallel.data_parallel_size > 1 and is_partial)
