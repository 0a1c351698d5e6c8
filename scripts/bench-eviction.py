#!/usr/bin/env python3
"""Runs `learned` and `lru` on generated workloads that `learned` was not tuned on.

It prints the lead of `learned` in points of hit ratio, for tiers that hold 1% to 50% of a
workload's distinct chunks. The exit status is 1 if it is ever more than 0.1 point behind.
"""

import argparse
import heapq
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

REQUESTS, CHUNK_TOKENS, ALLOWED_LOSS = 12_000, 512, 0.1
PERCENTS = (1, 2, 5, 10, 20, 50)
# Milliseconds, and the ids of the prompt's chunks.
Requests = Iterator[tuple[float, list[int]]]


def new_ids(rng: random.Random, least: int, most: int) -> list[int]:
    return [rng.getrandbits(62) for _ in range(rng.randint(least, most))]


def sessions(
    rng: random.Random, pauses: Callable[[float], list[float]], cuts: float = 0
) -> Requests:
    """Each turn leads to as many further turns as `pauses` gives for its time."""
    due: list[tuple[float, list[int]]] = []
    next_start = 0.0
    while True:
        if due and due[0][0] <= next_start:
            now, ids = heapq.heappop(due)
        else:
            now, ids = next_start, [rng.randrange(5)] * 2
            next_start += rng.expovariate(1 / 1500)
        if rng.random() < cuts:
            ids = ids[: rng.randint(1, len(ids))]
        ids = ids + new_ids(rng, 1, 12)
        yield now, ids
        for pause in pauses(now) if len(ids) < 200 else []:
            heapq.heappush(due, (now + pause, ids))


def breaks(rng: random.Random) -> Requests:
    """People answer at once, or after a long break."""

    def pauses(_: float) -> list[float]:
        mean = rng.choice([8e3, 8e3, 6e5])
        return [rng.gammavariate(3, mean / 3)] * (rng.random() < 0.75)

    return sessions(rng, pauses)


def branches(rng: random.Random) -> Requests:
    """An agent tries several continuations of one context."""
    return sessions(rng, lambda _: [rng.uniform(2e3, 9e4) for _ in range(rng.choice([0, 0, 1, 2]))])


def edits(rng: random.Random) -> Requests:
    """People go back, and change an earlier message."""
    return sessions(rng, lambda _: [rng.weibullvariate(6e4, 0.6)] * (rng.random() < 0.8), cuts=0.3)


def shifts(rng: random.Random) -> Requests:
    """Every quarter of an hour, slow chats and quick ones take each other's place."""

    def pauses(now: float) -> list[float]:
        mean, chance = [(2e5, 0.85), (1e4, 0.5)][int(now // 9e5) % 2]
        return [rng.expovariate(1 / mean)] * (rng.random() < chance)

    return sessions(rng, pauses)


def news(rng: random.Random) -> Requests:
    """Questions about documents, of which the latest are the most read."""
    documents: list[list[int]] = []
    for number in itertools.count():
        if number % 4 == 0:
            documents.append(new_ids(rng, 4, 40))
        back = min(len(documents), int(rng.paretovariate(0.3)))
        yield number * 400, documents[-back] + new_ids(rng, 0, 1)


def uniform(rng: random.Random) -> Requests:
    """Nothing at all predicts which document comes next."""
    documents = [new_ids(rng, 4, 40) for _ in range(3000)]
    return ((number * 400, rng.choice(documents)) for number in itertools.count())


def loops(rng: random.Random) -> Requests:
    """A batch job goes through the same documents again and again, beside chats."""
    documents = itertools.cycle([new_ids(rng, 10, 30) for _ in range(300)])
    job = ((number * 1000.0, ids) for number, ids in enumerate(documents))
    return heapq.merge(job, edits(rng))


def leads(kvrack: str, requests: Requests, rng: random.Random) -> list[float]:
    distinct: set[int] = set()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        with trace.open("w") as file:
            for at, ids in itertools.islice(requests, REQUESTS):
                distinct.update(ids)
                lengths = {"input_length": len(ids) * CHUNK_TOKENS}
                lengths["output_length"] = rng.randint(1, 100)
                print(json.dumps({"timestamp": int(at), "hash_ids": ids} | lengths), file=file)
        capacities = ",".join(str(len(distinct) * it // 100) for it in PERCENTS)
        options = ["--json", "--policy", "learned,lru", "--capacity-chunks", capacities]
        plan = json.loads(subprocess.check_output([kvrack, "plan", trace, *options]))
    ours, theirs = (
        [cell["hit_ratio"] for cell in plan["results"] if cell["policy"] == policy]
        for policy in ("learned", "lru")
    )
    return [100 * (one - other) for one, other in zip(ours, theirs, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvrack", help="a release build of the command")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="one run for each")
    arguments, worst = parser.parse_args(), 0.0
    if not shutil.which(arguments.kvrack):
        parser.error(f"{arguments.kvrack} is not a program")
    print("Workload Seed", *(f"{percent:5}%" for percent in PERCENTS))
    for workload in (breaks, branches, edits, shifts, news, uniform, loops):
        for seed in arguments.seeds:
            rng = random.Random(seed)
            row = leads(arguments.kvrack, workload(rng), rng)
            worst = min(worst, *row)
            print(f"{workload.__name__:10}{seed:3}", *(f"{lead:+6.2f}" for lead in row), flush=True)
    print(f"At worst, learned is {-worst:.2f} points behind lru.")
    return int(worst < -ALLOWED_LOSS)


if __name__ == "__main__":
    sys.exit(main())
