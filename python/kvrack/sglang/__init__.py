"""kvrack as a storage backend of SGLang's HiCache."""

from kvrack.sglang._storage import KvrackStorage

__all__ = ["KvrackStorage"]
