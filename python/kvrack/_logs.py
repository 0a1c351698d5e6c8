"""Hands the log records of the compiled module to `logging`.

They come through a pipe, a JSON line each, so that whoever logs never waits for the GIL or for a
handler. An empty line ends them.
"""

import atexit
import contextlib
import json
import logging
import os
import threading

_EXIT_SECONDS = 1.0


def start() -> int:
    """Starts the thread that reads, and gives the end to write to. It never blocks or closes."""
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    thread = threading.Thread(target=_forward, args=(source,), name="kvrack-logs", daemon=True)
    thread.start()
    atexit.register(_finish, thread, sink, os.getpid())
    return sink


def _forward(source: int) -> None:
    logger = logging.getLogger("kvrack")
    # A buffered file has a lock, which a fork or the interpreter's exit could find taken.
    rest = b""
    while data := os.read(source, 1 << 16):
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line:
                return
            level, message = json.loads(line)
            logger.log(level, "%s", message)


def _finish(thread: threading.Thread, sink: int, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(BlockingIOError):
            os.write(sink, b"\n")
        thread.join(_EXIT_SECONDS)


class _Forward(logging.Handler):
    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.log(record.levelno, "%s", record.getMessage())


def send_to(logger: logging.Logger) -> None:
    """Puts kvrack's records in an engine's log, unless the program has handlers for them."""
    own = logging.getLogger("kvrack")
    if not own.handlers:
        own.addHandler(_Forward(logger))
        own.setLevel(logger.getEffectiveLevel())
        own.propagate = False
