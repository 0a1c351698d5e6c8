"""From starting Python to a server with 1 GiB of RAM that is ready, with warm caches.

kvrack's must answer a request. LMCache's need only take a connection.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .report import MEBIBYTES, MILLISECONDS
from .rounds import Match, Turn, timed
from .servers import KvrackServer, LmcacheServer
from .system import resident_bytes


def run(match: Match) -> None:
    numbers = itertools.count()

    def turn_of(start: Callable[[ExitStack, Path], KvrackServer | LmcacheServer]) -> Turn:
        def turn() -> dict[str, float]:
            with ExitStack() as stack:
                stem = match.folder / f"server-{next(numbers)}"
                seconds, server = timed(lambda: start(stack, stem))
                return {"time": seconds, "memory": resident_bytes(server.pid)}

        return turn

    tiers = [{"type": "cpu", "capacity": "1GiB"}]
    ours = turn_of(lambda stack, stem: KvrackServer(stack, stem, tiers))
    match.play({"kvrack": ours, "LMCache server": turn_of(LmcacheServer)})
    match.compare("until the server is ready", MILLISECONDS, "time", "kvrack", ["LMCache server"])
    match.compare("resident by then", MEBIBYTES, "memory", "kvrack", ["LMCache server"])
