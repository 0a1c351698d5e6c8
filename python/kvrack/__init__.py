"""A plugin-based store for the KV cache of LLMs. A load gives the right bytes or a miss."""

from kvrack._errors import ClosedError, ConfigError, Error, InputError
from kvrack._native import Cache, Hit, Pages, Store, __version__, connect, open

__all__ = [
    "Cache",
    "ClosedError",
    "ConfigError",
    "Error",
    "Hit",
    "InputError",
    "Pages",
    "Store",
    "__version__",
    "connect",
    "open",
]
