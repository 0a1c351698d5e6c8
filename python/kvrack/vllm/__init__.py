"""kvrack as a KV connector of vLLM. Importing this package does not import vLLM."""

import contextlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrack.vllm._connector import KvrackConnector

__all__ = ["KvrackConnector", "register"]


def register() -> None:
    """Makes `KvrackConnector` known to vLLM, which calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # That is how it refuses a second registration.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector("KvrackConnector", __name__, "KvrackConnector")


def __getattr__(name: str) -> Any:
    if name != "KvrackConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrack.vllm._connector import KvrackConnector

    return KvrackConnector
