"""kvrack as a native plugin of LMCache's server. It imports nothing of LMCache."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import kvrack
from kvrack import _native

__all__ = ["Connector"]

_LOGGER = logging.getLogger("kvrack")
# LMCache's default. A plugin is not told of another, and only the counters of tokens need it.
_CHUNK_TOKENS = 256
_LEASE_SECONDS = 5
_THREADS = {"exists": 2, "get": 4, "set": 2}

# An id, whether it succeeded, why not, and a result for each key.
_Completion = tuple[int, bool, str, list[bool] | None]


class Connector:
    """Opens the tiers of `config` within LMCache's server, or joins the server at `socket`.

    `revision` is required, and chunks of one are never served to another. There is no
    `submit_batch_delete`: the tiers evict by themselves.
    """

    def __init__(
        self,
        *,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        socket: str | os.PathLike[str] | None = None,
        revision: str = "",
        **unknown: object,
    ) -> None:
        if unknown:
            raise _mistake(
                f"there is no key {min(unknown)!r}; the keys are config, socket, revision"
            )
        if (config is None) == (socket is None):
            raise _mistake("give either config to open its tiers, or socket to join a server")
        if not isinstance(revision, str):
            raise _mistake(f"revision is {revision!r}; give a string")
        if not revision.strip():
            raise _mistake(
                "revision is required, because LMCache tells a plugin neither the weights nor the "
                'dtype of the KV; name both, as in "revision": "llama-3.1-8b-bfloat16", and change '
                "it whenever one of them changes"
            )
        if not isinstance(socket, str | os.PathLike | None):
            raise _mistake(f"socket is {socket!r}; give a path")
        if socket is None:
            self._store = kvrack.open(config)
        else:
            self._store = kvrack.connect(os.path.expanduser(socket))
        self._revision = revision
        self._leases = _Leases()
        # A store that waits for room holds up no lookup and no load.
        self._threads = {
            call: ThreadPoolExecutor(count, f"kvrack-{call}") for call, count in _THREADS.items()
        }
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._completions: list[_Completion] = []
        self._event_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._is_closed = False

    def event_fd(self) -> int:
        """It is readable while there are completions to drain."""
        return self._event_fd

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit("exists", lambda: self._exists(keys))

    def submit_batch_get(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        return self._submit("get", lambda: self._get(keys, views))

    def submit_batch_set(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        return self._submit("set", lambda: self._set(keys, views))

    def drain_completions(self) -> list[_Completion]:
        with self._lock:
            completions, self._completions = self._completions, []
            if completions and not self._is_closed:
                os.eventfd_read(self._event_fd)
        return completions

    def close(self) -> None:
        """Waits for all that was submitted, and flushes it."""
        for threads in self._threads.values():
            threads.shutdown()
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            os.close(self._event_fd)
        self._leases = _Leases()
        # LMCache has more to shut down after this.
        with _logged("close"), self._store:
            self._store.flush()

    def _submit(self, call: str, work: Callable[[], list[bool]]) -> int:
        number = next(self._ids)
        try:
            self._threads[call].submit(self._run, number, call, work)
        except RuntimeError:
            raise kvrack.ClosedError("the connector is closed") from None
        return number

    def _run(self, number: int, call: str, work: Callable[[], list[bool]]) -> None:
        completion: _Completion
        # Whatever happens, LMCache must hear of it: it keeps its buffers locked until then.
        # A panic in Rust is no Exception.
        try:
            self._leases.expire()
            results = work()
            is_dropped = call == "set" and not all(results)
            completion = (number, not is_dropped, "no tier took it" if is_dropped else "", results)
        except BaseException as error:
            _LOGGER.warning("LMCache's %s failed: %s", call, error)
            completion = (number, False, str(error), None)
        with self._lock:
            self._completions.append(completion)
            os.eventfd_write(self._event_fd, 1)

    def _exists(self, keys: Sequence[str]) -> list[bool]:
        present: dict[int, bool] = {}
        leases = []
        for named, positions, hashes in self._split(keys, [0] * len(keys)):
            leases.append(found := named.find(hashes))
            present.update(zip(positions, found.present, strict=True))
        self._leases.hold({key for at, key in enumerate(keys) if present[at]}, leases)
        return [present[at] for at in range(len(keys))]

    def _get(self, keys: Sequence[str], views: Sequence[memoryview]) -> list[bool]:
        loaded: dict[int, bool] = {}
        for named, positions, hashes in self._split(keys, _lengths(keys, views)):
            with _logged("get"):
                results = named.get(hashes, [views[at] for at in positions])
                loaded.update(zip(positions, results, strict=True))
        self._leases.release(keys)
        return [loaded.get(at, False) for at in range(len(keys))]

    def _set(self, keys: Sequence[str], views: Sequence[memoryview]) -> list[bool]:
        stored = set()
        for named, positions, hashes in self._split(keys, _lengths(keys, views)):
            if named.put(hashes, [views[at] for at in positions]):
                stored.update(positions)
        return [at in stored for at in range(len(keys))]

    def _split(
        self, keys: Sequence[str], lengths: Sequence[int]
    ) -> Iterator[tuple[_native.Named, list[int], list[str]]]:
        """The keys of each namespace and length: where they are in the batch, and their hashes."""
        batches: defaultdict[tuple[str, str, str, str, int], dict[int, str]] = defaultdict(dict)
        for at, (key, length) in enumerate(zip(keys, lengths, strict=True)):
            parts = key.split("@")
            if len(parts) not in (4, 5):
                raise kvrack.InputError(f"key {at} is not model@rank@group@hash[@salt]")
            model, rank, group, chunk_hash, salt = [*parts, ""][:5]
            batches[model, rank, group, salt, length][at] = chunk_hash
        for (model, rank, group, salt, _), hashes in batches.items():
            fields = {"engine": "lmcache", "revision": self._revision, "rank": rank, "group": group}
            named = _native.Named(
                self._store, model, salt, _CHUNK_TOKENS, fields, _is_first_part(rank, group)
            )
            yield named, list(hashes), list(hashes.values())


class _Held(NamedTuple):
    deadline: float
    keys: set[str]
    leases: list[_native.Found]


class _Leases:
    """Keeps what a lookup has found until its load. LMCache's own locks never reach a plugin."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: list[_Held] = []

    def hold(self, keys: set[str], leases: list[_native.Found]) -> None:
        if keys:
            with self._lock:
                self._held.append(_Held(time.monotonic() + _LEASE_SECONDS, keys, leases))

    def release(self, keys: Sequence[str]) -> None:
        """Ends the oldest lookup that found all of these. Each has one load at most."""
        wanted = set(keys)
        with self._lock:
            for at, held in enumerate(self._held):
                if wanted <= held.keys:
                    del self._held[at]
                    return

    def expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._held = [held for held in self._held if held.deadline > now]


def _is_first_part(rank: str, group: str) -> bool:
    """Every rank and group loads the same tokens, so only the first of each counts them.

    Both are hexadecimal. A rank's second highest byte is its number in the engine.
    """
    return not group.strip("0") and not rank.zfill(8)[2:4].strip("0")


def _lengths(keys: Sequence[str], views: Sequence[memoryview]) -> list[int]:
    if len(views) != len(keys):
        raise kvrack.InputError(f"{len(views)} buffers were given for {len(keys)} keys")
    return [memoryview(view).nbytes for view in views]


@contextlib.contextmanager
def _logged(call: str) -> Iterator[None]:
    try:
        yield
    except kvrack.Error as error:
        _LOGGER.warning("LMCache's %s failed: %s", call, error)


def _mistake(problem: str) -> kvrack.ConfigError:
    return kvrack.ConfigError(f"adapter_params of kvrack.lmcache.Connector: {problem}")
