"""A decode loop keeps its pace while the pool is pinned, and beside saves and loads."""

import gc
import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Callable

import torch

import kvrack
from gpu_proof.engine import Engine
from gpu_proof.machine import GIB, Machine, Work
from gpu_proof.report import PartReport
from gpu_proof.server import COMMAND, ram, serving
from gpu_proof.workload import LARGE, SMALL, Workload
from kvrack import _native

PINNING_SECONDS = 45
# What vLLM leaves on the device for everything outside torch.
DEVICE_BYTES = 512 << 20


class DecodeLoop:
    """Replays a graph of matrix products, which reads as much as a step of an 8B model does."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        width, count, repeats = machine.size((4096, 64, 8), (64, 2, 1))
        options = {"dtype": torch.bfloat16, "device": machine.device}
        weights, batch = (
            torch.randn(count, width, width, **options),
            torch.randn(32, width, **options),
        )
        output = torch.empty_like(batch)

        def forward_pass() -> None:
            for matrix in list(weights) * repeats:
                torch.matmul(batch, matrix, out=output)

        # A graph does not keep its tensors allocated.
        self._forward_pass, self._replay = forward_pass, machine.capture(forward_pass)

    def steps(self, goes_on: Callable[[], bool], hooks: Work = lambda: None) -> list[float]:
        """The seconds from each step's end to the next one's. `hooks` follows the forward pass."""
        ends = [time.perf_counter()]
        while len(ends) == 1 or goes_on():
            self._replay()
            hooks()
            self._machine.synchronize()
            ends.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(ends)]

    def steps_for(self, hooks: Work = lambda: None) -> list[float]:
        end = time.monotonic() + self._machine.size(1.0, 0.05)
        return self.steps(lambda: time.monotonic() < end, hooks)


def keeps_pace(slowdown: float, gap_seconds: float) -> bool:
    return slowdown <= 0.03 and gap_seconds <= 0.020


def run(machine: Machine, report: PartReport) -> None:
    # A collection stops this thread for longer than a step.
    gc.disable()
    loop, size = DecodeLoop(machine), machine.size(256 << 20, 2 << 20)
    workloads = {page.kib: Workload(machine, page, size) for page in (SMALL, LARGE)}
    loop.steps_for()
    free = machine.free_bytes()
    with serving(machine.folder, ram(4 * size)) as socket, kvrack.connect(socket) as store:
        engines = {kib: [it.engine(store), it.engine(store)] for kib, it in workloads.items()}
        _while_pinning(machine, report, loop, socket)
        for kib, workload in workloads.items():
            _beside_transfers(machine, report, loop, workload, engines[kib], f"pages of {kib} KiB")
        taken = free - machine.free_bytes()
        wrong = sum(engine.failures for pair in engines.values() for engine in pair)
        wrong += sum(not workload.has_loaded() for workload in workloads.values())
    report.check("Those saves and loads are complete and exact", wrong == 0, f"{wrong} were not")
    report.target(
        "kvrack takes little of the device's memory",
        machine.judge(taken <= DEVICE_BYTES),
        f"{taken >> 20} MiB, of {DEVICE_BYTES >> 20} MiB that vLLM leaves free",
        bytes=taken,
    )


def _while_pinning(machine: Machine, report: PartReport, loop: DecodeLoop, socket: str) -> None:
    """The pool grows by a resize, and the workers pin what it adds as they do while serving."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    capacity = machine.size(min(32, max(2, memory // 3 // GIB)) * GIB, 128 << 20)
    alone, before, started = loop.steps_for(), _native.pinned_bytes(), time.monotonic()
    command = [*COMMAND, "resize", "cpu", f"{capacity}B", "--socket", socket]
    resize = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    wanted = machine.size(capacity, 0)

    def is_pinning() -> bool:
        has_ended = resize.poll() is not None and _native.pinned_bytes() >= wanted
        return not (has_ended or resize.returncode) and time.monotonic() - started < PINNING_SECONDS

    beside = loop.steps(is_pinning)
    added, spent = (_native.pinned_bytes() - before) / GIB, time.monotonic() - started
    if resize.wait():
        raise RuntimeError(f"kvrack resize ended with status {resize.returncode}")
    report.target(
        f"A pool that grows to {capacity / GIB:g} GiB is pinned meanwhile",
        machine.judge(added > 0),
        f"{added:.1f} GiB were pinned in {spent:.1f} s",
        gib=added,
        seconds=spent,
    )
    _compare(machine, report, "The step while the pool is pinned", beside, alone + loop.steps_for())


def _beside_transfers(
    machine: Machine,
    report: PartReport,
    loop: DecodeLoop,
    workload: Workload,
    engines: list[Engine],
    pages: str,
) -> None:
    """Each step starts a save and a load, unless the link is still busy with earlier ones.

    A job is copied during the step after its own, so two engines take turns.
    """
    cached, turns = workload.prompt(), itertools.cycle(engines)
    engines[0].save(cached, workload.saved)

    def hooks() -> None:
        engine = next(turns)
        engine.poll()
        if "save" not in engine.running:
            engine.plan_save(workload.prompt(), workload.saved)
        if "load" not in engine.running:
            engine.plan_load(cached, workload.loaded)
        engine.step()

    alone, beside = [], []
    for _ in range(machine.size(4, 1)):
        alone += loop.steps_for()
        beside += loop.steps_for(hooks)
        for engine in engines:
            engine.finish()
    _compare(machine, report, f"The step beside saves and loads, {pages}", beside, alone)


def _compare(
    machine: Machine, report: PartReport, name: str, beside: list[float], alone: list[float]
) -> None:
    usual = statistics.median(alone)
    slowdown, gap = statistics.median(beside) / usual - 1, max(beside) - usual
    gap_alone = max(alone) - usual
    report.target(
        name,
        machine.judge(keeps_pace(slowdown, gap)),
        f"the median is {slowdown:+.1%} against {usual * 1e3:.2f} ms alone, and the longest of "
        f"{len(beside)} steps is {gap * 1e3:.1f} ms late ({gap_alone * 1e3:.1f} ms alone)",
        slowdown=slowdown,
        gap_seconds=gap,
        step_seconds=usual,
    )
