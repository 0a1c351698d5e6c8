"""What the adapters for inference engines share."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from kvrack import ConfigError, Store, _native

_PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}


def find_server(socket: str | None, config: str | None) -> str:
    """The socket of the server, which is started unless `socket` names it."""
    if socket is not None:
        return os.path.abspath(os.path.expanduser(socket))
    config = config and os.path.abspath(os.path.expanduser(config))
    # With -P, nothing is imported from the working folder.
    return os.fspath(_native.ensure_server([sys.executable, "-P", "-m", "kvrack"], config))


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"kvrack cannot serve this engine: {reason}")


def lack_of_room(store: Store, chunk_bytes: int) -> str | None:
    """What the server holds, if that is less than one chunk."""
    status = store.status()
    pool = status["pool"]["capacity_bytes"]
    # A shared tier has no capacity.
    tier = max(tier["capacity_bytes"] or pool for tier in status["tiers"])
    if chunk_bytes <= min(tier, pool):
        return None
    return f"the server's pool holds {pool} and its largest tier {tier}"


def local_copy(name: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """Where an engine has found or downloaded a model or an adapter. It asks no server."""
    if (path := Path(os.path.expanduser(name))).exists():
        return path
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        return None
    return Path(str(found))


def weights(source: str, version: str | None, cache: str | None, revision: str, where: str) -> str:
    """A hash of a model's files. Without them, the `revision` that is set in `where` must do."""
    path = local_copy(source, version, cache)
    found = _native.fingerprint(path) if path is not None else None
    if found is None and not revision:
        raise ConfigError(
            f"kvrack finds no weight files of {source} on this host, so it could not tell them "
            f'from others; name their version as "revision" in {where}'
        )
    return found or ""


def portable(value: Any) -> Any:
    """A model's config, without what only says where it came from."""
    if isinstance(value, dict):
        return {str(key): portable(item) for key, item in value.items() if key not in _PROVENANCE}
    return value


def chosen(config: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in names}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:32]
