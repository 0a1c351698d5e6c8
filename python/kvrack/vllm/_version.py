"""Stops a vLLM that kvrack cannot serve, with one message."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import vllm

import kvrack
from kvrack.vllm import _api
from kvrack.vllm._log import log

_TESTED = "{}.{} to {}.{}".format(*_api.OLDEST, *_api.NEWEST)


class UnsupportedVllmError(kvrack.ConfigError, SystemExit):
    """It is a `SystemExit` too, so that Python prints its message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = message


def check(also_missing: Iterable[str] = ()) -> None:
    if missing := [*also_missing, *_api.missing(Path(vllm.__file__).parent)]:
        raise _unsupported(missing)
    if tuple(vllm.__version_tuple__[:2]) > _api.NEWEST:
        log.warning(
            "kvrack %s knows vLLM %s. vLLM %s has all the parts that it relies on",
            *(kvrack.__version__, _TESTED, vllm.__version__),
        )


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """For code that runs at start, where a missing attribute is one that vLLM has moved."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _unsupported([missing_name(error)]) from None


def missing_name(error: AttributeError | ImportError) -> str:
    if isinstance(error, ImportError) or error.name is None:
        return str(error)
    owner = error.obj if isinstance(error.obj, type) else type(error.obj)
    return f"{owner.__module__}.{owner.__qualname__}.{error.name}"


def _unsupported(missing: list[str]) -> UnsupportedVllmError:
    return UnsupportedVllmError(
        f"kvrack {kvrack.__version__} cannot serve vLLM {vllm.__version__}, which lacks "
        f"{', '.join(dict.fromkeys(missing))}. Upgrade kvrack, or install vLLM {_TESTED}."
    )
