"""kvrack as a storage backend of SGLang's HiCache. Importing it does not import SGLang."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrack.sglang._storage import KvrackStorage

__all__ = ["KvrackStorage", "register"]


def register() -> None:
    """Lets kvrack follow the weights. SGLang calls this in each of its processes."""
    from kvrack.sglang._plugin import install

    install()


def __getattr__(name: str) -> Any:
    if name != "KvrackStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrack.sglang._storage import KvrackStorage

    return KvrackStorage
