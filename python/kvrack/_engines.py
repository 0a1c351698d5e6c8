"""What the adapters for inference engines share."""

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from kvrack import ConfigError, Store

# Their frequencies depend on a sequence's length, or on the longest that an engine is set up for.
SCALED_ROPES = ('"longrope"', '"su"', '"dynamic"')
PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]+/?")
_WANTED = {str: "a string that is not empty", int: "a whole number above 0", bool: "true or false"}


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"kvrack cannot serve this engine: {reason}")


def check_settings(settings: dict[str, Any], types: dict[str, type], where: str) -> None:
    """`types` has the keys that an adapter knows, and `where` names its settings in an error."""
    for key, value in settings.items():
        if key not in types:
            raise ConfigError(f"{where}: there is no key {key!r}; the keys are {', '.join(types)}")
        if type(value) is not types[key] or value == "" or (type(value) is int and value < 1):
            raise ConfigError(f"{where}: {key} is {value!r}; give {_WANTED[types[key]]}")
    if "socket" in settings and "config" in settings:
        fix = "give socket to join a running server, or config to start one, not both"
        raise ConfigError(f"{where}: {fix}")


def lack_of_room(store: Store, chunk_bytes: int) -> str | None:
    """What the server holds, if that is less than one chunk."""
    status = store.status()
    pool = status["pool"]["capacity_bytes"]
    # A shared tier has no capacity.
    tier = max(tier["capacity_bytes"] or pool for tier in status["tiers"])
    if chunk_bytes <= min(tier, pool):
        return None
    return f"the server's pool holds {pool} and its largest tier {tier}"


def hub_name(model: str) -> str:
    """The model's id, if `model` is a folder of Hugging Face's cache. Offline engines name that."""
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot[1].replace("--", "/") if snapshot else model


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` calls `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # SGLang asks a model's bound `load_weights` which function it is.
    if inspect.ismethod(original):
        vars(wrapper)["__func__"] = original.__func__
    setattr(owner, name, wrapper)


def portable(value: Any) -> Any:
    """A model's config, without what only says where it came from."""
    if isinstance(value, dict):
        return {str(key): portable(item) for key, item in value.items() if key not in PROVENANCE}
    return value


def chosen(config: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:32]
