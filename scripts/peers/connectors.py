"""Each cache with the same RAM, and what vLLM must be told to use it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .rounds import Match
from .servers import LOOPBACK, KvrackServer, LmcacheServer
from .settings import GIB, MIB

RAM = GIB
# The part of kvrack's RAM that is for chunks in flight. This is its default.
STAGING = 256 * MIB
# How KV passes between LMCache's server and the engine: its flags, and the engine's mode. Its
# default on the CPU is left out: that copies as the first does, and then pickles through a socket.
TRANSFERS = {
    "shared pool": ("--no-l1-use-lazy --shm-name {tag}", "engine_driven"),
    "shared KV": ("", "lmcache_driven"),
}


@dataclass(frozen=True)
class Connector:
    name: str
    class_name: str
    extra: dict[str, Any]
    server: KvrackServer | LmcacheServer | None = None

    def transfer_config(self, match: Match) -> dict[str, Any]:
        return {
            "engine_id": f"{match.folder.name}-{self.name}",
            "kv_connector": self.class_name,
            "kv_connector_extra_config": self.extra,
            "kv_load_failure_policy": "recompute",
            "kv_role": "kv_both",
        }


def kvrack(match: Match, disk: Path | None = None) -> Connector:
    tier: dict[str, Any] = {"type": "cpu", "capacity": f"{RAM - STAGING} B"}
    if disk:
        tier |= {"type": "disk", "options": {"path": str(disk), "direct": True}}
    # The peers also take all their memory at the start.
    server = KvrackServer(
        match.cleanup, match.folder / "kvrack", [tier], preallocate=True, staging=f"{STAGING} B"
    )
    return Connector("kvrack", "KvrackConnector", {"socket": str(server.socket)}, server)


def lmcache(match: Match, transfer: str, disk: Path | None = None) -> Connector:
    name, (words, mode) = f"lmcache-{transfer.replace(' ', '-')}", TRANSFERS[transfer]
    flags = ["--supported-transfer-mode", mode, *words.format(tag=match.folder.name).split()]
    if disk:
        tier = {"type": "fs_native", "base_path": str(disk), "use_odirect": True, "num_workers": 16}
        flags += ["--l2-adapter", json.dumps(tier), "--l2-store-policy", "skip_l1"]
    server = LmcacheServer(match.cleanup, match.folder / name, RAM, flags)
    options = {"host": f"tcp://{LOOPBACK}", "port": server.port, "mp_transfer_mode": mode}
    extra = {f"lmcache.mp.{key}": value for key, value in options.items()}
    return Connector(name, "LMCacheMPConnector", extra, server)


def offloading(stand_in: bool, disk: Path | None = None) -> Connector:
    extra: dict[str, Any] = {"cpu_bytes_to_use": RAM}
    if disk:
        tier = {"type": "fs", "root_dir": str(disk)}
        extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
    if stand_in:
        extra |= {"spec_module_path": "peers.offloading", "spec_name": "Tiered" if disk else "Ram"}
    return Connector("offloading" if stand_in else "shipped", "OffloadingConnector", extra)
