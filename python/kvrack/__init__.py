"""A plugin-based store for the KV cache of LLMs. A load gives the right bytes or a miss."""

from kvrack._errors import ClosedError, ConfigError, Error, InputError
from kvrack._native import Store, __version__, open

__all__ = ["ClosedError", "ConfigError", "Error", "InputError", "Store", "__version__", "open"]
