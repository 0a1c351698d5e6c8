"""Loads and stores the `past_key_values` of a Hugging Face model. See docs/transformers.md."""

from kvrack.transformers._cache import PrefixCache
from kvrack.transformers._past import Past

__all__ = ["Past", "PrefixCache"]
