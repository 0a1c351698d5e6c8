"""Saves and loads against one plain pinned copy, by page size and by way of copying."""

import functools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

from harness import paired

import kvrack
from gpu_proof.machine import GIB, Machine, machine_for
from gpu_proof.plain_copy import PlainCopy
from gpu_proof.report import PartReport
from gpu_proof.server import ram, serving
from gpu_proof.workload import LARGE, MEDIUM, SMALL, SMALL_IN_LONG_CHUNKS, Workload

SWEEP: dict[str, dict[str, Any]] = {"the copy engine": {"kernel_threshold": 0}} | {
    f"the kernel on {count} multiprocessors": {
        "kernel_threshold": sys.maxsize,
        "multiprocessors": count,
    }
    for count in (2, 4, 16)
}
CLIENT_ROUNDS = 8

_start: Barrier
"""In a client's process, where it waits for the others."""


def meets_target(page_kib: int, ratio: float) -> bool:
    return ratio >= (0.9 if page_kib >= 32 else 0.8)


def run(machine: Machine, report: PartReport) -> None:
    size = machine.size(GIB, 2 << 20)
    with serving(machine.folder, ram(machine.size(4 * GIB, 64 << 20))) as socket:
        with kvrack.connect(socket) as store:
            _one_client(machine, report, store, size)
        _many_clients(machine, report, socket, machine.size(size // 4, size))


def _one_client(machine: Machine, report: PartReport, store: kvrack.Store, size: int) -> None:
    plain, rounds, failures, wrong = PlainCopy(machine, size), machine.size(5, 1), 0, 0
    for page in (SMALL, MEDIUM, SMALL_IN_LONG_CHUNKS, LARGE):
        workload = Workload(machine, page, size)
        # Otherwise the time would go into moving the last workload's shorter chunks out of the way.
        store.clear()
        # The pool is mapped and pinned as the tier fills.
        first = workload.engine(store)
        for _ in range(machine.size(5, 0)):
            workload.round(first)
        for way, tuning in {**SWEEP, "default": {}}.items():
            engine = workload.engine(store, **tuning)
            workload.wipe()
            save, load = paired(rounds, functools.partial(workload.round, engine), plain.round)
            failures, wrong = failures + engine.failures, wrong + (not workload.has_loaded())
            name = f"Pages of {page}, by {way}"
            saves, loads = size / GIB / save.cost, size / GIB / load.cost
            detail = (
                f"saves {saves:.1f} GiB/s ({save.ratio:.2f} of a plain copy), "
                f"loads {loads:.1f} GiB/s ({load.ratio:.2f})"
            )
            numbers = {"save_gib_s": saves, "save_ratio": save.ratio}
            numbers |= {"load_gib_s": loads, "load_ratio": load.ratio}
            if engine.failures:
                report.figure(name, "no figure, since a save or a load failed")
            elif tuning:
                report.figure(name, detail + machine.size("", ", by the CPU instead"), **numbers)
            else:
                is_fast = meets_target(page.kib, min(save.ratio, load.ratio))
                report.target(name, machine.judge(is_fast), detail, **numbers)
    detail = f"{failures} saves or loads failed, and {wrong} ways gave wrong bytes"
    report.check("Every timed save and load is complete and exact", failures + wrong == 0, detail)


def _many_clients(machine: Machine, report: PartReport, socket: str, size: int) -> None:
    clients, context = machine.size(8, 2), multiprocessing.get_context("spawn")
    client = functools.partial(_client, machine.is_rehearsal, machine.folder, socket, size)
    with ProcessPoolExecutor(clients, context, _keep, (context.Barrier(clients),)) as processes:
        starts, ends, failures = zip(*processes.map(client, range(clients)), strict=True)
    speed = 2 * CLIENT_ROUNDS * clients * size / GIB / (max(ends) - min(starts))
    report.check(
        f"With {clients} clients at once, no save is dropped",
        sum(failures) == 0,
        f"{sum(failures)} saves or loads failed, at {speed:.1f} GiB/s for both ways together",
        gib_s=speed,
    )


def _keep(start: Barrier) -> None:
    global _start
    _start = start


def _client(
    is_rehearsal: bool, folder: Path, socket: str, size: int, number: int
) -> tuple[float, float, int]:
    """When it started and ended, and how many of its jobs failed."""
    try:
        with kvrack.connect(socket) as store:
            workload = Workload(machine_for(is_rehearsal, folder), MEDIUM, size)
            engine = workload.engine(store, f"client {number}")
            _start.wait()
            started = time.monotonic()
            for _ in range(CLIENT_ROUNDS):
                workload.round(engine)
            return started, time.monotonic(), engine.failures + (not workload.has_loaded())
    except BaseException:
        _start.abort()
        raise
