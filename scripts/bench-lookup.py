#!/usr/bin/env python3
"""Times the lookup of a cached prompt from Python, embedded and through a server.

A round hashes the tokens, looks them up and ends the lease. Install a release build first.
"""

import argparse
import array
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kvrack

CHUNK_TOKENS = 256
WARM_UP_ROUNDS = 10


@contextlib.contextmanager
def served(config: dict[str, Any], folder: Path) -> Iterator[kvrack.Store]:
    """A client of a server of its own."""
    socket, file = folder / "kvrack.sock", folder / "kvrack.json"
    file.write_text(json.dumps(config | {"server": {"socket": str(socket)}}))
    command = [sys.executable, "-m", "kvrack", "serve", "--config", str(file)]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            with connect_when_ready(server, socket) as store:
                yield store
        finally:
            server.terminate()


def connect_when_ready(server: subprocess.Popen[bytes], socket: Path) -> kvrack.Store:
    while server.poll() is None:
        with contextlib.suppress(kvrack.Error):
            return kvrack.connect(socket)
        time.sleep(0.01)
    sys.exit("the server did not start")


def time_lookup(cache: kvrack.Cache, tokens: "list[int] | array.array[int]") -> float:
    """In milliseconds."""
    start = time.perf_counter()
    with cache.lookup(tokens) as hit:
        found = hit.chunks
    elapsed = time.perf_counter() - start
    if found != len(tokens) // CHUNK_TOKENS:
        sys.exit(f"only {found} chunks were cached; give fewer tokens")
    return elapsed * 1e3


def measure(stores: dict[str, kvrack.Store], length: int, rounds: int) -> list[dict[str, Any]]:
    listed = random.Random(0).choices(range(128_000), k=length)
    forms: dict[str, list[int] | array.array[int]] = {
        "u32 array": array.array("I", listed),
        "list": listed,
    }
    caches = {name: it.cache("bench", chunk_tokens=CHUNK_TOKENS) for name, it in stores.items()}
    for cache in caches.values():
        cache.put(listed, [bytes(4096)] * (length // CHUNK_TOKENS))

    # The cases take turns, so that noise hits all alike.
    times: dict[tuple[str, str], list[float]] = {(s, f): [] for f in forms for s in stores}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for (store, form), taken in times.items():
            taken.append(time_lookup(caches[store], forms[form]))
    rows = []
    for (store, form), taken in times.items():
        low, median, high = statistics.quantiles(taken[WARM_UP_ROUNDS:])
        rows.append({"store": store, "tokens": form, "ms": median, "quartiles_ms": [low, high]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128 << 10, help="the prompt's length")
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args()
    if args.tokens < CHUNK_TOKENS or args.rounds < 2:
        parser.error(f"give at least {CHUNK_TOKENS} tokens and 2 rounds")

    with tempfile.TemporaryDirectory() as folder:
        config = {"state_dir": folder, "tiers": [{"type": "cpu", "capacity": "512MiB"}]}
        with kvrack.open(config) as embedded, served(config, Path(folder)) as client:
            rows = measure({"embedded": embedded, "server": client}, args.tokens, args.rounds)

    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print(f"A lookup of {args.tokens:,} tokens: median and quartiles of {args.rounds} rounds")
    line = "{store:<9} {tokens:<10} {ms:7.3f} ms  ({quartiles_ms[0]:.3f} to {quartiles_ms[1]:.3f})"
    for row in rows:
        print(line.format(**row))


if __name__ == "__main__":
    main()
