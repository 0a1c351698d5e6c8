#!/usr/bin/env python3
"""Times kvrack's attention on shuffled pages against PyTorch's on contiguous tensors.

The two take turns, with the same shapes, format and threads. Run it with a Python that has torch.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from harness import compare, take_turns
from torch.nn.functional import scaled_dot_product_attention

# As in `kvrack bench attention`: query heads, KV heads and their size; query tokens and context.
MODELS = {"SmolLM2": (9, 3, 64), "Llama-3-8B": (32, 8, 128)}
PHASES = {"decode": (1, 8192), "prefill": (2048, 2048)}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# Both sides decode as many layers as fill this, so that they read RAM and not a cache.
DATA = 256 << 20


@dataclass(frozen=True)
class Work:
    threads: int
    phase: str
    model: str
    dtype: str

    def __str__(self) -> str:
        context = PHASES[self.phase][1]
        return f"{self.phase} {context}, {self.model}, {self.dtype}, {self.threads} of the CPUs"


def time_kvrack(command: str, work: Work) -> float:
    """Milliseconds for a layer, in one round after a warm-up."""
    options = ["--only", str(work), "--rounds", "1", "--data", f"{DATA} B", "--json"]
    done = subprocess.run(
        [command, "bench", "attention", *options], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    if "debug build" in done.stderr:
        sys.exit(f"{command} is a debug build; build with --release")
    rows = json.loads(done.stdout)
    return next(float(row["value"]) for row in rows if row["baseline"] == "pages in order") / 1e3


def torch_timers(work: Work) -> dict[str, Callable[[], float]]:
    """Each gives the milliseconds for a layer."""
    (heads, kv_heads, dim), (tokens, context) = MODELS[work.model], PHASES[work.phase]
    dtype = DTYPES[work.dtype]
    layer = (torch.rand(2, 1, kv_heads, context, dim) * 4 - 2).to(dtype)
    layers = [layer.clone() for _ in range(DATA // layer.nbytes if tokens == 1 else 1)]
    queries = (torch.rand(1, heads, tokens, dim) * 4 - 2).to(dtype)

    def run(queries: torch.Tensor, **options: Any) -> float:
        start = time.perf_counter()
        for keys, values in layers:
            scaled_dot_product_attention(queries, keys, values, **options)
        return (time.perf_counter() - start) * 1e3 / len(layers)

    timers = {"enable_gqa": lambda: run(queries, is_causal=tokens > 1, enable_gqa=True)}
    if tokens == 1:
        # PyTorch is faster when a group's heads pose as tokens, as it then reads each row once.
        timers["heads as tokens"] = lambda: run(queries.view(1, kv_heads, -1, dim))
    return timers


def measure(command: str, work: Work, rounds: int) -> list[dict[str, Any]]:
    torch.set_num_threads(work.threads)
    baselines = torch_timers(work)
    for warm_up in baselines.values():
        warm_up()
    sides = baselines | {"kvrack": partial(time_kvrack, command, work)}
    times = take_turns(sides, rounds, warm_up=0)
    rows = []
    for name in baselines:
        ms, baseline_ms, ratio, spread = compare(times["kvrack"], times[name])
        row = {"work": str(work), "ms": ms, "baseline": name, "baseline_ms": baseline_ms}
        rows.append(row | {"ratio": ratio, "ratio_spread": spread})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvrack", help="a release build of the command")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="TEXT", help="work with this in its name")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args()
    threads = sorted({1, min(4, len(os.sched_getaffinity(0)))})
    works = [Work(*parts) for parts in itertools.product(threads, PHASES, MODELS, DTYPES)]
    works = [work for work in works if args.only in str(work)]
    if args.rounds < 2 or not works:
        parser.error("give at least 2 rounds, and a part of a name such as 'decode 8192, SmolLM2'")
    if not os.access(args.kvrack, os.X_OK):
        parser.error(f"{args.kvrack} cannot be run; `cargo build --release` builds the command")

    with torch.inference_mode():
        rows = (row for work in works for row in measure(args.kvrack, work, args.rounds))
        if args.json:
            print(json.dumps(list(rows), indent=2))
            return
        print(f"One layer: kvrack, PyTorch {torch.__version__}, and the ratio with its quartiles")
        line = (
            "{work:<46} {ms:8.2f} ms  {baseline:<15} {baseline_ms:8.2f} ms  "
            "{ratio:5.2f} ({ratio_spread[0]:.2f} to {ratio_spread[1]:.2f})"
        )
        for row in rows:
            print(line.format(**row), flush=True)


if __name__ == "__main__":
    main()
