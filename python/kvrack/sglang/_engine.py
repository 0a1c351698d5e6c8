"""Keeps the name of an engine's pages true while its weights change."""

import logging
import threading
import weakref
from typing import Any, NamedTuple

from sglang.srt import runtime_context

from kvrack._engines import digest
from kvrack._weights import Weights, is_unknown, unknown

_LOGGER = logging.getLogger("kvrack")
# These put every weight through `load_weights` whole, or else every one into the parameters.
_KNOWN_LOADERS = (
    *("auto", "fastsafetensors", "gguf", "instanttensor", "mistral", "npcache", "pt"),
    *("runai_streamer", "safetensors", "flash_rl", "dummy", "remote_instance", "sharded_state"),
)


class State(NamedTuple):
    fields: dict[str, str]
    may_store: bool
    """False while SGLang's own cache may hold KV that the fields do not describe."""


class Engine:
    """This process's rank. The scheduler's thread changes it, and storage threads `use` it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = State({}, may_store=True)
        self._has_kv = False
        self._is_attached = False
        self._runners: list[weakref.ref[Any]] = []
        self._adapters: dict[str, str] = {}
        self._updating: dict[int, bool] = {}
        """For each model that is being updated, whether all went through its `load_weights`."""
        self._private = unknown()

    @property
    def has_model(self) -> bool:
        return bool(self._runners)

    def attach(self) -> None:
        """A backend is made. Until then nothing is hashed but a checkpoint as it is loaded."""
        if self.has_model and not self._is_attached:
            self._is_attached = True
            self._start()

    def use(self) -> State:
        """The state for one transfer. What a load brings in counts as KV in SGLang's cache."""
        with self._lock:
            self._has_kv = True
            return self._state

    @property
    def state(self) -> State:
        return self._state

    def note_kv(self) -> None:
        self._has_kv = True

    def note_flush(self) -> None:
        with self._lock:
            self._has_kv, self._state = False, self._state._replace(may_store=True)

    def note_loaded(self, runner: Any) -> None:
        """The target's runner comes first. SGLang serves only once all are loaded."""
        if all(known() is not runner for known in self._runners):
            self._runners.append(weakref.ref(runner))
        self.note_flush()
        if self._is_attached:
            self._start()

    def note_adapter(self, lora_id: str, content: str) -> None:
        self._adapters[lora_id] = content
        if self._is_attached:
            self._rename()

    def is_updating(self, model: Any) -> bool:
        return id(model) in self._updating

    def begin_update(self, model: Any) -> None:
        self._updating[id(model)] = True
        if self._is_attached:
            Weights.of(model).begin_update()
        self._rename()

    def note_direct_write(self, model: Any) -> None:
        if not self.is_updating(model):
            self.begin_update(model)
        self._updating[id(model)] = False

    def end_update(self, model: Any, is_done: bool) -> None:
        is_seen = self._updating.pop(id(model), False)
        if self._is_attached:
            weights = Weights.of(model)
            if is_seen and is_done:
                weights.end_update(is_replacement=True)
            elif is_seen:
                weights.end_update(is_replacement=False, is_optional=True)
            else:
                weights.fail_update()
        self._rename()

    def refresh(self) -> None:
        if self._is_attached:
            for weights in self._weights():
                weights.refresh()
        self._rename()

    def _weights(self) -> list[Weights]:
        return [Weights.of(runner.model) for known in self._runners if (runner := known())]

    def _start(self) -> None:
        target, *drafts = self._weights()
        target.start()
        for draft in drafts:
            draft.start(target)
        self._state = self._state._replace(fields=self._fields())
        if any(is_unknown(self._name(weights)) for weights in self._weights()):
            _LOGGER.warning(
                "kvrack could not see all of the weights as they were loaded, so this engine "
                "shares no page with other engines, nor with itself after a restart"
            )

    def _rename(self) -> None:
        fields = self._fields() if self._is_attached else {"weights": unknown()}
        with self._lock:
            before = self._state
            if fields != before.fields:
                self._state = State(fields, before.may_store and not self._has_kv)
        if self._is_attached and before.may_store and not self._state.may_store:
            _LOGGER.info("The weights change, so kvrack stores nothing until the cache is flushed")

    def _fields(self) -> dict[str, str]:
        target, *drafts = map(self._name, self._weights())
        fields = {"weights": unknown() if self._updating else target}
        if drafts:
            fields["draft_weights"] = digest(drafts)
        if self._adapters:
            fields["adapters"] = digest(self._adapters)
        return fields

    def _name(self, weights: Weights) -> str:
        """Ranks name their pages alone, but a rank's KV depends on the weights of them all."""
        parallel = runtime_context.get_parallel()
        is_whole = weights.is_one_checkpoint or parallel.tp_size * parallel.pp_size == 1
        if is_whole and runtime_context.get_model().load_format in _KNOWN_LOADERS:
            return weights.fingerprint
        return f"{self._private} {digest(weights.fingerprint)}"


ENGINE = Engine()
