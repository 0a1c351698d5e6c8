#!/usr/bin/env python3
"""Measures what fingerprinting the weights adds to the start of vLLM.

Run it in an environment that has vLLM and a release build of kvrack. Each round starts one engine
with kvrack and one without, in processes of their own. Whole starts scatter by more than the
difference, so it is taken between the parts that hash: loading weights, and greeting the workers.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from harness import take_turns

from kvrack._engines import wrap

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
}


def start(model: str, config: str | None) -> tuple[float, float]:
    """The seconds of the whole start, with vLLM's import, and of the parts that hash."""
    began, parts = time.perf_counter(), []
    os.environ.update(ENVIRONMENT)
    from vllm import LLM
    from vllm.model_executor.model_loader import DefaultModelLoader

    from kvrack.vllm._rank import Rank

    def timed(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        called = time.perf_counter()
        result = call(*args, **kwargs)
        parts.append(time.perf_counter() - called)
        return result

    wrap(DefaultModelLoader, "load_weights", timed)
    wrap(Rank, "greet", timed)
    transfer = config and {
        "kv_connector": "KvrackConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"config": config},
    }
    llm = LLM(model, kv_transfer_config=transfer, enforce_eager=True, kv_cache_memory_bytes=1 << 30)
    whole = time.perf_counter() - began
    llm.llm_engine.engine_core.shutdown()
    return whole, sum(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        config = Path(folder, "kvrack.json")
        tiers = [{"type": "cpu", "capacity": "1GiB"}]
        config.write_text(json.dumps({"server": {"socket": "kvrack.sock"}, "tiers": tiers}))
        sides = {
            "with": lambda: pool.submit(start, arguments.model, str(config)).result(),
            "without": lambda: pool.submit(start, arguments.model, None).result(),
        }
        starts = zip(*take_turns(sides, arguments.rounds).values(), strict=True)
    rounds = [(whole, hashing - plain) for (_, hashing), (whole, plain) in starts]
    whole, added = (statistics.median(column) for column in zip(*rounds, strict=True))
    shares = sorted(100 * extra / seconds for seconds, extra in rounds)
    print(
        f"The start takes {whole:.1f} s, and the fingerprint adds {added * 1000:.0f} ms: "
        f"{statistics.median(shares):.2f}% (from {shares[0]:.2f} to {shares[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
