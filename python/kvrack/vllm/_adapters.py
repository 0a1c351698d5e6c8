"""Names LoRA adapters by the tensors that the workers have loaded.

vLLM's workers know an adapter by its number, and read its files whenever they do not hold it. Its
prefix cache knows the adapter by its name and path. So one name can come to stand for two contents,
and vLLM's cache then holds KV of either until it is reset.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kvrack._engines import digest, wrap
from kvrack._hashing import UnreadableError, content_hash
from kvrack.vllm._core import Core
from kvrack.vllm._log import log
from kvrack.vllm._messages import AdapterReply, Replaced

_Contents = tuple[str | None, ...]
"""An adapter's hash on each rank."""
_Name = tuple[str, str]


class Adapters:
    """The scheduler's side."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._held: dict[int, _Contents] = {}
        self._cached: defaultdict[int, set[_Name]] = defaultdict(set)
        self._contents: dict[_Name, _Contents | None] = {}
        """What has computed the KV under each name in vLLM's cache. `None` is several contents."""
        parallel = core.vllm.vllm_config.parallel_config
        # Each engine then reads only its own experts' part of an adapter.
        self._is_partial = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
        wrap(core.vllm, "add_lora", self._change)
        wrap(core.vllm, "remove_lora", self._change)

    def identify(self, request: Any) -> tuple[str | None, bool]:
        """The hash of the request's adapter, if it is known, and whether its KV may be stored."""
        lora = request.lora_request
        number, name = lora.lora_int_id, (lora.lora_name, lora.lora_path)
        # With `load_inplace`, vLLM reads the files again for every step.
        if lora.load_inplace or self._is_partial:
            self._contents[name] = None
            return None, False
        if number not in self._held:
            replies: list[AdapterReply] = self._core.ask_ranks("adapter", lora, request.request_id)
            self.note_replaced(each for reply in replies for each in reply.replaced)
            self._held[number] = tuple(reply.content for reply in replies)
        contents = self._held[number]
        self._cached[number].add(name)
        if self._contents.setdefault(name, contents) != contents:
            self._mix(name)
        if None in contents:
            del self._held[number]
            return None, False
        return digest(contents), self._contents[name] is not None

    def note_replaced(self, replaced: Iterable[Replaced]) -> None:
        for number, content in replaced:
            self._held.pop(number, None)
            for name in self._cached[number]:
                if content not in (self._contents[name] or ()):
                    self._mix(name)

    def note_dropped(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)

    def forget_held(self) -> None:
        self._held.clear()

    def note_reset(self) -> None:
        self._cached.clear()
        self._contents.clear()

    def _mix(self, name: _Name) -> None:
        if self._contents[name] is not None:
            self._contents[name] = None
            log.warning(
                "The weights of adapter %r have changed, and vLLM's prefix cache may hold KV of "
                "the old ones; kvrack stores nothing for it until that cache is reset",
                name[0],
            )

    def _change(self, change: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.forget_held()
        result = change(*args, **kwargs)
        for replaced in self._core.ask_ranks("replaced_adapters"):
            self.note_replaced(replaced)
        return result


class _ReadAhead(NamedTuple):
    request_id: str
    source: tuple[str, bool]
    adapter: Any


class LoadedAdapters:
    """A worker's side."""

    def __init__(self) -> None:
        self._manager: Any = None
        self._contents: dict[int, str | None] = {}
        self._told: set[int] = set()
        """The scheduler takes these to be held here."""
        self._read_ahead: dict[int, _ReadAhead] = {}
        self._replaced: list[Replaced] = []

    @property
    def has_replaced(self) -> bool:
        return bool(self._replaced)

    def follow(self, manager: Any) -> None:
        self._manager = manager
        wrap(manager, "_load_adapter", self._load)

    def content(self, lora: Any, request_id: str) -> str | None:
        """The hash of what the request will be computed with.

        If vLLM does not hold the adapter, this reads it, and keeps it until vLLM wants it.
        """
        number = lora.lora_int_id
        if number not in self._held():
            try:
                adapter = self._manager._load_adapter(lora)
            except Exception:
                # vLLM will meet the same error, and report it in its own way.
                return None
            self._read_ahead[number] = _ReadAhead(request_id, _source(lora), adapter)
        self._told.add(number)
        return self._contents.get(number)

    def take_replaced(self) -> list[Replaced]:
        replaced, self._replaced = self._replaced, []
        return replaced

    def take_dropped(self, finished_request_ids: set[str]) -> set[int]:
        """The adapters that the next request would read from their files again."""
        for number, read in list(self._read_ahead.items()):
            if read.request_id in finished_request_ids:
                del self._read_ahead[number]
        dropped = self._told - self._held() if self._told else set()
        self._told -= dropped
        return dropped

    def _held(self) -> set[int]:
        return {*self._manager.list_adapters(), *self._read_ahead}

    def _load(self, load: Callable[[Any], Any], lora: Any) -> Any:
        number = lora.lora_int_id
        read = self._read_ahead.pop(number, None)
        if read is not None and read.source == _source(lora) and not lora.load_inplace:
            return read.adapter
        adapter = load(lora)
        content = _hash(adapter)
        if self._contents.setdefault(number, content) != content:
            self._contents[number] = content
            self._replaced.append((number, content))
        return adapter


def _source(lora: Any) -> tuple[str, bool]:
    return lora.lora_path, lora.is_3d_lora_weight


def _hash(adapter: Any) -> str | None:
    """It covers every field but the number, so also any that a later vLLM adds."""
    fields = {
        name: {key: vars(item) for key, item in value.items()} if isinstance(value, dict) else value
        for name, value in vars(adapter).items()
        if name != "id"
    }
    try:
        return content_hash(fields).hex()
    except UnreadableError:
        return None
