"""The command line. It runs the cases in stages, and those of one stage share the GPU."""

import argparse
import importlib.util
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from gpu_proof_vllm.rig import Rig

STAGES = [
    ["smoke"],
    ["llama", "window", "fp8", "recurrent", "preemption", "window-preemption"],
    ["speed"],
]
_NAMES = [name for stage in STAGES for name in stage]
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    # A process that has started OpenMP's threads cannot fork an engine core.
    "OMP_NUM_THREADS": "1",
}
_REHEARSAL_ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}


def main() -> int:
    args = _parse()
    try:
        _prepare(args.rehearse)
        args.out.mkdir(parents=True, exist_ok=True)
        log = (args.out / "engines.log").open("w")
    except (ImportError, OSError) as error:
        print(f"gpu-proof-vllm: {error}", file=sys.stderr)
        return 2
    from gpu_proof_vllm.rig import Rig

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with log, TemporaryDirectory(prefix="kvrack-") as scratch:
        rigs = {
            name: Rig(name, Path(scratch, name), args.rehearse, args.deadline, args.engine_args)
            for name in _NAMES
            if name in args.cases
        }
        stages = [[rigs[name] for name in stage if name in rigs] for stage in STAGES]
        # A CPU has too few cores for engines to start side by side.
        batches = [[[rig]] for rig in rigs.values()] if args.rehearse else [stages]
        try:
            for batch in batches:
                _run_stages(batch, log)
        except KeyboardInterrupt:
            print("gpu-proof-vllm: interrupted", file=sys.stderr)
            return 1
        finally:
            cases = {name: rig.report.rows for name, rig in rigs.items()}
            report = {"rehearsal": args.rehearse, "cases": cases}
            (args.out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    failed = [name for name, rows in cases.items() if any(it["result"] == "failed" for it in rows)]
    print(f"\nThese cases failed: {', '.join(failed)}." if failed else "\nNo case failed.")
    if args.rehearse:
        print("This was a rehearsal on the CPU, and shows nothing about a GPU.")
    return int(bool(failed))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Checks that kvrack is exact and fast under vLLM, on the first GPU of "
        "CUDA_VISIBLE_DEVICES. The GPU must be idle, and the case `speed` needs one of 80 GB."
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for report.json and engines.log")
    add("--rehearse", action="store_true", help="run the same code small, on vLLM's CPU build")
    add("--cases", nargs="+", choices=_NAMES, default=_NAMES, help="run only these cases")
    add("--deadline", type=int, default=300, help="seconds for an engine's start, or for a call")
    add("--engine-args", type=json.loads, default={}, help="more for vllm.LLM, as a JSON object")
    args = parser.parse_args()
    if not isinstance(args.engine_args, dict):
        parser.error("--engine-args must be a JSON object")
    if not 1 <= args.deadline <= 3600:
        parser.error("--deadline must be from 1 to 3600 seconds")
    return args


def _prepare(is_rehearsal: bool) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("it needs vLLM; install that with pip")
    import kvrack

    # The servers must be this kvrack, and must not take up the user's own settings.
    for name in [name for name in os.environ if name.startswith("KVRACK_")]:
        del os.environ[name]
    search_path = [str(Path(kvrack.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ |= _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(search_path)}
    if is_rehearsal:
        os.environ |= _REHEARSAL_ENVIRONMENT


def _case(name: str) -> Callable[["Rig"], None]:
    from gpu_proof_vllm import exact, preemption, speed

    cases: dict[str, Callable[[Rig], None]] = {
        "smoke": exact.with_default_memory,
        "llama": partial(exact.across_engines, model="llama"),
        "window": partial(exact.across_engines, model="gemma"),
        "fp8": partial(exact.across_engines, model="llama", kv_cache_dtype="fp8"),
        # FlashInfer's kernel for these layers would first have to be compiled.
        "recurrent": partial(
            exact.across_engines, model="qwen", additional_config={"gdn_prefill_backend": "triton"}
        ),
        "preemption": partial(preemption.run, model="llama", blocks=48),
        "window-preemption": partial(preemption.run, model="gemma", blocks=72),
        "speed": speed.run,
    }
    return cases[name]


def _run_stages(stages: list[list["Rig"]], log: TextIO) -> None:
    """Every case begins at once, so that its engines have imported vLLM when its turn comes."""
    rigs = [rig for stage in stages for rig in stage]
    with ThreadPoolExecutor(len(rigs)) as pool:
        running = {rig: pool.submit(_run_case, rig, log) for rig in rigs}
        try:
            for stage in filter(None, stages):
                started = time.monotonic()
                for rig in stage:
                    rig.turn.set()
                for rig in stage:
                    running[rig].result()
                names = ", ".join(rig.name for rig in stage)
                print(f"== {names}: {time.monotonic() - started:.0f} s", flush=True)
        except KeyboardInterrupt:
            for rig in rigs:
                for engine in rig.engines:
                    engine.kill()
                rig.turn.set()
            raise


def _run_case(rig: "Rig", log: TextIO) -> None:
    from gpu_proof_vllm.engine import EngineError

    try:
        _case(rig.name)(rig)
    except Exception as error:
        detail = str(error) if isinstance(error, EngineError) else traceback.format_exc()
        rig.check("It runs to its end", False, detail)
    finally:
        rig.close()
        for engine in rig.engines:
            log.write(f"==== {rig.name}: {engine.name}\n{engine.log.read_text(errors='replace')}\n")
        log.flush()
