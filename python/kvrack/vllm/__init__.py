"""kvrack as a KV connector of vLLM. Importing this package does not import vLLM."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrack.vllm._connector import KvrackConnector

__all__ = ["KvrackConnector", "register"]


def register() -> None:
    """Makes `KvrackConnector` known to vLLM, which calls this in each of its processes."""
    from kvrack.vllm._plugin import install

    install()


def __getattr__(name: str) -> Any:
    if name != "KvrackConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrack.vllm._connector import KvrackConnector

    return KvrackConnector
