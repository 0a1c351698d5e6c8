"""Engines with each cache: kvrack, LMCache's server, and vLLM's own offloading."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvrack

from .engine import Engine, EngineError
from .rounds import Match, wait_for
from .servers import LOOPBACK, KvrackServer, LmcacheServer
from .settings import GIB
from .system import remove_shared_memory

# How KV passes between LMCache's server and the engine: its flags, and the engine's mode. Its
# default on the CPU is left out: that copies as the first does, and then pickles through a socket.
TRANSFERS = {
    "shared pool": ("--no-l1-use-lazy --shm-name {tag}", "engine_driven"),
    "shared KV": ("", "lmcache_driven"),
}


@dataclass(frozen=True)
class Cached:
    engine: Engine
    # The process that reads the disk.
    reader: int
    # Empties vLLM's own cache, and with a disk also the RAM above it.
    forget: Callable[[], None]


def with_own_cache(match: Match) -> Cached:
    engine = Engine(match, "plain")
    return Cached(engine, engine.pid, forget=lambda: None)


def with_kvrack(match: Match, disk: Path | None = None) -> Cached:
    tier: dict[str, Any] = {"type": "cpu", "capacity": "1GiB"}
    if disk:
        tier |= {"type": "disk", "options": {"path": str(disk), "direct": True}}
    server = KvrackServer(match.cleanup, match.folder / "kvrack", [tier])
    store = match.cleanup.enter_context(kvrack.connect(server.socket))
    engine = Engine(match, "kvrack", "KvrackConnector", socket=str(server.socket))

    def forget() -> None:
        # An idle engine holds no blocks, so zeroing its KV would not wait for the last save.
        wait_for(lambda: store.status()["stored_chunks"] >= engine.computed_blocks, "every save")
        engine.forget()
        store.flush()

    return Cached(engine, server.pid, forget)


def with_lmcache(match: Match, transfer: str, disk: Path | None = None) -> Cached:
    name, (words, mode) = f"lmcache-{transfer.replace(' ', '-')}", TRANSFERS[transfer]
    flags = ["--supported-transfer-mode", mode, *words.format(tag=match.folder.name).split()]
    if disk:
        tier = {"type": "fs_native", "base_path": str(disk), "use_odirect": True, "num_workers": 16}
        flags += ["--l2-adapter", json.dumps(tier), "--l2-store-policy", "skip_l1"]
    server = LmcacheServer(match.cleanup, match.folder / name, GIB, flags)
    options = {"host": f"tcp://{LOOPBACK}", "port": server.port, "mp_transfer_mode": mode}
    extra = {f"lmcache.mp.{key}": value for key, value in options.items()}
    engine = Engine(match, name, "LMCacheMPConnector", **extra)
    match.cleanup.callback(remove_shared_memory, f"lmcache_kv_{engine.pid}_")

    def forget() -> None:
        engine.forget()
        if disk:
            wait_for(server.empty_ram, "LMCache to empty its RAM")

    return Cached(engine, server.pid, forget)


def offloading_is_refused(match: Match) -> bool:
    """Tries vLLM's offloading as it is shipped."""
    engine = Engine(match, "shipped", "OffloadingConnector", cpu_bytes_to_use=GIB)
    try:
        engine.wait()
    except EngineError as error:
        match.note(f"vLLM's offloading needs a stand-in for its copies. As shipped: {error}")
        return True
    return False


def with_offloading(match: Match, stand_in: bool, disk: Path | None = None) -> Cached:
    extra: dict[str, Any] = {"cpu_bytes_to_use": GIB}
    if disk:
        tier = {"type": "fs", "root_dir": str(disk)}
        extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
    if stand_in:
        extra |= {"spec_module_path": "peers.offloading", "spec_name": "Tiered" if disk else "Ram"}
    engine = Engine(match, "offloading", "OffloadingConnector", **extra)
    return Cached(engine, engine.pid, lambda: engine.forget(connector_too=disk is not None))
