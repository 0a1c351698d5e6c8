"""Times work in paired rounds, so that a machine's drift hits both sides alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpu_proof.machine import Machine, Work

GIB = 1 << 30
Round = Callable[[], Sequence[float]]
"""Gives the seconds that each of its pieces of work took."""


class Pair(NamedTuple):
    """Medians over the rounds."""

    seconds: float
    baseline_seconds: float
    ratio: float
    """Above 1, the work was faster than its baseline."""


def seconds(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def paired(rounds: int, ours: Round, baseline: Round) -> list[Pair]:
    """The sides take turns to go first. The first round warms up, and does not count."""
    mine, theirs = [], []
    for number in range(rounds + 1):
        early = baseline() if number % 2 else None
        mine.append(ours())
        theirs.append(early or baseline())
    pieces = zip(zip(*mine[1:], strict=True), zip(*theirs[1:], strict=True), strict=True)
    return [_pair(one, other) for one, other in pieces]


def _pair(ours: Sequence[float], baseline: Sequence[float]) -> Pair:
    ratios = [theirs / mine for mine, theirs in zip(ours, baseline, strict=True)]
    return Pair(*(statistics.median(values) for values in (ours, baseline, ratios)))


class PlainCopy:
    """One contiguous copy to pinned memory and one back, which is all that the link can do."""

    def __init__(self, machine: Machine, size: int) -> None:
        self._machine, self._host = machine, machine.host_buffer(size)
        self.source, self.target = machine.noise(size), machine.noise(size)

    def round(self) -> list[float]:
        return [self._copy(self._host, self.source), self._copy(self.target, self._host)]

    def _copy(self, to: Any, source: Any) -> float:
        self._machine.synchronize()
        started = time.perf_counter()
        to.copy_(source, non_blocking=True)
        self._machine.synchronize()
        return time.perf_counter() - started
