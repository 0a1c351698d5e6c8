"""kvrack as a storage backend of SGLang's HiCache. Importing it does not import SGLang."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrack.sglang._storage import KvrackStorage

__all__ = ["KvrackStorage", "register"]

_MODULES_OF_A_RANK = {"sglang.srt.managers.scheduler", "sglang.srt.model_executor.model_runner"}


def register() -> None:
    """Lets kvrack follow the weights. SGLang calls this in each of its processes."""
    # The other processes hold no model, and wrapping would make them import all of its code.
    if sys.modules.keys() & _MODULES_OF_A_RANK:
        from kvrack.sglang._plugin import install

        install()


def __getattr__(name: str) -> Any:
    if name != "KvrackStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrack.sglang._storage import KvrackStorage

    return KvrackStorage
