"""Runs each case in a process of its own, and prints its results as they come."""

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import kvrack

from .plot import draw
from .report import HEADING, Note, Row
from .settings import CASES, Settings, parse
from .system import remove_shared_memory

CORES = len(os.sched_getaffinity(0))
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_DISABLE_BANNER": "1",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": str(CORES),
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def end_group(case: subprocess.Popen[bytes]) -> None:
    """Its servers and engines are in its group. All get a moment to clean up."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(case.pid, signal.SIGINT)
        for _ in range(50):
            time.sleep(0.1)
            case.poll()
            os.killpg(case.pid, 0)
        os.killpg(case.pid, signal.SIGKILL)
    case.wait()


def results_of(name: str, folder: Path) -> Iterator[Row | Note]:
    foreign = ("KVRACK_", "LMCACHE_")
    environment = {key: text for key, text in os.environ.items() if not key.startswith(foreign)}
    environment |= ENVIRONMENT | {"XDG_STATE_HOME": str(folder)}
    environment |= KEEP_MEMORY if CASES[name].keeps_memory else {}
    command = [sys.executable, "-P", "-m", "peers.case", name, str(folder), *sys.argv[1:]]
    with (folder / "case.log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        )
    assert process.stdout
    try:
        with contextlib.suppress(EOFError):
            while True:
                yield pickle.load(process.stdout)
        if status := process.wait():
            yield Note(name, f"it hung or crashed, with status {status}", failed=True)
    finally:
        end_group(process)
        remove_shared_memory(folder.name)


def run(name: str, settings: Settings) -> list[Row | Note]:
    results, started = [], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kvrack-", dir=settings.dir.resolve()) as folder:
        for result in results_of(name, Path(folder)):
            print(result, file=sys.stderr if settings.json else sys.stdout, flush=True)
            results.append(result)
        if any(map(is_failure, results)):
            for log in sorted(Path(folder).glob("*.log")):
                end = log.read_text(errors="replace")[-1500:]
                print(f"-- The end of {log.name}\n{end}", file=sys.stderr)
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return results


def is_failure(result: Row | Note) -> bool:
    return isinstance(result, Note) and result.failed


def main() -> int:
    settings = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    versions = {"kvrack": kvrack.__version__} | {
        name: version(name) for name in ("lmcache", "vllm")
    }
    if "network" in settings.cases:
        with contextlib.suppress(PackageNotFoundError):
            versions["mooncake"] = version("mooncake-transfer-engine-non-cuda")
    title = ", ".join(f"{name} {number}" for name, number in versions.items())
    heading = f"{title}, on {CORES} cores. Above 1, kvrack is ahead.\n{HEADING}"
    print(heading, file=sys.stderr if settings.json else sys.stdout, flush=True)
    results = [result for name in settings.cases for result in run(name, settings)]
    if settings.json:
        rows = [dataclasses.asdict(each) for each in results if isinstance(each, Row)]
        notes = [dataclasses.asdict(each) for each in results if isinstance(each, Note)]
        print(json.dumps({"versions": versions, "rows": rows, "notes": notes}, indent=2))
    loaded = [each for each in results if isinstance(each, Row) and each.case == "load"]
    if settings.plot and loaded:
        settings.plot.write_text(draw(loaded))
    return int(any(map(is_failure, results)))


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
