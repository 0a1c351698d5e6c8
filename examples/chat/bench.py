#!/usr/bin/env python3
"""Times the first token of a prompt: cold, warm, and warm after `kill -9` and a restart.

Each round times all three on a new prompt. The model is loaded before the clock starts.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from client import SMOLLM2, Chat, running


def first_token(chat: Chat, prompt: list[int], reused: int) -> float:
    """In seconds."""
    start, elapsed = time.perf_counter(), 0.0
    for response in chat.ask(prompt=prompt, max_tokens=1):
        if response["type"] == "token":
            elapsed = time.perf_counter() - start
    if response.get("reused_tokens") != reused:
        sys.exit(f"{reused} tokens were to be reused, but the answer ended with {response}")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of kvrack-chat")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    times: dict[str, list[float]] = {"cold": [], "warm": [], "warm after a restart": []}
    for seed in range(options.rounds):
        prompt = random.Random(seed).choices(range(100, 30_000), k=options.tokens)
        with tempfile.TemporaryDirectory() as cache:
            for cases in (["cold", "warm"], ["warm after a restart"]):
                with running(options.binary, options.model, Path(cache)) as chat:
                    list(chat.ask(prompt=[1], max_tokens=1, salt="loads the model"))
                    for case in cases:
                        reused = 0 if case == "cold" else len(prompt) - 1
                        times[case].append(first_token(chat, prompt, reused))

    for case, seconds in times.items():
        ratios = [cold / it for cold, it in zip(times["cold"], seconds, strict=True)]
        print(
            f"{case:20} {statistics.median(seconds) * 1e3:8.1f} ms"
            f" {statistics.median(ratios):6.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        )


if __name__ == "__main__":
    main()
