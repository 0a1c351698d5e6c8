#!/usr/bin/env python3
"""Measures how long a client waits during a reload and during a take-over.

Run it in an environment that has a release build of kvrack. It fills a server's RAM and its disk,
and looks one prompt up in a loop while the server changes. The pause is the longest time between
two answers, and the baseline is the same while nothing changes. Every lookup has to hit, and RAM
has to keep every chunk. No chunk's bytes move, so the chunks are small, and only their number is
varied.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import take_turns

import kvrack

COMMAND = [sys.executable, "-m", "kvrack"]
CHUNK_BYTES = 4096
PROMPT_CHUNKS = 250
QUIET_SECONDS = 1


class Rig:
    """A server that is full, and a client of it."""

    def __init__(self, folder: Path, chunks: int) -> None:
        self.config, socket = folder / "kvrack.json", folder / "kvrack.sock"
        capacity = f"{2 * CHUNK_BYTES * chunks + (64 << 20)}B"
        disk = {"type": "disk", "capacity": capacity, "options": {"path": "chunks"}}
        tiers = [{"type": "cpu", "capacity": capacity}, disk]
        keys = {"state_dir": "state", "server": {"socket": str(socket)}, "tiers": tiers}
        self.config.write_text(json.dumps(keys))
        self.server = self.serve()
        self.store = kvrack.connect(socket)
        self.cache = self.store.cache("bench", chunk_tokens=1)
        self.prompts = max(chunks // PROMPT_CHUNKS, 1)

    def serve(self) -> "subprocess.Popen[bytes]":
        command = [*COMMAND, "serve", "--take-over", "--config", str(self.config)]
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
        if not (server.stdout and server.stdout.readline()):
            sys.exit("the server has not started")
        return server

    def fill(self) -> None:
        for number in range(self.prompts):
            self.cache.put([number] * PROMPT_CHUNKS, [bytes(CHUNK_BYTES)] * PROMPT_CHUNKS)
        self.store.flush()

    def reload(self) -> None:
        command = [*COMMAND, "reload", "--config", str(self.config)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def take_over(self) -> None:
        old, self.server = self.server, self.serve()
        old.wait()

    def longest_wait(self, change: Callable[[], None]) -> float:
        """It lasts until the disk has been scanned, which a flush waits for."""
        is_done = threading.Event()
        with ThreadPoolExecutor() as threads:
            looking = threads.submit(self.look_up, is_done)
            try:
                change()
                self.store.flush()
            finally:
                is_done.set()
        held = [tier["chunks"] for tier in self.store.status()["tiers"]]
        if held != [self.prompts * PROMPT_CHUNKS] * 2:
            sys.exit(f"the tiers have lost chunks, and hold {held}")
        return looking.result()

    def look_up(self, is_done: threading.Event) -> float:
        longest, last = 0.0, time.perf_counter()
        while not is_done.wait(0.001):
            with self.cache.lookup([0] * 8) as hit:
                if hit.chunks != 8:
                    sys.exit("a lookup has missed, as one does after a pause of 2 s")
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
        return longest


def measure(chunks: int, rounds: int, parent: Path | None) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(prefix="kvrack-", dir=parent) as folder:
        rig = Rig(Path(folder), chunks)
        try:
            rig.fill()
            sides = {
                "no change": lambda: rig.longest_wait(lambda: time.sleep(QUIET_SECONDS)),
                "reload": lambda: rig.longest_wait(rig.reload),
                "take-over": lambda: rig.longest_wait(rig.take_over),
            }
            return take_turns(sides, rounds, warm_up=0)
        finally:
            rig.server.kill()
            rig.server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, nargs="+", default=[10_000, 100_000, 400_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where the disk tier lies")
    args = parser.parse_args()
    print("The longest wait in ms: the median of the rounds, and the worst.")
    for chunks in args.chunks:
        cells = [
            f"{name} {1e3 * statistics.median(waits):.0f} ({1e3 * max(waits):.0f})"
            for name, waits in measure(chunks, args.rounds, args.folder).items()
        ]
        print(f"{chunks:>9,} chunks: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
