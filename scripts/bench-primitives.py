#!/usr/bin/env python3
"""Times `kvrack.native_storage_ops` from Python, in turns with another module of that interface.

Install a release build first, into an environment that can import the other module too.
"""

import argparse
import array
import importlib
import random
import timeit
from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness import paired

from kvrack import native_storage_ops

BITS = 512 * 8 * 4
TOKENS = 128 << 10

# What kvrack runs, and what the other runs if that differs.
CASES: dict[str, tuple[str, ...]] = {
    "fold, all present": ("ops.fold(full, 512, 8, windows)",),
    "fold, 1 bit in 100 absent": ("ops.fold(sparse, 512, 8, windows)",),
    "unfold": ("ops.unfold(512, 512, 8, windows)",),
    "parallel match, array against list": ("parallel.match(packed)", "parallel.match(tokens)"),
    "range match, array against list": ("spans.match(packed)", "spans.match(tokens)"),
    "parallel match, list": ("parallel.match(tokens)",),
    "range match, list": ("spans.match(tokens)",),
    "Bitmap()": (f"ops.Bitmap({BITS})",),
    "set": ("scratch.set(777)",),
    "clear": ("scratch.clear(777)",),
    "test": ("half.test(777)",),
    "batched_set": ("scratch.batched_set(indices)",),
    "set_range": ("scratch.set_range(100, 9000)",),
    "popcount": ("half.popcount()",),
    "count_leading_ones": ("full.count_leading_ones()",),
    "count_leading_zeros": ("empty.count_leading_zeros()",),
    "highest_set_bit": ("half.highest_set_bit()",),
    "&": ("full & half",),
    "|": ("full | half",),
    "~": ("~half",),
    "get_indices_list": ("half.get_indices_list()",),
    "get_indices_set": ("half.get_indices_set()",),
    "gather": ("half.gather(items)",),
    "repr": ("repr(half)",),
    "TTLLock()": ("ops.TTLLock()",),
    "lock and unlock": ("lock.lock(); lock.unlock()",),
    "is_locked": ("held.is_locked()",),
}


def inputs(ops: ModuleType) -> dict[str, Any]:
    """The same for every module: 512 chunks, 8 ranks and 4 groups, and a prompt with 32 spans."""
    rng = random.Random(0)
    tokens = rng.choices(range(10, 128_000), k=TOKENS)
    for start in range(0, TOKENS, 4096):
        tokens[start : start + 3], tokens[start + 100 : start + 102] = [1, 2, 3], [4, 5]
    indices = sorted(rng.sample(range(BITS), BITS // 2))
    half, sparse, held = ops.Bitmap(BITS), ops.Bitmap(BITS), ops.TTLLock()
    half.batched_set(indices)
    sparse.batched_set(rng.sample(range(BITS), BITS * 99 // 100))
    held.lock()
    return {
        "ops": ops,
        "full": ops.Bitmap(BITS, BITS),
        "empty": ops.Bitmap(BITS),
        "scratch": ops.Bitmap(BITS),
        "half": half,
        "sparse": sparse,
        "indices": indices,
        "items": list(range(BITS)),
        "windows": [-1, 4, 16, 1],
        "tokens": tokens,
        "packed": array.array("i", tokens),
        "parallel": ops.ParallelPatternMatcher([1, 2, 3]),
        "spans": ops.RangePatternMatcher([1, 2, 3], [4, 5]),
        "lock": ops.TTLLock(),
        "held": held,
    }


def side(code: str, names: dict[str, Any]) -> Callable[[], list[float]]:
    """A round of about 4 ms, which gives the microseconds for a call."""
    timer = timeit.Timer(code, globals=names)
    calls = max(1, int(0.004 / (timer.timeit(20) / 20)))
    return lambda: [timer.timeit(calls) / calls * 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the module to compare with, such as LMCache's extension")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    ours, theirs = inputs(native_storage_ops), inputs(importlib.import_module(args.other))

    print(f"{'microseconds':<36}{'kvrack':>10}{'other':>10}{'ratio':>8}  quartiles")
    for name, code in CASES.items():
        sides = side(code[0], ours), side(code[-1], theirs)
        [(mine, other, ratio, (low, high))] = paired(args.rounds, *sides, warm_up=0)
        print(f"{name:<36}{mine:10.3f}{other:10.3f}{ratio:8.2f}  {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
