"""Engines with each cache: kvrack, LMCache's server, and vLLM's own offloading."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import kvrack

from . import connectors
from .engine import Engine, EngineError
from .rounds import Match, wait_for
from .servers import KvrackServer, LmcacheServer
from .system import remove_shared_memory


@dataclass(frozen=True)
class Cached:
    engine: Engine
    # The process that reads the disk.
    reader: int
    # Empties vLLM's own cache, and with a disk also the RAM above it.
    forget: Callable[[], None]


def with_own_cache(match: Match) -> Cached:
    engine = Engine(match, None)
    return Cached(engine, engine.pid, forget=lambda: None)


def with_kvrack(match: Match, disk: Path | None = None) -> Cached:
    connector = connectors.kvrack(match, disk)
    server = connector.server
    assert isinstance(server, KvrackServer)
    store = match.cleanup.enter_context(kvrack.connect(server.socket))
    engine = Engine(match, connector)

    def forget() -> None:
        # An idle engine holds no blocks, so zeroing its KV would not wait for the last save.
        wait_for(lambda: store.status()["stored_chunks"] >= engine.computed_blocks, "every save")
        engine.forget()
        store.flush()

    return Cached(engine, server.pid, forget)


def with_lmcache(match: Match, transfer: str, disk: Path | None = None) -> Cached:
    connector = connectors.lmcache(match, transfer, disk)
    server = connector.server
    assert isinstance(server, LmcacheServer)
    engine = Engine(match, connector)
    match.cleanup.callback(remove_shared_memory, f"lmcache_kv_{engine.pid}_")

    def forget() -> None:
        engine.forget()
        if disk:
            wait_for(server.empty_ram, "LMCache to empty its RAM")

    return Cached(engine, server.pid, forget)


def offloading_is_refused(match: Match) -> bool:
    """Tries vLLM's offloading as it is shipped."""
    engine = Engine(match, connectors.offloading(stand_in=False))
    try:
        engine.wait()
    except EngineError as error:
        match.note(f"vLLM's offloading needs a stand-in for its copies. As shipped: {error}")
        return True
    return False


def with_offloading(match: Match, stand_in: bool, disk: Path | None = None) -> Cached:
    engine = Engine(match, connectors.offloading(stand_in, disk))
    return Cached(engine, engine.pid, lambda: engine.forget(connector_too=disk is not None))
