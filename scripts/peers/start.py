"""From starting Python to a server that is ready, with warm caches.

kvrack's must answer a request. LMCache's need only take a connection.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from harness import timed

from .report import MEBIBYTES, MILLISECONDS
from .rounds import Match, Turn
from .servers import KvrackServer, LmcacheServer
from .settings import MIB
from .system import resident_bytes

# Little, since without a GPU LMCache takes all of it at the start.
RAM = 64 * MIB


def run(match: Match) -> None:
    numbers = itertools.count()

    def turn_of(start: Callable[[ExitStack, Path], KvrackServer | LmcacheServer]) -> Turn:
        def turn() -> dict[str, float]:
            with ExitStack() as stack:
                stem = match.folder / f"server-{next(numbers)}"
                seconds, server = timed(lambda: start(stack, stem))
                return {"time": seconds, "memory": resident_bytes(server.pid)}

        return turn

    tiers = [{"type": "cpu", "capacity": f"{RAM}B"}]
    ours = turn_of(lambda stack, stem: KvrackServer(stack, stem, tiers))
    theirs = turn_of(lambda stack, stem: LmcacheServer(stack, stem, RAM))
    match.play({"kvrack": ours, "LMCache server": theirs})
    match.compare("until the server is ready", MILLISECONDS, "time", "kvrack", ["LMCache server"])
    match.compare("resident by then", MEBIBYTES, "memory", "kvrack", ["LMCache server"])
